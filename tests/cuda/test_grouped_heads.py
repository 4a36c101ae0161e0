"""Grouped heads without a mask never reach torch's unfused attention, on any card or in any precision."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from support import tiny
from torch.utils._python_dispatch import TorchDispatchMode

import abreast
from abreast.cluster.devices import DeviceKind, autocast
from abreast.fast_paths.base import Setup
from abreast.fast_paths.choose import verified_fast_paths
from abreast.parallel.layout import Layout

GPU = torch.device("cuda", 0)
ALONE = SimpleNamespace(rank=0, device=GPU, all_gather_object=lambda value: [value])


class FusedCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += any(kernel in func.name() for kernel in ("flash_attention", "efficient_attention"))
        return func(*args, **(kwargs or {}))


def llama():
    torch.manual_seed(0)
    config = tiny.config("llama", hidden_size=32, num_attention_heads=4, num_key_value_heads=2)
    return transformers.AutoModelForCausalLM.from_config(config).to(GPU)


def paths_of_a_loop(model, precision):
    paths = verified_fast_paths(Setup(model, DeviceKind.local(True), precision, Layout("ddp", 640)), ALONE)
    assert paths.notices == ()
    return paths


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_pass_and_generation_take_a_fused_kernel_and_give_the_same(precision, is_masked):
    model, ids = llama(), torch.arange(7, 31, device=GPU).view(2, 12)
    inputs = {"input_ids": ids, "attention_mask": (ids > 7 * is_masked).long()}
    paths = paths_of_a_loop(model, precision)
    with autocast(GPU, precision):
        plain = model(**inputs).logits
        with paths.applied(model), FusedCalls() as fused:
            logits = model(**inputs).logits
            model.generate(**inputs, min_new_tokens=3, max_new_tokens=3)

    assert fused.count == 4 * model.config.num_hidden_layers
    is_real = inputs["attention_mask"].bool()  # kernels differ in what they give a query that sees nothing
    tolerance = 1e-5 if precision == "fp32" else 2e-3
    torch.testing.assert_close(logits[is_real], plain[is_real], rtol=0, atol=tolerance)


def test_a_compiled_model_gets_repeated_heads_too_and_compiles_once():
    graphs = []
    model = torch.compile(llama(), backend=lambda graph, _: graphs.append(graph) or graph)
    paths, counts = paths_of_a_loop(model, "fp32"), []
    for _ in range(2):
        with paths.applied(model):
            model(input_ids=torch.arange(7, 31, device=GPU).view(2, 12), use_cache=False)
        counts.append(len(graphs))

    calls = [node for each in graphs for node in each.graph.nodes if "scaled_dot_product" in str(node.target)]
    assert {node.args[1].meta["example_value"].shape[1] for node in calls} == {4}
    assert counts[0] == counts[1]


def test_the_trainers_predictions_take_a_fused_kernel(tmp_path):
    fused = FusedCalls()

    class Counting(abreast.Trainer):
        def prediction_step(self, *args, **kwargs):
            with fused:  # and not around `predict`, whose trial calls the kernel too
                return super().prediction_step(*args, **kwargs)

    trainer = Counting(model := llama(), abreast.TrainingArguments(tmp_path, devices=1, report_to=[]))
    trainer.predict([{"input_ids": list(range(7, 19))}] * 2)
    assert fused.count == model.config.num_hidden_layers

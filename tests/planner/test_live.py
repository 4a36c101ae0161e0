"""The plan for a model that exists as an object."""

import logging
import random
import threading

import numpy as np
import peft
import pytest
import torch
import transformers
from support import live, tiny
from support.live import Own, plan_of
from support.running import on_ranks
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from abreast import UsageError
from abreast.cluster.ranks import join_ranks
from abreast.parallel.splitting import ExampleSize
from abreast.planner import workload
from abreast.planner.live import plan_inference_for_model

MIB = 2**20


def plain(width=64):
    return nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1))


def rows(count):
    return [{"x": torch.randn(8)} for _ in range(count)]


def squares(model, batch):
    return model(batch.pop("x")).square().mean()


def whole(example):
    return ExampleSize(1, alone=True)


def state_of(model):
    weights = [(weight.data_ptr(), weight.requires_grad, weight.grad) for weight in model.parameters()]
    values = [tensor.tolist() for tensor in model.state_dict().values()]
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return weights, values, [(each.training, set(vars(each))) for each in model.modules()], generators


def lora():
    return peft.get_peft_model(live.llama(torch.bfloat16), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


CASES = {
    "llama": lambda: (model := live.llama(), live.built_in(model), live.texts(5, 40, 9)),
    "llama in bf16": lambda: (model := live.llama(torch.bfloat16), live.built_in(model), live.texts(5, 40)),
    "peft": lambda: (model := lora(), live.built_in(model), live.texts(5, 40, 9)),
    "own collator": lambda: (live.llama(), Own(size=live.in_tokens), live.texts(40, 40)),
    "vit": lambda: (live.vit(), Own(), live.images(4)),
    "plain": lambda: (plain(), Own(squares), rows(4)),
    "spectral norm": lambda: (nn.Sequential(spectral_norm(nn.Linear(8, 8))), Own(squares), rows(4)),
    "compiled": lambda: (torch.compile(plain(), backend="eager"), Own(squares), rows(4)),
    "whole batches": lambda: (plain(), Own(squares, whole), [{"x": torch.randn(6, 8)}] * 2),
    "item": lambda: (plain(), Own(lambda *given: (loss := squares(*given)) / loss.item()), rows(4)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_model_is_traced_once_in_its_own_types_and_left_alone(case, monkeypatch):
    model, objective, examples = CASES[case]()
    traces, trace, keys = [], workload.trace, set(examples[0])
    monkeypatch.setattr(workload, "trace", lambda *given: traces.append(1) or trace(*given))
    before = state_of(model.train(case != "vit"))
    plan = plan_of(model, objective, examples)
    assert state_of(model) == before
    assert set(examples[0]) == keys
    assert (plan.fits, plan.warnings, plan.layout.strategy, len(traces)) == (True, [], "ddp", 1)
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    assert plan.memory.weights == sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    assert plan.memory.gradients == trained
    assert plan.memory.optimizer == pytest.approx(2 * trained, rel=0.001)
    assert plan.memory.activations > 0
    assert plan.as_json()["fits"]


def test_the_budget_follows_the_cap_the_settings_and_the_memory():
    def planned(**options):
        return plan_of(live.vit(), Own(), live.images(2), batch_size=64, **options)

    ample = planned(memory_limit=8192 * MIB)
    assert ample.layout.micro_batch_tokens == 64
    assert planned(most_tokens=8).layout.micro_batch_tokens == 8
    assert planned(most_tokens=8, micro_batch_tokens=16).layout.micro_batch_tokens == 16
    tight = planned(memory_limit=ample.memory.total - 20 * MIB, activation_checkpointing=False)
    assert tight.fits
    assert 1 < tight.layout.micro_batch_tokens < 64


def test_a_whole_batch_counts_once_whatever_the_budget():
    def activations(count, **options):
        batches = [{"x": torch.randn(count, 8)}] * 4
        return plan_of(plain(), Own(squares, whole), batches, **options).memory.activations

    assert activations(1000) == activations(1000, micro_batch_tokens=4096)
    assert activations(2000) == pytest.approx(2 * activations(1000), rel=0.01)


def test_a_weight_outside_the_model_gets_no_fake_gradient():
    scale, head = nn.Parameter(torch.ones(())), nn.Linear(1, 4)
    plan = plan_of(plain(), Own(lambda model, batch: head(model(batch["x"])).sum() * scale.exp()), rows(4))
    assert not plan.warnings
    assert all(weight.requires_grad and weight.grad is None for weight in (scale, *head.parameters()))


def needs_data(model, batch):
    output = model(batch["x"])
    return output.sum() * float(output.detach().numpy().max())


def test_a_loss_that_needs_data_gets_a_guess_with_its_cause(caplog):
    with caplog.at_level(logging.DEBUG, workload.__name__):
        (warning,) = plan_of(plain(), Own(needs_data), rows(4)).warnings
    assert "RuntimeError at test_live.py:" in warning
    assert ".numpy()" in warning
    assert "rough guess" in warning
    assert "in needs_data" in caplog.text


def test_so_does_a_model_that_cannot_be_copied_and_an_optimizer_that_needs_a_closure():
    model = plain()
    model.lock = threading.Lock()
    plan = plan_of(model, Own(squares), rows(4), lambda small: torch.optim.LBFGS(small.parameters()))
    assert plan.fits
    assert "closure" in plan.warnings[0]
    assert "lock" in plan.warnings[1]


def test_a_guess_refuses_only_what_the_state_alone_rules_out():
    model = plain(2**15)
    state = 4 * sum(weight.nbytes for weight in model.parameters())
    plan = plan_of(model, Own(needs_data), rows(4), memory_limit=2 * state)
    assert plan.fits
    assert "may not suffice" in plan.warnings[0]
    assert plan.layout.micro_batch_tokens == 1
    assert not plan_of(model, Own(needs_data), rows(4), memory_limit=state * 9 // 10).fits


def test_a_margin_refuses_nothing_and_traced_activations_do():
    def planned(limit):
        return plan_of(plain(), Own(squares, whole), [{"x": torch.randn(10_000, 8)}], memory_limit=limit)

    refused = planned(MIB)
    assert not refused.fits
    allowed = planned(refused.memory.tensors)
    assert allowed.fits
    assert "may not suffice" in allowed.warnings[0]


def test_the_remedies_are_those_of_a_script(monkeypatch):
    monkeypatch.setattr("abreast.planner.memory.process_bytes", lambda kind: 0)  # it would dwarf these models

    def verdict(model, objective, examples, short):
        leanest = plan_of(model, objective, examples, memory_limit=MIB).memory.tensors
        verdict = plan_of(model, objective, examples, memory_limit=leanest - short).verdict()
        assert "--" not in verdict
        assert 'memory_limit="' in verdict
        assert "context_parallel" not in verdict
        return verdict

    model = live.llama(max_position_embeddings=1024)
    assert "examples cut to 512 tokens" in verdict(model, live.built_in(model), live.texts(1024), 1000)
    model = live.llama(hidden_size=256, intermediate_size=1024)
    assert "adapter: peft's get_peft_model" in verdict(model, live.built_in(model), live.texts(8), MIB)
    batches = [{"x": torch.randn(1000, 8)}]
    assert "lower per_device_train_batch_size" in verdict(plain(), Own(squares, whole), batches, 1000)


def test_a_4_bit_model_and_an_8_bit_optimizer(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    folder = tiny.save_model(tmp_path, "llama", "causal-lm", hidden_size=128, intermediate_size=256)
    quantized = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True), device_map="cpu"
    )
    model = peft.get_peft_model(quantized, peft.LoraConfig(r=64, target_modules=["up_proj"]))
    plan = plan_of(
        model,
        live.built_in(model),
        live.texts(9),
        lambda small: bitsandbytes.optim.AdamW8bit(small.parameters()),
    )
    packed = sum(weight.nbytes for weight in model.parameters())
    assert not plan.warnings
    assert packed < plan.memory.weights < 1.1 * packed
    assert plan.memory.optimizer == pytest.approx(plan.memory.gradients / 2, rel=0.02)


def test_no_examples_are_refused():
    with pytest.raises(UsageError, match="nothing to train"):
        plan_of(plain(), Own(squares), [], batch_size=4)


def plans_of_a_rank():
    ranks = join_ranks()
    model = nn.Sequential(nn.Linear(8, 512), *(nn.Linear(512, 512) for _ in range(12)))
    size = sum(weight.nbytes for weight in model.parameters())
    roomy = plan_of(model, Own(squares), rows(6), memory_limit=8192 * MIB)
    limit = roomy.memory.total - size // 2 if ranks.rank == 2 else 8192 * MIB
    tight = plan_of(model, Own(squares), rows(6), memory_limit=limit)
    with pytest.raises(UsageError, match="Adafactor"):
        plan_of(model, Own(squares), rows(6), strategy="fsdp", optim="adafactor")
    asked = [{}, {"strategy": "zero1"}, {"strategy": "fsdp"}, {"memory_limit": size}]
    frozen = model.requires_grad_(False)
    layouts = [plan_inference_for_model(frozen, live.settings_of(**each), ranks) for each in asked]
    assert [layout.strategy for layout in layouts] == ["ddp", "ddp", "fsdp", "fsdp"]
    return roomy, tight


@pytest.mark.slow
def test_all_ranks_get_the_plan_for_the_one_with_least_room(tmp_path):
    (roomy, tight), *others = on_ranks(3, tmp_path, plans_of_a_rank)
    assert others == [(roomy, tight)] * 2
    assert roomy.layout.strategy == "ddp" != tight.layout.strategy
    assert tight.fits

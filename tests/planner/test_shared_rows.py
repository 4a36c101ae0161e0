"""When the plan has devices share rows, and what it refuses."""

import pytest
import torch
from support import tiny
from support.running import job_for

import abreast
from abreast.fast_paths.choose import expected_fast_paths
from abreast.fast_paths.context_parallel import ContextParallel
from abreast.fast_paths.trial import Mismatch, Trial
from abreast.models.loading import build_model
from abreast.parallel.context import RowShare
from abreast.planner.workload import setup_for

CPU = torch.device("cpu")
# Llama-2-7B with two of its layers, since each takes the dry run as long.
WIDE = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "head_dim": 128}
WIDE |= {"num_key_value_heads": 32, "max_position_embeddings": 4096}


def saved_config(folder, model_type="llama", **changes):
    tiny.config(model_type, **changes).save_pretrained(folder)
    return {"model": folder, "task": "causal-lm", "hardware": "4xA100-80GB"}


@pytest.mark.slow
def test_rows_are_shared_only_when_an_example_does_not_fit(tmp_path):
    options = saved_config(tmp_path, **WIDE) | {"activation_checkpointing": True, "strategy": "fsdp"}
    short, long = (abreast.plan(**options, max_length=tokens) for tokens in (4096, 2**19))
    held = abreast.plan(**options, max_length=2**19, context_parallel=1)

    assert (short["fits"], short["context_parallel"], short["warnings"]) == (True, 1, [])
    assert (long["fits"], long["strategy"], long["context_parallel"]) == (True, "fsdp", 2)
    assert "whole examples of 524,288 tokens" in long["reasons"]["context_parallel"]
    assert "made for 4,096 positions" in long["warnings"][0]
    assert 0.5 < long["memory_bytes"]["activations"] / held["memory_bytes"]["activations"] < 0.6
    assert not held["fits"]
    assert "which would use strategy fsdp, context_parallel" in held["suggestions"][0]


@pytest.mark.slow
def test_a_window_needs_no_mask_on_a_gpu(tmp_path):
    options = saved_config(tmp_path, "mistral", sliding_window=4096) | {"strategy": "ddp"}
    assert abreast.plan(**options, max_length=2**18)["fits"]


def own_loss(model, batch):
    return model(**batch).loss, 1


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        (
            "llama",
            {"context_parallel": 3},
            "does not divide the number of devices, which is 4. Give 1 or 2 or 4",
        ),
        ("llama", {"strategy": "ddp"}, "needs strategy fsdp, not ddp"),
        ("llama", {"optim": "adafactor"}, "needs strategy fsdp, and Adafactor"),
        ("llama", {"context_parallel": 4}, "needs an attention head, and the model has 2"),
        ("llama", {"attn_implementation": "eager"}, r"unpadded, which is off \(.*eager"),
        ("llama", {"task": "dpo"}, "for the task causal-lm, not dpo"),
        ("lfm2", {}, "conv layers mix tokens outside"),
        ("roberta", {}, "counts a token's position"),
    ],
)
def test_refusals(tmp_path, model_type, options, message):
    with pytest.raises(abreast.UsageError, match=f"context_parallel . cannot be used: .*{message}"):
        abreast.plan(**saved_config(tmp_path, model_type) | {"context_parallel": 2} | options)


def test_a_loss_of_ones_own_is_refused(tmp_path):
    model, rows = tiny.save_model(tmp_path / "model", "llama", "causal-lm"), tiny.id_rows("causal-lm")
    options = {"devices": 2, "use_cpu": True, "context_parallel": 2, "output_dir": tmp_path / "out"}
    with pytest.raises(abreast.UsageError, match="your own model, task or loss expects whole examples"):
        abreast.train(model=model, train_file=rows, compute_loss=own_loss, **options)


def test_the_trial_finds_a_layer_that_reads_other_tokens(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "llama", "causal-lm")
    job = job_for(model=folder, train_file=tiny.id_rows("causal-lm"), precision="fp32")
    model = build_model(job.model_spec, "fp32", CPU)
    setup = setup_for(model, job.task, job.plan.hardware.kind, "fp32", job.plan.layout)
    path = ContextParallel(RowShare(0, 2))
    paths = expected_fast_paths(setup)

    assert path.verify(Trial(setup, CPU), paths) is path
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, states: states + states.roll(1, 1))
    with pytest.raises(Mismatch, match="inputs to attention"):
        path.verify(Trial(setup, CPU), paths)

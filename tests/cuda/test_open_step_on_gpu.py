"""A step in parts and weights that change in mid-run, under fp16's scale and CUDA graphs."""

import copy
import math

import pytest
import torch
from support import tiny
from support.running import attempt_for, job_for
from torch import nn

import abreast
from abreast.training.worker import TrainingRun


def engine_with_head(model, head, precision):
    def loss(model, gains):
        with torch.autocast("cuda", enabled=False):
            own = head(torch.ones_like(gains[:, :1])) * gains[:, 1:]
        return (model(torch.ones_like(gains[:, :1])).float() * gains[:, :1] + own).sum(), len(gains)

    return abreast.Engine(
        model,
        optimizer=lambda parameters: torch.optim.AdamW([*parameters, *head.parameters()], 0.1, fused=True),
        loss=loss,
        collate=torch.tensor,
        batch_size=1,
        shuffle=False,
        max_grad_norm=0.25,
        precision=precision,
    )


def test_fp16_shows_unscaled_gradients_and_skips_an_overflow_outside_the_model():
    model, head, seen = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False), []
    engine = engine_with_head(model, head, "fp16")
    calm, overflowing = engine.steps([(0.5, 0.5), (0.5, 1e36)])
    engine.begin_step(calm)
    engine.backward()
    result = engine.finish_step(lambda: seen.extend(each.weight.grad.item() for each in (model, head)))
    assert [result.grad_norm, *seen] == pytest.approx([0.5, 0.25, 0.5], rel=1e-3)

    before = model.weight.item(), head.weight.item()
    assert not math.isfinite(engine.train_step(overflowing).grad_norm)
    assert (model.weight.item(), head.weight.item()) == before


def test_an_open_step_does_not_wait(counted):
    engine = engine_with_head(nn.Linear(1, 1), nn.Linear(1, 1), "fp16")
    first, second = engine.steps([(0.5, 0.5)] * 2)
    assert engine.train_step(first).grad_norm
    with counted() as counts:
        engine.begin_step(second)
        engine.backward()
        engine.finish_step(lambda: None, lambda: None)
    assert not counts.wait_places


def test_cuda_graphs_follow_a_layer_that_is_frozen_and_thawed(tmp_path):
    def trained(graphs):
        options = {
            "task": "causal-lm",
            "batch_size": 8,
            "precision": "fp32",
            "optim": "sgd",
            "learning_rate": 0.1,
        }
        job = job_for(**options, **files, cuda_graphs=graphs, output_dir=tmp_path / str(graphs))
        loop, weights = TrainingRun(attempt_for(job), lambda _: None), []
        for epoch in range(3):
            loop.model.model.layers[0].requires_grad_(epoch != 1)
            loop.model.zero_grad()
            loop.engine.train_step(next(loop.engine.steps(loop.examples["train"], epoch)))
            weights.append(loop.engine.state_dict())
        assert (loop.engine.fast_paths["cuda_graphs"] is True) == graphs
        return weights

    files = {
        "model": tiny.save_model(tmp_path / "model", "llama", "causal-lm"),
        "train_file": tiny.write_jsonl(tmp_path / "train.jsonl", tiny.id_rows("causal-lm", 8)),
    }
    replayed, name = trained(True), "model.layers.0.mlp.up_proj.weight"
    torch.testing.assert_close(replayed, trained(False), atol=1e-5, rtol=0)
    assert [replayed[0][name].equal(each[name]) for each in replayed[1:]] == [True, False]


@pytest.mark.parametrize("gather", [True, False])
def test_closing_fsdp_gives_back_4_bit_layers_on_the_host(gather):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    quantized = bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.float32, quant_type="nf4")
    model, rows = nn.Sequential(nn.Linear(64, 64), quantized.requires_grad_(False)).cuda(), torch.randn(4, 64)
    expected, initial = quantized(rows.cuda()), copy.deepcopy(model[0]).cpu()
    engine = abreast.Engine(
        model,
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1),
        loss=lambda model, batch: (model(batch).square().sum(), len(batch)),
        collate=torch.stack,
        strategy="fsdp",
        keep_initial_weights=not gather,
    )
    engine.train_step(next(engine.steps(list(rows))))
    engine.close(gather=gather)
    assert model[1] is quantized
    assert {weight.device.type for weight in model.parameters()} == {"cpu"}
    assert model[0].weight.equal(initial.weight) != gather
    assert model.cuda()[1](rows.cuda()).equal(expected)

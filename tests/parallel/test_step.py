"""The step on a model that is not from transformers."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.running import on_ranks
from torch import nn

from abreast import Engine, JobError
from abreast.engine.execution_config import ExecutionConfig
from abreast.fast_paths.base import FastPaths
from abreast.parallel.layout import Layout

pytestmark = pytest.mark.slow


def observe():
    def build(precision="fp32", gain=1.0, micro_batch_tokens=100, strategy="ddp"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

        class Given(Engine):  # so that fp16 runs on a CPU too
            def _choose_execution(self, model, trains):
                return ExecutionConfig(precision, Layout(strategy, micro_batch_tokens), FastPaths())

        return model, Given(
            model,
            optimizer=lambda parameters: torch.optim.AdamW(parameters, 1e-2, fused=True),
            loss=lambda model, rows: (
                gain * (model(rows).float()[:, 0] - rows.sum(1)).square().sum(),
                len(rows),
            ),
            collate=torch.stack,
            batch_size=8,
        )

    def run(engine, epochs=1):
        return [engine.train_step(step) for epoch in range(epochs) for step in engine.steps(rows, epoch)]

    rows = list(torch.randn(32, 4, generator=torch.Generator().manual_seed(0)))
    seen = {}
    for precision in ("fp32", "bf16", "fp16"):
        _, engine = build(precision)
        seen[precision] = [(result.loss, result.grad_norm) for result in run(engine, 8)]

    _, engine = build("fp16", strategy="zero1")
    seen["fp16 under zero1"] = [(result.loss, result.grad_norm) for result in run(engine, 8)]

    _, engine = build()
    steps = [step for epoch in range(8) for step in engine.steps(rows, epoch)]
    taken = [
        engine.train_step(step)
        for step, (_, norm) in zip(steps, seen["fp16"], strict=True)
        if math.isfinite(norm)
    ]
    seen["fp32 without the skipped steps"] = [(result.loss, result.grad_norm) for result in taken]

    model, engine = build(micro_batch_tokens=1)
    addresses = [weight.grad.data_ptr() for weight in model.parameters()]
    storages = {weight.grad.untyped_storage().data_ptr() for weight in model.parameters()}
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        run(engine)
    seen["exchanged"] = sum(
        call.args[0].numel() for call in all_reduce.call_args_list if call.args[0].dtype == torch.float32
    )
    seen["gradients stay"] = len(storages) == 1 and addresses == [
        w.grad.data_ptr() for w in model.parameters()
    ]

    model, engine = build(gain=float("inf"))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(JobError) as raised:
        run(engine)
    seen["error"] = str(raised.value)
    seen["unchanged"] = all(torch.equal(before[name], weight) for name, weight in model.state_dict().items())
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    first, second = on_ranks(2, tmp_path_factory.mktemp("logs"), observe)
    assert repr(first) == repr(second)
    return first


def test_bf16_follows_fp32(seen):
    assert seen["bf16"] != seen["fp32"]
    assert seen["bf16"][-1] == pytest.approx(seen["fp32"][-1], rel=0.05)


def test_fp16_skips_steps_until_its_scale_fits_and_then_follows_fp32(seen):
    taken = [figures for figures in seen["fp16"] if math.isfinite(figures[1])]
    assert 24 < len(taken) < 32
    torch.testing.assert_close(taken, seen["fp32 without the skipped steps"], rtol=0.01, atol=0)


def test_zero1_skips_the_same_steps(seen):
    ours, theirs = (torch.tensor(seen[name]).nan_to_num(-1, -1) for name in ("fp16 under zero1", "fp16"))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)


def test_gradients_are_exchanged_once_a_step_however_many_micro_batches(seen):
    assert seen["exchanged"] == 4 * (4 * 8 + 8 + 8 + 1)


def test_gradients_live_in_the_buckets_from_the_first_step(seen):
    assert seen["gradients stay"]


def test_a_non_finite_loss_stops_the_run_and_changes_no_weight(seen):
    assert "loss is non-finite (NaN or infinite) at step 1" in seen["error"]
    assert seen["unchanged"]

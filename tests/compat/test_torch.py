"""Each test holds on every supported torch. `make test-oldest` and `make test-newest` run the two ends."""

import contextlib
import copy
import io
import logging
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.running import on_ranks
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.torch_version import TorchVersion
from torch.utils.checkpoint import checkpoint

from abreast import Engine
from abreast.cluster.ranks import join_ranks
from abreast.compat import torch as compat
from abreast.launcher.workers.pickling import _CallPickler
from abreast.parallel.ddp import Anchor

pytestmark = pytest.mark.slow

RANKS = 3


class Experts(nn.Module):
    """A row goes through the expert that its first number names. No row names the last."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleDict({str(number): nn.Linear(4, 4) for number in range(RANKS + 1)})

    def forward(self, states, choice):
        return self.experts[choice](states).tanh()


class Routed(nn.Module):
    """Has unused parameters both in its blocks and outside them."""

    def __init__(self):
        super().__init__()
        self.first, self.blocks = Experts(), nn.ModuleList([Experts(), Experts()])

    def forward(self, row):
        states, choice = row, str(int(row[0]))
        for layer in (self.first, *self.blocks):
            states = layer(states, choice)
        return states.square().sum()


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, weight_decay=0.1)


def distance_from_plain_loop(torchs_own_switch):
    """Of a sharded model whose ranks each use other parameters."""
    from torch.distributed.fsdp import FSDPModule

    torch.manual_seed(0)
    model, rows = Routed(), torch.randn(RANKS, 4)
    rows[:, 0] = torch.arange(RANKS)
    plain = copy.deepcopy(model)
    with pytest.MonkeyPatch.context() as patch:
        if not torchs_own_switch:
            patch.delattr(FSDPModule, "set_reduce_scatter_unused_params", raising=False)
        engine = Engine(
            model,
            optimizer=sgd,
            loss=lambda model, rows: (sum(map(model, rows)), len(rows)),
            collate=torch.stack,
            batch_size=RANKS,
            precision="fp32",
            max_grad_norm=0,
            strategy="fsdp",
            micro_batch_tokens=1,
        )
    optimizer = sgd(plain.parameters())
    for epoch in range(3):
        for step in engine.steps(list(rows), epoch):
            engine.train_step(step)
        (sum(map(plain, rows)) / RANKS).backward()
        optimizer.step()
        optimizer.zero_grad()
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    return max((ours.full_tensor().cpu() - theirs).abs().max().item() for ours, theirs in pairs)


def buffer_before_and_after_a_pass():
    ranks = join_ranks()
    rank, device = ranks.rank, ranks.device
    model = nn.Linear(2, 2, device=device)
    model.register_buffer("mark", torch.tensor(rank + 10.0, device=device))
    ddp = compat.ddp_without_broadcasts(model)
    before = model.mark.item()
    model.mark.fill_(rank)
    ddp(torch.ones(2, device=device)).sum().backward()
    return before, model.mark.item()


def observe():
    return {
        "buffer": buffer_before_and_after_a_pass(),
        "distance": {own: distance_from_plain_loop(own) for own in (True, False)},
    }


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return on_ranks(RANKS, tmp_path_factory.mktemp("logs"), observe)


def test_ddp_leaves_each_rank_its_buffers(seen):
    assert [each["buffer"] for each in seen] == [(10 + rank, rank) for rank in range(RANKS)]


@pytest.mark.parametrize("torchs_own_switch", [True, False])
def test_fsdp_equals_the_plain_loop_when_ranks_use_different_parameters(seen, torchs_own_switch):
    assert seen[0]["distance"][torchs_own_switch] < 1e-6


@pytest.mark.parametrize(
    ("version", "addmm_mixes_types"),
    [("2.9.1+cu128", False), ("2.10.0a0+abc", False), ("2.10.0+cu128", True)],
)
def test_a_bf16_product_is_added_to_an_fp32_total(monkeypatch, version, addmm_mixes_types):
    """A CPU has no kernels with out_dtype, so these stand in for CUDA's, with that version's check."""

    def mm(left, right, *, out_dtype):
        return left.to(out_dtype) @ right.to(out_dtype)

    def addmm(total, left, right, *, out_dtype, out):
        assert addmm_mixes_types, "self and mat2 must have the same dtype"
        out.copy_(total + mm(left, right, out_dtype=out_dtype))

    torch.manual_seed(0)
    total, left, right = torch.randn(7, 4), torch.randn(7, 5).bfloat16(), torch.randn(5, 4).bfloat16()
    expected = total + left.float() @ right.float()
    monkeypatch.setattr(compat, "_PRODUCT_ELEMENTS", 12)
    with mock.patch.multiple(torch, mm=mm, addmm=addmm, __version__=TorchVersion(version)):
        compat.cuda_addmm_mixed(total, left, right)
    torch.testing.assert_close(total, expected)


def test_a_mode_sees_what_the_backward_pass_recomputes():
    class Calls(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **(kwargs or {}))

    calls, angle = [], torch.zeros((), requires_grad=True)
    with Calls():
        compat.backward_under_modes(checkpoint(torch.sin, angle, use_reentrant=False))
    assert calls.count(torch.sin) == 2
    assert angle.grad == 1


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="compares with what Linux says")
def test_the_cpus_bf16_is_what_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert compat.cpu_has_bf16() == bool(flags & {"avx512_bf16", "amx_bf16"})


def test_a_dispatch_mode_can_tell_reads_and_writes_of_data():
    class Ops(compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ops.append(func)
            return func(*args, **(kwargs or {}))

    ops, number = [], torch.ones(())
    with Ops():
        number.neg().neg_().item()
    assert [compat.mutates_arguments(op) for op in ops] == [False, True, False]
    assert ops[-1] is compat.ITEM_OP


@pytest.mark.parametrize("quiet", [True, False])
def test_fake_tensors_raise_without_logging_when_quiet(quiet):
    with (
        mock.patch.object(logging.Logger, "callHandlers") as logged,
        compat.quiet_fake_tensors() if quiet else contextlib.nullcontext(),
        compat.FakeTensorMode(),
        pytest.raises(RuntimeError),
    ):
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert logged.called != quiet


def test_a_module_with_weight_norm_can_be_sent_to_a_worker():
    layer, stream = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 2)), io.BytesIO()
    _CallPickler(stream).dump(layer)
    copied = pickle.loads(stream.getvalue())
    assert copied(torch.ones(3)).equal(layer(torch.ones(3)))
    assert copied.state_dict().keys() == layer.state_dict().keys()


def test_an_action_follows_each_accumulation_even_of_no_gradient():
    weight, seen = torch.ones(1, requires_grad=True), []
    with compat.after_accumulation(weight, lambda: seen.append(weight.grad and weight.grad.item())):
        Anchor.apply(torch.zeros(()), weight).backward()
        (3 * weight).backward()
    (3 * weight).backward()
    assert seen == [None, 3]

"""How long ranks wait for each other, and where."""

import itertools
import os
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.campaign import KnownRun
from support.running import on_ranks
from torch import nn

import abreast
from abreast.cli import main
from abreast.cluster import ranks as ranks_module
from abreast.cluster.devices import DeviceKind
from abreast.cluster.ranks import Ranks, join_ranks
from abreast.cluster.timeouts import set_ddp_timeout
from abreast.engine import state as engine_state

pytestmark = pytest.mark.slow

SCRIPT = """
import datetime
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (2, 1))
own = dist.new_group(timeout=datetime.timedelta(seconds=99))
groups = [dist.group.WORLD, dist.new_group(), *mesh.get_all_groups(), own]
print([group._get_backend(torch.device("cpu")).options._timeout.seconds for group in groups])
print("nccl", dist.distributed_c10d._get_default_timeout("nccl").seconds)
"""


def seconds_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu")).options._timeout.total_seconds()


@pytest.mark.parametrize("stuck_in", ["set-up", "exchange"])
def test_a_first_exchange_that_never_ends_is_reported(stuck_in, monkeypatch):
    """NCCL's set-up blocks the call itself. The exchange blocks only whoever reads its result."""
    release = threading.Event()
    monkeypatch.setattr(ranks_module, "_LONGEST_FIRST_EXCHANGE_SECONDS", 0.05)
    monkeypatch.setattr(dist, "barrier", lambda group: None)
    monkeypatch.setattr(dist, "all_reduce", lambda total: stuck_in == "set-up" and release.wait(60))
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: SimpleNamespace(item=lambda: release.wait(60)))
    with pytest.raises(abreast.JobError, match="abreast doctor"):
        Ranks(0, 2, 0, 2, torch.device("cpu"), None, DeviceKind.local(False)).require_exchange()
    release.set()


def test_ddp_timeout_reaches_a_scripts_own_groups(tmp_path, capfd):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    flags = ["--use_cpu", "--devices", "2", "--ddp_timeout", "4321", "--output_dir", str(tmp_path)]
    assert main(["run", *flags, str(script)]) == 0
    assert capfd.readouterr().out.splitlines()[-2:] == ["[4321, 4321, 4321, 4321, 99]", "nccl 4321"]


def test_ddp_timeout_reaches_a_launched_function():
    assert abreast.launch(seconds_of, use_cpu=True, ddp_timeout=4321) == [4321]


def test_ddp_timeout_reaches_every_group_of_train_and_may_change_on_resuming(tmp_path):
    expected = tmp_path / "seconds"  # a loss that held another number would be another run's

    def loss(model, batch):
        seconds = {seconds_of(group) for group in dist.distributed_c10d._world.pg_map}
        assert seconds == {int(expected.read_text()), 24 * 3600}  # the second is the hosts'
        return model(**batch).loss, 1

    options = KnownRun(tmp_path, steps=1).options | {"output_dir": tmp_path / "out", "use_cpu": True}
    options |= {"devices": 2, "strategy": "fsdp"}
    expected.write_text("4321")
    abreast.train(**options, ddp_timeout=4321, compute_loss=loss)
    expected.write_text("1234")
    summary = abreast.train(**options | {"max_steps": 2}, ddp_timeout=1234, compute_loss=loss)
    assert summary["resumed_from_step"] == 1


def engine_for(strategy, **options):
    return abreast.Engine(
        nn.Linear(2, 2),
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1),
        loss=lambda model, batch: (model(batch).sum(), len(batch)),
        collate=torch.stack,
        strategy=strategy,
        **options,
    )


def order_of_events(folder):
    """The slow steps, the hosts' barriers and the collectives on the devices, as they come."""
    events, local = [], DeviceKind.local
    DeviceKind.local = lambda use_gpu: replace(local(use_gpu), has_bf16=os.environ["RANK"] == "0")

    def noted(owner, name, event):
        function = getattr(owner, name)

        def call(*arguments, **keywords):
            events.append(event)
            return function(*arguments, **keywords)

        setattr(owner, name, call)

    from abreast.engine import step
    from abreast.parallel import ddp, fsdp

    noted(Ranks, "barrier", "barrier")
    noted(nn.Linear, "to", "slow")
    noted(engine_state, "read_tensors", "slow")
    noted(fsdp.FSDPStrategy, "fill", "slow")
    noted(ddp.DDPStrategy, "_broadcast", "collective")
    noted(fsdp, "distribute_tensor", "collective")
    noted(step.StepRunner, "backward", "collective")
    for strategy in ("ddp", "fsdp"):
        engine = engine_for(strategy, ddp_timeout=4321)
        steps = engine.steps([torch.ones(2)] * 64)
        events.append("slow")  # whatever the user's code prepares
        engine.train_step(next(steps))
        engine.save_checkpoint(folder / strategy)
        engine.load_checkpoint(folder / strategy)
        engine.train_step(next(steps))
    first = seconds_of()
    set_ddp_timeout(1e30)
    return events, first, seconds_of(), join_ranks().kind.has_bf16


def test_ranks_meet_on_the_host_after_slow_work_and_agree_on_their_kind(tmp_path):
    for events, first, longest, has_bf16 in on_ranks(2, tmp_path, order_of_events, tmp_path):
        assert events.count("slow") >= 7
        after_slow = {after for before, after in itertools.pairwise(events) if before == "slow"}
        assert after_slow == {"barrier"}
        assert (first, longest, has_bf16) == (4321, 1e9, False)

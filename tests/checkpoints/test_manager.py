"""Finding, saving and rotating checkpoints, as all front ends do it."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from abreast.checkpoints.finding import ENGINE, TRAIN, TRAINER, newest_checkpoint
from abreast.checkpoints.manager import CheckpointManager
from abreast.checkpoints.store import CheckpointStore
from abreast.cluster.devices import DeviceKind
from abreast.cluster.ranks import Ranks
from abreast.errors import UsageError


@pytest.fixture
def run(tmp_path):
    """Returns a function that saves steps in the background, as a new run, and returns what each deleted."""

    def save(steps, limit=None, left_over=(), **options):
        deletions = []
        states = (
            ({"a": torch.ones(1)}, {"progress": {"steps": step, "finished_epochs": 0}}) for step in steps
        )
        alone = Ranks(0, 1, 0, 1, torch.device("cpu"), None, DeviceKind.local(False))
        state, store = SimpleNamespace(collect=states.__next__), CheckpointStore(tmp_path)
        manager = CheckpointManager(state, alone, store, limit, lambda _, deleted: deletions.append(deleted))
        manager.claim(max(left_over, default=-1), left_over)
        for _ in steps:
            manager.save({"trainer": {}}, in_background=True, **options)
        manager.close()
        return deletions

    with ExitStack() as stack:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        yield save


def test_a_background_save_deletes_other_runs_checkpoints_first_and_says_which(run):
    assert run([7, 8, 9]) == [[], [], []]
    assert run([1, 2, 3, 4], limit=3, left_over=[9, 7, 8], best=1) == [[9], [7], [8], [2]]


def test_timed_checkpoints_outlast_the_higher_steps_of_another_run(run, tmp_path):
    run([2, 8, 9])
    assert run([1, 2, 3], left_over=[2, 8, 9], routine=False) == [[], [], [1]]
    assert CheckpointStore(tmp_path).steps() == [9, 8, 3, 2]


def test_damaged_checkpoints_are_passed_over_and_those_of_others_refused(run, tmp_path, caplog):
    run([1, 2, 3])
    store = CheckpointStore(tmp_path)
    caplog.clear()  # of what torch logs as it saves
    (store.folder(3) / "manifest.json").write_text("{")
    next(store.folder(2).glob("shard-*")).write_bytes(b"")
    assert newest_checkpoint(store, TRAINER).step == 1
    assert [
        f"step-{step} is damaged" in text for step, text in zip((3, 2), caplog.messages, strict=True)
    ] == [True] * 2
    for front_end in (TRAIN, ENGINE):
        with pytest.raises(UsageError, match=f"belongs to abreast's Trainer, not to {front_end}"):
            newest_checkpoint(store, front_end)
    store.folder(1).rename(store.folder(5))
    with pytest.raises(UsageError, match="step-5 holds step 1"):
        newest_checkpoint(store, TRAINER)

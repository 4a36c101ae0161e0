"""A save's cost does not grow with what the run has logged, and a resume gets all of that back."""

import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.notices import with_notices

from abreast.checkpoints import history
from abreast.checkpoints.history import HistoryParts, read_history
from abreast.checkpoints.manager import CheckpointManager
from abreast.checkpoints.store import CheckpointStore, SingleCheckpoint
from abreast.cluster.devices import DeviceKind
from abreast.cluster.ranks import Ranks
from abreast.training.run_folder import RunFolder

ENTRIES = [{"step": step, "loss": 1 / step} for step in range(1, 20_004)]


def test_a_save_writes_a_bounded_part_of_the_history(monkeypatch):
    monkeypatch.setattr(history, "MOST_ENTRIES", 64)
    parts, written = HistoryParts(), set()
    for count in range(1, 1000, 3):
        current = parts.update(ENTRIES[:count])
        assert [0, *(part.end for part in current)] == [*(part.start for part in current), count]
        assert sum(part.end - part.start for part in current if part not in written) <= 64
        assert len(current) <= count // 32 + 6
        written.update(current)


def test_a_history_that_a_callback_has_cleared_starts_again():
    parts = HistoryParts()
    parts.update(ENTRIES[:4])
    assert parts.update(ENTRIES[4:9]) == HistoryParts().update(ENTRIES[4:9])
    assert parts.update([]) == []


@pytest.fixture
def store(tmp_path):
    """Holds the steps 20,002 and 20,003, each with a line for every step."""
    store = CheckpointStore(tmp_path / "checkpoints")
    with ExitStack() as stack:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        alone = Ranks(0, 1, 0, 1, torch.device("cpu"), None, DeviceKind.local(False))
        steps = (20_001, 20_002, 20_003)
        states = (({"a": torch.ones(1)}, {"progress": {"steps": step}}) for step in steps)
        manager = CheckpointManager(SimpleNamespace(collect=states.__next__), alone, store, limit=2)
        for step in steps:
            manager.save({}, ENTRIES[:step])
    return store


def test_checkpoints_share_their_history_and_each_can_be_copied_alone(store, tmp_path):
    own = [file for file in store.folder(20_003).iterdir() if file.stat().st_nlink == 1]
    assert sum(file.stat().st_size for file in own) < 3000
    copy = SingleCheckpoint(shutil.copytree(store.folder(20_002), tmp_path / "copy"))
    assert with_notices(read_history, copy, 0, tmp_path / "metrics.jsonl") == (ENTRIES[:20_002], [])


def test_a_damaged_part_costs_no_checkpoint_and_is_made_again_if_it_can_be(store, tmp_path):
    next(store.folder(20_003).glob("history-0-*")).write_text("[]")
    folder = RunFolder(tmp_path)
    assert store.fetch(20_003)
    entries, [notice] = with_notices(read_history, store, 20_003, folder.metrics)
    assert entries == ENTRIES[8192:]
    assert "lacks 8,192 earlier lines" in notice
    folder.restart_metrics(ENTRIES)
    assert with_notices(read_history, store, 20_003, folder.metrics) == (ENTRIES, [])

import json
import os

import pytest

from abreast.checkpoints.manifest import FORMAT_VERSION, DamagedCheckpointError, Manifest, describe
from abreast.checkpoints.store import CheckpointStore
from abreast.errors import UsageError
from abreast.files import written_whole
from abreast.ownership.model_folder import model_on_request


def shelf_with(folder, routine, for_safety=()):
    store = CheckpointStore(folder)
    for step in [*routine, *for_safety]:
        store.staging_folder(step).mkdir()
        (file := store.staging_folder(step) / "shard-00001-model-00001-of-00001.safetensors").write_bytes(
            b"tensors"
        )
        assert step not in store.steps()
        store.commit(Manifest(step, step in routine, {file.name: describe(file)}, {"loss": 1.5}))
    return store


@pytest.mark.parametrize(
    ("limit", "best", "kept"),
    [
        (None, None, [9, 8, 6, 4, 2]),
        (3, None, [9, 8, 6]),
        (3, 8, [9, 8, 6]),
        (3, 3, [9, 8, 3]),
        (1, 2, [9, 2]),
    ],
)
def test_pruning_keeps_the_newest_and_the_best(tmp_path, limit, best, kept):
    store = shelf_with(tmp_path, routine=[2, 4, 6], for_safety=[3, 7, 8, 9])
    store.prune(limit, best)
    assert store.steps() == kept


def test_pruning_reads_no_manifest_twice(tmp_path, monkeypatch):
    shelf_with(tmp_path, routine=[1, 2, 3, 4])
    store = shelf_with(tmp_path, routine=[5])
    store.prune(None, None)
    monkeypatch.delattr(Manifest, "parse")
    store.prune(4, None)
    assert store.steps() == [5, 4, 3, 2]


def test_no_changed_byte_of_a_manifest_passes_for_other_content(tmp_path):
    sound = shelf_with(tmp_path, [1]).fetch(1)
    text = sound.text().encode()
    for place in range(len(text)):
        changed = text[:place] + bytes([text[place] ^ 1]) + text[place + 1 :]
        is_later_format = b'"format_version": 3,' in changed
        with pytest.raises(UsageError if is_later_format else DamagedCheckpointError):
            Manifest.parse(changed, "here")


def test_a_later_format_is_not_taken_for_damage():
    with pytest.raises(UsageError, match="later abreast"):
        Manifest.parse(json.dumps({"format_version": FORMAT_VERSION + 1}).encode(), "here")


def test_a_failed_write_leaves_the_earlier_model(tmp_path):
    (tmp_path / "config.json").write_text("earlier")

    def fail_midway():
        with model_on_request(tmp_path) as stage:
            (stage / "config.json").write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_midway()
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"config.json": "earlier"}


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_weights_follow_the_umask(tmp_path, umask, mode):
    def write_privately(file):  # as safetensors does
        os.close(os.open(tmp_path / "temporary", os.O_CREAT, 0o600))
        (tmp_path / "temporary").replace(file)

    before = os.umask(umask)
    try:
        with model_on_request(tmp_path) as stage:
            (stage / "merged").mkdir()
            write_privately(stage / "merged/model.safetensors")
        with written_whole(tmp_path / "model.safetensors") as partial:
            write_privately(partial)
    finally:
        os.umask(before)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.rglob("*.safetensors")] == [mode, mode]

"""Writes and reads checkpoints with torch's Distributed Checkpoint, as safetensors and JSON only."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from abreast.checkpoints.disks import NodeDisks
from abreast.checkpoints.history import Entry, HistoryParts, Part
from abreast.checkpoints.manifest import TENSOR_FILES, DamagedCheckpointError, Manifest, describe
from abreast.checkpoints.store import CheckpointStore
from abreast.cluster.ranks import Ranks, new_cpu_group
from abreast.files import explained_writes

Tensors = dict[str, torch.Tensor]

FILE_BYTES = 64 * 2**20
"""The target size of a tensor file. It is small because the writer holds each file in memory."""


def read_tensors(folder: Path, tensors: Tensors) -> None:
    """Load `tensors` in place, whether full or sharded, and however they were sharded when saved."""
    from torch.distributed import checkpoint

    # The reader takes every safetensors file of a folder, and the user may have put others in this one.
    with tempfile.TemporaryDirectory(prefix="abreast-") as own:
        for file in folder.glob(TENSOR_FILES):
            Path(own, file.name).symlink_to(file.absolute())
        checkpoint.load(tensors, storage_reader=checkpoint.HuggingFaceStorageReader(own), no_dist=True)


class CheckpointIO:
    """Saves and fetches checkpoints. Its methods are collective: every rank must make the same calls."""

    def __init__(
        self,
        ranks: Ranks,
        store: CheckpointStore,
        limit: int | None,
        on_saved: Callable[[Manifest], None] = lambda manifest: None,
    ) -> None:
        self._ranks, self._store, self._limit, self._on_saved = ranks, store, limit, on_saved
        self._disks = NodeDisks(ranks, store.root)
        # The background thread has a group of its own, since a group serves one thread at a time.
        self._writers = replace(ranks, cpu_group=new_cpu_group())
        self._background = ThreadPoolExecutor(1, "abreast-checkpoint")
        self._pending: Future[None] | None = None
        self._copies: Tensors = {}
        self._history = HistoryParts()
        self._previous: Manifest | None = None

    def save(
        self,
        step: int,
        tensors: Tensors,
        state: dict[str, Any],
        history: Sequence[Entry],
        *,
        routine: bool,
        best: int | None,
        in_background: bool,
    ) -> None:
        """Save this rank's `tensors` together with rank 0's `state` and `history`."""
        self.wait()
        parts = self._history.update(history) if self._ranks.rank == 0 else []
        manifest = Manifest(step, routine, {}, state, {part.name: part.description for part in parts})
        if not in_background:
            self._write(manifest, tensors, parts, best)
            return
        for name, tensor in tensors.items():
            if name in self._copies:
                _local(self._copies[name]).copy_(_local(tensor))
            else:
                self._copies[name] = tensor.to("cpu", copy=True)
        self._copies = {name: self._copies[name] for name in tensors}
        self._pending = self._background.submit(self._write, manifest, self._copies, parts, best)

    def check(self) -> None:
        """Raise if a save in the background has failed."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self.wait()
        self._copies = {}
        self._background.shutdown()

    def _write(self, manifest: Manifest, tensors: Tensors, parts: list[Part], best: int | None) -> None:
        store, staging_folder = self._store, self._store.staging_folder(manifest.step)
        try:
            with explained_writes(store.root):
                self._write_tensors(staging_folder, tensors)
                mine = sorted(staging_folder.glob(f"shard-{self._ranks.rank + 1:05}-*"))
                described = {file.name: describe(file) for file in mine}
                store.upload_files(manifest.step, mine)
                by_rank = self._writers.gather((described, manifest if self._ranks.rank == 0 else None))
                files = {name: entry for own, _ in by_rank for name, entry in own.items()}
                if self._ranks.rank == 0 if store.is_remote else self._disks.is_leader:
                    self._commit(replace(by_rank[0][1] or manifest, files=files), parts)
                    store.prune(self._limit, best)
                self._writers.gather(None)
        except Exception:
            shutil.rmtree(staging_folder, ignore_errors=True)  # a full disk needs the room for a retry
            raise
        self._on_saved(manifest)

    def _commit(self, manifest: Manifest, parts: list[Part]) -> None:
        store, previous, contents = self._store, self._previous, {part.name: part.content for part in parts}
        for name in manifest.history:
            earlier = previous.step if previous and name in previous.history else None
            store.add_history_part(manifest.step, name, contents.get(name), earlier)
        if not store.is_remote:
            self._disks.copy_to_all_disks(
                store.staging_folder(manifest.step), manifest.files | manifest.history
            )
        store.commit(manifest)
        self._previous = manifest

    def _write_tensors(self, staging_folder: Path, tensors: Tensors) -> None:
        from torch.distributed import checkpoint

        file_numbers: dict[str, int] = {}
        for sizes in self._writers.gather({name: _local(tensor).nbytes for name, tensor in tensors.items()}):
            number, filled = 1, 0
            for name, size in sizes.items():
                if filled and filled + size > FILE_BYTES:
                    number, filled = number + 1, 0
                filled += size
                file_numbers.setdefault(name, number)
        writer = checkpoint.HuggingFaceStorageWriter(str(staging_folder), file_numbers, save_distributed=True)
        writer.per_thread_copy_ahead = 0  # or it would start CUDA on device 0, from every rank's thread
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        try:
            checkpoint.save(contiguous, storage_writer=writer, process_group=self._writers.cpu_group)
        except checkpoint.CheckpointException as failure:  # a BaseException, raised on every rank
            (error, _), *_ = failure.failures.values()
            raise error from None

    def fetch(self, store: CheckpointStore, step: int, *, verified: bool | None = None) -> Path:
        """Put a checkpoint on every node and return its folder. `verified` is an earlier check's result."""
        self.wait()
        ranks = self._ranks
        disks = self._disks if store == self._store else NodeDisks(ranks, store.root)
        manifest, damage = None, "this node has no sound copy"
        if disks.is_leader and verified is not False:
            try:
                manifest = store.manifest(step) if verified else store.fetch(step)
            except DamagedCheckpointError as error:
                damage = str(error)
        findings = ranks.gather((manifest, damage))
        sound = next((found for found, _ in findings if found), None)
        if sound is None:
            raise DamagedCheckpointError(f"The checkpoint {store.where(step)} is damaged: {findings[0][1]}.")
        if disks.is_leader:
            folder = store.folder(step) if manifest else store.staging_folder(step)
            with explained_writes(store.root):
                disks.copy_to_all_disks(folder, sound.files | sound.history)
                if manifest is None:
                    CheckpointStore.commit(store, sound)
        ranks.barrier()
        return store.folder(step)


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor

"""Saves an Engine's state in a checkpoint store and resumes from one, for `train` and for a user's loop."""

from collections.abc import Callable, Sequence
from typing import Any

from abreast.checkpoints.history import Entry
from abreast.checkpoints.io import CheckpointIO
from abreast.checkpoints.manifest import DamagedCheckpointError, Manifest
from abreast.checkpoints.store import CheckpointStore
from abreast.engine.state import EngineState
from abreast.errors import UsageError


class Checkpointer:
    """A manifest's state is the section `engine`, and the sections of the loop that saved it."""

    def __init__(
        self,
        state: EngineState,
        store: CheckpointStore,
        limit: int | None,
        on_saved: Callable[[Manifest], None] = lambda manifest: None,
    ) -> None:
        self._state, self._ranks, self.store = state, state.strategy.ranks, store
        self.io = CheckpointIO(self._ranks, store, limit, on_saved)
        self.is_claimed = False
        """Whether the store is known to hold this run's checkpoints and no others."""

    def save(
        self,
        sections: dict[str, Any],
        history: Sequence[Entry] = (),
        *,
        routine: bool = True,
        best: int | None = None,
        in_background: bool = False,
    ) -> None:
        tensors, engine = self._state.collect()
        step, state = self._state.progress.steps, {"engine": engine, **sections}
        self.io.save(step, tensors, state, history, routine=routine, best=best, in_background=in_background)

    def resume_loop(self, notify: Callable[[str], None]) -> dict[str, Any]:
        """Resume a user's loop from the newest sound checkpoint. Returns the loop's own state, or {}."""
        for step in self._stored_steps():
            try:
                folder = self.io.fetch(self.store, step)
            except DamagedCheckpointError as damage:
                self.store.require_abreast_checkpoint(step)
                notify(f"{damage} It is passed over.")
                continue
            stored, where = self.store.manifest(step).state, self.store.where(step)
            if "loop" not in stored:
                owner = "abreast's Trainer" if "trainer" in stored else "`abreast train`"
                raise UsageError(f"{where} belongs to {owner}, not to an Engine. Choose another folder.")
            engine = _engine_section(stored)
            self._state.require_same_mathematics(engine, where)
            self._state.restore(folder, engine)
            self.claim(after_step=step)
            notify(f"Resuming from step {step:,} ({where}).")
            return stored["loop"]["state"]
        self.claim(after_step=-1)
        return {}

    def require_claimed(self, uri: str) -> None:
        """A loop that has not resumed from this store may use it only if it is empty."""
        if self.is_claimed:
            return
        if self._stored_steps():
            raise UsageError(
                f"{uri} holds the checkpoints of an earlier run. Call engine.load_checkpoint to go on "
                "from them, or choose another folder."
            )
        self.claim(after_step=-1)

    def _stored_steps(self) -> list[int]:
        """Return the steps of which any node has a checkpoint, the newest first."""
        found = self._ranks.gather(self.store.steps() if self._ranks.local_rank == 0 else [])
        return sorted({step for steps in found for step in steps}, reverse=True)

    def claim(self, after_step: int) -> None:
        """Clear what a kill left, and the checkpoints after this step."""
        self._on_each_node(lambda: self.store.clean_up(after_step))
        self.is_claimed = True

    def delete(self, step: int) -> None:
        self._on_each_node(lambda: self.store.delete(step))

    def rotate(self, limit: int | None, best: int | None, left_over: Sequence[int]) -> None:
        """Keep `limit` checkpoints in all. `left_over` are the steps of other runs', the oldest first."""

        def delete() -> None:
            present = self.store.steps()
            others = [step for step in left_over if step in present]
            surplus = max(0, len(present) - limit) if limit else 0
            for step in others[:surplus]:
                self.store.delete(step)
            if surplus >= len(others):
                self.store.prune(limit, best)

        self._on_each_node(delete)

    def _on_each_node(self, work: Callable[[], None]) -> None:
        """The nodes take turns, since they may share their disks."""
        for first in range(0, self._ranks.size, self._ranks.local_size):
            if self._ranks.rank == first:
                work()
            self._ranks.barrier()


def _engine_section(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the section `engine`. The first release kept part of it under `loop`."""
    engine, loop = stored["engine"], stored["loop"]
    if "place" not in loop:
        return engine
    place = {"epoch_size": loop["place"]["examples"], "finished_epochs": loop["place"]["epoch"]}
    moved = {"mathematics": loop["run"], "learning_rates": loop["learning_rates"]}
    return engine | moved | {"progress": engine["progress"] | place}

"""The checkpoints of a user's own loop, which has no launcher to lock their folder or to find one."""

import os
import weakref
from contextlib import ExitStack, nullcontext
from typing import Any, ClassVar

from abreast.checkpoints.finding import ENGINE, newest_checkpoint, newest_of_nodes
from abreast.checkpoints.locks import held_by_each_node
from abreast.checkpoints.manager import CheckpointManager
from abreast.checkpoints.store import CheckpointStore
from abreast.cluster.host import nearest_existing
from abreast.cluster.ranks import Ranks
from abreast.engine.state import EngineState
from abreast.errors import UsageError
from abreast.notices import logger


class Checkpointer(CheckpointManager):
    """A manager that saves only in a store that it has resumed from, or has found empty."""

    def __init__(self, state: EngineState, store: CheckpointStore, limit: int | None) -> None:
        super().__init__(state, state.strategy.ranks, store, limit)
        self._is_claimed = False

    def resume_loop(self) -> dict[str, Any]:
        """Resume from the newest sound checkpoint. Returns the loop's own state, or {}."""
        own, refusal = None, None
        if self._ranks.local_rank == 0:
            try:
                own = newest_checkpoint(self.store, ENGINE)
            except UsageError as error:
                refusal = error
        if refusals := [each for each in self._ranks.gather(refusal) if each]:
            raise refusals[0]
        if start := newest_of_nodes(self.store, own, self._ranks.gather):
            self.restore(start)
            logger.info(f"Resuming from step {start.step:,} ({start.where}).")
        self.claim(after_step=start.step if start else -1)
        self._is_claimed = True
        return start.state["loop"]["state"] if start else {}

    def require_claimed(self, uri: str) -> None:
        """Claim the store if it is empty, and refuse one that the loop has not resumed from."""
        if self._is_claimed:
            return
        if any(self._ranks.gather(self._ranks.local_rank == 0 and self.store.steps())):
            raise UsageError(
                f"{uri} holds the checkpoints of an earlier run. Call engine.load_checkpoint to go on "
                "from them, or choose another folder."
            )
        self.claim(after_step=-1)
        self._is_claimed = True


class StoreLock:
    """It is released with the last reference to it, or as the process exits.

    The engines of a process share it, since a notebook builds the next while the last still exists.
    """

    _by_place: ClassVar[weakref.WeakValueDictionary[str, "StoreLock"]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._held = ExitStack()
        weakref.finalize(self, self._held.close)

    @classmethod
    def of(cls, store: CheckpointStore, ranks: Ranks) -> "StoreLock":
        """Every rank calls this."""
        lock = cls._by_place.setdefault(store.where(0), cls())
        is_read_only = not (store.is_remote or os.access(nearest_existing(store.root), os.W_OK))
        lock._held.enter_context(held_by_each_node(ranks, nullcontext() if is_read_only else store.locked()))
        return lock

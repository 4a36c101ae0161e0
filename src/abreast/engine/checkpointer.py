"""The checkpoints of a user's own loop, which has no launcher to find one for it."""

from typing import Any

from abreast.checkpoints.finding import ENGINE, Notify, newest_checkpoint, newest_of_nodes
from abreast.checkpoints.manager import CheckpointManager
from abreast.checkpoints.store import CheckpointStore
from abreast.engine.state import EngineState
from abreast.errors import UsageError


class Checkpointer(CheckpointManager):
    """A manager that saves only in a store that it has resumed from, or has found empty."""

    def __init__(self, state: EngineState, store: CheckpointStore, limit: int | None) -> None:
        super().__init__(state, state.strategy.ranks, store, limit)
        self._is_claimed = False

    def resume_loop(self, notify: Notify) -> dict[str, Any]:
        """Resume from the newest sound checkpoint. Returns the loop's own state, or {}."""
        own, refusal = None, None
        if self._ranks.local_rank == 0:
            try:
                own = newest_checkpoint(self.store, ENGINE, notify)
            except UsageError as error:
                refusal = error
        if refusals := [each for each in self._ranks.gather(refusal) if each]:
            raise refusals[0]
        if start := newest_of_nodes(self.store, own, self._ranks.gather):
            self.restore(start)
            notify(f"Resuming from step {start.step:,} ({start.where}).")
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

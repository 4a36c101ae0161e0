"""The trials that have passed already for this very setup, in an earlier run or on another rank."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from abreast.cluster.ranks import Ranks
from abreast.data.memo import recall, remember
from abreast.fast_paths.base import FastPath, FastPaths, Setup
from abreast.fast_paths.setup_key import describe_device, setup_key
from abreast.fast_paths.trial import Candidate
from abreast.fingerprint.stock import StockChecksum

_TOPIC = "trials"
Attempt = Callable[[Candidate, FastPaths], Candidate | str]
"""Tries a path after the earlier ones, and returns the verified path or the reason why it failed."""


def is_repeatable(path: Candidate) -> bool:
    """Whether one pass of this path's trial stands for others.

    A path with an option is timed on the run's own batches. One without a task tries only small kernels,
    which each device can afford at each start.
    """
    return path.needs_task and not path.option


class KnownPasses:
    """Only passes are kept. A trial that has failed, perhaps for lack of memory, always runs again."""

    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        self._ranks, self._key = ranks, setup_key(setup, describe_device(ranks.device))
        self._stored: dict[str, dict[str, Any]] = (self._key and recall(_TOPIC, self._key)) or {}
        self._passes = dict(self._stored)
        """For each pass, the fields of its path that the trial has measured."""

    def outcome(self, path: Candidate, earlier: FastPaths, attempt: Attempt) -> Candidate | str:
        """Return what `attempt` does, without calling it if it is known to pass."""
        entry = self._entry(path, earlier)
        if entry is not None and entry in self._passes:
            return dataclasses.replace(path, **self._passes[entry])
        outcome = attempt(path, earlier)
        if entry and not isinstance(outcome, str) and (measured := _measured(path, outcome)) is not None:
            self._passes[entry] = measured
        return outcome

    def share_out(self, expected: Iterable[tuple[Candidate, FastPaths]], attempt: Attempt) -> None:
        """Have the ranks with one key run each unknown trial once among them. Every rank calls this.

        `expected` has each path, with those before it if they all pass as they are. Where that proves
        wrong, the passes found here do not apply, and each rank tries the path for itself.
        """
        alike = self._exchange()
        if self._key and len(alike) > 1:
            for path, earlier in self._share(expected, alike):
                self.outcome(path, earlier, attempt)
        self._exchange()

    def save(self) -> None:
        if self._key and self._passes != self._stored:
            remember(_TOPIC, self._key, self._passes)

    def _exchange(self) -> list[int]:
        """Take in the passes of the ranks that have this key, and return those ranks."""
        gathered = self._ranks.all_gather_object((self._key, self._passes))
        alike = [rank for rank, (key, _) in enumerate(gathered) if key == self._key]
        self._passes = {entry: each for rank in alike for entry, each in gathered[rank][1].items()}
        return alike

    def _share(
        self, expected: Iterable[tuple[Candidate, FastPaths]], alike: list[int]
    ) -> Iterator[tuple[Candidate, FastPaths]]:
        unknown = [each for each in expected if self._entry(*each) not in (None, *self._passes)]
        loads = dict.fromkeys(alike, 0)
        for path, earlier in sorted(unknown, key=lambda each: -each[0].trial_passes):
            rank = min(loads, key=loads.__getitem__)
            loads[rank] += path.trial_passes
            if rank == self._ranks.rank:
                yield path, earlier

    def _entry(self, path: Candidate, earlier: FastPaths) -> str | None:
        if not (self._key and is_repeatable(path)):
            return None
        in_use = [each for each in earlier.decisions.values() if isinstance(each, FastPath)]
        checksum = StockChecksum().add(path, in_use)
        return f"{path.name} {checksum}" if checksum.is_whole else None


def _measured(path: Candidate, verified: Candidate) -> dict[str, Any] | None:
    """Return the fields that the trial has changed, or None if JSON cannot hold them."""
    changed = {name: value for name, value in vars(verified).items() if value != vars(path).get(name)}
    return changed if all(type(value) in (bool, int, float, str) for value in changed.values()) else None

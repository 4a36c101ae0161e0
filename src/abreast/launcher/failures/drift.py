"""Compares the ranks' samples of their weights, to warn of a job whose ranks train different models."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from abreast.cluster.mailbox import Event, OnEvent
from abreast.launcher.failures.hangs import rank_names

SHARE_OF_MOVEMENT = 0.01  # a smaller gap may be the rounding of differing devices
SHARE_OF_RANGE = 1e-5
SAMPLES_TO_BE_SURE = {"replicas": 2, "unsure": 32}

NEVER_JOINED = (
    "The {count} ranks never joined a process group, so each trains a copy of its own and the work is done "
    "{count} times over. Call torch.distributed.init_process_group() and wrap the model in "
    "DistributedDataParallel, or use abreast.Engine, Accelerate or the Trainer."
)
DRIFTED = (
    "The ranks hold different weights: after {steps:,} step(s), those of {others} are not rank 0's. Their "
    "gradients are not being averaged, so a saved model has seen one rank's share of the data. Call the "
    "model through its DistributedDataParallel wrapper. With the Trainer, evaluate() before train() has "
    "this effect: use eval_on_start=True instead."
)


@dataclass
class _History:
    """The samples of one optimizer so far. The lists have an entry for each sampled tensor."""

    start: list[float] = field(default_factory=list)
    movement: list[float] = field(default_factory=list)
    began_equal: bool = False
    is_cleared: bool = False
    streak: int = 0
    """How many of the latest samples differ."""
    warning: str = ""


class DriftDetector:
    def __init__(self, world_size: int, on_event: OnEvent) -> None:
        self._world_size, self._on_event = world_size, on_event
        self._unjoined: set[int] = set()
        self._have_joined = False
        self._incomplete: defaultdict[tuple[str, int], dict[int, Event]] = defaultdict(dict)
        self._histories: defaultdict[str, _History] = defaultdict(_History)
        self._warned_of: set[str] = set()

    def on_message(self, _node: int, message: list[Any]) -> None:
        match message:
            case ["sample", rank, sample]:
                self._have_joined |= sample["joined"]
                if not sample["joined"]:
                    self._unjoined.add(rank)
                if self._never_joined:
                    self._warn("alone", NEVER_JOINED.format(count=self._world_size))
                if sample["tensors"]:
                    key = sample["optimizer"], sample["steps"]
                    self._incomplete[key][rank] = sample
                    if len(self._incomplete[key]) == self._world_size:
                        by_rank = self._incomplete.pop(key)
                        self._compare([by_rank[rank] for rank in range(self._world_size)])

    def final_warnings(self) -> list[str]:
        """Return the warning that still holds at the end of the job, if any."""
        if self._never_joined:
            return [NEVER_JOINED.format(count=self._world_size)]
        return [history.warning for history in self._histories.values() if history.streak][:1]

    @property
    def _never_joined(self) -> bool:
        return len(self._unjoined) == self._world_size and not self._have_joined

    def _compare(self, samples: list[Event]) -> None:
        history, first = self._histories[samples[0]["optimizer"]], samples[0]["tensors"]
        replication = (
            "replicas" if all(sample["replication"] == "replicas" for sample in samples) else "unsure"
        )
        is_first = not history.start
        if is_first:
            history.start, history.movement = [total for total, _ in first], [0.0] * len(first)
        if any(len(sample["tensors"]) != len(history.start) for sample in samples):
            return  # some tensors have been frozen or unfrozen
        differing = []  # for each tensor, the ranks that differ from rank 0
        for place, (total, extent) in enumerate(first):
            history.movement[place] = max(history.movement[place], abs(total - history.start[place]))
            tolerance = SHARE_OF_MOVEMENT * history.movement[place] + SHARE_OF_RANGE * extent
            gaps = [abs(sample["tensors"][place][0] - total) for sample in samples]
            differing.append({rank for rank, gap in enumerate(gaps) if gap > tolerance})
        others = set().union(*differing)
        if is_first:
            history.began_equal = not others and any(extent for _, extent in first)
            return
        # Hand-made shards differ from the start, or share some tensors. Local SGD ends in an average.
        history.is_cleared |= history.streak > 0 and not others
        all_drift = all(ranks for ranks, moved in zip(differing, history.movement, strict=True) if moved)
        if not others or (replication == "unsure" and (history.is_cleared or not history.began_equal)):
            history.streak = 0
        elif replication == "replicas" or all_drift:
            if not history.streak:
                history.warning = DRIFTED.format(steps=samples[0]["steps"], others=rank_names(others))
            history.streak += 1
            if history.streak >= SAMPLES_TO_BE_SURE[replication]:
                self._warn("drift", history.warning)

    def _warn(self, subject: str, text: str) -> None:
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            self._on_event({"kind": "warning", "text": text})

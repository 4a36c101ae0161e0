"""Counts what a GPU would pay for: launches, the host's waits for the device, and bytes exchanged."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from simulated_cuda.native import backend

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
_wait_places: Counter[str] = Counter()
attention_kernels: Counter[str] = Counter()
_captures = 0


@dataclass
class Counts:
    """What one process has asked of its cards."""

    launches: int = 0
    """One for each operator, copy or replayed graph. A real operator may launch several kernels."""
    captures: int = 0
    """Graphs that were captured. torch waits for the device before each."""
    replays: int = 0
    waits: int = 0
    collectives: int = 0
    exchanged_bytes: int = 0
    """What passes over this rank's link in one direction, as in NCCL's rings."""
    wait_places: Counter[str] = field(default_factory=Counter)
    """The waits by their reason and by the innermost line outside torch."""
    attention_kernels: Counter[str] = field(default_factory=Counter)
    """How often `scaled_dot_product_attention` would take cudnn, flash, efficient or math."""

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(**{name: value - getattr(earlier, name) for name, value in vars(self).items()})


def counts_so_far() -> Counts:
    return Counts(
        **backend.counts(),
        captures=_captures,
        wait_places=_wait_places.copy(),
        attention_kernels=attention_kernels.copy(),
    )


@contextmanager
def counted() -> Iterator[Counts]:
    """Yield counts that are filled in when the block ends."""
    counts, before = Counts(), counts_so_far()
    yield counts
    vars(counts).update(vars(counts_so_far() - before))


@contextmanager
def counted_steps() -> Iterator[list[Counts]]:
    """Yield a list that gains, after each step of any optimizer, the counts since the step before."""
    steps: list[Counts] = []
    with _after_each_step(steps.append):
        yield steps


def log_steps(folder: Path) -> None:
    """Append each step's counts to a JSON Lines file for this process."""

    def log(counts: Counts) -> None:
        if not counts.launches:  # the planner steps an optimizer on fake tensors
            return
        contexts = [index for index in range(torch.cuda.device_count()) if backend.card(index).has_context]
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / f"rank{os.environ.get('RANK', 0)}-{os.getpid()}.jsonl", "a") as file:
            print(json.dumps(vars(counts) | {"contexts": contexts}), file=file)

    _after_each_step(log)


def _after_each_step(receive: Callable[[Counts], None]) -> ExitStack:
    """Return a context whose end removes the hooks. A wrapper's step holds another optimizer's."""
    last, outermost = counts_so_far(), None

    def before(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal outermost
        outermost = outermost or optimizer

    def after(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal last, outermost
        if optimizer is outermost:
            earlier, last, outermost = last, counts_so_far(), None
            receive(last - earlier)

    hooks = ExitStack()
    hooks.enter_context(register_optimizer_step_pre_hook(before))
    hooks.enter_context(register_optimizer_step_post_hook(after))
    return hooks


def note_capture() -> None:
    global _captures
    _captures += 1


def note_wait(reason: str) -> None:
    frame = sys._getframe().f_back
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    place = f"{'/'.join(frame.f_code.co_filename.split('/')[-3:])}:{frame.f_lineno}" if frame else "torch"
    _wait_places[f"{place} {reason}"] += 1

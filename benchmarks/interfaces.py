"""Every built-in task through each of abreast's interfaces, beside its usual peer, on one device.

The calls alternate in this one process, and each is timed whole. Every call is added to `--results`, and one
that is already there, from the same setup, is not repeated; `--rounds 0` only prints the table. The peer of
`embedding` needs `pip install sentence-transformers`. Exits 1 if abreast is behind anywhere. Run nothing else
on the machine meanwhile.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import get_args

import torch
from interface_calls import Call, with_function, with_our_trainer, with_peer
from interface_cases import CASES, after_training, sample, with_whole_model
from stored_runs import StoredRuns, device_name

from abreast.cluster.devices import SMALL_KERNEL_CACHES, DeviceKind, choose_precision
from abreast.options.settings import TaskName

TASKS, SIZES = get_args(TaskName), ("small", "large")
INTERFACES = {
    "train": ("train", with_function),
    "Trainer": ("train", with_our_trainer),
    "evaluate": ("evaluate", with_function),
    "predict": ("predict", with_function),
    "Trainer.evaluate": ("evaluate", with_our_trainer),
    "Trainer.predict": ("predict", with_our_trainer),
}
"""What each one does, which the peer then does too, and the function that calls it."""
PEERS = {"dpo": "TRL", "reward": "TRL", "embedding": "sentence-transformers"}
"""The other tasks' peer is transformers."""


def why_absent(task: str, interface: str) -> str | None:
    if interface.startswith("Trainer") and task in PEERS:
        return f"abreast.Trainer has no loss for {task}, as transformers' has none"
    if interface.endswith("predict") and task in ("masked-lm", "permutation-lm"):
        return f"{task} has nothing to predict"
    return None


class Sitting:
    def __init__(self, given: argparse.Namespace, scratch: Path) -> None:
        self.given, self.scratch, self.stored = given, scratch, StoredRuns(given.results)
        self.setup = (
            f"{device_name()}, {given.precision}, {torch.get_num_threads()} threads, scale {given.scale}"
        )
        self._case = functools.cache(lambda task: with_whole_model(CASES[task], scratch / task))
        self._trained = functools.cache(lambda task: after_training(CASES[task], scratch / "trained"))
        self._warm = set()

    def key(self, task: str, size: str, action: str, contender: str) -> dict:
        return {"task": task, "size": size, "action": action, "contender": contender, "setup": self.setup}

    def _seconds(self, function: Callable, task: str, size: str, action: str, seed: int) -> float:
        case = self._trained(task) if task == "dpo" and action != "train" else self._case(task)
        rows = sample(case, size, action, self.given.scale, seed)
        gc.collect()
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            started = time.perf_counter()
            function(Call(case, action, rows, self.given.precision, Path(folder, "out")))
            return time.perf_counter() - started

    def _measure(self, function: Callable, task: str, size: str, action: str, number: int) -> dict:
        with (
            self.given.results.with_suffix(".log").open("a") as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
        ):
            # Untimed first calls import the libraries and the model's code, and read its files from the disk.
            for first_use, warming in ((task, with_peer), (function, function)):
                if first_use not in self._warm:
                    self._seconds(warming, task, "small", action, -1000)
                    self._warm |= {first_use, warming}
            return {"seconds": self._seconds(function, task, size, action, number)}

    def alternate(self, task: str, size: str, action: str, number: int) -> None:
        ours = {
            name: function
            for name, (does, function) in INTERFACES.items()
            if does == action and name in self.given.interfaces and not why_absent(task, name)
        }
        contenders = [*ours.items(), ("peer", with_peer)] if ours else []
        for contender, function in contenders[:: -1 if number % 2 else 1]:
            timed = functools.partial(self._measure, function, task, size, action, number)
            run = self.stored.once(self.key(task, size, action, contender) | {"round": number}, timed)
            print(f"{task}, {size}, {action}, {contender}, {number}: {run['seconds']:.1f} s", file=sys.stderr)

    def medians(self, task: str, size: str, interface: str) -> list[float]:
        """abreast's seconds and the peer's, over the rounds that both have finished."""
        ours, theirs = (
            {run["round"]: run["seconds"] for run in self.stored.matching(key)}
            for key in (self.key(task, size, INTERFACES[interface][0], each) for each in (interface, "peer"))
        )
        both = ours.keys() & theirs.keys()
        return [median(runs[number] for number in both) for runs in (ours, theirs)] if both else []


def report(sitting: Sitting) -> bool:
    """Whether abreast is nowhere behind."""
    given, reasons, behind = sitting.given, {}, []

    def cell(task: str, size: str, interface: str) -> str:
        if reason := why_absent(task, interface):
            reasons[reason] = None
            return "-"
        if not (medians := sitting.medians(task, size, interface)):
            return ""
        ours, theirs = medians
        if ours > theirs:
            behind.append((theirs / ours, f"{task}, {size}, {interface}"))
        return f"{theirs / ours:.2f} ({ours:.1f} s, {theirs:.1f} s)"

    print(f"{sitting.setup}. A cell has abreast's speed over the peer's, its time and the peer's.\n")
    print("| Task | Peer | Input |", " | ".join(given.interfaces), "|")
    print("|---" * (3 + len(given.interfaces)) + "|")
    for task, size in itertools.product(given.tasks, given.sizes):
        cells = " | ".join(cell(task, size, interface) for interface in given.interfaces)
        print(f"| {task} | {PEERS.get(task, 'transformers')} | {size} | {cells} |")
    print("", *(f"- A dash: {reason}." for reason in reasons), sep="\n")
    print(*(f"Behind, at {ratio:.2f}: {where}" for ratio, where in sorted(behind)), sep="\n")
    return not behind


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES)[:4])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the rows of a large input")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("out/interfaces.jsonl"))
    native, *_ = choose_precision("auto", DeviceKind.local(torch.cuda.is_available()), "t5")
    parser.add_argument("--precision", default=native)
    given = parser.parse_args()
    if torch.cuda.device_count() > 1:
        parser.error("The peers would use every GPU. Choose one with CUDA_VISIBLE_DEVICES.")

    given.results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= SMALL_KERNEL_CACHES | {"ABREAST_CACHE": str(Path(scratch, "cache"))}
        sitting, actions = Sitting(given, Path(scratch)), ("train", "evaluate", "predict")
        for number, task, size, action in itertools.product(
            range(given.rounds), given.tasks, given.sizes, actions
        ):
            sitting.alternate(task, size, action, number)
    return 0 if report(sitting) else 1


if __name__ == "__main__":
    sys.exit(main())

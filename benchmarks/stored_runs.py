"""A file with one run on each line, from which a benchmark resumes."""

import json
from collections.abc import Callable
from pathlib import Path

import torch


def device_name() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    knows_cpu = hasattr(torch.cpu, "get_capabilities")  # from torch 2.11
    return torch.cpu.get_capabilities()["cpu_name"] if knows_cpu else "CPU"


class StoredRuns:
    def __init__(self, file: Path) -> None:
        self._file = file
        self.runs = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def matching(self, key: dict) -> list[dict]:
        return [run for run in self.runs if key.items() <= run.items()]

    def once(self, key: dict, measure: Callable[[], dict]) -> dict:
        """The stored run with this key. If there is none, it is measured and added."""
        if not self.matching(key):
            self.runs.append(key | measure())
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a") as file:
                print(json.dumps(self.runs[-1]), file=file)
        return self.matching(key)[0]

"""The time to a workload's first step, with and without workers that import while the launcher plans."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import DATA, WORKLOADS

COMMAND = "import sys; from abreast.cli import main; sys.exit(main())"
NO_SPARE_CORE = "from abreast.launcher.workers import process; process.usable_cores = lambda: 0; "


def seconds_to_first_step(name: str, program: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch, "rows.jsonl")
        WORKLOADS[name].write_sample(DATA, 1, 0, rows)
        options = WORKLOADS[name].options(rows) | {"devices": 2, "output_dir": Path(scratch, "out")}
        options |= {"logging_first_step": True}
        words = [sys.executable, "-uc", program, "train", *(f"--{o}={value}" for o, value in options.items())]
        variables = os.environ | {"OMP_NUM_THREADS": "1", "ABREAST_CACHE": scratch}
        started = time.perf_counter()
        with subprocess.Popen(
            words, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as run:
            lines = [(time.perf_counter() - started, line) for line in run.stdout]
    if run.returncode:
        sys.exit("".join(line for _, line in lines[-60:]))
    return next(moment for moment, line in lines if line.startswith("step 1/"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    rounds = [
        [seconds_to_first_step(given.workload, program) for program in (COMMAND, NO_SPARE_CORE + COMMAND)]
        for _ in range(given.rounds)
    ]
    early, late = map(statistics.median, zip(*rounds, strict=True))
    print(f"{given.workload}: the first step is done at {early:.1f} s, and at {late:.1f} s without standby")


if __name__ == "__main__":
    main()

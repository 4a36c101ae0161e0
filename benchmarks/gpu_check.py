"""Runs all the cases of the GPU check, or those named, and prints their table. See docs/gpu-check.md."""

import argparse
import fnmatch
import shutil
import subprocess
import sys
from pathlib import Path

from abreast.doctor.gpu_check.cases import Case, all_cases
from abreast.doctor.gpu_check.driver import run_check
from abreast.errors import AbreastError


def parse_arguments() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_check", description="Check abreast on this machine's devices."
    )
    parser.add_argument("patterns", nargs="*", help="run only the cases that match, such as '*/bf16/fsdp'")
    parser.add_argument("--list", action="store_true", help="print the names of the cases, and run none")
    parser.add_argument("--ranks", type=int, default=2, help="ranks of the multi-rank cases (default: 2)")
    parser.add_argument("--use-cpu", action="store_true", help="run on the CPU even if there are GPUs")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=470,
        help="seconds for all cases, of which one may take a quarter (default: 470)",
    )
    arguments = parser.parse_args()
    if arguments.ranks < 2:
        parser.error("--ranks must be at least 2. The cases named */single use one rank.")
    cases = all_cases()
    selected: set[str] = set()
    for pattern in arguments.patterns or ["*"]:
        if not (matches := fnmatch.filter([case.name for case in cases], pattern)):
            parser.error(f"no case matches {pattern!r}. --list prints their names.")
        selected.update(matches)
    return arguments, [case for case in cases if case.name in selected]


def commit() -> str:
    if not shutil.which("git"):
        return "unknown"
    command = ["git", "describe", "--always", "--dirty"]
    answer = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    return answer.stdout.strip() or "unknown"


def main() -> int:
    arguments, cases = parse_arguments()
    if arguments.list:
        print("\n".join(case.name for case in cases))
        return 0
    try:
        report = run_check(cases, arguments.time_limit, arguments.ranks, use_cpu=arguments.use_cpu)
    except AbreastError as error:
        print(error, file=sys.stderr)
        return 1
    report.facts["abreast"] += f", commit {commit()}"
    print(report.as_table())
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())

"""Runs the cases within a time limit, many for each start of the workers.

All that could hang on a device runs in a child process, which this one can kill.
"""

import json
import shutil
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from abreast.doctor.gpu_check import commands
from abreast.doctor.gpu_check.cases import STARTED, Case, Result
from abreast.doctor.gpu_check.machine import Machine, examine_machine, place_ranks
from abreast.doctor.gpu_check.processes import CheckError, Runner
from abreast.doctor.gpu_check.report import Report

_COMMAND_CHECKS = {"resume": commands.check_resume, "peak": commands.check_peak}


def run_check(
    cases: list[Case],
    time_limit: float,
    ranks: int | None = None,
    *,
    use_cpu: bool = False,
    own_cards: bool = False,
) -> Report:
    """Run the cases, and keep their logs only if one fails.

    With `own_cards`, each rank needs a GPU of its own. Otherwise they may share one, or be CPU processes.
    `ranks` is by default two, or one if there is only one card.
    """
    started = time.monotonic()
    runner = Runner(Path(tempfile.mkdtemp(prefix="abreast-check-")), time_limit, use_cpu)
    logs = None
    try:
        machine = examine_machine(runner)
        ranks = ranks or min(2, machine.cards)
        if own_cards:
            machine.require_cards(ranks)
        placement = place_ranks(machine, runner, ranks if any(c.layout != "single" for c in cases) else 1)
        results = _run_cases(cases, machine, runner)
        if any(result.status == "fail" for result in results.values()):
            logs = runner.folder
    except CheckError as error:
        logs = runner.folder
        raise CheckError(f"The devices cannot be examined. {error} The log is in {logs}.") from None
    finally:
        if logs is None:
            shutil.rmtree(runner.folder)
    return Report(machine.facts | {"Ranks": placement}, results, time.monotonic() - started, logs)


def _run_cases(cases: list[Case], machine: Machine, runner: Runner) -> dict[Case, Result]:
    results: dict[Case, Result] = {}

    def record(case: Case, result: Result) -> None:
        results[case] = result
        print(f"[{len(results)}/{len(cases)}] {case.name}: {result.status}", file=sys.stderr, flush=True)

    single, by_command, multi_rank = [], [], []
    for case in cases:
        if reason := machine.reason_to_skip(case, runner.ranks):
            record(case, Result("skipped", note=reason))
        elif case.check in _COMMAND_CHECKS:
            by_command.append([case])
        elif case.layout == "single":
            single.append(case)
        else:
            multi_rank.append(case)

    groups = deque(group for group in [single, *by_command, multi_rank] if group)
    while groups and runner.seconds_left > 0:
        group = groups.popleft()
        if check := _COMMAND_CHECKS.get(group[0].check):
            try:
                record(group[0], check(group[0], runner))
            except CheckError as error:
                record(group[0], Result("fail", note=str(error)))
        elif remaining := _run_batch(group, runner, record):
            groups.append(remaining)  # last, so that repeated crashes cannot use up the others' time
    unreached = Result("fail", note="Not run within the time limit. Raise --time-limit.")
    return {case: results.get(case, unreached) for case in cases}


def _run_batch(cases: list[Case], runner: Runner, record: Callable[[Case, Result], None]) -> list[Case]:
    """If the workers die or hang, their case fails. Returns the cases that then need new workers."""
    folder = Path(tempfile.mkdtemp(prefix="batch-", dir=runner.folder))
    ranks = 1 if cases[0].layout == "single" else runner.ranks
    program = ["-m", "abreast.doctor.gpu_check.worker", str(folder), str(runner.case_seconds)]
    with runner.abreast("run", ranks, f"--output_dir={folder}", *program, *(c.name for c in cases)) as job:
        try:
            job.wait_for(folder / STARTED, runner.start_seconds)
        except CheckError as error:  # new workers would do no better
            for case in cases:
                record(case, Result("fail", note=f"The workers did not start. {error}"))
            return []
        for number, case in enumerate(cases, 1):
            try:
                job.wait_for(case.result_file(folder), runner.case_seconds)
            except CheckError as error:
                record(case, Result("fail", note=str(error)))
                # Cases of the same layout are the likeliest to end the workers again.
                return sorted(cases[number:], key=lambda other: other.layout == case.layout)
            record(case, Result(**json.loads(case.result_file(folder).read_text())))
    return []

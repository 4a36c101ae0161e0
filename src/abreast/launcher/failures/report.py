"""Builds the error that a failed job raises, which ends with the rank at fault, the cause and the fix."""

import contextlib
import json
import os
import pickle
import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.errors import AbreastError, JobError, printable
from abreast.files import write_whole
from abreast.launcher.failures.blame import Endings, is_transient, lost_a_peer, root_cause
from abreast.launcher.failures.hangs import Stall, summarize_stacks
from abreast.launcher.rendezvous.nodes import RemoteError
from abreast.launcher.workers.launch import Launch
from abreast.launcher.workers.process import Died, Returned
from abreast.launcher.workers.stacks import RankStack
from abreast.launcher.workers.tracebacks import Failure, dumped_frames, frame_lines
from abreast.ownership.names import FAILURE
from abreast.ownership.unrecorded import is_failure_record

MAX_SUMMARY_LINES = 6
MAX_LOG_LINES = 6
MAX_LINE_LENGTH = 1000
DIAGNOSIS_LEADS = ("Cause: ", "Fix: ")
CRASH_HEADING = "Fatal Python error: "
LOG_NAME = re.compile(r"rank-(\d+)\.log")
ALREADY_SAID = ("python-exception", "hang", "unknown", "none")


class TransientError(JobError):
    """The job failed in a way that may not recur: a worker was killed, or hardware or a connection failed."""


class FailureInfo(NamedTuple):
    """The facts behind a job's error, for callers that act on them."""

    rank: int | None
    failure: Failure | None = None
    """That rank's own exception."""
    was_signalled: bool = False


def failure_info(error: BaseException) -> FailureInfo | None:
    """Return the facts behind `error`, or None if it is not about the workers."""
    return vars(error).get("_failure_info")


def own_exception(error: AbreastError) -> Exception:
    """Return the failed worker's own exception, with its traceback as a note, or else `error`."""
    info = failure_info(error)
    if not info or not info.failure or info.failure.deliberate:
        return error
    own = error.__cause__
    if not isinstance(own, Exception):  # it is on another node, or is one that would end the caller too
        error.__cause__ = None
        return error
    heading, *report = str(error).splitlines()
    diagnosis = [line for line in report if line.startswith(DIAGNOSIS_LEADS)]
    own.add_note("\n".join([heading, info.failure.full_traceback.rstrip(), *diagnosis]))
    return own


def job_error(
    endings: Endings,
    stacks: Mapping[int, RankStack],
    launch: Launch,
    log_files: Sequence[str],
    was_signalled: bool,
) -> AbreastError:
    """Build the error of a failed job. `endings` (already redacted), `stacks` and `log_files` go by rank."""
    rank, ending = root_cause(endings)
    failure = ending if isinstance(ending, Failure) else None
    if failure and failure.deliberate:
        error = _deliberate_error(failure, failure.deliberate, endings, launch)
        return _with_info(error, FailureInfo(rank, failure, was_signalled))

    if lost_a_peer(ending) and (absent := _absent_rank(endings, stacks)):
        waiting, (rank, fault), failure = rank, absent, None
        has_stack = endings[rank] is None and rank in stacks
        lines = summarize_stacks({rank: stacks[rank]}).lines if has_stack else []
        lines.append(f"rank {rank} {fault} while rank {waiting} waited for it in a collective.")
    elif isinstance(ending, Failure):
        lines = [f"It began with {ending.origin.splitlines()[0]}"] if ending.origin else []
        lines += _last_output(ending.log_tail) + frame_lines(ending.frames)
        lines += _shortened(f"rank {rank} raised {ending.summary}".splitlines())
    else:
        output, _, crash = ending.log_tail.partition(CRASH_HEADING)
        frames = frame_lines(dumped_frames(crash, "Current thread"))
        lines = _last_output(output if frames else ending.log_tail) + frames
        lines.append(f"rank {rank} {_death(ending)}")

    where = _on_node(rank, launch)
    heading = f"The job failed{where}. The whole output of rank {rank} is in {log_files[rank]}"
    error_class = TransientError if is_transient(endings) and not was_signalled else JobError
    error = error_class(_message([heading, *lines]))
    error.__cause__ = failure.exception() if failure else None
    return _with_info(error, FailureInfo(rank, failure, was_signalled))


def hang_error(stall: Stall, log_files: Sequence[str]) -> AbreastError:
    lines, rank = stall.describe()
    heading = f"hang_timeout ended the job. The whole output of rank {rank or 0} is in {log_files[rank or 0]}"
    return _with_info(TransientError(_message([heading, *lines])), FailureInfo(rank))


def _with_info(error: AbreastError, info: FailureInfo) -> AbreastError:
    vars(error)["_failure_info"] = info
    return error


def _message(lines: Sequence[str]) -> str:
    return "\n".join(_clipped(printable(line)) for line in lines)


def _deliberate_error(
    failure: Failure, deliberate: RemoteError, endings: Endings, launch: Launch
) -> AbreastError:
    summaries = [ending.summary if isinstance(ending, Failure) else None for ending in endings]
    alike = [rank for rank, summary in enumerate(summaries) if summary == failure.summary]
    where = ", ".join(f"rank {rank}{_on_node(rank, launch)}" for rank in alike)
    own_class = pickle.loads(failure.pickled_class) if failure.pickled_class else None
    error = deliberate.rebuild(where if len(alike) < len(endings) else "", own_class)
    if original := failure.exception():
        vars(error).update(vars(original))
    return error


def _on_node(rank: int, launch: Launch) -> str:
    return f" on {launch.nodes.members[rank // launch.devices]}" if launch.nodes.count > 1 else ""


def _absent_rank(endings: Endings, stacks: Mapping[int, RankStack]) -> tuple[int, str] | None:
    """Return the rank that the failed ranks waited for, and what it did instead."""
    returned = [(end.time, rank) for rank, end in enumerate(endings) if isinstance(end, Returned)]
    if returned:
        return min(returned)[1], "returned early"
    if None in endings:
        running = {rank: stack for rank, stack in stacks.items() if endings[rank] is None}
        odd = summarize_stacks(running).odd_ranks if running else []
        return odd[0] if odd else endings.index(None), "stopped answering"
    return None


def _death(died: Died) -> str:
    if died.returncode >= 0:
        return f"exited with status {died.returncode} without returning a result."
    number = -died.returncode
    if number == signal.SIGKILL:
        return "was killed by SIGKILL. The likely sender is the host's out-of-memory killer (see dmesg)."
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return f"was killed by {name} ({signal.strsignal(number)})."


def _last_output(output: str) -> list[str]:
    return [f"  | {line}" for line in output.splitlines() if line.strip()][-MAX_LOG_LINES:]


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= MAX_SUMMARY_LINES:
        return lines
    return [*lines[: MAX_SUMMARY_LINES - 3], "[...]", *lines[-2:]]


def _clipped(line: str) -> str:
    return line if len(line) <= MAX_LINE_LENGTH else f"{line[:MAX_LINE_LENGTH]} [...]"


@contextlib.contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Add a diagnosis of `folder/logs` to a `JobError` from the block, and save it as failure.json."""
    record = folder / FAILURE
    if is_failure_record(record):
        record.unlink(missing_ok=True)
    earlier = _log_sizes(folder)
    try:
        yield
    except JobError as error:
        from abreast.diagnosis import diagnose_failure  # which workers, importing this package, do not need

        logs = {
            int(named[1]): log
            for log, size in _log_sizes(folder).items()
            if size != earlier.get(log) and (named := LOG_NAME.fullmatch(log.name))
        }
        message, info = str(error), failure_info(error)
        diagnosis = diagnose_failure(message, logs, info.rank if info else None)
        content = {"headline": diagnosis.headline} | diagnosis.as_json()
        with contextlib.suppress(OSError, JobError):  # a full disk may be the very failure that is reported
            if is_failure_record(record) or not os.path.lexists(record):
                write_whole(record, json.dumps(content, indent=2) + "\n", shared=True)
        headline = "" if diagnosis.cause in ALREADY_SAID else diagnosis.headline
        texts = zip(DIAGNOSIS_LEADS, (headline, diagnosis.fix), strict=True)
        additions = [lead + text for lead, text in texts if text and text not in message]
        error.args = ("\n".join([message, *map(printable, additions)]),)
        raise


def _log_sizes(folder: Path) -> dict[Path, int]:
    return {log: log.stat().st_size for log in folder.glob("logs/rank-*.log")}

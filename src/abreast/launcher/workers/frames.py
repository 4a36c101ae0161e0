"""Reads, filters and formats the frames of a worker's stack."""

import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from traceback import FrameSummary
from typing import NamedTuple

MAX_FRAMES = 5
DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
PACKAGE = Path(__file__).parents[2]
LAUNCHER_FILES = {
    "<frozen runpy>",
    *(str(PACKAGE / "launcher" / "workers" / name) for name in ("main.py", "pickling.py", "serving.py")),
    *(str(PACKAGE / "scripts" / name) for name in ("main_module.py", "function.py")),
}
"""The files of the frames that lead up to the worker's own code."""
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), "<frozen ", f"{PACKAGE}/")


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""


def frames_of(summaries: Iterable[FrameSummary]) -> list[StackFrame]:
    return [
        StackFrame(at.filename, at.lineno or 0, at.name, at.line or "")
        for at in summaries
        if at.filename not in LAUNCHER_FILES
    ]


def dumped_frames(dump: str, thread: str | None = None) -> list[StackFrame]:
    """Parse from faulthandler's dump the stack headed `thread`, or else the main thread's."""
    stacks = [block for block in dump.split("\n\n") if DUMPED_FRAME.search(block)] or [""]
    stack = next((block for block in stacks if thread and thread in block), stacks[-1])
    found = reversed(DUMPED_FRAME.findall(stack))
    return [
        StackFrame(file, int(line), function) for file, line, function in found if file not in LAUNCHER_FILES
    ]


def is_user_file(file: str) -> bool:
    return not ("/site-packages/" in file or "/dist-packages/" in file or file.startswith(_NOT_THE_USERS))


def frame_lines(stack: list[StackFrame]) -> list[str]:
    """Format a few frames: the innermost, then by preference the user's own, then the deepest."""
    by_use = sorted(
        range(len(stack)), key=lambda at: (at == len(stack) - 1, is_user_file(stack[at].file), at)
    )
    lines = []
    for at in sorted(by_use[-MAX_FRAMES:]):
        file, line, function, source = stack[at]
        lines.append(f'  File "{file}", line {line}, in {function}')
        if source:
            lines.append(f"    {source}")
    return lines

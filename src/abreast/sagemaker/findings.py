"""Notes, warnings and errors of the checks before submission. Errors are raised together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from abreast.errors import UsageError, printable
from abreast.redaction import redact

_OVERRIDE = "To submit anyway, add --force (in Python, force=True)."


def say(label: str, text: str) -> None:
    """Print a labelled line, with secrets masked."""
    print(f"{label:<10} {printable(redact(text))}", flush=True)


class Findings:
    def __init__(self, force: bool, mask: Callable[[str], str]) -> None:
        self._force, self._mask = force, mask
        self._refusals: list[str] = []
        self._expected_failures: list[str] = []

    def say(self, label: str, text: str) -> None:
        say(label, self._mask(text))

    def note(self, text: str) -> None:
        self.say("note", text)

    def warn(self, text: str) -> None:
        self.say("warning", text)

    def refuse(self, text: str) -> None:
        """Record a problem that rules the job out."""
        self._refusals.append(text)

    def expect_failure(self, text: str) -> None:
        """Record a problem that will probably fail the job. With `force`, it is only a warning."""
        if self._force:
            self.warn(text)
        else:
            self._expected_failures.append(text)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Raise one `UsageError` with every problem found in the block. One raised inside ends it early."""
        try:
            yield
        except UsageError as error:
            self.refuse(str(error))
        lines = [*self._expected_failures, *self._refusals]
        if lines:
            raise UsageError(self._mask("\n".join(lines if self._refusals else [*lines, _OVERRIDE])))

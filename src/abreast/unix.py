"""Refuses Windows as it is imported. The packages that need Unix's signals, locks and limits import it first.

What needs none of those packages, such as `explain` and the help, works there.
"""

from abreast.errors import UsageError

try:
    import fcntl  # noqa: F401
    import resource  # noqa: F401
    import termios  # noqa: F401
except ImportError:
    raise UsageError("This part of abreast needs Linux, so on Windows run it under WSL.") from None

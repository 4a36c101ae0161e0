"""Removes secrets from what is sent to trackers and the hub, and silences their libraries' logs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from abreast.errors import printable
from abreast.options import Settings
from abreast.redaction import map_strings, redact

_SOURCES = ("train_file", "validation_file", "test_file")
_LONGEST_CAUSE = 300


def without_secrets(text: str, settings: Settings | None = None) -> str:
    """Return `text` without secrets, the run's hub token among them."""
    return redact(text, [settings.token.get_secret_value() if settings and settings.token else None])


def public_text(text: str, settings: Settings | None = None) -> str:
    """Return `text` without secrets and without control characters."""
    return printable(without_secrets(text, settings).replace("\r\n", "\n").replace("\r", "\n"))


def public_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings as JSON values, without secrets and without rows of data."""
    sources = {name: _described(getattr(settings, name)) for name in _SOURCES}
    values = settings.model_copy(update=sources).model_dump(mode="json", fallback=str, warnings=False)
    if settings.batch_size_per_device:
        del values["batch_size"]  # only its default, which does not apply
    return map_strings(values, lambda text: public_text(text, settings))


def _described(source: Any) -> str | list[str] | None:
    parts = source if isinstance(source, list) else [source]
    return source if all(isinstance(part, str | None) for part in parts) else "(rows in memory)"


def cause_of(error: BaseException, settings: Settings) -> str:
    """Describe the error on one line, without secrets and with no full stop."""
    words = public_text(str(error), settings).split()
    return f"{type(error).__name__}: {' '.join(words)[:_LONGEST_CAUSE]}".rstrip(".: ")


@contextmanager
def quiet_logger(library: str) -> Iterator[None]:
    """Silence a library's logger. Its failures still reach us as exceptions."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)

"""Loads the trackers that `report_to` names, and checks that they can work here."""

import importlib
import importlib.util
from warnings import catch_warnings

from abreast.errors import UsageError
from abreast.notices import logger
from abreast.options import Settings, schema
from abreast.reporting.sanitize import cause_of
from abreast.reporting.trackers.base import Tracker


def check_trackers(settings: Settings) -> None:
    trackers = choose_trackers(settings)
    if "all" in settings.report_to:
        logger.warning(
            f"report_to all: reporting to {', '.join(trackers) or 'no tracker, as none is ready'}."
        )


def choose_trackers(settings: Settings) -> dict[str, type[Tracker]]:
    """Return the usable trackers by their library's name, and warn of each that is left out."""
    names: list[str] = [name for name in settings.report_to if name != "all"]
    if "all" in settings.report_to:
        known = [name for name in schema.choices("report_to") if name not in ("all", *names)]
        names += filter(_is_installed, known)
    trackers = {}
    for name in names:
        try:
            trackers[name] = _load(name, settings)
        except UsageError as refusal:
            if name in settings.report_to:
                raise
            logger.warning(str(refusal))
    return trackers


def _is_installed(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    return bool(spec and spec.origin)  # a mere folder of that name, such as a tracker's logs, has no origin


def _load(name: str, settings: Settings) -> type[Tracker]:
    install = f'Run `pip install -U {name}`, or `pip install ".[{name}]"` in a clone of abreast.'
    if not _is_installed(name):
        raise UsageError(f"report_to: {name} is not installed. {install}")
    try:
        with catch_warnings(action="ignore"):
            tracker: type[Tracker] = importlib.import_module(f"{__package__}.to_{name}").TRACKER
            with tracker.quiet():
                setup_error = tracker.setup_error()
    except Exception as error:
        raise UsageError(
            f"report_to: {name} cannot be loaded ({cause_of(error, settings)}). {install}"
        ) from error
    if setup_error:
        raise UsageError(f"report_to: {setup_error}")
    return tracker

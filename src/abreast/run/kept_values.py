"""Prepares a run that goes on with a stored one, with the values that it began with.

A default may have changed since, and a name on the hub may stand for a later commit.
"""

from typing import Any

from pydantic import ValidationError

from abreast.errors import UsageError
from abreast.options import Settings
from abreast.run.earlier_runs import earlier_defaults, is_earlier
from abreast.run.identity import MODEL_COMMIT, left_to_defaults
from abreast.run.objects import UserObjects

_DERIVED = ("learning_rate",)
"""Options that a task sets if they are not given, whatever their default is."""


def kept_values(
    stored: dict[str, Any], given: Settings, objects: UserObjects, *, is_finished: bool
) -> list[dict[str, Any]]:
    """Return the options to add to the given ones. If it is not known which, there are several to try."""
    choices = earlier_defaults(stored, given, objects) if is_earlier(stored) else [stored["defaults"]]
    names, usual = left_to_defaults(given), given.model_dump(mode="json", include=left_to_defaults(given))
    # A finished run is not the result of a later commit, so the user has to say which is meant.
    commit = None if is_finished else stored["identity"].get(MODEL_COMMIT)
    is_same_name = given.model == stored["identity"]["model"] and given.model_revision is None
    pinned = {"model_revision": commit} if commit and is_same_name and _had_no_revision(stored) else {}
    return [
        {
            name: each[name]
            for name in sorted(names & each.keys())
            if name in _DERIVED or each[name] != usual[name]
        }
        | pinned
        for each in choices
    ]


def _had_no_revision(stored: dict[str, Any]) -> bool:
    return "model_revision" in stored.get("defaults", {})


def with_values(given: Settings, values: dict[str, Any]) -> Settings:
    try:
        checked = Settings.model_validate(values)
    except ValidationError as error:
        name = error.errors()[0]["loc"][0]
        raise UsageError(f"The stored run has a {name} that is not valid. Give --{name}.") from error
    return given.model_copy(update={name: getattr(checked, name) for name in values})

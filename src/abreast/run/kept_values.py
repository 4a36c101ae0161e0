"""Prepares a run that goes on with a stored one, with the values that it began with.

A default may have changed since, and a name on the hub may stand for a later commit.
"""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from abreast.checkpoints.migrations import possible_defaults
from abreast.errors import UsageError
from abreast.options import Settings
from abreast.run.identity import MODEL_COMMIT, left_to_defaults

_DERIVED = ("learning_rate",)
"""Options that a task sets if they are not given, whatever their default is."""


def kept_defaults(
    stored: dict[str, Any], given: Settings, load: Callable[[], tuple[Any, Any]]
) -> list[dict[str, Any]]:
    """Return the options to add to the given ones. If it is not known which, there are several to try.

    `load` gives the model's config and tokenizer.
    """
    usual = given.model_dump(mode="json", include=left_to_defaults(given))
    return [
        {
            name: each[name]
            for name in sorted(usual.keys() & each.keys())
            if name in _DERIVED or each[name] != usual[name]
        }
        for each in possible_defaults(stored, load)
    ]


def kept_revision(stored: dict[str, Any], given: Settings) -> dict[str, str]:
    """Return the option that pins a model on the hub to the run's commit, unless the user has chosen one."""
    commit = stored["identity"].get(MODEL_COMMIT)
    is_same_name = given.model == stored["identity"]["model"] and given.model_revision is None
    return (
        {"model_revision": commit}
        if commit and is_same_name and "model_revision" in stored["defaults"]
        else {}
    )


def with_values(given: Settings, values: dict[str, Any]) -> Settings:
    try:
        checked = Settings.model_validate(values)
    except ValidationError as error:
        name = error.errors()[0]["loc"][0]
        raise UsageError(f"The stored run has a {name} that is not valid. Give --{name}.") from error
    return given.model_copy(update={name: getattr(checked, name) for name in values})

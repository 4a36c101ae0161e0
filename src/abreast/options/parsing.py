"""Parses an option's value, and says in a sentence what is wrong with a value or with a name."""

import difflib
import enum
import re
import reprlib
from collections.abc import Collection
from typing import Any

from pydantic import TypeAdapter, ValidationError

from abreast.errors import UsageError, did_you_mean
from abreast.options import schema
from abreast.options.settings import Settings
from abreast.redaction import redact

_BOOLEAN = TypeAdapter(bool)
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80
_BRIEF.maxlevel = 2
_EXPECTED_BY_ERROR_PREFIX = {
    "bool_": "should be true or false",
    "int_": "should be a whole number",
    "float_": "should be a number",
    "string_": "should be text",
    "path_": "should be a path",
}
HELP = "`abreast train --help` lists the options."


def shown(value: Any) -> str:
    """Quote a value for a message, shortened and without secrets."""
    return redact(_BRIEF.repr(redact(value) if isinstance(value, str) else value))


def plain(value: Any) -> Any:
    """Unwrap an enum, and turn the command line's words for "not set" into None."""
    if isinstance(value, enum.Enum):
        value = value.value
    return None if isinstance(value, str) and value in ("", "None", "null") else value


def read_boolean(spelled: str, value: Any) -> bool:
    try:
        return _BOOLEAN.validate_python(value)
    except ValidationError:
        raise UsageError(f"{spelled} should be true or false, not {shown(value)}.") from None


def read_setting(name: str, spelled: str, value: Any) -> Any:
    """Convert `value` to the type of the setting `name`, which the user called `spelled`."""
    if isinstance(value, bool) and (schema.holds(name, int) or schema.holds(name, float)):
        raise UsageError(f"{spelled} should be a number, not {value}.")  # pydantic would take it for 1 or 0.
    try:
        return getattr(Settings.model_validate({name: value}), name)
    except ValidationError as error:
        problem = error.errors()[0]
    if schema.holds(name, bool) and "auto" in schema.choices(name):
        raise UsageError(f"{spelled} should be auto, true or false, not {shown(value)}.")
    expected = next(
        (text for prefix, text in _EXPECTED_BY_ERROR_PREFIX.items() if problem["type"].startswith(prefix)),
        problem["msg"].removeprefix("Value error, ").removeprefix("Input "),
    )
    if name == "token":
        raise UsageError(f"{spelled} {expected}.")
    # An optimizer with a like name, such as lion_8bit, is another algorithm.
    suggest = _suggestion if name == "optim" else did_you_mean
    nearest = suggest(value, schema.choices(name)) if isinstance(value, str) else ""
    raise UsageError(f"{spelled} {expected}, not {shown(value)}.{nearest}")


def describe_unknown(spelled: str, known: Collection[str]) -> str:
    # What follows a name by mistake, as in "token: secret", is not repeated.
    word = redact(re.sub(r"(?s)(?<=[\s:=]).+", "...", spelled))
    return f"Unknown option {word!r}.{_suggestion(word, known)}"


def _suggestion(given: str, known: Collection[str]) -> str:
    """A sentence, with a leading space, that names what `given` misspells or abbreviates; else empty.

    Mere likeness is not enough: `lora_rank` is like `local_rank`, and `use_lora` like `use_dora`.
    """
    words = re.findall(r"[^\W_]+", given.lower())
    vocabulary = {word for name in known for word in name.split("_")}
    joined = "_".join(words)

    def is_meant(name: str) -> bool:
        parts = name.split("_")
        return "".join(words) == "".join(parts) or (
            len(words) == len(parts)
            and all(_is_slip(word, part, vocabulary) for word, part in zip(words, parts, strict=True))
        )

    completions = [name for name in known if name.startswith(f"{joined}_")]
    meant = list(filter(is_meant, known)) or (completions if len(completions) == 1 else [])
    nearest = difflib.get_close_matches(joined, meant, n=1, cutoff=0)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def _is_slip(word: str, meant: str, vocabulary: Collection[str]) -> bool:
    from rapidfuzz.distance import OSA  # Only a mistake waits for it.

    if re.sub(r"\D", "", word) != re.sub(r"\D", "", meant):
        return False
    if word in (meant, f"{meant}s") or (len(word) >= 3 and meant.startswith(word)):
        return True
    if word in vocabulary or len(meant) < 3:
        return False
    if len(word) == len(meant) == 3 and sorted(word) != sorted(meant):  # gpu is not a slip for cpu
        return False
    return OSA.distance(word, meant) == 1

"""Masks tokens, keys and passwords in text that is about to be shown, saved or sent.

Every pattern takes time linear in the text, because a log can hold anything.
"""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

HUB_TOKEN = r"hf_[A-Za-z0-9]{20,}"
MIN_SECRET_LENGTH = 6  # Shorter values are switches such as "true", and would match ordinary words.

_SECRET_VARIABLE = re.compile(r"(?i)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(^|_|API)KEY)(_|$)")
_NAME = (
    r"(?:(?:hf|hub|auth|access|api|session|security|refresh|private|secret|github|gh|bot)[_-]?token"
    r"|(?:api|access|secret|private|wandb|account)[_-]?key(?:[_-]?id)?|passw(?:or)?d|credentials?"
    r"|(?<!\d{12}:)secret"  # After an AWS account number it is part of an ARN, which only names a secret.
    r"|signature|(?<![a-z])sig(?==)|(?<![\w ])token|(?<=[\s(])token(?==)"
    r"|(?-i:(?<!PAD|EOS|BOS|UNK)_(?:TOKEN|KEY)))"
)
_FLAG = r"--[\w-]{0,30}(?:token|key|secret|password)"
_VALUE = r"(?!should )[^\s\"',;&)}\]]{6,}"  # "--token should be text" is one of our own messages.
# In each pattern, group 1 stays and the rest of the match is masked.
_PATTERNS = [
    rf"(?i)({_NAME}\\?[\"']?\s?[=:]\s?\\?[\"']?){_VALUE}",
    rf"(?i)({_FLAG}(?:[\"'], [\"']|[ =]+[\"']?))(?!-){_VALUE}",
    r"(\b(?:Bearer|Basic|(?i:Authorization: token)) )[\w.~+/=-]{12,}",
    r"(://[^/\s:]*:)[^/\s]+(?=@)",
    r"(://[^/\s:\[]*:)(?!\d+/|\*\*\*@)[^\s@]{1,128}(?=@)",  # A password with a slash, and not a port.
    r"(://)[\w-]{20,}(?=@)",
    r"(://(?:(?!://)[^\s?])+\?)[^\s'\"]+",  # A signed link keeps its signature in the query.
    r"\b(AKIA|ASIA)[A-Z0-9]{16}\b",
    r"\b(gh[pousr]_|github_pat_|glpat-|sk-|xox[abps]-|api_org_|wandb_v1_|AIza|dapi)[\w-]{16,}",
    r"\b(eyJ)[\w-]{10,}(?:\.[\w-]+){0,2}",
    r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)[^-]*",
]


def redact(text: str, known: Iterable[str | None] = ()) -> str:
    """Replace secrets with `***`: the `known` ones, this process's, and whatever looks like one."""
    secrets = {secret.strip() for secret in [*known, *secret_values(os.environ)] if secret}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    for pattern in _PATTERNS:
        text = re.sub(pattern, r"\1***", text)
    return re.sub(HUB_TOKEN, "hf_***", text)


def matches_redacted(stored: Any, value: Any) -> bool:
    """Whether `stored` is the JSON `value`, or is that with secrets masked.

    Masking `value` again would not do, since what counts as a secret depends on the environment.
    """
    if isinstance(stored, dict) and isinstance(value, dict):
        return stored.keys() == value.keys() and all(matches_redacted(stored[k], value[k]) for k in stored)
    if isinstance(stored, list) and isinstance(value, list):
        return len(stored) == len(value) and all(map(matches_redacted, stored, value))
    if isinstance(stored, str) and isinstance(value, str) and "***" in stored:
        return fnmatch.fnmatchcase(value, "*".join(map(glob.escape, stored.split("***"))))
    return bool(stored == value)


def secret_values(variables: Mapping[str, str]) -> list[str]:
    """Return the values of the environment variables whose names mark them as secret."""
    # SageMaker's SM_HP_* hold hyperparameters such as `metric_key`. A job knows the secret ones by value.
    names = [name for name in variables if _SECRET_VARIABLE.search(name) and not name.startswith("SM_HP_")]
    return [variables[name] for name in names]


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change`, such as `redact`, to every string in a JSON value."""
    return map_strings_with_keys(value, lambda text, _: change(text))


def map_strings_with_keys(value: Any, change: Callable[[str, str], Any], key: str = "") -> Any:
    """Call `change` with every string in a JSON value, and with the nearest key above that string."""
    if isinstance(value, dict):
        return {name: map_strings_with_keys(part, change, name) for name, part in value.items()}
    if isinstance(value, list):
        return [map_strings_with_keys(part, change, key) for part in value]
    return change(value, key) if isinstance(value, str) else value

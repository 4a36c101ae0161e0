"""Says what each key of a message means: one that is read, a flag for the loss, or a harmless note."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from abreast.errors import UsageError

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_TRAINED_IF = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable"), True),
    "masked": False,
}
"""The value of each flag that makes a turn a target. Tools disagree about `mask`, so it is not here."""
_SWITCHES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", *REASONING_KEYS, *_TRAINED_IF}
_HARMLESS = re.compile(
    r"(.*_)?(id|ids|uuid|identifier|index|idx|name|time|timestamp|date|at|count|ip)"
    r"|(num|n|prompt|completion|total)_tokens|token_counter|usage|turn|created|updated|type|status"
    r"|lang|language|country|state|header|author|source|model|provider|meta|metadata|markdown|annotations"
    r"|(finish|stop)_reason|logprobs|temperature|top_p|system_fingerprint|cache_control|redacted|toxic"
)
"""Who wrote a message, when and with what. None of it says what is to be learned."""


def is_trained(message: Mapping[str, Any], role: str, where: str) -> bool:
    """Return whether the message's flags let it be a target. Refuse flags that cannot be honoured."""
    verdicts = {}
    for key in sorted(_TRAINED_IF.keys() & message.keys()):
        switch, on = _SWITCHES.get(str(message[key]).strip().lower()), _TRAINED_IF[key]
        if switch is None:
            raise UsageError(
                f"{where} has the {key} {str(message[key])[:40]}, and a turn is trained in full or not at "
                f"all. Give {on:d} to train on it, or {not on:d} to leave it out."
            )
        verdicts[key] = switch == on
        # OpenAI's format gives `weight` a meaning on the assistant's turns only.
        if verdicts[key] and role != "assistant" and key != "weight":
            raise UsageError(
                f"{where} is a {role} turn whose key {key!r} asks to train on it, and only the assistant's "
                "turns are trained. Remove the key, or give the whole text in a column text."
            )
    if len(set(verdicts.values())) > 1 and role == "assistant":
        raise UsageError(f"{where}: its keys {' and '.join(verdicts)} disagree on training it. Keep one.")
    return all(verdicts.values())


def unknown_keys(given: Mapping[str, Any], read: Collection[str] = _READ) -> list[str]:
    """Return the keys that hold something, and are neither read nor known to be harmless."""
    return [
        key
        for key, value in given.items()
        if key not in read
        and value not in (None, "", [], {})
        and not _HARMLESS.fullmatch(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower())
    ]


def require_known_keys(given: Mapping[str, Any], read: Collection[str], where: str) -> None:
    """Refuse further keys on a piece of a message, which is trained or not with the whole turn."""
    if keys := unknown_keys(given, read):
        raise UsageError(
            f"{where} has the key {keys[0]!r}, which abreast does not read. Remove it. To leave a whole turn "
            'out of the loss, give the message "weight": 0.'
        )

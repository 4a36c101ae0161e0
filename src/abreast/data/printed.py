"""Reads a list or an object that a cell holds as text: JSON, or what Python, NumPy or torch print.

pandas and `datasets` write such cells to a CSV file. Nothing in them is run. `ast.literal_eval` alone cannot
read them: it knows no `array(...)`, and joins the texts of NumPy's `['a' 'b']` into one.
"""

import ast
import json
import math
import re
import warnings
from typing import Any

from abreast.data.limits import MAX_NESTING

_TOKEN = re.compile(
    r"""'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"|[-+\w.]+[(=]?|\S""",
)
_INTEGER = re.compile(r"-?(0|[1-9][0-9]*)")
_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]*)?(e[-+]?[0-9]+)?")
_WRAPPER = re.compile(r"(array|list|tensor|np\.(u?int|float)[0-9]+|np\.str_)\(")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_CONSTANTS = {
    **dict.fromkeys(("True", "true", "np.True_"), True),
    **dict.fromkeys(("False", "false", "np.False_"), False),
    **dict.fromkeys(("None", "null"), None),
    **{"nan": math.nan, "inf": math.inf, "-inf": -math.inf},
}


def parse_printed(text: str) -> Any:
    """Return the value, with tuples, sets and arrays as lists. Raise `ValueError` if the text is none."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = _Parser(text).whole()
    if _SURROGATE_ESCAPE.search(text):
        json.dumps(value, ensure_ascii=False).encode()  # half of a character raises a ValueError
    return value


def unpacked(value: Any) -> Any:
    """Return the list or object that a text spells, and any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{", "array([", "tensor([")):
        try:
            return parse_printed(value)
        except ValueError:
            return value
    return value


def why_unreadable(value: Any) -> str:
    """Return sentences to end an error message with, if the value is a text that starts as a list."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            parse_printed(value)
        except ValueError as error:
            return f" Its text cannot be read as a list: {error}. Write the data as JSON Lines or Parquet."
    return ""


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = (match[0] for match in _TOKEN.finditer(text))
        self._next = next(self._tokens, "")

    def whole(self) -> Any:
        value = self._value(0)
        if self._next:
            raise ValueError(f"{self._next[:30]!r} follows its end")
        return value

    def _take(self) -> str:
        if not self._next:
            raise ValueError("it is cut short")
        token, self._next = self._next, next(self._tokens, "")
        return token

    def _skips(self, token: str) -> bool:
        return self._next == token and bool(self._take())

    def _value(self, depth: int) -> Any:
        if depth > 2 * MAX_NESTING:  # `array(` and its bracket are two levels
            raise ValueError("it is nested too deeply")
        token = self._take()
        if _INTEGER.fullmatch(token):
            return int(token)
        if token in _CLOSING:
            return self._items(_CLOSING[token], depth + 1)
        if token[0] in "'\"" and len(token) > 1:
            return _string(token)
        if token in _CONSTANTS:
            return _CONSTANTS[token]
        if _FLOAT.fullmatch(token):
            return float(token)
        if _WRAPPER.fullmatch(token):
            value = self._value(depth + 1)
            while self._skips(",") and self._skips("dtype="):
                self._take()
            if self._skips(")"):
                return value
        if token == "...":
            raise ValueError("'...' stands for items that were left out, as NumPy does in long arrays")
        raise ValueError(f"{token[:30]!r} is neither a number nor a text in quotes")

    def _items(self, closing: str, depth: int) -> list[Any] | dict[str, Any]:
        items, pairs = [], {}
        while not self._skips(closing):
            item = self._value(depth)
            if closing == "}" and isinstance(item, str | int) and self._skips(":"):
                pairs[str(item)] = self._value(depth)
            else:
                items.append(item)
            self._skips(",")  # NumPy writes none
        if items and pairs:
            raise ValueError("an object has a key without a value")
        return pairs if closing == "}" and not items else items


def _string(token: str) -> str:
    if "\\" not in token:
        return token[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an escape that it leaves as it is
            return ast.literal_eval(token)
    except SyntaxError:
        raise ValueError(f"{token[:30]} has a broken escape") from None

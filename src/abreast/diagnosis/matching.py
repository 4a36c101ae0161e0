"""Matches many patterns at once with RE2, so that no log and no new rule can make matching slow."""

import functools
from collections.abc import Iterable
from typing import Any

import re2

_MEMORY_BYTES = 128 << 20
"""With too little for its DFA, RE2 silently matches 100 times more slowly. It takes only what it uses."""
_compiled = functools.cache(re2.compile)


class PatternSet:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = sorted(set(patterns))
        self._set = re2.Set.SearchSet(_options())
        for pattern in self._patterns:
            self._set.Add(pattern)
        self._set.Compile()

    def found_in(self, text: str) -> set[str]:
        return {self._patterns[index] for index in self._set.Match(text) or ()}


class Prefilter:
    """Finds any of the patterns in a block of lines that still have their prefixes."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = patterns

    @functools.cached_property
    def _any(self) -> Any:
        options = _options()
        options.encoding, options.never_capture = re2.Options.Encoding.LATIN1, True
        alternatives = "|".join(f"(?:{pattern.removeprefix('^')})" for pattern in sorted(set(self._patterns)))
        return re2.compile(f"(?m){alternatives}".replace("(?P<rank>", "(").encode(), options)

    def find(self, block: bytes, start: int) -> int | None:
        found = self._any.search(block, start)
        return found.start() if found else None


def search(pattern: str, text: str) -> Any:
    """Return the first match of `pattern` in `text`, or None."""
    return _compiled(pattern).search(text)


def _options() -> Any:
    options = re2.Options()
    options.max_mem, options.never_nl, options.log_errors = _MEMORY_BYTES, True, False
    return options

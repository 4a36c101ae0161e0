"""Keeps each row's place in its file, where the reader has skipped rows before it."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from abreast.data.table import Row


def describe_places(rows: Iterable[Row]) -> dict[str, Any]:
    """Return, as JSON, how many rows there are and where the gaps between them lie."""
    count, gaps = 0, []
    for row in rows:
        if row.skipped_before:
            gaps.append([count, row.skipped_before])
        count += 1
    return {"rows": count, "gaps": gaps}


def places_of(examples: int, described: Mapping[str, Any] | None) -> Iterable[int]:
    """Return each example's row, from 0. If the examples are not one for each row, return their numbers."""
    if described is None or described["rows"] != examples:
        return range(examples)
    gaps = dict(described["gaps"])
    skipped = accumulate(gaps.get(number, 0) for number in range(examples))
    return (number + count for number, count in enumerate(skipped))

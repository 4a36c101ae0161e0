"""Stores several sequences as one example: a pair to compare, or a packed row."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from abreast.fast_paths.batch_layout import PER_TOKEN_FIELDS
from abreast.tasks.text.rows import IGNORED, Fields

_EXAMPLES_AT_ONCE = 1000


def pack(examples: Iterable[Fields], length: int) -> Iterator[Fields]:
    """Pack each 1,000 examples by best-fit decreasing. A row's `lengths` mark where its examples end."""
    remaining = iter(examples)
    while window := list(itertools.islice(remaining, _EXAMPLES_AT_ONCE)):
        packs: list[list[int]] = []
        by_room: list[tuple[int, int]] = []
        for index in sorted(range(len(window)), key=lambda index: -len(window[index]["input_ids"])):
            tokens = len(window[index]["input_ids"])
            place = bisect.bisect_left(by_room, (tokens, 0))
            room, chosen = by_room.pop(place) if place < len(by_room) else (length, len(packs))
            if chosen == len(packs):
                packs.append([])
            packs[chosen].append(index)
            bisect.insort(by_room, (room - tokens, chosen))
        for indices in sorted(sorted(indices) for indices in packs):
            members = [window[index] for index in indices]
            # No example's first token is predicted from the one before it.
            yield joined(
                [
                    {"input_ids": each["input_ids"], "labels": [IGNORED, *each["labels"][1:]]}
                    for each in members
                ]
            )


def joined(sequences: Sequence[Mapping[str, Any]]) -> Fields:
    """Store several sequences end to end, such as a preferred answer and a rejected one."""
    names = [name for name in PER_TOKEN_FIELDS if name in sequences[0]]
    fields = {name: [value for each in sequences for value in each[name]] for name in names}
    return fields | {"lengths": [len(each["input_ids"]) for each in sequences]}

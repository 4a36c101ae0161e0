"""Decides whether labels are classes, sets or scores, and refuses or points out those that may be misread."""

import re
from collections import defaultdict
from collections.abc import Collection

from abreast.data import Table
from abreast.data.table import quote_list
from abreast.errors import UsageError
from abreast.tasks.text.label_values import (
    NumberReader,
    Occurrences,
    are_mostly_numbers,
    are_numbers_or_booleans,
    has_decimal_comma,
    may_mean_missing,
    normalize_label,
    to_number,
)

Seen = dict[str, Occurrences]

_FORMATTED_NUMBER = re.compile(r"[-+\u2212(<>~]?[$€£¥₹]? ?-?\d[\d.,'\u2019\s]*(%|[$€£¥₹]|[^\W\d]{1,3})?\)?")
_SCORE_WORDS = {
    *("score", "scores", "rating", "price", "amount", "cost", "salary", "age", "count", "votes", "points"),
    *("percent", "percentage", "similarity", "duration", "length", "temperature", "likes", "views"),
}
_CLASS_WORDS = {"class", "category", "intent", "topic", "id", "code", "type", "cluster"}
_FEW_VALUES, _MANY_VALUES, _LARGEST_RATING, _ROWS_PER_CLASS = 5, 20, 10, 5
_CHOOSE = "Give --regression true to predict a number, or --regression false for one class for each value."
LIST_DELIMITERS = re.compile(r"[,;|\n\t\uff0c\uff1b\u3001]")
_NAME_DELIMITERS = re.compile(r"\s*[/+&#]\s*|\s+")
"""These also occur within the name of one class, such as `very good` or `Sci/Tech`."""
_PRINTED_LIST = re.compile(r"\[.*\]|\{.*\}|\(['\"].*\)", re.DOTALL)
_PRINTED_ITEMS = re.compile(r"""['"],?\s*['"]|^\[\s*[-\d.]+(,?\s+[-\d.]+|(,[-\d.]+){2,})+\s*\]$""")
_GROUPED_DIGITS = re.compile(r"[-+]?[0-9]{1,3}(,[0-9]{2})*(,[0-9]{3})+")
WRITE_AS_LISTS = 'For multi-label classification, write each row\'s labels as a JSON list: ["food", "price"].'


def is_regression(seen: Seen, *, has_one_output: bool) -> bool:
    """Return whether the labels are numbers to regress on. Refuse if some of those cannot be read."""
    if not are_mostly_numbers(seen):
        return False
    commas = [label for label in seen if has_decimal_comma(label)]
    if commas and not any("." in label for label in seen):
        if any(label.count(",") > 1 for label in seen):
            _refuse_label_sets(seen)
        raise UsageError(
            f"{seen[commas[0]].where}: the label {commas[0]} may be a number with a decimal comma, or the "
            "name of a class. Give --regression true or --regression false. It may also list two classes. "
            f"{WRITE_AS_LISTS}"
        )
    has_fractions = any((to_number(label) or 0) % 1 for label in seen)
    if not (commas or has_fractions or has_one_output):
        return False
    reader = NumberReader()
    for label, occurrences in seen.items():
        reader.read(label, occurrences.where)
    return True


def is_score_column(column: str) -> bool:
    words = _words(column)
    return bool(words & _SCORE_WORDS) and not words & _CLASS_WORDS


def refuse_scores(table: Table, column: str, seen: Seen) -> None:
    """Refuse whole or formatted numbers that look like scores, rather than ratings or class numbers."""
    if _words(column) & _CLASS_WORDS or any(re.fullmatch("0[0-9]+", label) for label in seen):
        return
    numbers = {label: to_number(label) for label in seen}
    values = {number for number in numbers.values() if number is not None}
    formatted = [label for label in seen if numbers[label] is None and _FORMATTED_NUMBER.fullmatch(label)]
    distinct = len(values) + len(formatted)
    if distinct <= len(seen) / 2:
        return
    has_few_rows = sum(each.count for each in seen.values()) < _ROWS_PER_CLASS * distinct
    if len(formatted) > len(values):
        if distinct > _FEW_VALUES and (has_few_rows or distinct > _MANY_VALUES):
            raise UsageError(
                f"{seen[formatted[0]].where}: {column} holds {distinct:,} different values such as "
                f"{formatted[0][:60]!r}. For regression, write them as plain numbers, such as 1250.75. "
                "For one class for each value, give --regression false."
            )
        return
    low, high = min(values), max(values)
    largest, span = max(-low, high), high - low + 1
    if is_score_column(column):
        are_scores = largest > _LARGEST_RATING and (distinct > _FEW_VALUES or has_few_rows)
    elif largest <= _MANY_VALUES or distinct <= _FEW_VALUES or (low in (0, 1) and span == len(values)):
        are_scores = False
    else:
        # Class codes have many rows each, and either count up from the start or lie far apart.
        are_scores = has_few_rows or (low not in (0, 1) and distinct > max(_MANY_VALUES, span / 2))
        if not are_scores and distinct > _MANY_VALUES:
            table.note(f"each number in {column} is a class. If they are scores, give --regression true.")
    if are_scores:
        raise UsageError(
            f"{table.name}: {column} holds {len(values):,} different whole numbers from {low:.0f} to "
            f"{high:.0f}, which may be scores or classes. {_CHOOSE}"
        )


def check_classes(table: Table, column: str, seen: Seen, *, insisted: bool) -> None:
    """Check labels that are to become one class each. With `insisted`, nothing is refused."""
    if not insisted:
        _refuse_label_sets(seen)
        if label := _find_possible_label_set(seen):
            table.note(f"the label {label[:60]!r} is one class, though it may list several. {WRITE_AS_LISTS}")
    _check_spellings(table, column, seen, insisted=insisted)
    for label, occurrences in seen.items():
        if may_mean_missing(label):
            table.note(
                f"the label {label!r} is a class (first: {occurrences.where}). "
                "If it means that a row has no label, leave the cell empty."
            )
    words = [label for label in seen if to_number(label) is None]
    if words and not insisted and are_mostly_numbers(seen):
        table.note(
            f"{column} holds numbers, and also {quote_list(words, 5)} (first: {seen[words[0]].where}). "
            "Each is a class."
        )


def _refuse_label_sets(seen: Seen) -> None:
    if label := _find_label_set(seen):
        raise UsageError(
            f"{seen[label].where}: the label {label[:60]!r} may list several classes, or be the name of one. "
            f"{WRITE_AS_LISTS} To make each whole text a class, give --regression false."
        )


def _check_spellings(table: Table, column: str, seen: Seen, *, insisted: bool) -> None:
    """Refuse two spellings of a number or a boolean. Names that differ in case may be meant to differ."""
    spellings = defaultdict(list)
    for label in seen:
        key = normalize_label(label)
        spellings[{"true": "1", "false": "0"}.get(key, key)].append(label)
    groups = [group for group in spellings.values() if len(group) > 1]
    if not groups:
        return
    found = " and ".join(f"{label[:60]!r} ({seen[label].where})" for label in groups[0][:3])
    if len(groups) > 1:
        found += f", and likewise {quote_list([label for group in groups[1:] for label in group], 6)}"
    if are_numbers_or_booleans(groups[0]) and not insisted:
        raise UsageError(
            f"{table.name}: {column} spells one value in several ways: {found}. "
            "Spell each class in one way, or give --regression false to keep them as separate classes."
        )
    table.note(
        f"these labels differ only in spelling, and are trained as separate classes: {found}. "
        "If they are one class, spell it in one way."
    )


def _words(column: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", column)}


def delimiters_in(labels: Collection[str]) -> list[str]:
    return sorted({found for label in labels for found in LIST_DELIMITERS.findall(label)})


def are_plainly_sets(labels: Collection[str]) -> bool:
    """Whether texts such as `food,price` can only be sets: not names with a comma, and not numbers."""
    if len(delimiters_in(labels)) != 1 or any(_PRINTED_LIST.fullmatch(label) for label in labels):
        return False
    joined = [parts for label in labels if len(parts := _split(label, LIST_DELIMITERS)) > 1]
    if delimiters_in(labels) == [","] and not all(re.search(r"[^\W\d]", "".join(each)) for each in joined):
        # One comma between digits may be a decimal one, and more may group thousands.
        longer = [",".join(parts) for parts in joined if len(parts) > 2]
        if any("." in label for label in labels) or all(map(_GROUPED_DIGITS.fullmatch, longer)):
            return False
    if 2 * len(_with_movable_parts(labels)) < len(joined):
        return False
    # "France" beside "Lyon, France" shows nothing. A part has to change places, or all have to stand alone.
    firsts = {parts[0] for parts in joined}
    return any(
        firsts.intersection(parts[1:]) - {parts[0]} or all(part in labels for part in parts)
        for parts in joined
    )


def _find_label_set(labels: Collection[str]) -> str | None:
    """Return a label that joins several, such as `food,price`, if the labels are sets rather than names."""
    lists = [label for label in labels if _PRINTED_LIST.fullmatch(label)]
    lengths_differ = len({label.count(",") for label in lists}) > 1  # unlike those of intervals, as in [0,5]
    for label in lists:
        if _PRINTED_ITEMS.search(label) or (lengths_differ and "," in label):
            return label

    joined = [label for label in labels if len(_split(label, LIST_DELIMITERS)) > 1]
    sets = _with_movable_parts(labels)
    if sets and 2 * len(sets) >= len(joined):
        return sets[0]

    parts = {label: _split(label, _NAME_DELIMITERS) for label in labels}
    joined = [label for label, each in parts.items() if len(each) > 1]
    sets = [
        label
        for label in joined
        if all(part in labels for part in parts[label])
        or (_reversed_occurs(label, labels) and any(part in labels for part in parts[label]))
    ]
    return sets[0] if len(sets) > 1 and 2 * len(sets) >= len(joined) else None


def _find_possible_label_set(labels: Collection[str]) -> str | None:
    """Return a label that may join several, where the evidence is too weak for a refusal."""
    for label in labels:
        listed, words = _split(label, LIST_DELIMITERS), _split(label, _NAME_DELIMITERS)
        if len(listed) > 1 and any(part in labels for part in listed):
            return label
        if len(words) > 1 and all(word in labels for word in words):
            return label
    return next(iter(_with_movable_parts(labels)), None)


def _with_movable_parts(labels: Collection[str]) -> list[str]:
    """Return the labels with a later part that comes first in another. In "Lyon, France" none does."""
    parts = {label: each for label in labels if (each := _split(label, LIST_DELIMITERS))}
    firsts = {each[0] for each in parts.values()}
    return [label for label, each in parts.items() if firsts.intersection(each[1:]) - {each[0]}]


def _split(label: str, delimiters: re.Pattern[str]) -> list[str]:
    return [part.strip() for part in delimiters.split(label) if part.strip()]


def _reversed_occurs(label: str, labels: Collection[str]) -> bool:
    delimiter = _NAME_DELIMITERS.search(label)
    return delimiter is not None and delimiter[0].join(reversed(_split(label, _NAME_DELIMITERS))) in labels

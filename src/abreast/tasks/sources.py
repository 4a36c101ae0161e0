"""Encodes a split with a built-in task: checks its columns, and encodes each shape of source by itself."""

import dataclasses
import difflib
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from abreast.data import Row, Table
from abreast.data.concat_table import ConcatTable, unlike_headers_error
from abreast.data.table import describe_places, normalize_name, quote_list
from abreast.errors import UsageError
from abreast.tasks.base import Task
from abreast.tasks.classification import Classification, MultiLabelClassification
from abreast.tasks.text import rows
from abreast.tasks.text.label_columns import IndicatorTable, label_column, text_columns, with_label_lists
from abreast.tasks.text.label_values import TableView
from abreast.tasks.text.rows import EncodingLog, Fields, RowSample
from abreast.tasks.text.token_ids import TARGET_MASKS, holds_ids
from abreast.tasks.unread_columns import (
    RowCheck,
    TrackedTable,
    check_classifier_columns,
    check_language_model_columns,
    is_metadata,
)
from abreast.tasks.user_task import is_built_in

_LEAST_LIKENESS = 0.8
"""How alike two names are, from 0 to 1, if one is a slip for the other."""
_FIELDS_WITH_FALLBACK = {"prompt_ids", "reference"}
"""Without these, a task takes the prompt and the answer from the ids."""


def encode_sources(task: Task, table: Table, log: EncodingLog) -> Iterator[Fields]:
    shapes = table.by_shape()
    if log.split == "test":
        log.metadata["places"] = describe_places(itertools.islice(table, task.settings.max_predict_samples))
    if not is_built_in(task) and len(shapes) > 1:
        raise unlike_headers_error(shapes[0], shapes[1])
    if has_classes(task) and isinstance(task, Classification):
        table = _multi_label_table(task, table, log) if isinstance(task, MultiLabelClassification) else table
        return task.encode_table(_classifier_table(task, table, log), log)
    if not is_built_in(task) or task.has_classes:
        return task.encode_table(_tracked(task, table, log), log)
    probes = [_Probe.of(task, shape, log) for shape in shapes]
    _refuse_misspelt_columns(table, {column for probe in probes for column in probe.read})
    if log.split != "test":
        _refuse_missing_targets(probes)
    if log.split == "train" and task.name != "embedding":
        for probe in probes:
            has_prompts = probe.metadata.get("has_prompts", task.name in ("seq2seq", "reward"))
            check_language_model_columns(
                task.settings, probe.table, task.name, probe.read, has_prompts=has_prompts
            )
    if len(shapes) > 1:
        return _in_turn(task, probes, log)
    return task.encode_table(_tracked(task, table, log), log)


def encode_part(task: Task, table: Table, log: EncodingLog) -> Iterator[Fields]:
    """Encode and pack some of the training rows, with the classes that the task has found before."""
    if has_classes(task):  # only on the train split does it look for classes
        return encode_sources(task, table, dataclasses.replace(log, split="validation"))
    return task.pack(encode_sources(task, table, log), log)


def encode_mixture(task: Task, joined: Table, sources: Sequence[Table], log: EncodingLog) -> Iterator[Fields]:
    """Encode one source after the other, and count the examples of each in the metadata's `sources`."""
    # This checks the sources against each other, and finds the classes of all.
    next(iter(encode_sources(task, joined, EncodingLog("train", log.metadata))), None)
    log.metadata.pop("class_counts", None)

    def encoded(source: Table, into: EncodingLog) -> Iterator[Fields]:
        own_log = dataclasses.replace(into, metadata={})
        yield from encode_part(task, source, own_log)
        _merge_metadata(into.metadata, own_log.metadata)

    firsts = [set(next(encoded(source, EncodingLog("train", {})), ())) for source in sources]
    if not all(firsts):
        raise UsageError(f"{sources[firsts.index(set())].name} is empty: it has no usable rows.")
    fields, counts = _stored_fields(list(zip(sources, firsts, strict=True))), [0] * len(sources)
    for number, source in enumerate(sources):
        for example in encoded(source, log):
            counts[number] += 1
            yield {name: example.get(name, []) for name in fields}
    log.metadata["sources"] = counts


def has_classes(task: Task) -> bool:
    return is_built_in(task) and task.has_classes


def require_alike_inputs(task: Task, tables: Collection[Table]) -> None:
    """Refuse to train a classifier on pairs and then to score it on single texts, or the reverse."""
    if not (has_classes(task) and isinstance(task, Classification)):
        return
    if isinstance(task, MultiLabelClassification):
        tables = [with_label_lists(table, task.settings) for table in tables]
    shapes = [shape for table in tables for shape in table.by_shape() if not holds_ids(shape, task.settings)]
    counts = [len(text_columns(shape, task.settings, label_column(shape, task.settings))) for shape in shapes]
    if len(set(counts)) > 1:
        raise unlike_headers_error(shapes[counts.index(2)], shapes[counts.index(1)])


def text_columns_among(task: Task, table: Table, columns: list[str]) -> list[str]:
    """Return those of the columns that are tokenised, which a classifier's labels are not."""
    labels = task.label_columns(table)
    return [column for column in columns if column not in labels]


@dataclasses.dataclass
class _Probe:
    """What a task reads from a table, and makes of it, as far as its first example."""

    table: Table
    read: set[str]
    fields: set[str]
    metadata: dict[str, Any]

    @classmethod
    def of(cls, task: Task, table: Table, log: EncodingLog) -> "_Probe":
        trial = EncodingLog(log.split, {})
        first = next(iter(task.encode_table(_tracked(task, table, trial), trial)), {})
        return cls(table, trial.columns_read & set(table.columns), set(first), trial.metadata)


def _in_turn(task: Task, probes: list[_Probe], log: EncodingLog) -> Iterator[Fields]:
    """Encode one shape after the other."""
    fields = _stored_fields([(probe.table, probe.fields) for probe in probes if probe.fields])
    for probe in probes:
        _merge_metadata(log.metadata, probe.metadata)
    for probe in probes:
        own_log = dataclasses.replace(log, metadata={})
        try:
            for example in task.encode_table(_tracked(task, probe.table, log), own_log):
                yield {name: example.get(name, []) for name in fields}
        finally:
            _merge_metadata(log.metadata, own_log.metadata)


def _stored_fields(sources: list[tuple[Table, set[str]]]) -> list[str]:
    """Return the fields for all examples of these tables, since the store needs the same ones in each."""
    labelled = [table for table, fields in sources if "labels" in fields]
    if labelled and (others := [table for table, fields in sources if "labels" not in fields]):
        raise unlike_headers_error(labelled[0], others[0])
    counts = Counter(name for _, fields in sources for name in fields)
    return sorted(
        name for name, n in counts.items() if n == len(sources) or name not in _FIELDS_WITH_FALLBACK
    )


def _merge_metadata(merged: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Lists are united, and a flag such as `has_prompts` holds only if it holds for every source."""
    for key, value in metadata.items():
        if isinstance(value, list):
            merged[key] = [*merged.get(key, []), *(item for item in value if item not in merged.get(key, []))]
        elif isinstance(value, bool):
            merged[key] = merged.get(key, True) and value
        else:
            merged.setdefault(key, value)


def _multi_label_table(task: MultiLabelClassification, table: Table, log: EncodingLog) -> Table:
    classes = None if log.split == "train" else task.labels.data_names or task.classes
    joined = with_label_lists(table, task.settings, classes)
    if isinstance(joined, IndicatorTable):
        log.columns_read.update(joined.indicators)
        if log.split == "train":
            table.note(
                f"each of the columns {quote_list(joined.indicators)} is a class. To predict only one, name "
                "it with --target_column."
            )
    return joined


def _classifier_table(task: Task, table: Table, log: EncodingLog) -> Table:
    """Give every shape the column names of the first, so that one pass finds the classes of all."""
    settings, shapes = task.settings, table.by_shape()
    all_columns = []
    for shape in shapes:
        label = label_column(shape, task.settings)
        if label is None and log.split != "test":
            if len(shapes) == 1:
                return _tracked(task, table, log)  # the task says why it finds no label
            rows.target_column(shape, settings, log, rows.LABEL_COLUMNS)
        if holds_ids(shape, settings):
            if len(shapes) > 1:
                raise unlike_headers_error(shapes[0], shapes[1] if shape is shapes[0] else shape)
            return _tracked(task, table, log)
        texts = text_columns(shape, settings, label)
        if label and log.split == "train":
            check_classifier_columns(settings, shape, texts, label)
        all_columns.append([*texts, label])
    _refuse_misspelt_columns(table, {column for columns in all_columns for column in columns if column})
    if len(shapes) == 1:
        return _tracked(task, table, log)
    require_alike_inputs(task, [table])
    _refuse_numbers_beside_names(shapes, [columns[-1] for columns in all_columns])
    names = max(all_columns, key=lambda columns: columns[-1] is not None)
    renamed = [
        _RenamedTable(
            _tracked(task, shape, log),
            {new: old for new, old in zip(names, columns, strict=True) if new and old},
        )
        for shape, columns in zip(shapes, all_columns, strict=True)
    ]
    return ConcatTable(table.name, renamed, ())


class _RenamedTable(TableView):
    """Some columns of a table, under other names."""

    def __init__(self, table: Table, old_names: dict[str, str]) -> None:
        super().__init__(table, list(old_names))
        self._old_names = old_names

    def __iter__(self) -> Iterator[Row]:
        for row in self._table:
            yield Row({new: row.values.get(old) for new, old in self._old_names.items()}, row.where)

    def class_names(self, column: str) -> list[str] | None:
        return self._table.class_names(self._old_names.get(column, column))


def _refuse_numbers_beside_names(shapes: list[Table], labels: list[str | None]) -> None:
    by_kind = {
        RowSample(shape).mostly(normalize_name(label), lambda value: str(value).strip()[-1].isdigit()): shape
        for shape, label in zip(shapes, labels, strict=True)
        if label
    }
    if len(by_kind) > 1:
        raise UsageError(
            f"The labels of {by_kind[True].name} are numbers, and those of {by_kind[False].name} are names. "
            "Write them in the same way, or each class would count as two."
        )


def _refuse_misspelt_columns(table: Table, read: set[str]) -> None:
    """Refuse a file that lacks a column which is read from others, and has one of nearly that name."""
    wanted = {normalize_name(column) for column in read}
    for file in table.files():
        own = {normalize_name(column): column for column in file.columns}
        unread = [name for name in own if name not in wanted and not is_metadata(name)]
        for name in sorted(wanted - own.keys()):
            if near := difflib.get_close_matches(name, unread, 1, _LEAST_LIKENESS):
                raise UsageError(
                    f"{file.name} has the column {own[near[0]]!r}, where other files have {name!r}. "
                    "Correct its header, or give the column a name of its own."
                )


def _refuse_missing_targets(probes: list[_Probe]) -> None:
    """Refuse prompts without answers, where another source has the same column with its answers."""
    answered = [probe for probe in probes if probe.metadata.get("has_prompts")]
    for probe in probes:
        if probe.metadata.get("has_prompts") is False:
            for other in answered:
                if probe.read < other.read:
                    raise unlike_headers_error(other.table, probe.table)


def _tracked(task: Task, table: Table, log: EncodingLog) -> Any:
    if not is_built_in(task):  # only its author knows which columns matter
        return TrackedTable(table, log.columns_read)
    settings = task.settings
    read = [
        name for name in (settings.text_column, settings.text_pair_column, settings.target_column) if name
    ]
    if task.name.endswith("-lm") and holds_ids(table, settings):
        read += TARGET_MASKS
    return TrackedTable(table, log.columns_read, RowCheck(table.columns, read, scored=log.split != "test"))

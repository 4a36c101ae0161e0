"""Reads Parquet files and `datasets.Dataset` objects, one Arrow batch at a time."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, cast

import pyarrow as pa

from abreast.data.file_bytes import CHUNK_BYTES, open_bytes
from abreast.data.limits import MAX_NESTING, MAX_ROW_CHARACTERS, check_row, too_deep_error
from abreast.data.table import Row, Table, duplicates, make_fingerprint, quote_list
from abreast.errors import UsageError

_BATCH_ROWS = 1024


class ArrowTable(Table):
    def __init__(self, name: str, schema: pa.Schema) -> None:
        super().__init__(name)
        self.columns, self._schema = schema.names, schema
        if twice := duplicates(self.columns):
            raise UsageError(f"{name} has the column {quote_list(twice)} more than once. Rename one.")
        if any(_nesting_depth(field.type) >= MAX_NESTING for field in schema):
            raise too_deep_error(name)

    def __iter__(self) -> Iterator[Row]:
        return self.rows_after(0)

    def null_keys(self, column: str) -> set[str] | None:
        return set(_null_fields(self._schema.field(column).type)) if column in self.columns else set()

    def rows_after(self, number: int, batches: Iterable[Any] | None = None) -> Iterator[Row]:
        """Yield the rows of `batches`, by default of all, numbered as if `number` came before them."""
        for batch in self._batches() if batches is None else batches:
            is_large = batch.nbytes > MAX_ROW_CHARACTERS
            try:
                rows = batch.to_pylist()
            except UnicodeDecodeError:
                raise UsageError(
                    f"{self.name}, rows {number + 1} to {number + len(batch)}: a text is not valid "
                    "UTF-8. Write the data again with its text decoded."
                ) from None
            for values in rows:
                number += 1
                where = f"{self.name}, row {number}"
                yield Row(check_row(values, where) if is_large else values, where)

    @abstractmethod
    def _batches(self) -> Iterator[Any]: ...


class ParquetTable(ArrowTable):
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            schema = file.schema_arrow
            sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
            self._group_starts = list(accumulate(sizes, initial=0))
        super().__init__(str(path), schema)
        # `datasets` records its features here.
        written = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        self._features = written.get("info", {}).get("features", {})

    def class_names(self, column: str) -> list[str] | None:
        feature = self._features.get(column)
        feature = feature.get("feature", feature) if isinstance(feature, dict) else feature  # of a list
        is_class_label = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        return feature["names"] if is_class_label else None

    def fingerprint(self) -> str:
        with open_bytes(self._path) as file:
            return make_fingerprint("parquet", hashlib.file_digest(cast(Any, file), "sha256").hexdigest())

    def rows_of_part(self, part: int, parts: int) -> tuple[int, int]:
        """Return the range of rows of one of `parts` runs of whole row groups."""
        starts, groups = self._group_starts, len(self._group_starts) - 1
        return starts[groups * part // parts], starts[groups * (part + 1) // parts]

    def rows_between(self, first: int, last: int) -> Iterator[Row]:
        """`last` is the end of a row group. No group before that of `first` is read."""
        return self.rows_after(first, self._batches(first, last) if first < last else ())

    def _batches(self, first: int = 0, last: int | None = None) -> Iterator[Any]:
        with self._open() as file:
            # Arrow would keep everything in memory if it were asked for all row groups at once.
            for group, (start, end) in enumerate(pairwise(self._group_starts)):
                if end <= first or (last is not None and start >= last):
                    continue
                for batch in file.iter_batches(_BATCH_ROWS, row_groups=[group], use_threads=False):
                    yield batch.slice(min(max(first - start, 0), len(batch)))
                    start += len(batch)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        from pyarrow.parquet import ParquetFile

        with open_bytes(self._path) as file:
            if not file.seekable():
                raise UsageError(f"{self._path} is Parquet inside a compressed file. Unpack it.")
            try:
                yield ParquetFile(file, buffer_size=CHUNK_BYTES, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                raise UsageError(
                    f"{self._path} is not a whole Parquet file: {str(error).strip().rstrip('.')}. "
                    "Copy or write it again."
                ) from None


class DatasetTable(ArrowTable):
    def __init__(self, dataset: Any, name: str) -> None:
        super().__init__(name, dataset.features.arrow_schema)
        self._dataset = dataset.with_format("arrow")

    def class_names(self, column: str) -> list[str] | None:
        feature = self._dataset.features.get(column)
        return getattr(getattr(feature, "feature", feature), "names", None)

    def fingerprint(self) -> str:
        # The Dataset's own fingerprint depends on paths and times, and may be random.
        content = hashlib.sha256()
        for batch in self._batches():
            sink = pa.BufferOutputStream()
            batch = batch.combine_chunks().replace_schema_metadata()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write(batch)
            content.update(sink.getvalue())
        return make_fingerprint("dataset", content.hexdigest(), list(map(self.class_names, self.columns)))

    def _batches(self) -> Iterator[Any]:
        return self._dataset.iter(_BATCH_ROWS)


def _null_fields(kind: pa.DataType) -> Iterator[str]:
    for field in map(kind.field, range(kind.num_fields)):
        if pa.types.is_struct(kind) and pa.types.is_null(field.type):
            yield field.name
        yield from _null_fields(field.type)


def _nesting_depth(kind: pa.DataType) -> int:
    return max((1 + _nesting_depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)

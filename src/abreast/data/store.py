"""Tokenized examples in one memory-mapped Arrow file, which is kept between runs.

Each field is a column of lists of 32-bit words. Whether those are integers or floats may be known only
after the first batches are written, so the last batch, which is empty, says it, along with the metadata.
A file is named `KEY-CONTENT.arrow` after two digests: it appears whole or not at all, and damage shows.
"""

import copy
import hashlib
import io
import json
import os
import uuid
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, chain
from numbers import Integral
from pathlib import Path
from typing import Any, overload

import numpy as np
import pyarrow as pa
from filelock import FileLock

from abreast.errors import JobError, UsageError

Example = dict[str, np.ndarray]

_BATCH_NUMBERS = 1 << 20
_BATCH_EXAMPLES = 1 << 14
_COLUMN = pa.list_(pa.int32())
_FORMAT_VERSION = 1
_DIGITS = 32


class TokenStore(Sequence[Example]):
    """Examples as read-only arrays. Processes share the file's pages, and a pickle holds only its path.

    A stream's examples are in no file, and come as the bytes that it would hold.
    """

    def __init__(self, path: Path | bytes, fingerprint: str, selection: np.ndarray | None = None) -> None:
        self.path, self.fingerprint, self._selection = path, fingerprint, selection
        try:
            reader = pa.ipc.open_file(
                pa.py_buffer(path) if isinstance(path, bytes) else pa.memory_map(str(path))
            )
        except FileNotFoundError:
            raise JobError(f"The cache file {path!s} was removed while in use. Run again.") from None
        last = reader.num_record_batches - 1
        notes = json.loads(reader.get_batch_with_custom_metadata(last).custom_metadata[b"abreast"])
        self.metadata: dict[str, Any] = notes["metadata"]
        self._types: dict[str, str] = notes["types"]
        batches = [reader.get_batch(index) for index in range(last)]
        self._starts = list(accumulate(map(len, batches), initial=0))
        self._batches = [
            {field: _arrays(batch[field], kind) for field, kind in self._types.items()} for batch in batches
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenStore, (self.path, self.fingerprint, self._selection)

    def __len__(self) -> int:
        return self._starts[-1] if self._selection is None else len(self._selection)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "TokenStore": ...
    def __getitem__(self, index: int | slice) -> "Example | TokenStore":
        if isinstance(index, slice):
            return self.select(np.arange(*index.indices(len(self))))
        row = range(self._starts[-1])[index] if self._selection is None else int(self._selection[index])
        batch = bisect_right(self._starts, row) - 1
        row -= self._starts[batch]
        return {
            field: numbers[offsets[row] : offsets[row + 1]]
            for field, (offsets, numbers) in self._batches[batch].items()
        }

    def lengths(self, field: str) -> np.ndarray:
        """How many numbers each example has in `field`."""
        return self._gather([np.diff(batch[field][0]) for batch in self._batches]).astype(np.int64)

    def values(self, field: str) -> np.ndarray:
        """The one number that each example has in `field`."""
        if (self.lengths(field) != 1).any():
            raise ValueError(f"Not every example has exactly one number in {field!r}.")
        columns = [batch[field] for batch in self._batches]
        # Examples outside the selection may have any length, so each gets one place whatever it holds.
        return self._gather([np.pad(numbers, (0, 1))[offsets[:-1]] for offsets, numbers in columns])

    def occurring(self, ids: Sequence[int], fields: Sequence[str]) -> list[int]:
        """Return those of `ids` that these fields hold anywhere in the file, whatever a view selects."""
        found = np.zeros(len(ids), bool)
        for batch in self._batches:
            for field in fields:
                found |= np.isin(ids, batch[field][1])
        return sorted(np.asarray(ids)[found].tolist())

    def select(self, indices: np.ndarray) -> "TokenStore":
        """A view of the examples at `indices`, or where a mask is true."""
        rows = np.arange(len(self)) if self._selection is None else self._selection
        view = copy.copy(self)
        view._selection = rows[indices] if len(indices) else rows[:0]
        chosen = view._selection.astype("<i8").tobytes()
        view.fingerprint = hashlib.sha256(self.fingerprint.encode() + chosen).hexdigest()
        return view

    def __copy__(self) -> "TokenStore":
        twin = object.__new__(TokenStore)
        vars(twin).update(vars(self))
        return twin

    def _gather(self, parts: list[np.ndarray]) -> np.ndarray:
        whole = np.concatenate(parts) if parts else np.empty(0, np.int32)
        return whole if self._selection is None else whole[self._selection]


def _arrays(column: pa.ListArray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    # Straight from the buffers: `to_numpy` imports pandas.
    _, offsets, _, numbers = column.buffers()
    return (
        np.frombuffer(memoryview(offsets).toreadonly(), np.int32, len(column) + 1),
        np.frombuffer(memoryview(numbers or b"").toreadonly(), kind, len(column.values)),
    )


class _Column:
    """One field of the batch that is being filled."""

    def __init__(self, field: str) -> None:
        self.field = field
        self.kind: str | None = None
        self.offsets = array("i", [0])
        self.numbers: array[Any] = array("i")

    def add(self, numbers: Sequence[float]) -> None:
        if self.kind is None and len(numbers):
            self.kind = "i" if isinstance(numbers[0], Integral) else "f"
            self.numbers = array(self.kind)
        try:
            self.numbers.fromlist(numbers.tolist() if isinstance(numbers, np.ndarray) else list(numbers))
        except OverflowError:
            raise UsageError(f"{self.field} holds {max(numbers, key=abs)}, which exceeds 32 bits.") from None
        self.offsets.append(len(self.numbers))

    def take(self) -> pa.Array:
        words = pa.Array.from_buffers(pa.int32(), len(self.numbers), [None, pa.py_buffer(self.numbers)])
        buffers = [None, pa.py_buffer(self.offsets)]
        lists = pa.Array.from_buffers(_COLUMN, len(self.offsets) - 1, buffers, children=[words])
        self.offsets, self.numbers = array("i", [0]), array(self.kind or "i")
        return lists


def serialize(examples: Iterable[Mapping[str, Sequence[float]]], metadata: dict[str, Any]) -> Iterator[bytes]:
    """The file that `TokenStore` reads, a batch at a time. `metadata` is read after the last example."""
    examples = iter(examples)
    first = next(examples, None)
    columns = {field: _Column(field) for field in first or ()}
    schema = pa.schema([(field, _COLUMN) for field in columns])
    sink = io.BytesIO()

    def batch() -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays([column.take() for column in columns.values()], schema=schema)

    with pa.ipc.new_file(sink, schema) as writer:
        count = size = 0
        for example in chain([] if first is None else [first], examples):
            if example.keys() != columns.keys():
                raise ValueError(f"An example has the fields {list(example)}, but the first {list(columns)}.")
            for field, numbers in example.items():
                columns[field].add(numbers)
                size += len(numbers)
            count += 1
            if count == _BATCH_EXAMPLES or size >= _BATCH_NUMBERS:
                writer.write_batch(batch())
                count = size = 0
                yield sink.getvalue()
                sink.seek(0)
                sink.truncate()
        if count:
            writer.write_batch(batch())
        notes = {"types": {field: c.kind or "i" for field, c in columns.items()}, "metadata": metadata}
        writer.write_batch(batch(), custom_metadata={"abreast": json.dumps(notes)})
    yield sink.getvalue()


def cache_folder() -> Path:
    if chosen := os.environ.get("ABREAST_CACHE"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "abreast").absolute()


def cached_store(
    key: Mapping[str, Any],
    build: Callable[[dict[str, Any]], Iterable[Mapping[str, Sequence[float]]]],
    *,
    rebuild: bool = False,
) -> tuple[TokenStore, bool]:
    """The store for `key`, and whether it was reused.

    Otherwise `build(metadata)` yields its examples, and may fill `metadata`, which is kept with them.
    """
    described = json.dumps([_FORMAT_VERSION, dict(key)], sort_keys=True)
    name = hashlib.sha256(described.encode()).hexdigest()[:_DIGITS]
    folder = cache_folder()
    with ExitStack() as held:
        with _explained(folder):
            # Looked for before the lock too, so that a cache that is read-only can be used.
            path = None if rebuild else _find_intact(folder, name)
            if path is None:
                folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(folder / f"{name}.lock"))
                path = None if rebuild else _find_intact(folder, name)
        if path:
            return TokenStore(path, name), True
        metadata: dict[str, Any] = {}
        return TokenStore(_write(folder, name, serialize(build(metadata), metadata)), name), False


def _find_intact(folder: Path, name: str) -> Path | None:
    for path in folder.glob(f"{name}-*.arrow"):
        try:
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        except FileNotFoundError:  # another process has just replaced it
            continue
        if path.stem == f"{name}-{content[:_DIGITS]}":
            return path
    return None


def _write(folder: Path, name: str, pieces: Iterable[bytes]) -> Path:
    partial = folder / f"{name}-{uuid.uuid4().hex}.partial"
    content = hashlib.sha256()
    with _explained(folder):
        for abandoned in folder.glob(f"{name}-*.partial"):
            abandoned.unlink(missing_ok=True)
    try:
        for piece in pieces:  # outside `_explained`: an error of the builder is not the cache's
            content.update(piece)
            with _explained(folder), partial.open("ab") as file:
                file.write(piece)
        with _explained(folder):
            path = partial.replace(folder / f"{name}-{content.hexdigest()[:_DIGITS]}.arrow")
            for outdated in set(folder.glob(f"{name}-*.arrow")) - {path}:
                outdated.unlink(missing_ok=True)
        return path
    finally:
        if partial.exists():
            partial.unlink()


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"The token cache in {folder} cannot be written: {error.strerror or error}. "
            "Set ABREAST_CACHE to a folder that is writable and has room, or delete old files from this one."
        ) from None

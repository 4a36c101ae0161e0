"""The checksum of a data set that is given as an object."""

from collections.abc import Callable, Mapping
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch

from abreast.fingerprint.comparison import IN_PART
from abreast.fingerprint.values import Checksum

_ROWS_AT_ONCE = 4096
_MOST_COMPUTED, _MOST_COMPUTED_WITH_MEDIA = 20_000, 128
"""Of a data set that computes its examples, no more are read, since that may take as long as an epoch."""
_READ_TWICE = 16
_LEAST_NUMBERS_OF_MEDIA = 1024


def describe_examples(dataset: Any, read: Callable[[int], Any], *, is_stored: bool) -> str:
    """Return the entry for every field of every example.

    `read(index)` gives an example with its random transforms seeded. `is_stored` is true of a plain list.
    """
    count = f"{len(dataset):,} examples"
    if _is_plain_table(dataset):
        checksum = Checksum()
        for batch in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
            for name in sorted(dataset.format["columns"] or batch.column_names):
                _add_column(checksum.add(name), batch[name].combine_chunks())
        return f"{count} with the checksum {checksum}"
    if is_stored:
        checksum = Checksum()
        for index in range(len(dataset)):
            checksum.add(dataset[index])
        return f"{count} with the checksum {checksum}"
    first = range(min(len(dataset), _READ_TWICE))
    (once, has_media), (again, _) = _of_computed(read, first), _of_computed(read, first)
    if str(once) != str(again):
        return f"{count} that differ each time they are read{IN_PART}"
    most = min(len(dataset), _MOST_COMPUTED_WITH_MEDIA if has_media else _MOST_COMPUTED)
    checksum, has_media = _of_computed(read, np.linspace(0, len(dataset) - 1, most).round().astype(int))
    checksum.is_whole &= most == len(dataset) and not has_media
    return f"{count} with the checksum {checksum}"


def _is_plain_table(dataset: Any) -> bool:
    """Whether the rows are used as they are stored. Pictures and sounds are structs, which get decoded."""
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return False
    return not any("struct" in str(kind) for kind in dataset.data.schema.types)


def _add_column(checksum: Checksum, column: Any) -> None:
    if isinstance(column, pa.ExtensionArray):
        _add_column(checksum, column.storage)
    elif isinstance(column, pa.ListArray | pa.LargeListArray):
        _add_column(checksum, column.value_lengths())
        _add_column(checksum, column.flatten())
    elif isinstance(column, pa.FixedSizeListArray):
        _add_column(checksum, column.flatten())
    else:
        checksum.add(column.to_numpy(zero_copy_only=False))


def _of_computed(read: Callable[[int], Any], indices: Any) -> tuple[Checksum, bool]:
    """Return the checksum of these examples, and whether they hold pictures or sounds."""
    checksum, has_media = Checksum(), False
    for index in indices:
        example = read(int(index))
        parts = example if isinstance(example, tuple) else (example,)
        fields = example.items() if isinstance(example, Mapping) else enumerate(parts)
        for name, value in sorted(fields, key=lambda field: str(field[0])):
            if _is_media(value):  # another processor decodes and resizes it with other rounding errors
                numbers, has_media = torch.as_tensor(value), True
                value = list(numbers.shape), f"{numbers.double().abs().mean():.2g}"
            checksum.add(name, value)
    return checksum, has_media


def _is_media(value: Any) -> bool:
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    return is_array and "float" in str(value.dtype) and np.prod(value.shape) >= _LEAST_NUMBERS_OF_MEDIA

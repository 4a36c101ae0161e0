"""`Encoder`: the half of a task that turns rows into sequences of tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from abreast.data import Row, Table
from abreast.errors import UsageError
from abreast.options import Settings
from abreast.options.settings import DataOptions
from abreast.tasks.text.rows import EncodingLog, Fields
from abreast.tasks.text.vocabulary import Vocabulary


class Encoder:
    """It needs the tokenizer and the settings about the data, and never sees a model."""

    name: str
    token_settings: ClassVar[Sequence[str]] = [
        name
        for name in DataOptions.model_fields
        if not name.endswith(("_file", "_samples", "_cache", "streaming", "_weights"))
    ]
    """The settings that `encode` reads. The data is encoded anew when one of them changes."""
    has_classes: ClassVar[bool] = False
    """Whether it finds its classes in the training data."""

    def __init__(self, settings: Settings, config: Any, vocabulary: Vocabulary) -> None:
        self.settings, self.config, self.vocabulary = settings, config, vocabulary
        self.configure()

    @property
    def tokenizer(self) -> Any:
        return self.vocabulary.tokenizer

    @property
    def max_length(self) -> int:
        return self.vocabulary.max_length

    def encode(self, row: dict[str, Any]) -> Mapping[str, Any] | None:
        """Turn a row into numbers and lists of numbers, by name. Return None to skip the row."""
        raise UsageError(f"The task {self.name} must define encode(self, row).")

    def configure(self) -> None:
        """Change `self.config` before the model is built, for example to give the head its size."""

    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]:
        """Encode a split. Override this to tokenize in batches, or to make several examples of a row."""
        return _encode_rows(self.encode, table, log)

    def pack(self, examples: Iterator[Fields], log: EncodingLog) -> Iterator[Fields]:
        """Join encoded examples into those that are stored and counted."""
        return examples

    def cache_key(self) -> Any:
        """Return, as JSON, what shapes the examples beside the data, the tokenizer and `token_settings`."""
        return None

    def load_metadata(self, metadata: dict[str, Any] | None) -> None:
        """Take in what `encode_table` put in `log.metadata` for the training data. None means no data."""

    def label_columns(self, table: Table) -> set[str | None]:
        """Return the columns that are read, but not tokenised."""
        return set()


def _encode_rows(encode: Callable[[dict[str, Any]], Any], table: Table, log: EncodingLog) -> Iterator[Fields]:
    kinds: dict[str, str] = {}
    for row in table:
        encoded = _encode_row(encode, row, log)
        if encoded is None:
            log.count("skipped by the task", row)
            continue
        arrays = {name: _as_array(name, value, row) for name, value in encoded.items()}
        scalars = sorted(name for name, array in arrays.items() if array.ndim == 0)
        shape = log.metadata.setdefault("fields", sorted(arrays)), log.metadata.setdefault("scalars", scalars)
        if (sorted(arrays), scalars) != shape:
            raise UsageError(
                f"{row.where}: encode returned other fields than for the first row, which had "
                f"{', '.join(shape[0])}. Return the same names for every row, each always a number or a list."
            )
        for name, array in arrays.items():
            # The cache keeps one type for a field, and would cut a later 0.5 to 0.
            if array.size and kinds.setdefault(name, array.dtype.kind) != "f" and array.dtype.kind == "f":
                raise UsageError(
                    f"{row.where}: {name} holds floats, after whole numbers. Use float() for all."
                )
        yield {name: array.reshape(-1).tolist() for name, array in arrays.items()}


def _encode_row(
    encode: Callable[[dict[str, Any]], Any], row: Row, log: EncodingLog
) -> Mapping[str, Any] | None:
    try:
        encoded = encode(row.values)
    except KeyError as error:
        raise UsageError(
            f"{row.where}: the task looked up {error} in vain. The row has {', '.join(row.values)}."
        ) from error
    except Exception as error:
        error.add_note(f"The task was encoding {row.where}.")
        raise
    if encoded is None and log.split == "test":
        raise UsageError(
            f"{row.where}: the task skipped a test row, but predictions go by position. Remove it."
        )
    if not (encoded is None or isinstance(encoded, Mapping)):
        raise UsageError(f"{row.where}: encode must return a dict or None, not a {type(encoded).__name__}.")
    return encoded


def _as_array(name: str, value: Any, row: Row) -> np.ndarray:
    is_nested = isinstance(value, list | tuple) and any(isinstance(each, list | tuple) for each in value)
    array = np.asarray(None if is_nested else value)
    if array.ndim > 1 or array.dtype.kind not in "biuf":
        raise UsageError(
            f"{row.where}: encode gave {name} the value {str(value)[:40]!r}. Each field must be a number "
            "or a flat list of numbers. Give each sequence a name of its own, and convert a CSV's texts."
        )
    return array

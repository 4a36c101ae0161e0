"""Reads and collates the user's examples, with their random transforms seeded by example."""

import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader

from abreast.errors import UsageError
from abreast.models.lora import base_model_of

Key = tuple[int, int]
"""An epoch, and the index of an example."""


def seed_host_generators(*key: int) -> None:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def host_generators_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def model_columns(model: Any, label_names: Sequence[str]) -> set[str]:
    """Return the columns that the Trainer keeps under `remove_unused_columns`."""
    return {*inspect.signature(base_model_of(model).forward).parameters, "label", "label_ids", *label_names}


def without_unused_columns(dataset: Any, columns: set[str] | None) -> Any:
    if isinstance(dataset, torch.utils.data.IterableDataset | datasets.IterableDataset):
        raise UsageError(
            "abreast's Trainer needs a data set with a length and an index, not an iterable one."
        )
    if columns is None:
        return dataset
    if not isinstance(dataset, datasets.Dataset):
        return _KeptColumns(dataset, columns)
    if not columns.intersection(dataset.column_names):
        raise UsageError(
            f"The model takes none of the data's columns ({', '.join(dataset.column_names)}). Tokenise the "
            "data or, if a transform or the collator reads them, set remove_unused_columns=False."
        )
    return dataset.remove_columns([name for name in dataset.column_names if name not in columns])


@dataclass(frozen=True)
class _KeptColumns:
    dataset: Any
    columns: set[str]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        example = self.dataset[index]
        if not isinstance(example, Mapping):
            return example
        return {name: value for name, value in example.items() if name in self.columns}


@dataclass(frozen=True)
class BatchReader:
    """Maps a list of keys to their batch, so that a DataLoader's processes can do the work."""

    dataset: Any
    collator: Callable[[list[Any]], Any]
    seed: int

    def example(self, key: Key) -> Any:
        """Leaves the host's generators seeded, so call it under `host_generators_kept`."""
        seed_host_generators(self.seed, *key)
        return self.dataset[key[1]]

    def __getitem__(self, keys: Sequence[Key]) -> Any:
        with host_generators_kept():
            return self.collator([self.example(key) for key in keys])


def read_ahead(reader: Any, batches: Iterable[Sequence[Key]], args: Any) -> Iterator[Any]:
    """Yield the batches in order. `dataloader_num_workers` processes prepare those that come next."""
    workers = args.dataloader_num_workers
    if not workers:
        return (reader[keys] for keys in batches)
    loader = DataLoader(
        reader,
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        collate_fn=_unchanged,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        generator=torch.Generator(),  # or it would draw from the global one
    )
    return iter(loader)


def _unchanged(batch: Any) -> Any:
    return batch

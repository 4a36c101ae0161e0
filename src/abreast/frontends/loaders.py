"""Takes a Trainer's data loader apart, so that every rank knows all of its batches and reads only its own."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from transformers.trainer_utils import RemoveColumnsCollator, has_length

from abreast.cluster.devices import on_host
from abreast.cluster.ranks import Ranks
from abreast.fingerprint.values import Checksum
from abreast.frontends.reading import BatchReader, ExampleKey
from abreast.parallel.randomness import host_generators_kept, seed_host_generators


class GlobalLoader:
    """The batches of a loader over all ranks, as lists of keys for `reader`. Every rank makes the same calls.

    A DataLoader over a data set with an index gives indices, and one over an iterable gives its examples.
    Any other loader is opaque: each of its finished batches is one key.
    """

    def __init__(self, loader: Any, seed: int, ranks: Ranks, *, keep_last: bool = False) -> None:
        self.original, self._seed, self._ranks = loader, seed, ranks
        self._source: Any = loader
        self._seeded = [loader]
        self._next_epoch = 0
        self._begun: tuple[int, Iterator[list[ExampleKey]]] | None = None
        self.reader, self.is_opaque = BatchReader(None, operator.itemgetter(0), seed), True
        self.length = len(loader) if has_length(loader) else None
        """The batches of an epoch, if that is known. It is final once an epoch has begun."""
        self.examples: int | None = None
        """The examples of an epoch, likewise."""
        if isinstance(loader, DataLoader) and type(loader).__module__.startswith(("torch.", "accelerate.")):
            self._take_apart(loader, keep_last)

    def _take_apart(self, loader: Any, keep_last: bool) -> None:
        dataset, sampler, collator, columns = loader.dataset, loader.batch_sampler, loader.collate_fn, None
        dataset = dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset
        sampler = sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler
        if isinstance(collator, RemoveColumnsCollator):
            collator, columns = collator.data_collator, collator.signature_columns
        if sampler is None:  # the data set makes the batches
            return
        if isinstance(dataset, IterableDataset):
            drops = loader.drop_last and not keep_last
            self._source = DataLoader(
                dataset, sampler.batch_size, num_workers=loader.num_workers, collate_fn=list, drop_last=drops
            )
            self.examples = len(dataset) if has_length(dataset) else None  # type: ignore[arg-type]
            self.reader = BatchReader(None, collator, self._seed, columns)
        elif has_length(sampler):
            if keep_last and type(sampler) is BatchSampler:
                sampler = BatchSampler(sampler.sampler, sampler.batch_size, drop_last=False)
            self._source, self.reader = sampler, BatchReader(dataset, collator, self._seed, columns)
        else:
            return
        self._seeded, self.is_opaque = [dataset, sampler, getattr(sampler, "sampler", None)], False
        self.length = len(self._source) if has_length(self._source) else None

    @property
    def is_stream(self) -> bool:
        return self.reader.dataset is None

    def peek(self, epoch: int, count: int) -> list[list[ExampleKey]]:
        """Return the epoch's first batches. `batches` gives them again, since a stream is read only once."""
        batches = self.batches(epoch)
        first = list(itertools.islice(batches, count))
        self._begun = epoch, itertools.chain(first, batches)
        return first

    def batches(self, epoch: int) -> Iterator[list[ExampleKey]]:
        begun, self._begun = self._begun, None
        if begun and begun[0] == epoch:
            return begun[1]
        if self.is_stream:
            numbers = itertools.count()
            lists = ([batch] if self.is_opaque else batch for batch in self._of_all_ranks(epoch, 1))
            return ([ExampleKey(epoch, next(numbers), each) for each in batch] for batch in lists)
        if not any(hasattr(each, "set_epoch") for each in self._seeded[1:]):
            for earlier in range(self._next_epoch, epoch):  # a sampler's own generator has to catch up
                list(self._of_this_rank(earlier))
        indices, self._next_epoch = list(self._of_all_ranks(epoch, None)), epoch + 1
        self.length, self.examples = len(indices), sum(map(len, indices))
        return ([ExampleKey(epoch, index) for index in batch] for batch in indices)

    def _of_all_ranks(self, epoch: int, at_once: int | None) -> Iterator[Any]:
        """Yield rank 0's batches or, if the user's code gives each rank others, those of all in turn."""
        own, ranks = self._of_this_rank(epoch), self._ranks
        if ranks.size == 1:
            yield from own
            return
        first = on_host(list(itertools.islice(own, 1)))
        readers = ranks.size if len(set(ranks.all_gather_object(str(Checksum().add(first))))) > 1 else 1
        lengths = ranks.all_gather_object(len(self._source) if has_length(self._source) else None)[:readers]
        self.length = None if None in lengths else sum(filter(None, lengths))
        if readers > 1 and self.is_stream and self.examples is not None:
            self.examples = sum(ranks.all_gather_object(len(self._source.dataset)))
        own = itertools.chain(first, own) if ranks.rank < readers else iter(())
        while any(by_rank := ranks.all_gather_object(on_host(list(itertools.islice(own, at_once))))):
            yield from (each for row in itertools.zip_longest(*by_rank) for each in row if each is not None)

    def _of_this_rank(self, epoch: int) -> Iterator[Any]:
        """Iterate under seeded generators, so that a shuffle is the same on every rank and after a resume."""
        for each in self._seeded:
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        with host_generators_kept():
            seed_host_generators(self._seed, epoch)
            batches = iter(self._source if self.is_stream else list(self._source))
        if not self.is_stream:
            yield from batches
        for number in itertools.count():
            with host_generators_kept():
                seed_host_generators(self._seed, epoch, number, 1)
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

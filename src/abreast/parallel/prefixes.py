"""Finds the prefixes that sequences share, and what it saves to run some examples together.

In sorted order, sequences are the leaves of their prefix tree from left to right. Each adds to the tree what
it does not share with the one before it.
"""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

LEAST_SHARED = 0.02
"""A smaller share of repeated tokens would not repay the work of attending in a tree."""


class Shareable(NamedTuple):
    """What the splitter knows of an example whose beginning may be computed once for several."""

    tokens: bytes
    """Its first sequence, from `token_bytes`."""
    repeated: int
    """The tokens that it repeats itself, as a pair does its prompt."""
    key_cost: float
    """The memory of a repeated token, whose key is still gathered, as a share of a computed token's."""
    attention_cost: float


def token_bytes(sequence: Mapping[str, Any]) -> bytes:
    """Return eight bytes for each token, which are equal where the model's input is."""
    ids, types = np.asarray(sequence["input_ids"], np.int64), sequence.get("token_type_ids", ())
    return (ids + (np.asarray(types, np.int64) << 32) if len(types) else ids).tobytes()


def sorted_by_prefix(sequences: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted order, and how many tokens each sequence in it shares with the one before."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    shared = [_common_tokens(sequences[one], sequences[other]) for one, other in itertools.pairwise(order)]
    return np.array(order), np.array([0, *shared])


def _common_tokens(one: bytes, other: bytes) -> int:
    if one[:8] != other[:8]:
        return 0
    count = min(len(one), len(other)) // 8
    differs = np.frombuffer(one, np.int64, count) != np.frombuffer(other, np.int64, count)
    return int(differs.argmax()) if differs.any() else count


def prefix_work(tokens: Any, attention_cost: float) -> Any:
    """Return the work of computing a prefix of so many tokens, in tokens."""
    return tokens * (1 + attention_cost * tokens)


@dataclass(frozen=True)
class PrefixOrder:
    """Examples in sorted order. A place is an index into these arrays."""

    positions: np.ndarray
    """Where each example stands in the step."""
    shared: np.ndarray
    tokens: np.ndarray
    repeated: np.ndarray
    costs: np.ndarray
    key_cost: float
    attention_cost: float

    @classmethod
    def of(
        cls, examples: Sequence[Shareable], tokens: Sequence[int], costs: Sequence[float]
    ) -> "PrefixOrder":
        """`tokens` and `costs` are those of each example in a micro-batch of its own."""
        order, shared = sorted_by_prefix([each.tokens for each in examples])
        repeated, costs_of_sharing = np.array([each.repeated for each in examples]), examples[0][2:]
        return cls(
            order, shared, np.array(tokens)[order], repeated[order], np.array(costs)[order], *costs_of_sharing
        )

    def __len__(self) -> int:
        return len(self.positions)

    def select(self, places: Sequence[int]) -> "PrefixOrder":
        chosen = np.sort(np.array(places, int))
        # Two sequences share the least of what the neighbours between them share.
        shared = np.zeros_like(chosen)
        if len(chosen) > 1:
            shared[1:] = np.minimum.reduceat(self.shared[: chosen[-1] + 1], chosen[:-1] + 1)
        tokens, repeated, costs = self.tokens[chosen], self.repeated[chosen], self.costs[chosen]
        return PrefixOrder(
            self.positions[chosen], shared, tokens, repeated, costs, self.key_cost, self.attention_cost
        )

    @property
    def saved_tokens(self) -> int:
        return int(self.shared.sum() + self.repeated.sum())

    @property
    def is_worth_sharing(self) -> bool:
        return self.saved_tokens > LEAST_SHARED * self.tokens.sum()

    @property
    def saved_work(self) -> np.ndarray:
        return prefix_work(self.shared, self.attention_cost)

    @property
    def work(self) -> float:
        """The work of one micro-batch of all these examples."""
        return float(self.costs.sum() - self.saved_work.sum())

    def memory(self, shared: Any) -> np.ndarray:
        """Return the tokens of the budget that each example takes, if others hold its first `shared`."""
        return self.tokens - (1 - self.key_cost) * (self.repeated + shared)

    @property
    def budget_tokens(self) -> int:
        """The tokens of the budget that one micro-batch of all these examples takes."""
        return round(self.memory(self.shared).sum() if self.is_worth_sharing else self.tokens.sum())

    def groupings(self) -> Iterator[tuple[list[list[int]], np.ndarray]]:
        """Yield a few ways to group neighbours, from coarse to single examples, with each group's work.

        The prefix that all examples share is left out of that work, since every rank computes it.
        """
        links = self.shared[1:]
        everywhere = prefix_work(links.min(), self.attention_cost)
        for most in np.unique(np.quantile(links, [0, 0.5, 0.75, 1], method="lower")):
            is_first = self.shared <= most
            work = self.costs - np.where(is_first, everywhere, self.saved_work)
            starts = np.flatnonzero(is_first)
            edges = itertools.pairwise([*starts.tolist(), len(self)])
            yield [list(range(*each)) for each in edges], np.add.reduceat(work, starts)

    def even_runs(self, count: int) -> list[list[int]]:
        """Cut the order into `count` runs, of which the costliest costs as little as it can."""
        saved = self.saved_work.tolist()
        before = [0, *np.cumsum(self.costs - self.saved_work).tolist()]

        def edges_within(load: float) -> list[int]:
            edges = [0]
            for _ in range(count):
                start = edges[-1]
                limit = before[start] + load - saved[min(start, len(self) - 1)]
                edges.append(max(start, bisect.bisect_right(before, limit) - 1))
            return edges

        low, high = self.work / count, self.work + 1
        while high - low > max(0.002 * high, 0.5):
            middle = (low + high) / 2
            low, high = (low, middle) if edges_within(middle)[-1] == len(self) else (middle, high)
        return [list(range(*each)) for each in itertools.pairwise(edges_within(high))]

    def cheapest_runs(self, budget: int, fixed_cost: float) -> list[list[int]]:
        """Cut the order into runs within the budget, at the places where least has to be computed again."""
        added = self.memory(self.shared)
        before = np.append(0, added.cumsum())
        ends = np.searchsorted(before, before[1:] + budget - self.memory(0), "right") - 1
        cost_from, next_cut, saved = np.zeros(len(self) + 1), [0] * len(self), self.saved_work
        for start in reversed(range(len(self))):
            costs = cost_from[start + 1 : max(start + 1, ends[start]) + 1]
            next_cut[start] = start + len(costs) - int(costs[::-1].argmin())
            cost_from[start] = fixed_cost + saved[start] + cost_from[next_cut[start]]
        edges = [0]
        while edges[-1] < len(self):
            edges.append(next_cut[edges[-1]])
        return [list(range(*each)) for each in itertools.pairwise(edges)]

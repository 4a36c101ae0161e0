"""Attention as matrix products, one sequence at a time, with the inputs and outputs of the fused kernels."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from simulated_cuda.registry import require

Index = tuple[int | slice, ...]


@dataclass
class Attention:
    """One call of a kernel. Tensors end in (tokens, heads, width), and what no sequence covers stays NaN."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    bounds: tuple[Tensor | None, Tensor | None, int, int]
    """cu_seqlens for queries and keys, or None where each row is a sequence, and their max_seqlen."""
    dropout: float
    seed: int
    scale: float | None
    window: tuple[int | None, int | None]
    """How far a query sees behind and ahead."""
    from_bottom: bool
    """Whether the window lines up the last query with the last key, rather than the first with the first."""
    mask_spacing: int = 1
    """How far apart the dropout masks of two heads lie in the random stream."""

    def __post_init__(self) -> None:
        self.scale = self.scale or self.query.shape[-1] ** -0.5

    @property
    def sequences(self) -> int:
        return len(self.query) if self.bounds[0] is None else len(self.bounds[0]) - 1

    def forward(self, logsumexp: Tensor) -> Tensor:
        """Return the output, and fill `logsumexp` unless it is empty."""
        output = self.query.new_full((*self.query.shape[:-1], self.value.shape[-1]), torch.nan)
        for number, rows, columns in self._pieces():
            query, key, value = self._heads(rows, columns)
            scores = self._scores(query, key, rows)
            is_blind = (scores == -torch.inf).all(2)
            weights = scores.softmax(2).masked_fill(is_blind[..., None], 0)
            output[rows] = ((weights * self._kept(number, weights)) @ value).transpose(0, 1)
            if logsumexp.numel():
                _part(logsumexp, number, rows, query).copy_(scores.logsumexp(2).masked_fill(is_blind, 0))
        return output

    def backward(self, upstream: Tensor, output: Tensor, logsumexp: Tensor) -> list[Tensor | None]:
        """Return the gradients of the query, key, value and bias."""
        inputs = self.query, self.key, self.value, self.bias
        gradients = [None if each is None else each.new_full(each.shape, torch.nan) for each in inputs]
        for number, rows, columns in self._pieces():
            query, key, value = self._heads(rows, columns)
            weights = (
                self._scores(query, key, rows) - _part(logsumexp, number, rows, query)[..., None]
            ).exp()
            kept = self._kept(number, weights)
            given, result = (each[rows].float().transpose(0, 1) for each in (upstream, output))
            for_scores = weights * (given @ value.mT * kept - (given * result).sum(2, keepdim=True))
            gradients[0][rows] = (for_scores @ key * self.scale).transpose(0, 1)
            for place, each in ((1, for_scores.mT @ query * self.scale), (2, (weights * kept).mT @ given)):
                gradients[place][columns] = each.unflatten(0, (self.key.shape[-2], -1)).sum(1).transpose(0, 1)
            if self.bias is not None:
                gradients[3][rows] = for_scores
        return gradients

    def _pieces(self) -> Iterator[tuple[int, Index, Index]]:
        """Yield each sequence's number, and the index of its queries and of its keys."""
        *edges, longest_query, longest_key = self.bounds
        if edges[0] is None:
            yield from ((row, (row,), (row,)) for row in range(len(self.query)))
            return
        query_edges, key_edges = (each.tolist() for each in edges)
        is_inside = query_edges[-1] <= self.query.shape[-3] and key_edges[-1] <= self.key.shape[-3]
        require(is_inside, "CUDA error: an illegal memory access was encountered (cu_seqlens)")
        row = (0,) * (self.query.ndim - 3)
        spans = zip(itertools.pairwise(query_edges), itertools.pairwise(key_edges), strict=True)
        for number, ((a, b), (c, d)) in enumerate(spans):
            fits = 0 <= b - a <= longest_query and 0 <= d - c <= longest_key
            require(fits, "simulated CUDA: a length is over max_seqlen")
            if b > a or d > c:
                yield number, (*row, slice(a, b)), (*row, slice(c, d))

    def _heads(self, rows: Index, columns: Index) -> list[Tensor]:
        """Return one sequence's query, key and value as (heads, tokens, width)."""
        groups = self.query.shape[-2] // self.key.shape[-2]
        shared = (each[columns].repeat_interleave(groups, 1) for each in (self.key, self.value))
        return [each.float().transpose(0, 1) for each in (self.query[rows], *shared)]

    def _scores(self, query: Tensor, key: Tensor, rows: Index) -> Tensor:
        scores = query @ key.mT * self.scale
        if self.bias is not None:
            scores += self.bias[rows]
        ahead = torch.arange(key.shape[1]) - torch.arange(query.shape[1])[:, None]
        ahead -= (key.shape[1] - query.shape[1]) * self.from_bottom
        for reach, distance in zip(self.window, (-ahead, ahead), strict=True):
            if reach is not None and reach >= 0:
                scores.masked_fill_(distance > reach, -torch.inf)
        return scores

    def _kept(self, number: int, weights: Tensor) -> Tensor | int:
        """Return the scaled dropout mask of a sequence."""
        if not self.dropout:
            return 1
        draws, generator = torch.empty(weights.shape), torch.Generator()
        for head, each in enumerate(draws, number * len(weights)):
            each.uniform_(generator=generator.manual_seed(self.seed + head * self.mask_spacing))
        return (draws >= self.dropout) / (1 - self.dropout)


def _part(logsumexp: Tensor, number: int, rows: Index, query: Tensor) -> Tensor:
    """Flash keeps (heads, tokens) for its sequences, and the others (sequences, heads, longest)."""
    return logsumexp[:, rows[-1]] if logsumexp.ndim == 2 else logsumexp[number, :, : query.shape[1]]

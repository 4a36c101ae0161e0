"""Causal attention in bf16 from matrix products, for a CPU on which they are much faster than torch's kernel.

Without AMX, that kernel does not use the CPU's bf16 instructions. The row is cut into tiles of one size,
since a product takes as long to prepare for a new shape as to run.

A product rounds its result to bf16, which would be too coarse for a score. So each query's largest score is
subtracted inside the product, and the scores that matter come out near zero, where they are fine enough.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from abreast.compat.torch import cpu_has_amx, cpu_has_bf16

_IS_FASTER = cpu_has_bf16() and not cpu_has_amx()
_TILE, _MOST_KEY_TILES = 64, 8
_LARGEST_SCORE = 512
"""Beyond this, bf16 cannot hold a score closely enough to subtract it."""


class _Keys(NamedTuple):
    """A stretch of keys, of which a tile of queries sees some."""

    span: slice
    mask: Tensor | None
    """[queries, keys]: what to add to the scores, unless all are seen."""


def is_faster_for(query: Tensor) -> bool:
    """Whether tiles beat torch's kernel here. Compiled code serves rows of any length, so it takes them."""
    is_long = torch.compiler.is_compiling() or query.shape[1] > 2 * _TILE
    return _IS_FASTER and query.dtype == torch.bfloat16 and is_long


def has_small_scores(sums: Tensor) -> bool:
    return bool(sums.abs().max() < _LARGEST_SCORE)


@functools.lru_cache(1)  # for all the layers of a pass
def _keys_of_tiles(nodes: bytes) -> list[list[_Keys]]:
    starts, stops, ends = np.frombuffer(nodes, np.int64).reshape(-1, 3).T
    order, tokens = starts.argsort(), int(stops.max())
    places = np.arange(-(-tokens // _TILE) * _TILE)
    # A key is seen from its own place to the end of its node's descendants. Padding sees only itself.
    seen_until = np.append(ends[order].repeat((stops - starts)[order]), places[tokens:] + 1)
    reach, found = seen_until.reshape(-1, _TILE).max(1), []
    for number, queries in enumerate(places.reshape(-1, _TILE, 1)):
        tiles, stretches = np.flatnonzero(reach[: number + 1] > queries[0]), []
        for run in np.split(tiles, np.flatnonzero(np.diff(tiles) > 1) + 1):
            for first in range(run[0], run[-1] + 1, _MOST_KEY_TILES):
                span = slice(first * _TILE, int(min(first + _MOST_KEY_TILES, run[-1] + 1)) * _TILE)
                mask = None
                if span.stop > queries[0] or seen_until[span].min() <= queries[-1]:
                    is_seen = (places[span] <= queries) & (queries < seen_until[span])
                    mask = torch.from_numpy(np.where(is_seen, 0, -np.inf)).bfloat16()
                stretches.append(_Keys(span, mask))
        found.append(stretches)
    return found


def _by_head(states: Tensor) -> Tensor:
    """Turn keys or values into [heads, tokens, width], padded to whole tiles."""
    return pad(states[0].transpose(0, 1), (0, 0, 0, -states.shape[1] % _TILE)).contiguous()


def _tiled(states: Tensor, key_heads: int) -> Tensor:
    """Turn [1, tokens, heads, width] into [tiles, key heads, the queries of a tile for a group, width]."""
    padded = pad(states[0], (0, 0, 0, 0, 0, -states.shape[1] % _TILE))
    tiles = padded.reshape(-1, _TILE, key_heads, states.shape[2] // key_heads, states.shape[3])
    return tiles.permute(0, 2, 3, 1, 4).flatten(2, 3).contiguous()


def _untiled(tiles: Tensor, tokens: int) -> Tensor:
    in_row = tiles.unflatten(2, (-1, _TILE)).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1)
    return in_row[None, :tokens].contiguous()


def _scores(queries: Tensor, keys: Tensor, shift: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Return the scores in powers of two, plus each query's `shift`."""
    if mask is None:
        return torch.baddbmm(shift, queries, keys.mT, alpha=scale / math.log(2))
    start = (shift.view(len(shift), -1, _TILE, 1) + mask).flatten(1, 2)
    return start.baddbmm_(queries, keys.mT, alpha=scale / math.log(2))


def forward(query: Tensor, key: Tensor, value: Tensor, nodes: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the attended values and each query's log-sum-exp. They hold only if it `has_small_scores`."""
    queries, keys, values = _tiled(query, key.shape[2]), _by_head(key), _by_head(value)
    shifts = queries.new_empty(*queries.shape[:3], 1)
    states, sums = (each.new_zeros(each.shape, dtype=torch.float32) for each in (queries, shifts))
    no_shift = torch.zeros_like(shifts[0])
    tiles = zip(_keys_of_tiles(nodes.numpy().tobytes()), queries, shifts, states, sums, strict=True)
    for stretches, tile, shift, attended, total in tiles:
        seen = [(keys[:, span].contiguous(), values[:, span], mask) for span, mask in stretches]
        largest = (_scores(tile, each, no_shift, mask, scale).amax(2, True) for each, _, mask in seen)
        torch.neg(functools.reduce(torch.maximum, largest), out=shift)
        for its_keys, its_values, mask in seen:
            weights = _scores(tile, its_keys, shift, mask, scale).exp2_()
            total += weights.sum(2, True)
            attended += weights.bmm(its_values)
    states, sums = states.div_(sums).to(query.dtype), sums.log_().sub_(shifts, alpha=math.log(2))
    return _untiled(states, query.shape[1]), _untiled(sums, query.shape[1])[..., 0]


def backward(gradient: Tensor, states: Tensor, sums: Tensor, *inputs: Tensor, scale: float) -> list[Tensor]:
    """`inputs` are the queries, keys, values and nodes."""
    query, key, value, nodes = inputs
    exact_shifts = sums[..., None] / -math.log(2)
    shifts = exact_shifts.bfloat16()
    # The weights come out wrong by the rounding of their shift, which is undone in the upstream gradient.
    gradient = (gradient * (exact_shifts - shifts).exp2_()).bfloat16()
    means = (gradient.float() * states).sum(3, True).neg_().bfloat16()
    tiled = [_tiled(each, key.shape[2]) for each in (query, gradient, shifts, means)]
    keys, values = _by_head(key), _by_head(value)
    for_queries, for_keys, for_values = (
        each.new_zeros(each.shape, dtype=torch.float32) for each in (tiled[0], keys, values)
    )
    tiles = zip(_keys_of_tiles(nodes.numpy().tobytes()), *tiled, for_queries, strict=True)
    for stretches, tile, upstream, shift, mean, for_tile in tiles:
        for span, mask in stretches:
            its_keys = keys[:, span].contiguous()
            weights = _scores(tile, its_keys, shift, mask, scale).exp2_()
            for_values[:, span].add_(weights.mT.bmm(upstream))
            weights *= torch.baddbmm(mean, upstream, values[:, span].contiguous().mT)
            for_keys[:, span].add_(weights.mT.bmm(tile), alpha=scale)
            for_tile.add_(weights.bmm(its_keys), alpha=scale)
    tokens = query.shape[1]
    by_token = (each[None, :, :tokens].transpose(1, 2) for each in (for_keys, for_values))
    return [_untiled(for_queries.bfloat16(), tokens), *(each.bfloat16().contiguous() for each in by_token)]

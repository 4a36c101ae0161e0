"""ZeRO-1's buckets: flat buffers of gradients, with one part for each rank that holds whole weights.

    | rank 0: embedding          | rank 1: query, key, up, down | rank 2: value, out, gate   |

A reduce-scatter leaves each rank with the sums in its part. After the update the same buffer takes the new
weights around in an all-gather, so the two together move what one all-reduce does.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from abreast.cluster.ranks import Ranks
from abreast.compat.torch import all_gather_single, copy_each, reduce_scatter_single

Parts = list[list[torch.Tensor]]
"""For each rank, the weights that it owns in one bucket."""

_LEAST_BYTES, _MOST_BUCKETS = 25 * 2**20, 16
_MOST_PADDING = 1 / 64
_ALIGNMENT = 16
"""Each gradient starts at a multiple of this many bytes, for the kernels' wide loads."""


def assign_owners(weights: Sequence[torch.Tensor], loads: list[int]) -> dict[torch.Tensor, int]:
    """Give each weight, the largest first, to the rank with the fewest bytes, and add it to `loads`."""
    owners = {}
    for weight in sorted(weights, key=_room, reverse=True):
        owner = owners[weight] = loads.index(min(loads))
        loads[owner] += _room(weight)
    return owners


def cut_into_buckets(
    weights: Sequence[torch.Tensor], owners: Mapping[torch.Tensor, int], ranks: int
) -> list[Parts]:
    """Take weights in the model's order, and return buckets in the order of a backward pass."""
    least = max(_LEAST_BYTES, sum(map(_room, weights)) // _MOST_BUCKETS)
    buckets: list[Parts] = []
    for dtype in dict.fromkeys(weight.dtype for weight in weights):
        queues: list[deque[torch.Tensor]] = [deque() for _ in range(ranks)]
        for weight in weights:
            if weight.dtype == dtype:
                queues[owners[weight]].append(weight)
        buckets += _cut(queues, least)
    place = {weight: number for number, weight in enumerate(weights)}
    return sorted(buckets, key=lambda parts: -min(place[part[0]] for part in parts if part))


def _cut(queues: list[deque[torch.Tensor]], least: int) -> Iterator[Parts]:
    """Add to a bucket's shortest part until the parts are even, or the bucket is too large to wait for that.

    Even parts keep all links busy. But the last bucket, which has the embeddings, overlaps with nothing.
    """
    while any(queues):
        parts: Parts = [[] for _ in queues]
        sizes = [0] * len(queues)
        while waiting := [rank for rank, queue in enumerate(queues) if queue]:
            rank = min(waiting, key=sizes.__getitem__)
            parts[rank].append(queues[rank].popleft())
            sizes[rank] += _room(parts[rank][-1])
            if sum(sizes) >= (least if _are_nearly_even(sizes) else 3 * max(least, *sizes)):
                break
        yield parts


def _are_nearly_even(sizes: Sequence[int]) -> bool:
    return max(sizes) * len(sizes) <= sum(sizes) * (1 + _MOST_PADDING)


def _room(weight: torch.Tensor) -> int:
    return weight.nbytes + -weight.nbytes % _ALIGNMENT


class Bucket:
    """Its collectives work in place. They only start here, and return what to wait for.

    NCCL's own reduce-scatter and all-gather need equal parts. For others, torch has it run one reduce or
    broadcast for each rank, as a group. gloo gets those one by one: its reduce-scatter all-reduces a copy of
    the buffer, and its all-gather goes through a copy too.
    """

    def __init__(self, parts: Parts, ranks: Ranks) -> None:
        self._weights, self._rank = parts, ranks.rank
        sizes = [max(_ALIGNMENT, sum(map(_room, part))) for part in parts]
        self._is_even = _are_nearly_even(sizes)
        if self._is_even:
            sizes = [max(sizes)] * len(sizes)
        dtype = next(part[0].dtype for part in parts if part).to_real()
        self.buffer = torch.zeros(sum(sizes) // dtype.itemsize, dtype=dtype, device=ranks.device)
        self._parts = list(self.buffer.split([size // dtype.itemsize for size in sizes]))
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}
        """Each weight's view of the buffer."""
        for part, weights in zip(self._parts, parts, strict=True):
            start = 0
            for weight in weights:
                # Fused optimizers need a gradient that is laid out as its weight is.
                strides = torch.empty_like(weight, device="meta").stride()
                self.gradients[weight] = part[start:].view(weight.dtype).as_strided(weight.shape, strides)
                start += _room(weight) // dtype.itemsize

    def reduce_scatter(self) -> list[Any]:
        """Sum each part on its rank. The other parts then hold nothing of use."""
        if not self.buffer.is_cuda:
            return [dist.reduce(part, rank, async_op=True) for rank, part in enumerate(self._parts)]
        if self._is_even:
            return [reduce_scatter_single(self._parts[self._rank], self.buffer, async_op=True)]
        return [dist.reduce_scatter(self._parts[self._rank], self._parts, async_op=True)]

    def all_gather(self) -> list[Any]:
        """Give every rank each rank's own part."""
        if not self.buffer.is_cuda:
            return [dist.broadcast(part, rank, async_op=True) for rank, part in enumerate(self._parts)]
        if self._is_even:
            return [all_gather_single(self.buffer, self._parts[self._rank], async_op=True)]
        return [dist.all_gather(self._parts, self._parts[self._rank], async_op=True)]

    def put_own_weights(self) -> None:
        """Write this rank's weights over their gradients."""
        own = self._weights[self._rank]
        copy_each([self.gradients[weight] for weight in own], own)

    def take_other_weights(self) -> None:
        others = [weight for rank, part in enumerate(self._weights) if rank != self._rank for weight in part]
        copy_each(others, [self.gradients[weight] for weight in others])

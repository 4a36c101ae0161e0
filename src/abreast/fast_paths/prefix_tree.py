"""Lays sequences out as a prefix tree: one row, in which a prefix that several share stands once."""

from collections.abc import Sequence

import numpy as np
import torch

from abreast.fast_paths.sequence_bounds import PrefixTree, SequenceBounds, restarting
from abreast.parallel.prefixes import LEAST_SHARED, sorted_by_prefix


def tree_of(sequences: Sequence[bytes], lengths: Sequence[int]) -> tuple[SequenceBounds, np.ndarray] | None:
    """Return the tree's bounds and each token's place in its row, or None if little is shared."""
    order, shared = sorted_by_prefix(sequences)
    if shared.sum() <= LEAST_SHARED * sum(lengths):
        return None
    whole = np.array(lengths)[order]
    added, paths, path = whole - shared, {}, np.arange(0)
    for number, kept, end, count in zip(order.tolist(), shared, added.cumsum(), added, strict=True):
        path = paths[number] = np.concatenate([path[:kept], np.arange(end - count, end)])
    whole *= added > 0  # a sequence that is repeated whole has no query, and so needs no keys
    gathered = np.concatenate([paths[number] for number in order[added > 0].tolist()])
    own = (whole.cumsum() - added).repeat(added) + restarting(added)
    nodes = _nodes(shared.tolist(), added.tolist())
    tree = PrefixTree(SequenceBounds.of(added.tolist()), *map(torch.from_numpy, (gathered, own, nodes)))
    places = np.concatenate([paths[number] for number in range(len(lengths))])
    return SequenceBounds.of(whole.tolist())._replace(tree=tree), places


def _nodes(shared: list[int], added: list[int]) -> np.ndarray:
    """Return `PrefixTree.nodes`. A stretch of the current path is closed when a sequence forks above it."""
    nodes, end = [], 0
    path: list[tuple[int, int, int]] = []  # each stretch's depth, start and stop
    for kept, count in zip([*shared, 0], [*added, 0], strict=True):
        while path and path[-1][0] + path[-1][2] - path[-1][1] > kept:
            depth, start, stop = path.pop()
            fork = start + max(0, kept - depth)
            nodes.append((fork, stop, end))
            if fork > start:
                path.append((depth, start, fork))
        if count:
            path.append((kept, end, end := end + count))
    return np.array(nodes[::-1])

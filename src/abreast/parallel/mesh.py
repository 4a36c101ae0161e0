"""Arranges the ranks as a device mesh, from which each kind of parallelism takes its group and its place.

There are two views of the same ranks. In both, the last axis runs over consecutive ranks.

    replica x shard    for the weights: fsdp shards them along `shard`, and repeats that along `replica`
    batch x context    for a step: its examples are split along `batch`, and a row's tokens along `context`
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from abreast.cluster.ranks import Ranks
from abreast.parallel.layout import Layout


class Axis(NamedTuple):
    """This rank's place along one axis."""

    coordinate: int
    size: int
    group: Any = None
    """The process group of the ranks along it. None is the default group."""


@dataclass(frozen=True)
class Mesh:
    """The first use of a view makes its process groups, so every rank must get there at the same point."""

    ranks: Ranks
    layout: Layout

    @property
    def for_weights(self) -> DeviceMesh:
        """The mesh for `fully_shard`. It has the axis `replica` only if there are several."""
        replica = {"replica": self.layout.replicas} if self.layout.replicas > 1 else {}
        return _view(self.ranks, **replica, shard=self.ranks.size // self.layout.replicas)

    @property
    def world(self) -> Axis:
        return Axis(self.ranks.rank, self.ranks.size)

    @property
    def batch(self) -> Axis:
        """The ranks that get different examples."""
        return self._step_axis("batch") if self.layout.context_parallel > 1 else self.world

    @property
    def context(self) -> Axis:
        """The ranks that share this rank's rows."""
        return self._step_axis("context")

    def _step_axis(self, name: str) -> Axis:
        sharing = self.layout.context_parallel
        view = _view(self.ranks, batch=self.ranks.size // sharing, context=sharing)
        group = view.get_group(name)
        return Axis(view.get_local_rank(name), group.size(), group)


@functools.cache
def _view(ranks: Ranks, **sizes: int) -> DeviceMesh:
    return init_device_mesh(ranks.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

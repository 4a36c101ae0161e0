"""Sets aside and aborts process groups, for which torch has no public interface."""

import contextlib
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_c10d: Any = dist.distributed_c10d
_TABLES = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "tags_to_pg", "pg_to_tag")
_UNUSED_TAG = 2**30


@contextlib.contextmanager
def groups_set_aside() -> Iterator[None]:
    """Hide this process's groups inside, so that the block can make and destroy a default group."""
    world = _c10d._world
    tables = {name: dict(getattr(world, name)) for name in _TABLES}
    default, count, hook = world.default_pg, world.group_count, sys.excepthook
    timeouts = _c10d.default_pg_timeout, _c10d.default_pg_nccl_timeout
    _replace_groups({}, None, 0)
    try:
        yield
    finally:
        _replace_groups(tables, default, count)
        _c10d.default_pg_timeout, _c10d.default_pg_nccl_timeout = timeouts
        sys.excepthook = hook  # each new default group wraps it, to put the rank before every line


def _replace_groups(tables: dict[str, dict[Any, Any]], default: Any, count: int) -> None:
    world = _c10d._world
    for name in _TABLES:
        getattr(world, name).clear()
        getattr(world, name).update(tables.get(name, {}))
    _c10d._unregister_all_process_groups()
    for group, name in world.pg_names.items():
        _c10d._register_process_group(name, group)
    _c10d._update_default_pg(default)
    world.group_count = count
    forget_meshes()


def forget_meshes() -> None:
    """Clear DTensor's cache, in which an old mesh, with its groups, would stand in for an equal new one."""
    if tensors := sys.modules.get("torch.distributed.tensor"):
        tensors.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
        if clear := getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", None):  # newer torch's
            clear()


def abort_groups() -> None:
    """Destroy every group without waiting for its peers. A thread that waits in a collective is let go."""
    for group, (backend, _) in list(_c10d._world.pg_map.items()):
        # gloo has no abort, but it closes all connections of a group in which a wait times out.
        for peer in set(range(group.size())) - {group.rank()} if backend == "gloo" else ():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
    if dist.is_initialized():
        _c10d._abort_process_group()

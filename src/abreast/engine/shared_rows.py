"""Chooses the fast paths of a run under context parallelism, or refuses the run."""

from abreast.cluster.devices import release_memory, seeded
from abreast.cluster.ranks import Ranks
from abreast.fast_paths.base import FastPaths, Setup
from abreast.fast_paths.choose import verified_fast_paths
from abreast.fast_paths.context_parallel import ContextParallel, refusal
from abreast.fast_paths.trial import Mismatch, Trial
from abreast.parallel.context import RowShare
from abreast.parallel.mesh import Mesh


def paths_for_shared_rows(setup: Setup, ranks: Ranks) -> FastPaths:
    """Return the verified paths, with `ContextParallel` among them. Every rank calls this."""
    paths, sharing = verified_fast_paths(setup, ranks), setup.layout.context_parallel
    path = ContextParallel(RowShare(*Mesh.of(ranks, setup.layout).context))
    reason = path.unsupported_reason(setup, paths)
    # Before sharding, only rank 0 has weights and buffers to run the whole model with.
    reason = reason or ranks.gather(_failure(path, setup, paths, ranks) if ranks.rank == 0 else None)[0]
    if reason:
        raise refusal(sharing, reason)
    release_memory(ranks.device)
    return paths.using(path)


def _failure(path: ContextParallel, setup: Setup, earlier: FastPaths, ranks: Ranks) -> str | None:
    try:
        with seeded(ranks.device, 0):
            path.verify(Trial(setup, ranks.device), earlier)
    except Mismatch as mismatch:
        return f"the model does not work on part of a row, where its trial gave {mismatch}"
    return None

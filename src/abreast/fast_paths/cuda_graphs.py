"""Replays each micro-batch as one CUDA graph, so that a small model's step does not wait for its host."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import torch

from abreast.cluster.graph_pool import GraphPool
from abreast.compat.kernels import to_copy
from abreast.compat.torch import TorchDispatchMode
from abreast.fast_paths.base import FastPathOptions, FastPaths, Setup
from abreast.fast_paths.buckets import Buckets, shape_of
from abreast.fast_paths.chunked_loss import ChunkedLoss
from abreast.fast_paths.compiled import Compiled
from abreast.fast_paths.graph_runner import GraphRunner
from abreast.fast_paths.pass_benchmark import PassBenchmark
from abreast.fast_paths.per_example_rope import PerExampleRope
from abreast.fast_paths.trial import Candidate, Mismatch, Trial
from abreast.fast_paths.unpadded import Unpadded
from abreast.options import Precision, Settings
from abreast.parallel.layout import Layout
from abreast.parallel.randomness import has_layer_drop

_FEWEST_STEPS = 200
"""Capturing all shapes takes the time of about 75 steps."""
_MOST_WEIGHTS_TIMES_TOKENS = 2e13
"""Beyond this, a micro-batch keeps even an H100 busy for longer than its host takes to issue it."""
_SAMPLED_MICRO_BATCHES = 512
_NEED_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_aten = torch.ops.aten
_INDEXING = {_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default}
_COPYING = {to_copy, _aten.copy_.default}


def layout_obstacle(
    options: FastPathOptions | Settings, layout: Layout, steps: int, weights_times_tokens: float
) -> str | None:
    """Say why graphs do not suit a run. The planner sets memory aside for them if nothing is in the way."""
    if layout.strategy == "fsdp":
        return "fsdp moves the weights in every pass"
    if layout.activation_checkpointing:
        return "activation checkpointing saves and restores the generator on the host"
    if options.cuda_graphs == "auto" and steps < _FEWEST_STEPS:
        return f"a run of under {_FEWEST_STEPS} steps would not repay it"
    if options.cuda_graphs == "auto" and weights_times_tokens > _MOST_WEIGHTS_TIMES_TOKENS:
        return "the GPU takes longer over a micro-batch than its host does"
    return None


@dataclass(frozen=True)
class CudaGraphs(Candidate):
    name = "cuda_graphs"
    fallback = "The host issues each kernel."
    option = "cuda_graphs"

    buckets: Buckets | None = None

    def unsupported_reason(self, setup: Setup, earlier: FastPaths) -> str | None:
        if reason := GraphPool.obstacle(setup.kind.is_gpu):
            return reason
        if Unpadded not in earlier:
            return "it needs unpadded"
        if PerExampleRope in earlier:
            return "the rotary frequencies depend on each example's length"
        if has_layer_drop(setup.model):
            return "LayerDrop runs other layers in each step"
        if setup.remaining is None:
            return "it is decided when the run starts"
        work = sum(weight.numel() for weight in setup.model.parameters()) * setup.remaining.tokens_per_pass
        reason = layout_obstacle(setup.options, setup.layout, setup.remaining.steps, work)
        return reason or (None if setup.layout.graph_pool else "the plan has no memory to spare for it")

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        task, remaining = trial.task.using(earlier), trial.setup.remaining
        assert remaining is not None
        batches = [*map(task.collate, islice(remaining.micro_batches(task.size), _SAMPLED_MICRO_BATCHES))]
        unpadded = earlier.get(Unpadded)
        assert unpadded is not None
        buckets = Buckets.fit(batches, task.target_cost, unpadded.uses_grid)
        path, benchmark = replace(self, buckets=buckets), PassBenchmark(trial)
        first = next(batch for batch in batches if buckets.fill(batch) is not batch)
        by_tokens = sorted(batches, key=shape_of)
        smallest, largest = (
            next(batch for batch in order if buckets.fill(batch) is not batch)
            for order in (by_tokens, reversed(by_tokens))
        )
        _require_harmless_filler(benchmark, earlier, first, buckets.fill(first))
        runner = path.runner(
            benchmark.model, task.training_loss, earlier, trial.setup.precision, trial.device
        )
        one = torch.ones((), device=trial.device)

        def replay(batch: Any) -> torch.Tensor:
            outcome = runner.run(batch, one)
            assert outcome is not None
            return outcome[0][0]

        # A kernel may refuse an extreme shape, and a value that the capture wrongly fixed suits one batch.
        for batch in (first, smallest, largest):
            plain = benchmark.training_pass(earlier, buckets.fill(batch))
            benchmark.require_same_gradients(lambda: replay(batch), plain)  # noqa: B023 (called at once)
        if trial.setup.options.cuda_graphs == "auto":
            benchmark.require_faster(lambda: replay(first), benchmark.training_pass(earlier, first))
        return path

    def runner(
        self, model: Any, loss: Any, paths: FastPaths, precision: Precision, device: torch.device
    ) -> GraphRunner:
        assert self.buckets is not None
        return GraphRunner(model, loss, paths, self.buckets, precision, GraphPool(device))


def _require_harmless_filler(benchmark: PassBenchmark, paths: FastPaths, batch: Any, filled: Any) -> None:
    """Also finds what would break a capture, since a capture that fails can leave CUDA unusable."""
    paths = paths.without(Compiled.name, "its kernels cannot be watched")
    if loss := paths.get(ChunkedLoss):
        paths = paths.using(replace(loss, kernel=None))
    fast, plain = (benchmark.training_pass(paths, each) for each in (filled, batch))
    benchmark.model.eval()  # a longer row would get other dropout masks
    benchmark.require_same_gradients(fast, plain)
    benchmark.model.train()
    with forbid_host_reads(benchmark.device):
        fast()


@contextmanager
def forbid_host_reads(device: torch.device) -> Iterator[None]:
    """Raise `Mismatch` at an operation that reads a value on the host, or moves a tensor to or from it."""
    with ExitStack() as stack:
        # Only CUDA knows of a read inside a kernel, such as `_grouped_mm`'s of its offsets on most cards.
        if device.type == "cuda":
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
        stack.enter_context(_HostReadGuard())
        yield


class _HostReadGuard(TorchDispatchMode):
    """Judges each operator by its tags and arguments, which works on any device."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Some models draw a number for LayerDrop even where it is off. That number is the host's own.
        if (func is _aten.rand.default and not args[0]) or (
            args and any(args[0] is each for each in self._drawn)
        ):
            self._drawn.append(func(*args, **kwargs))
            return self._drawn[-1]
        if func in _INDEXING:  # only a mask makes the result's shape depend on values
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif func in _COPYING:
            other = args[1].device if func is _aten.copy_.default else kwargs.get("device") or args[0].device
            waits = other.type != args[0].device.type
        else:
            waits = bool(_NEED_DATA.intersection(func.tags))
        if not waits:
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if "synchronizing CUDA operation" not in str(error):
                    raise
        raise Mismatch(f"a pass in which the host reads a value, in {func}")

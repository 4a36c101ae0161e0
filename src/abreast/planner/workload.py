"""Describes what needs memory in a run, on any hardware: its weights, optimizer and longest example."""

import copy
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from abreast.cluster.devices import DTYPES, DeviceKind
from abreast.compat.torch import quiet_fake_tensors
from abreast.errors import UsageError
from abreast.fast_paths.base import FastPaths, Setup
from abreast.fast_paths.choose import expected_fast_paths
from abreast.fast_paths.context_parallel import ContextParallel
from abreast.fast_paths.padded_batches import PackedRows
from abreast.fast_paths.unpadded import Unpadded
from abreast.models.loading import ModelSpec, build_meta_model
from abreast.models.lora import is_stock
from abreast.options import Precision
from abreast.parallel.blocks import separable_blocks
from abreast.parallel.context import RowShare
from abreast.parallel.layout import Layout
from abreast.planner.dry_run import Timeline, rough_timeline, trace
from abreast.planner.fake_tensors import AllocationRecorder
from abreast.planner.loads import LengthSample
from abreast.tasks.base import Task
from abreast.tasks.examples import Example
from abreast.tasks.text_objective import TextObjective
from abreast.tasks.user_task import is_built_in

_8BIT_BYTES = 1 + 4 / 256
_LEAST_8BIT_SIZE = 4096
NF4_BYTES = 0.5 + 4 / 64  # with a scale for every 64 weights
_USUAL_ADAPTER_SHARE = 0.01


@dataclass(frozen=True)
class ParameterCount:
    """The numbers of trainable and of frozen parameters."""

    trained: int = 0
    frozen: int = 0

    @classmethod
    def of(cls, weights: Iterable[nn.Parameter]) -> "ParameterCount":
        counts = [(weight.numel(), weight.requires_grad) for weight in weights]
        return cls(sum(n for n, trains in counts if trains), sum(n for n, trains in counts if not trains))

    @property
    def total(self) -> int:
        return self.trained + self.frozen

    def with_lora(self) -> "ParameterCount":
        return ParameterCount(int(self.total * _USUAL_ADAPTER_SHARE), self.total)


@dataclass(frozen=True)
class Weights:
    everything: ParameterCount
    outside_blocks: ParameterCount
    largest_block: ParameterCount
    largest_trained: int
    quantizable: int
    has_scalars: bool
    shapes: tuple[tuple[torch.Size, bool], ...] = ()
    """The shape of each parameter, and whether it is trainable."""
    quantizable_in_a_block: int = 0

    @classmethod
    def of(cls, model: Any) -> "Weights":
        blocks = separable_blocks(model)
        inside = {weight for block in blocks for weight in block.parameters()}
        block_counts = [ParameterCount.of(block.parameters()) for block in blocks]
        lora = {layer for name, layer in model.named_modules() if "lora_" in name}
        quantizable = [
            sum(
                layer.weight.numel()
                for layer in block.modules()
                if isinstance(layer, nn.Linear | Conv1D) and layer not in lora
            )
            for block in blocks
        ]
        return cls(
            ParameterCount.of(model.parameters()),
            ParameterCount.of(weight for weight in model.parameters() if weight not in inside),
            max(block_counts, key=lambda count: count.total, default=ParameterCount()),
            max(weight.numel() for weight in model.parameters() if weight.requires_grad),
            sum(quantizable),
            any(weight.ndim == 0 for weight in model.parameters()),
            tuple((weight.shape, weight.requires_grad) for weight in model.parameters()),
            max(quantizable, default=0),
        )

    def with_lora(self) -> "Weights":
        """Return a rough estimate of these counts under LoRA."""
        block = self.largest_block.with_lora()
        outside = ParameterCount(0, self.outside_blocks.total)
        return replace(
            self,
            everything=self.everything.with_lora(),
            outside_blocks=outside,
            largest_block=block,
            largest_trained=block.trained,
        )


@dataclass(frozen=True)
class Workload:
    model_spec: ModelSpec
    task: Task
    longest: Example
    mean_tokens: float
    weights: Weights
    optimizer_copies: float
    """The size of the optimizer's state, in multiples of the trainable weights."""
    optimizer_scratch: float
    """The optimizer's temporary memory, in multiples of the weight that it is updating."""
    in_4bit: bool
    lengths: LengthSample
    is_lora_estimate: bool = False
    warnings: list[str] = field(default_factory=list)
    _timelines: dict[Any, Timeline] = field(default_factory=dict)
    _context_obstacles: dict[Any, str | None] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        model_spec: ModelSpec,
        task: Task,
        longest: Example,
        mean_tokens: float,
        optimizer: Callable[[nn.Module], torch.optim.Optimizer],
        lengths: LengthSample,
    ) -> "Workload":
        settings = model_spec.settings
        if settings.attn_implementation != "eager":  # other kernels keep what SDPA keeps, and may need a GPU
            settings = settings.model_copy(update={"attn_implementation": None})
            model_spec = replace(model_spec, settings=settings)
        try:
            model = build_meta_model(model_spec, "fp32")
            weights = Weights.of(model)
        except UsageError:
            raise
        except (ValueError, ImportError, AssertionError, RuntimeError) as error:
            raise UsageError(f"The model cannot be built from its config: {error}") from error
        if settings.optim == "adamw_8bit":  # not measured, as a plan needs neither a GPU nor bitsandbytes
            copies, scratch = _copies_in_8bit(model), 0.0
        else:
            copies, scratch = _optimizer_needs(optimizer)
        in_4bit = settings.load_in_4bit
        return cls(model_spec, task, longest, mean_tokens, weights, copies, scratch, in_4bit, lengths)

    @functools.cached_property
    def width(self) -> int:
        """The tokens of the longest example."""
        size = self.task.using(FastPaths().using(PackedRows())).size(self.longest)
        return size.tokens + size.decoder_tokens

    def weight_bytes(self, precision: Precision) -> int:
        group = self.weights.everything
        quantized = self.weights.quantizable if self.in_4bit else 0
        frozen = DTYPES[precision] if self.is_lora_estimate else self.model_spec.weight_dtype(precision)
        return int(4 * group.trained + frozen.itemsize * (group.frozen - quantized) + NF4_BYTES * quantized)

    @property
    def merge_bytes(self) -> int:
        """The host memory of the fp32 copy into which `merge_lora` merges the adapter."""
        return 4 * self.weights.everything.total if self.model_spec.settings.merge_lora else 0

    def with_lora(self) -> "Workload":
        if self.model_spec.settings.lora_r:
            return self
        return replace(self, weights=self.weights.with_lora(), is_lora_estimate=True)

    def shortened(self, tokens: int) -> "Workload":
        labels = min(tokens, len(self.longest.get("labels", ())))
        longest = self.task.longest(tokens, labels) or self.longest
        lengths, mean_tokens = self.lengths.cut_to(tokens), min(self.mean_tokens, tokens)
        return replace(self, longest=longest, mean_tokens=mean_tokens, lengths=lengths, _timelines={})

    def lengthened(self, tokens: int) -> "Workload":
        """Return this workload with one example of so many tokens among the others."""
        longest = self.task.longest(tokens, len(self.longest.get("labels", ()))) or self.longest
        lengths = replace(self.lengths, longest=longest, _loads={})
        return replace(self, longest=longest, lengths=lengths, _timelines={})

    def context_obstacle(self, kind: DeviceKind, precision: Precision, sharing: int) -> str | None:
        """Say why so many devices cannot share a row, if that shows without weights."""
        if (key := (kind, precision, sharing)) not in self._context_obstacles:
            model, layout = build_meta_model(self.model_spec, precision), Layout("fsdp", self.width)
            setup = setup_for(model, copy.copy(self.task), kind, precision, layout)
            path = ContextParallel(RowShare(0, sharing))
            self._context_obstacles[key] = path.unsupported_reason(setup, expected_fast_paths(setup))
        return self._context_obstacles[key]

    def timeline(self, kind: DeviceKind, precision: Precision, layout: Layout) -> Timeline:
        if self.is_lora_estimate:  # frozen weights need no cast copies, as gathered ones do not
            layout = replace(layout, strategy="fsdp")
        if (key := _timeline_key(kind, precision, layout)) not in self._timelines:
            self._timelines[key] = self._trace(kind, precision, layout)
        return self._timelines[key]

    def has_timeline(self, kind: DeviceKind, precision: Precision, layout: Layout) -> bool:
        return _timeline_key(kind, precision, layout) in self._timelines

    def _trace(self, kind: DeviceKind, precision: Precision, layout: Layout) -> Timeline:
        width = -(-self.width // layout.context_parallel)
        is_shared = layout.context_parallel > 1
        example = self.shortened(max(width, 2)).longest if is_shared else self.longest
        # A model that fails on an unpadded row here will fail that trial too, and train padded.
        for ruled_out in ((), (Unpadded,)):
            model = build_meta_model(self.model_spec, precision)
            setup = setup_for(model, copy.copy(self.task), kind, precision, layout)
            paths = expected_fast_paths(setup, ruled_out)
            try:
                with quiet_fake_tensors():
                    return trace(setup, paths, example)
            except UsageError:
                raise
            except Exception as error:  # any model's own code may fail without data, and can still train
                failure = type(error).__name__
            if is_shared or Unpadded not in paths:
                break
        self.warnings[:] = [
            f"The model cannot run without data ({failure}), so its activations are a rough guess."
        ]
        return rough_timeline(model, width, layout.activation_checkpointing)


def _timeline_key(kind: DeviceKind, precision: Precision, layout: Layout) -> tuple[Any, ...]:
    saving = layout.activation_checkpointing, layout.strategy == "fsdp", layout.context_parallel
    return kind.is_gpu, kind.has_bf16, precision, *saving


def setup_for(
    model: Any, task: Task | TextObjective, kind: DeviceKind, precision: Precision, layout: Layout
) -> Setup:
    """Describe a run to the fast paths, and show the task its model. The planner and the workers both do."""
    runs_user_code = bool(task.compute_loss) or not (is_stock(model) and is_built_in(task))
    setup = Setup(model, kind, precision, layout, task, runs_user_code)
    task.prepare_model(setup)
    return setup


def _copies_in_8bit(model: nn.Module) -> float:
    """Return `optimizer_copies` for 8-bit AdamW, which keeps fp32 for embeddings and small weights."""
    tables = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    embeddings = {weight for table in tables for weight in table.parameters()}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    moment_bytes = sum(
        weight.numel() * (4 if weight in embeddings or weight.numel() < _LEAST_8BIT_SIZE else _8BIT_BYTES)
        for weight in trained
    )
    return 2 * moment_bytes / (4 * sum(weight.numel() for weight in trained))


def _optimizer_needs(build: Callable[[nn.Module], torch.optim.Optimizer]) -> tuple[float, float]:
    """Return `optimizer_copies` and `optimizer_scratch`, measured on one step of a small matrix."""
    model = nn.ParameterList([torch.ones(512, 512)])
    model[0].grad = torch.ones(512, 512)
    optimizer = build(model)
    with AllocationRecorder() as recorder:
        optimizer.step()
    held = np.cumsum([0, *(size for size, _ in recorder.events)]) / model[0].nbytes
    return float(held[-1]), float(held.max() - held[-1])

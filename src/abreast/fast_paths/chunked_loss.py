"""Computes the cross-entropy only at the targets, a chunk at a time, so that no full logits tensor exists."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.base import FastPath, FastPaths, Setup
from abreast.fast_paths.logit_transform import LogitTransform, fit_logit_transform
from abreast.fast_paths.matmul import add_product, compute_dtype
from abreast.fast_paths.standard_loss import StandardLoss
from abreast.fast_paths.trial import Trial, require_close

_accumulator: ContextVar[GradientAccumulator | None] = ContextVar("accumulator", default=None)


@dataclass(frozen=True)
class ChunkedLoss(FastPath):
    name = "chunked_loss"
    fallback = "This model's output layer is unusual, so it computes all logits, not only the targets'."

    transform: LogitTransform = LogitTransform()  # noqa: RUF009 (it is immutable)
    logits_per_chunk: int = 2**62
    kernel: Callable[..., Any] | None = None
    """A compiled `chunk_cross_entropy`."""

    def obstacle(self, setup: Setup, earlier: FastPaths) -> str | None:
        if StandardLoss not in earlier:
            return "the loss reads the logits itself"
        layer = setup.model.get_output_embeddings()
        if type_before_parametrizations(layer) is not nn.Linear:  # added tokens' rows are a parametrization
            return f"the output layer is a {type(layer).__name__}, not a plain Linear"
        return None

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        model, batch = trial.model.eval(), trial.batch(earlier, trial.probes()[:1])
        with torch.no_grad(), trial.most_precise():
            transform = fit_logit_transform(model, batch.inputs)
            path = replace(self, transform=transform, logits_per_chunk=trial.setup.kind.logits_per_chunk)
            fast, plain = (
                trial.task.using(each).loss(model, batch)[0] for each in (earlier.using(path), earlier)
            )
        require_close(fast, plain, "a loss", exact=trial.is_exact)
        replace(path, transform=replace(transform, shift=None), logits_per_chunk=1024)._verify_kernel(trial)
        return path

    def _verify_kernel(self, trial: Trial) -> None:
        dtype = trial.setup.gathered_dtype or trial.setup.model.get_output_embeddings().weight.dtype
        layer = nn.Linear(32, 64, device=trial.device, dtype=dtype)
        states = torch.randn(40, 32, device=trial.device, dtype=dtype, requires_grad=True)
        targets = torch.randint(64, (40,), device=trial.device)

        def plain() -> torch.Tensor:
            logits = self.transform.scale * layer(states).float()
            if cap := self.transform.cap:
                logits = cap * torch.tanh(logits / cap)
            return nn.functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=0.1)

        fast = functools.partial(self.of_states, layer, states, targets, 0.1)
        trial.require_same_kernel(fast, plain, [states, *layer.parameters()])

    @contextmanager
    def applied(self, model: nn.Module, accumulator: GradientAccumulator | None) -> Iterator[None]:
        token = _accumulator.set(accumulator)
        try:
            yield
        finally:
            _accumulator.reset(token)

    def of_batch(
        self, model: Any, batch: Any, smoothing: float, *, is_whole_loss: bool = False
    ) -> torch.Tensor:
        """Return the batch's summed cross-entropy, which may be scaled or added to another loss.

        `is_whole_loss` promises that it will not be: the step takes its gradient as it is. The output
        layer's gradient then goes straight to its buffer, which saves a temporary of that size.
        """
        states = target_states(model, batch)
        accumulator = _accumulator.get() if is_whole_loss else None
        layer = model.get_output_embeddings()
        return self.of_states(layer, states, batch.targets, smoothing, accumulator, batch.is_real)

    @torch.no_grad()
    def log_probabilities(
        self, layer: nn.Linear, states: torch.Tensor, targets: torch.Tensor
    ) -> torch.Tensor:
        """Return that of each target, without a gradient."""
        rows, transform = max(1, self.logits_per_chunk // len(layer.weight)), self.transform.on(states.device)
        dtype = compute_dtype(layer.weight)
        weight, parts = layer.weight.to(dtype), []
        for chunk, wanted in zip(states.split(rows), targets.split(rows), strict=True):
            logits = transform.apply_(nn.functional.linear(chunk.to(dtype), weight, layer.bias).float())
            parts.append(-nn.functional.cross_entropy(logits, wanted, reduction="none"))
        return torch.cat(parts)

    def of_states(
        self,
        layer: nn.Linear,
        states: torch.Tensor,
        targets: torch.Tensor,
        smoothing: float,
        accumulator: GradientAccumulator | None = None,
        is_real: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the summed cross-entropy of `layer(states)`, where `states` is [targets, width].

        `is_real` gives each target a weight, which may also be any number.
        """
        dtype, weight = compute_dtype(layer.weight), layer.weight
        # fp16's loss scale and the logits' own scale are factors that are applied in the backward pass.
        if accumulator and (
            dtype == torch.float16 or self.transform.scale != 1 or not accumulator.accepts(weight)
        ):
            accumulator = None
        with torch.autocast(states.device.type, enabled=False):
            options = self, smoothing, is_real, accumulator, torch.is_grad_enabled()
            return _ChunkedCrossEntropy.apply(states.to(dtype), weight, layer.bias, targets, options)


class _ReachedOutputLayer(Exception):
    pass


def target_states(model: Any, batch: Any) -> torch.Tensor:
    """Run the model's own forward up to the output layer, and return its input at the targets."""
    states = []

    def leave(_: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        states.append(args[0])
        raise _ReachedOutputLayer

    with model.get_output_embeddings().register_forward_pre_hook(leave), suppress(_ReachedOutputLayer):
        model(**batch.inputs)
    return states.pop().flatten(0, -2)[batch.positions]


def chunk_cross_entropy(
    logits: torch.Tensor,
    wanted: torch.Tensor,
    is_real: torch.Tensor | None,
    transform: LogitTransform,
    smoothing: float,
    has_bias: bool,
    training: bool,
) -> tuple[Any, Any, Any]:
    """Return the summed loss and, in training, its gradients for the logits and for a bias."""
    dtype, classes = logits.dtype, logits.shape[1]
    # In place where nothing is compiled. A compiled function would have to write its input back.
    logits = transform.apply_(logits.to(torch.float32, copy=torch.compiler.is_compiling()))
    slope = None if transform.cap is None else 1 - (logits / transform.cap).square_()
    scores = logits.log_softmax(1)
    del logits
    losses = (smoothing - 1) * scores.gather(1, wanted)
    if smoothing:
        losses -= smoothing / classes * scores.sum(1, keepdim=True)
    loss = (losses if is_real is None else losses * is_real).sum()
    if not training:
        return loss, None, None
    if torch.compiler.is_compiling():  # a comparison fuses with its neighbours, and a scatter does not
        errors = scores.exp() + (smoothing - 1) * (torch.arange(classes, device=wanted.device) == wanted)
    else:
        errors = scores.exp_().scatter_add_(1, wanted, scores.new_full(wanted.shape, smoothing - 1))
    if smoothing:
        errors -= smoothing / classes
    for factor in (slope, is_real):
        if factor is not None:
            errors *= factor
    return loss, errors.to(dtype), errors.sum(0) if has_bias else None


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass, while a chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, states: torch.Tensor, weight: torch.Tensor, bias: Any, targets: torch.Tensor, options: Any
    ) -> torch.Tensor:
        path, smoothing, is_real, accumulator, training = options
        transform, classes = path.transform.on(states.device), len(weight)
        needs = [training and needed for needed in ctx.needs_input_grad[:3]]
        needs[1] = needs[1] and accumulator is None
        for_states, for_weight, for_bias = ctx.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if needed else None
            for tensor, needed in zip((states, weight, bias), needs, strict=True)
        ]
        if accumulator:
            for_weight, weight = accumulator.gradient_of(weight), accumulator.cast(weight, states.dtype)
        weight, bias = weight.to(states.dtype), None if bias is None else bias.to(states.dtype)
        loss = states.new_zeros((), dtype=torch.float32)
        rows = max(1, path.logits_per_chunk // classes)
        for start in range(0, len(states), rows):
            chunk, wanted = states[start : start + rows], targets[start : start + rows, None]
            weights = None if is_real is None else is_real[start : start + rows, None]
            # No name holds the logits, so that the kernel can free them.
            part, errors, summed_errors = (path.kernel or chunk_cross_entropy)(
                nn.functional.linear(chunk, weight, bias),
                wanted,
                weights,
                transform,
                smoothing,
                for_bias is not None,
                training,
            )
            loss += part
            if not training:
                continue
            if for_bias is not None:
                for_bias += summed_errors
            if for_states is not None:
                for_states[start : start + rows] = errors @ weight
            if for_weight is not None:
                add_product(for_weight, errors.T, chunk)
            del errors
        ctx.scale = transform.scale
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        factor = upstream * ctx.scale
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), None, None

"""The trial of a variable-length attention kernel, with the head shapes and options that a model uses."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from abreast.cluster.devices import DTYPES, autocast
from abreast.fast_paths.sequence_bounds import AttentionOptions, SequenceBounds
from abreast.fast_paths.trial import Mismatch, Trial, require_close
from abreast.fast_paths.varlen_attention import reference_attention

_LENGTHS, _KEY_LENGTHS = [131, 70, 5, 1], [9, 140, 1, 33]
"""Some are longer than a kernel's tiles."""
_WINDOW = 40


class AttentionCall(NamedTuple):
    head_shapes: tuple[torch.Size, ...]
    is_self_attention: bool
    has_bias: bool
    options: AttentionOptions


def verify_kernel(trial: Trial, attend: Callable[..., torch.Tensor], call: AttentionCall) -> None:
    """Raise unless `attend` gives the result and gradients of plain matrix products."""
    bounds = SequenceBounds.of(_LENGTHS, trial.device)
    key_bounds = bounds if call.is_self_attention else SequenceBounds.of(_KEY_LENGTHS, trial.device)
    tokens = [sum(each.host_lengths()) for each in (bounds, key_bounds, key_bounds)]
    shapes = [(1, count, *shape) for count, shape in zip(tokens, call.head_shapes, strict=True)]
    if call.has_bias:
        shapes.append((1, shapes[0][2], bounds.longest, bounds.longest))
    dtype = DTYPES[trial.setup.compute_precision]
    leaves = [torch.randn(shape, device=trial.device, dtype=dtype, requires_grad=True) for shape in shapes]
    arguments = leaves[:3], bounds, key_bounds, leaves[3] if call.has_bias else None
    options = call.options._replace(dropout=0.0, scale=0.1, window=call.options.window and _WINDOW)
    trial.require_same_kernel(
        lambda: attend(*arguments, options), lambda: reference_attention(*arguments, options), leaves
    )
    if call.options.dropout:  # which takes other kernels
        with autocast(trial.device, trial.setup.precision):
            dropped = attend(*arguments, options._replace(dropout=0.3))
        _require_same_masks(dropped, leaves, exact=dtype == torch.float32)


def _require_same_masks(dropped: torch.Tensor, leaves: list[torch.Tensor], *, exact: bool) -> None:
    """The result is linear in the values, so this identity holds if backward drew the masks of forward."""
    upstream = dropped.detach()
    gradients = torch.autograd.grad(dropped, leaves, upstream)
    if not all(each.isfinite().all() for each in gradients):
        raise Mismatch("non-finite gradients with dropout")
    through_values = (gradients[2].float() * leaves[2].detach().float()).sum()
    require_close(through_values, upstream.float().square().sum(), "gradients with dropout", exact=exact)

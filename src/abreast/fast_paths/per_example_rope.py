"""Gives each sequence the rotary frequencies that it has alone.

LongRoPE and dynamic RoPE choose their frequencies by the highest position in a batch, so one long example
would change the result of all its neighbours.
"""

import copy
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from abreast.cluster.devices import to_device
from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.base import FastPaths, Setup, TrainableOnText
from abreast.fast_paths.model_cache import inner_models, once_per_model
from abreast.fast_paths.sequence_bounds import SequenceBounds
from abreast.fast_paths.trial import Candidate, Trial, require_close

_BY_LENGTH = ("dynamic", "longrope")


class PerExampleRope(Candidate):
    name = "per_example_rope"
    fallback = "Each example gets a forward pass of its own."
    needs_task = False

    def unsupported_reason(self, setup: Setup, earlier: FastPaths) -> str | None:
        return None if rope_follows_length(setup) else "no example is long enough to change the frequencies"

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        for layer, limit in _rotary_layers(trial.setup.model).items():
            # Before sharding, only rank 0 has real buffers.
            if not any(buffer.is_meta for buffer in layer.buffers()):
                _require_same_as_alone(copy.deepcopy(layer).to(trial.device), limit, trial.device)
        return self

    @contextmanager
    def applied(self, model: nn.Module, accumulator: GradientAccumulator | None) -> Iterator[None]:
        batch = _BatchLayout()
        with ExitStack() as hooks:
            for part in (model, *inner_models(model)):
                hooks.enter_context(part.register_forward_pre_hook(batch.enter_model, with_kwargs=True))
            for layer, limit in _rotary_layers(model).items():
                hook = functools.partial(_embed_apart, batch, limit)
                hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            yield


def rope_follows_length(setup: Setup) -> bool:
    """Whether an example may be long enough for the model to change its rotary frequencies."""
    limits = _rotary_layers(setup.model).values()
    longest = setup.task.longest_input if isinstance(setup.task, TrainableOnText) else None
    return any(longest is None or longest > limit for limit in limits)


@once_per_model
def _rotary_layers(model: nn.Module) -> dict[Any, int]:
    """Map each rotary layer that looks at the length to the longest text that gets its usual frequencies."""
    limits = {}
    layer: Any
    for layer in model.modules():
        rope = getattr(getattr(layer, "config", None), "rope_parameters", None)
        if not (rope and hasattr(layer, "rope_type")):
            continue
        kinds = [each for each in rope.values() if isinstance(each, dict)] or [rope]
        of_kinds = [
            each["original_max_position_embeddings"]
            if each["rope_type"] == "longrope"
            else layer.config.max_position_embeddings
            for each in kinds
            if any(word in each.get("rope_type", "") for word in _BY_LENGTH)
        ]
        if of_kinds:
            limits[layer] = min(of_kinds)
    return limits


class _BatchLayout:
    """Knows, from the model's arguments, how long the sequence of each token is."""

    def __init__(self) -> None:
        self._bounds: SequenceBounds | None = None
        self._mask: Any = None

    def enter_model(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self._bounds, self._mask = kwargs.get("bounds"), kwargs.get("attention_mask")

    def lengths(self, positions: torch.Tensor, limit: int) -> np.ndarray | None:
        """Return an array of [rows, tokens], or None if no sequence can be longer than `limit`."""
        if bounds := self._bounds:
            if bounds.longest <= limit:
                return None
            lengths = np.repeat(bounds.host_lengths(), bounds.host_lengths())
            own = lengths[list(bounds.share.part(len(lengths)))] if bounds.share else lengths
            return np.pad(own, (0, positions.shape[1] - len(own)), constant_values=1)[None]
        # Generation with a cache shows only the newest positions. Prompts that may pass the limit run alone.
        if positions.shape[1] <= limit:
            return None
        places = counts = positions.cpu().numpy() + 1
        if getattr(self._mask, "ndim", 0) == 2:
            counts = places * self._mask[:, -places.shape[1] :].cpu().numpy().astype(bool)
        # A sequence starts with each row, and wherever the positions of a packed row restart.
        is_start = np.broadcast_to(np.diff(places, prepend=places.max() + 1) < 0, counts.shape).flatten()
        longest = np.maximum.reduceat(counts.flatten(), np.flatnonzero(is_start))
        return longest[is_start.cumsum() - 1].reshape(counts.shape)


def _embed_apart(batch: _BatchLayout, limit: int, layer: Any, args: Any, kwargs: Any, output: Any) -> Any:
    given = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    positions = given.pop("position_ids")
    if positions.ndim != 2 or (lengths := batch.lengths(positions, limit)) is None:
        return None
    embed = functools.partial(_embed, layer, given.pop("x"), given)
    results = _by_length(embed, positions.expand(lengths.shape), lengths, limit)
    return tuple(results) if isinstance(output, tuple) else results[0]


def _embed(layer: Any, states: torch.Tensor, options: Any, positions: torch.Tensor) -> list[torch.Tensor]:
    """Return the layer's cosines and sines, or its one complex tensor."""
    output = layer.forward(states, positions, **options)
    return list(output) if isinstance(output, tuple) else [output]


def _by_length(embed: Any, positions: torch.Tensor, lengths: np.ndarray, limit: int) -> list[torch.Tensor]:
    """Embed all the short sequences in one call, and the long ones in a call for each length."""
    first = torch.zeros_like(positions[:, :1])
    embed(first)  # dynamic RoPE keeps its frequencies until it sees a short text
    results = embed(positions.clamp(max=limit - 1))
    for length in np.unique(lengths[lengths > limit]).tolist():
        # The last position shows the length also to a rank that has only the start of the sequence.
        of_length = embed(torch.cat([positions.clamp(max=length - 1), first + length - 1], 1))
        is_chosen = to_device(torch.from_numpy(lengths == length), positions.device)[..., None]
        results = [new[:, :-1].where(is_chosen, old) for new, old in zip(of_length, results, strict=True)]
    embed(first)
    return results


def _require_same_as_alone(layer: Any, limit: int, device: torch.device) -> None:
    lengths = [5, limit, limit + 3]
    sequences = [torch.arange(length, device=device)[None] for length in lengths]
    for kind in layer.rope_type if isinstance(layer.rope_type, dict) else [None]:
        options = {"layer_type": kind} if kind else {}
        embed = functools.partial(_embed, layer, torch.zeros(1, device=device), options)
        alone = torch.cat([embed(each)[0] for each in sequences], 1)
        together = _by_length(embed, torch.cat(sequences, 1), np.repeat(lengths, lengths)[None], limit)[0]
        require_close(together.real, alone.real, "rotary embeddings", exact=True)

"""Causal attention in a prefix tree on a CPU, without gathering any keys.

The tokens that see a node are its own and its descendants', which follow it in the row. So one causal call
serves them all, and a token's results for the nodes of its path are merged by their log-sum-exps.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.compat.torch import cpu_flash_attention, cpu_flash_attention_backward
from abreast.fast_paths import cpu_tiled_attention as tiled


def attend_by_node(inputs: Sequence[Tensor], nodes: Tensor, scale: float | None) -> Tensor:
    """`inputs` are the [1, tokens, heads, width] queries, keys and values of the tree's row."""
    return torch.ops.abreast.tree_attention.default(*inputs, nodes, scale or inputs[0].shape[3] ** -0.5)[0]


def _part(tensor: Tensor, start: int, stop: int) -> Tensor:
    return tensor[:, start:stop].transpose(1, 2)


def _forward(query: Tensor, key: Tensor, value: Tensor, nodes: Tensor, scale: float) -> Any:
    if tiled.is_faster_for(query):
        states, sums = tiled.forward(query, key, value, nodes, scale)
        if tiled.has_small_scores(sums):
            return states, sums
    states = query.new_zeros(*query.shape[:3], value.shape[3], dtype=torch.float32)
    sums = states.new_full(query.shape[:3], -torch.inf)
    for start, stop, end in nodes.tolist():
        if start < stop:
            seen = _part(query, start, end), _part(key, start, stop), _part(value, start, stop)
            of_node, its_sums = cpu_flash_attention(*seen, 0.0, True, scale=scale)
            so_far = _part(sums, start, end)
            _part(states, start, end).lerp_(of_node.float(), (its_sums - so_far).sigmoid_()[..., None])
            torch.logaddexp(so_far, its_sums, out=so_far)
    return states.to(query.dtype), sums


def _backward(gradient: Tensor, states: Tensor, sums: Tensor, *arguments: Any) -> list[Tensor]:
    """Given the merged results, the kernel's backward pass gives exactly one node's part of the gradients."""
    query, key, value, nodes, scale = arguments
    if tiled.is_faster_for(query) and tiled.has_small_scores(sums):
        return tiled.backward(gradient, states, sums, query, key, value, nodes, scale=scale)
    for_query = query.new_zeros(query.shape, dtype=torch.float32)
    for_key, for_value = key.new_empty(key.shape), value.new_empty(value.shape)
    for start, stop, end in nodes.tolist():
        if start < stop:
            upstream, queries, *results = (
                _part(each, start, end) for each in (gradient, query, states, sums)
            )
            seen = queries, _part(key, start, stop), _part(value, start, stop)
            parts = cpu_flash_attention_backward(upstream, *seen, *results, 0.0, True, scale=scale)
            _part(for_query, start, end).add_(parts[0])
            _part(for_key, start, stop).copy_(parts[1])
            _part(for_value, start, stop).copy_(parts[2])
    return [for_query.to(query.dtype), for_key, for_value]


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    sums = query.new_empty(query.shape[:3], dtype=torch.float32)
    return query.new_empty(*query.shape[:3], value.shape[3]), sums


def _fake_backward(*arguments: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in arguments[3:6]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.mark_non_differentiable(output[1])
    ctx.scale = inputs[4]


def _differentiate(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return *torch.ops.abreast.tree_attention_backward(gradient, *ctx.saved_tensors, ctx.scale), None, None


_ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor nodes, float scale"
_LIBRARY = torch.library.Library("abreast", "FRAGMENT")
_LIBRARY.define(f"tree_attention({_ARGUMENTS}) -> (Tensor, Tensor)")
_LIBRARY.define(
    f"tree_attention_backward(Tensor gradient, Tensor states, Tensor sums, {_ARGUMENTS}) -> Tensor[]"
)
_LIBRARY.impl("tree_attention", _forward, "CPU")
_LIBRARY.impl("tree_attention_backward", _backward, "CPU")
torch.library.register_fake("abreast::tree_attention", _fake_forward, lib=_LIBRARY)
torch.library.register_fake("abreast::tree_attention_backward", _fake_backward, lib=_LIBRARY)
torch.library.register_autograd("abreast::tree_attention", _differentiate, setup_context=_save, lib=_LIBRARY)

"""Variable-length attention on a CPU, which has no kernel for it: one call for each length."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from abreast.compat.torch import cpu_flash_attention, cpu_flash_attention_backward
from abreast.fast_paths.sequence_bounds import AttentionOptions, SequenceBounds, visible


def attend_by_products(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Attend in fp32, for what the fused kernel does not take. Tensors are [rows, heads, length, width]."""
    weights = _weights(query.float(), _for_each_head(key, query), bias, options)
    if options.dropout:
        weights *= _dropout_factors(weights, options.dropout, None)
    return (weights @ _for_each_head(value, query)).to(query.dtype)


def gradients_by_products(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    options: AttentionOptions,
    generator: torch.Generator,
    for_bias: Tensor | None,
) -> list[Tensor]:
    """Return the gradients of the query, key and value, and add that of the bias to `for_bias`."""
    gradient, queries, keys = gradient.float(), query.float(), _for_each_head(key, query)
    weights = dropped = _weights(queries, keys, bias, options)
    if options.dropout:
        dropped = _dropout_factors(weights, options.dropout, generator).mul_(weights)
    for_scores = (gradient @ _for_each_head(value, query).mT).mul_(dropped)
    for_scores.addcmul_(weights, for_scores.sum(3, keepdim=True), value=-1)
    if for_bias is not None:
        for_bias[..., : query.shape[2], : key.shape[2]] += for_scores.sum(0)
    for_scores *= _scale(query, options)
    for_key, for_value = for_scores.mT @ queries, dropped.mT @ gradient
    if key.shape[1] != query.shape[1]:
        for_key, for_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (for_key, for_value))
    return [each.to(query.dtype) for each in (for_scores @ keys, for_key, for_value)]


def _weights(query: Tensor, key: Tensor, bias: Tensor | None, options: AttentionOptions) -> Tensor:
    scores, (queries, keys) = (query @ key.mT).mul_(_scale(query, options)), (query.shape[2], key.shape[2])
    if bias is not None:
        scores += bias[..., :queries, :keys]
    elif options.causal or options.window:
        scores.masked_fill_(~visible(queries, keys, options), -torch.inf)
    return scores.softmax(3)


def _scale(query: Tensor, options: AttentionOptions) -> float:
    return options.scale or query.shape[3] ** -0.5


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // tensor.shape[1]
    return tensor.float() if groups == 1 else tensor.float().repeat_interleave(groups, 1)


def _dropout_factors(weights: Tensor, dropout: float, generator: torch.Generator | None) -> Tensor:
    """Draw the mask that torch's own attention would."""
    return torch.empty_like(weights).bernoulli_(1 - dropout, generator=generator).div_(1 - dropout)


def _torch_attention(
    run: Sequence[torch.Tensor], mask: torch.Tensor | None, options: AttentionOptions
) -> torch.Tensor:
    query, key, value = run
    is_grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, options.dropout, options.causal, scale=options.scale, enable_gqa=is_grouped
    )


def attend_by_length(
    inputs: Sequence[torch.Tensor],
    lengths: list[int],
    key_lengths: list[int],
    bias: torch.Tensor | None,
    options: AttentionOptions,
    kernel: Callable[..., torch.Tensor] = _torch_attention,
) -> torch.Tensor:
    """Call the kernel once for each run of sequences of one length."""
    attended = []
    for run in _runs(inputs, [lengths, key_lengths, key_lengths]):
        queries, keys = run[0].shape[2], run[1].shape[2]
        mask = None if bias is None else bias[..., :queries, :keys]
        if _needs_mask(options, queries, keys):
            mask = visible(queries, keys, options, run[0].device)
        attended.append(kernel(run, mask, options if mask is None else options._replace(causal=False)))
    return _joined(attended)


def _runs(tensors: Sequence[torch.Tensor], lengths: Sequence[list[int]]) -> Iterator[list[torch.Tensor]]:
    """Cut [1, tokens, heads, ...] tensors into [rows, heads, length, ...] ones, a run of one length each."""
    sequences = filter(any, zip(*lengths, strict=True))
    runs = [(len(list(alike)), sizes) for sizes, alike in itertools.groupby(sequences)]
    pieces = (
        tensor.split([rows * sizes[role] for rows, sizes in runs], 1) if len(runs) > 1 else [tensor]
        for role, tensor in enumerate(tensors)
    )
    for (rows, _), *run in zip(runs, *pieces, strict=True):
        yield [(each if rows == 1 else each.view(rows, -1, *each.shape[2:])).transpose(1, 2) for each in run]


def _joined(runs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Undo `_runs`."""
    parts = [run.transpose(1, 2) for run in runs]
    parts = [part if part.shape[0] == 1 else part.reshape(1, -1, *part.shape[2:]) for part in parts]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def attend_as_one_operator(
    inputs: Sequence[torch.Tensor],
    bounds: SequenceBounds,
    key_bounds: SequenceBounds,
    bias: torch.Tensor | None,
    options: AttentionOptions,
) -> torch.Tensor:
    """The same as one operator that reads the lengths itself, as a GPU's kernel does.

    `torch.compile` does not look inside it, so other lengths need no recompilation.
    """
    operator = torch.ops.abreast.varlen_attention.default
    return operator(*inputs, bias, bounds.cu_seqlens, key_bounds.cu_seqlens, *options)[0]


def _lengths(ends: torch.Tensor) -> list[int]:
    return [end - start for start, end in itertools.pairwise(ends.tolist())]


def _needs_mask(options: AttentionOptions, queries: int, keys: int) -> bool:
    """torch's own causal mask takes the queries for a sequence's first tokens, and it knows no window."""
    return (options.window or keys) < keys or (options.causal and queries != keys)


def _is_plain(bias: Any, options: AttentionOptions, lengths: list[int], key_lengths: list[int]) -> bool:
    """Whether torch's fused kernel takes it without a mask."""
    needs_mask = any(_needs_mask(options, *each) for each in zip(lengths, key_lengths, strict=True))
    return bias is None and not (options.dropout or needs_mask)


def _forward(query: Any, key: Any, value: Any, bias: Any, ends: Any, key_ends: Any, *given: Any) -> Any:
    """Also returns what the backward pass needs: each query's log-sum-exp, or else the generator's state."""
    options, lengths, key_lengths = AttentionOptions(*given), _lengths(ends), _lengths(key_ends)
    runs = _runs((query, key, value), [lengths, key_lengths, key_lengths])
    if _is_plain(bias, options, lengths, key_lengths):
        results = [cpu_flash_attention(*run, 0.0, options.causal, scale=options.scale) for run in runs]
        states, sums = (_joined(each).contiguous() for each in zip(*results, strict=True))
        return states, sums, torch.empty(_STATE_BYTES, dtype=torch.uint8)
    state = torch.get_rng_state()
    with torch.autocast("cpu", enabled=False):
        states = _joined([attend_by_products(q, k, v, bias, options) for q, k, v in runs])
    return states.contiguous(), query.new_empty(query.shape[:3], dtype=torch.float32), state


def _backward(gradient: Any, states: Any, sums: Any, state: Any, *arguments: Any) -> list[torch.Tensor]:
    *inputs, bias, ends, key_ends = arguments[:6]
    options, lengths, key_lengths = AttentionOptions(*arguments[6:]), _lengths(ends), _lengths(key_ends)
    sizes, for_bias = [lengths, lengths, key_lengths, key_lengths], []
    if _is_plain(bias, options, lengths, key_lengths):
        results = [
            cpu_flash_attention_backward(*run, 0.0, options.causal, scale=options.scale)
            for run in _runs([gradient, *inputs, states, sums], [*sizes, lengths, lengths])
        ]
    else:
        generator = torch.Generator().set_state(state)  # to draw the same dropout masks
        total = None if bias is None else torch.zeros(bias.shape)
        with torch.autocast("cpu", enabled=False):
            results = [
                gradients_by_products(upstream, q, k, v, bias, options, generator, total)
                for upstream, q, k, v in _runs([gradient, *inputs], sizes)
            ]
        for_bias = [] if total is None else [total.to(bias.dtype)]
    return [_joined(each).contiguous() for each in zip(*results, strict=True)] + for_bias


def _fake_forward(query: Any, key: Any, value: Any, *_: Any) -> tuple[torch.Tensor, ...]:
    return (
        query.new_empty(*query.shape[:3], value.shape[3]),
        query.new_empty(query.shape[:3], dtype=torch.float32),
        query.new_empty(_STATE_BYTES, dtype=torch.uint8),
    )


def _fake_backward(*arguments: Any) -> list[torch.Tensor]:
    return [each.new_empty(each.shape) for each in arguments[4:8] if each is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, gradient: torch.Tensor, *_: Any) -> tuple[torch.Tensor | None, ...]:
    gradients = torch.ops.abreast.varlen_attention_backward(gradient, *ctx.saved_tensors, *ctx.options)
    return *gradients, *[None] * (6 + len(ctx.options) - len(gradients))


_STATE_BYTES = len(torch.get_rng_state())
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor ends, Tensor key_ends, "
    "bool causal, float dropout, float? scale, SymInt? window"
)
_SAVED = "Tensor gradient, Tensor states, Tensor sums, Tensor state"
_LIBRARY = torch.library.Library("abreast", "FRAGMENT")
_LIBRARY.define(
    f"varlen_attention({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", tags=[torch.Tag.nondeterministic_seeded]
)
_LIBRARY.define(f"varlen_attention_backward({_SAVED}, {_ARGUMENTS}) -> Tensor[]")
_LIBRARY.impl("varlen_attention", _forward, "CPU")
_LIBRARY.impl("varlen_attention_backward", _backward, "CPU")
torch.library.register_fake("abreast::varlen_attention", _fake_forward, lib=_LIBRARY)
torch.library.register_fake("abreast::varlen_attention_backward", _fake_backward, lib=_LIBRARY)
torch.library.register_autograd(
    "abreast::varlen_attention", _differentiate, setup_context=_save, lib=_LIBRARY
)

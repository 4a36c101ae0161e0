"""Variable-length attention: within each of the sequences in a [1, tokens, heads, width] tensor."""

from collections.abc import Sequence

import torch

from abreast.fast_paths.cpu_attention import attend_as_one_operator, attend_by_length
from abreast.fast_paths.gpu_attention import attend_in_grid, efficient_attention, flash_attention
from abreast.fast_paths.matmul import compute_dtype
from abreast.fast_paths.sequence_bounds import AttentionOptions, SequenceBounds, visible


def varlen_attention(
    inputs: Sequence[torch.Tensor],
    bounds: SequenceBounds,
    key_bounds: SequenceBounds,
    bias: torch.Tensor | None,
    options: AttentionOptions,
    has_flash: bool = True,
) -> torch.Tensor:
    """Attend with `inputs`, the queries, keys and values.

    A `bias`, [1, heads, longest, longest], is for self-attention only, and includes any causal mask.
    """
    dtype = compute_dtype(inputs[0])
    inputs = [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in inputs]
    if not inputs[0].is_cuda:
        if torch.compiler.is_compiling() or bounds.lengths is None:
            return attend_as_one_operator(
                inputs, bounds, key_bounds, bias if bias is None else bias.to(dtype), options
            )
        return attend_by_length(inputs, bounds.lengths, key_bounds.host_lengths(), bias, options)
    if bias is not None or (options.dropout and not has_flash):
        return attend_in_grid(inputs, bounds, key_bounds, bias, options)
    if has_flash and dtype == torch.float32:  # only a trial's exact comparison comes here
        return attend_by_length(inputs, bounds.host_lengths(), key_bounds.host_lengths(), bias, options)
    return (flash_attention if has_flash else efficient_attention)(inputs, bounds, key_bounds, options)


def reference_attention(
    inputs: Sequence[torch.Tensor],
    bounds: SequenceBounds,
    key_bounds: SequenceBounds,
    bias: torch.Tensor | None,
    options: AttentionOptions,
) -> torch.Tensor:
    """The same result without dropout, from matrix products in fp32, for trying the kernels against."""
    query, attended = inputs[0][0], []
    keys_and_values = (
        each[0].repeat_interleave(query.shape[1] // each.shape[2], 1).split(key_bounds.host_lengths())
        for each in inputs[1:]
    )
    with torch.autocast(query.device.type, enabled=False):
        for queries, keys, values in zip(query.split(bounds.host_lengths()), *keys_and_values, strict=True):
            scores = torch.einsum("qhd,khd->hqk", queries.float(), keys.float()) * (options.scale or 1)
            if bias is not None:
                scores = scores + bias[0, :, : len(queries), : len(keys)]
            else:
                scores = scores.where(visible(len(queries), len(keys), options, query.device), -torch.inf)
            attended.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), values.float()))
    return torch.cat(attended)[None]

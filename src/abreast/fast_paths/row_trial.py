"""Checks that an example has the same result at the end of a row as at its start.

The other trials use short rows. A model may count from the start of its row, or look a position up in a
table, and that shows only in a row as long as those of the run.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from abreast.compat.transformers import wrapping_sdpa
from abreast.fast_paths.base import FastPaths
from abreast.fast_paths.trial import Trial, require_close
from abreast.parallel.blocks import find_blocks


class _SeenEachKind(Exception):
    pass


def repeats_in(tokens: int, examples: Sequence[Any]) -> int:
    """Return how many copies of the examples fill a row of so many tokens."""
    return max(2, -(-tokens // sum(len(example["input_ids"]) for example in examples)))


@torch.no_grad()
def require_same_along_row(trial: Trial, paths: FastPaths, examples: list[Any], repeats: int) -> None:
    """Run examples that make one row of `repeats` equal parts, and compare the first part with the worst.

    The pass ends once it has been through one block of each kind, so it costs a small part of a step.
    """
    model, batch = trial.model.eval(), trial.batch(paths, examples)
    tokens = batch.inputs["input_ids"].shape[1]

    def compare(states: torch.Tensor, what: str) -> None:
        """`states` is [1, tokens, ...]. Some blocks, such as a classifier's last, give fewer."""
        if states.shape[:2] == (1, tokens):
            parts = states.reshape(repeats, -1)
            worst = (parts - parts[0]).float().norm(dim=1).nan_to_num(torch.inf).argmax()
            require_close(parts[worst], parts[0], f"{what} late in a long row", exact=trial.is_exact)

    def leave(_: nn.Module, __: Any, output: Any) -> None:
        compare(output[0] if isinstance(output, tuple) else output, "hidden states")
        raise _SeenEachKind

    # With small random weights, attention's result would hardly show a change in the queries.
    def watched(sdpa: Any, module: nn.Module, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        compare(query.transpose(1, 2), "queries")
        return sdpa(module, query, *args, **kwargs)

    hook = _last_new_kind(model).register_forward_hook(leave)
    with hook, paths.applied(model), trial.most_precise(), wrapping_sdpa(watched), suppress(_SeenEachKind):
        trial.task.logits(model, batch)


def _last_new_kind(model: Any) -> nn.Module:
    """Return the first block by which the model's first stack has shown every kind of block that it has."""
    stack = model.get_encoder() if model.config.is_encoder_decoder else model.get_decoder()
    first_of_kind: dict[Any, nn.Module] = {}
    for block in find_blocks(stack) or find_blocks(model):
        first_of_kind.setdefault(tuple(map(_settings_of, block.modules())), block)
    return list(first_of_kind.values())[-1]


def _settings_of(module: nn.Module) -> Any:
    """The class and its switches, such as whether it has RoPE or a window. Not the layer's number."""
    switches = {
        name: value if isinstance(value, str) else bool(value)
        for name, value in vars(module).items()
        if (value is None or isinstance(value, bool | int | str)) and not name.startswith("layer_i")
    }
    return type(module), *switches.items()

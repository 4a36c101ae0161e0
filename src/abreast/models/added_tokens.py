"""Trains the embedding rows of added tokens under LoRA, while the other rows stay frozen.

peft's `trainable_token_indices` is not used. It cannot share a layer with LoRA, it decides what is tied from
the config rather than from the weights, and in peft 0.18 it drops the output layer's bias.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from abreast.notices import logger

_TABLE, _ROWS, _IDS = (f"parametrizations.weight.{name}" for name in ("original", "0.rows", "0.ids"))
_UNTRAINED_DISTANCE = 0.01
"""As a share of a typical row's norm."""


@dataclass(frozen=True)
class AddedTokens:
    """What is known of the tokenizer's added tokens before the weights are loaded."""

    new: Sequence[int] = ()
    """The ids that the pretrained model cannot have seen."""
    used: Mapping[int, str] = field(default_factory=dict)
    """The other added tokens that the training data holds. Their rows may show that they are new."""
    doubtful: Sequence[int] = ()
    """Those of `used` that may well be new, even if their rows do not show it."""


class TokenRows(nn.Module):
    """A parametrization that replaces some rows of a frozen table with trainable ones."""

    ids: torch.Tensor

    def __init__(self, ids: torch.Tensor, rows: nn.Parameter) -> None:
        super().__init__()
        self.rows = rows
        self.register_buffer("ids", ids, persistent=False)

    def forward(self, table: torch.Tensor) -> torch.Tensor:
        return table.index_copy(0, self.ids, self.rows.to(table.dtype))


def vocabulary_layers(model: Any) -> list[Any]:
    """Return the input embeddings and, if the model has one, the layer that gives each token its logit."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    return [layer for layer in layers if layer is not None]


def _frozen_tables(model: Any) -> list[nn.Parameter]:
    """Return the weights of the vocabulary layers that neither train in full nor have an adapter."""
    plain = [layer for layer in vocabulary_layers(model) if not hasattr(layer, "base_layer")]
    return list(dict.fromkeys(layer.weight for layer in plain if not layer.weight.requires_grad))


def choose_token_rows(model: Any, tokens: AddedTokens) -> list[int]:
    """Return the ids whose rows are to train. The model must have its weights."""
    if not (tokens.new or tokens.used) or not _frozen_tables(model):
        return []
    untrained = _untrained_rows(model.get_input_embeddings(), list(tokens.used))
    ids = sorted({*tokens.new, *untrained})
    if ids:
        logger.warning(f"Added tokens whose embeddings train beside the adapter: {len(ids):,}.")
    if frozen := [tokens.used[token] for token in tokens.doubtful if token not in untrained]:
        layers = vocabulary_layers(model)
        names = [name.rpartition(".")[2] for name, layer in model.named_modules() if layer in layers]
        logger.warning(
            f"The data has added tokens, such as {', '.join(frozen[:3])}, whose embeddings stay frozen under "
            f"LoRA. If the model was not trained with them, give --lora_modules_to_save {','.join(names)}."
        )
    return ids


@torch.no_grad()
def _untrained_rows(embeddings: Any, ids: list[int]) -> list[int]:
    """Return those of `ids` whose rows are zero, the mean of all rows, or a copy of the last row.

    Reserved tokens, `resize_token_embeddings` and a table's spare rows leave such values.
    """
    table = embeddings.weight
    ids = [token for token in ids if token != getattr(embeddings, "padding_idx", None)]
    if not ids:
        return []
    rows, mean = table[ids].float(), table.mean(0).float()
    tolerance = _UNTRAINED_DISTANCE * table[:: max(1, len(table) // 1024)].float().norm(dim=1).median()
    last = table[[-2 if token == len(table) - 1 else -1 for token in ids]].float()
    distances = torch.stack([(rows - other).norm(dim=1) for other in (0, mean, last)]).amin(0)
    return [token for token, distance in zip(ids, distances, strict=True) if distance < tolerance]


def train_token_rows(model: Any, ids: Sequence[int]) -> None:
    """Make these rows of the frozen embeddings trainable. Layers that share a table share the rows."""
    if not ids:
        return
    for table in _frozen_tables(model):
        index = torch.tensor(ids, device=table.device)
        rows = nn.Parameter(table.detach()[index].float())
        for layer in [each for each in model.modules() if _holds(each, table)]:
            parametrize.register_parametrization(layer, "weight", TokenRows(index, rows))


def _holds(layer: nn.Module, table: nn.Parameter) -> bool:
    return dict(layer.named_parameters(recurse=False)).get("weight") is table


def table_names(model: nn.Module) -> set[str]:
    """Return the state dict's keys for the frozen tables that have trainable rows."""
    return {name for name, _ in model.named_parameters(remove_duplicate=False) if name.endswith(_TABLE)}


def trained_tables(model: nn.Module, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return each table with its trained rows in place, under the key that it has in a plain model."""
    tables = {}
    for name in table_names(model) & weights.keys():
        layer, table = name.removesuffix(_TABLE), weights[name]
        ids, rows = model.get_buffer(layer + _IDS).cpu(), weights[layer + _ROWS]
        tables[f"{layer}weight"] = table.index_copy(0, ids, rows.to(table.dtype))
    return tables

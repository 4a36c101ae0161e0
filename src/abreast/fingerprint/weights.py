"""Checksums of the weights of a model that is in memory."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers
import xxhash
from torch import nn

from abreast.compat.transformers import is_from_pretrained, was_loaded
from abreast.fingerprint.comparison import DRAWN_WEIGHTS, FROZEN_WEIGHTS, Fingerprint

STARTING_WEIGHTS = "pretrained weights"
"""The entry of those that train, which a checkpoint replaces."""
_NUMBERS_AT_ONCE = 2**24


def add_tensor(digest: Any, tensor: Any) -> None:
    """Add every byte of the tensor, or of this rank's shard of it, wherever it is."""
    tensor = local_part(tensor)
    digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if not tensor.is_meta and tensor.numel():
        for part in tensor.to_dense().reshape(-1).split(_NUMBERS_AT_ONCE):
            digest.update(part.contiguous().cpu().view(torch.uint8).numpy())


def local_part(tensor: Any) -> torch.Tensor:
    """One rank looks alone, so nothing may wait for the others' shards."""
    return tensor.data.to_local() if hasattr(tensor, "to_local") else tensor.data


def weight_entries(model: nn.Module) -> Fingerprint:
    """Return the entries for the layers and their weights.

    Weights that are drawn anew at each start of a script, such as a new head's or a new adapter's, count
    only if they are frozen: a checkpoint replaces the others.
    """
    layers, frozen, starting = xxhash.xxh3_64(), xxhash.xxh3_64(), xxhash.xxh3_64()
    pretrained, rows = set(_pretrained(model)), _pretrained_rows(model)
    is_drawn = not pretrained
    for name, weight in model.named_parameters():
        layers.update(f"{name} {list(weight.shape)} {weight.requires_grad}".encode())
        if ".original_module." in name and weight not in pretrained:  # peft trains a copy in its place
            continue
        if not weight.requires_grad or weight in pretrained or is_drawn:
            part = local_part(weight)[: rows[weight]] if weight in rows else weight
            add_tensor(starting if weight.requires_grad else frozen, part)
    for buffer in model.buffers():
        if was_loaded(buffer):
            add_tensor(starting, buffer)
    checksums = {"layers": layers, FROZEN_WEIGHTS: frozen}
    checksums[DRAWN_WEIGHTS if is_drawn else STARTING_WEIGHTS] = starting
    entries = {name: f"the checksum {digest.hexdigest()}" for name, digest in checksums.items()}
    return {STARTING_WEIGHTS: None} | entries


def _named_models(model: nn.Module) -> list[Any]:
    """Return the outermost transformers models in this one that were loaded from somewhere."""
    if isinstance(model, transformers.PreTrainedModel) and is_from_pretrained(model):
        return [model]
    return [found for part in model.children() for found in _named_models(part)]


def _pretrained(model: nn.Module) -> Iterator[nn.Parameter]:
    of_adapter = {
        weight: name for name, weight in model.named_parameters() if "lora_" in name or "_to_save" in name
    }
    for part in _named_models(model):
        loaded = [weight for weight in part.parameters() if was_loaded(weight)]
        if not loaded:  # a copy of a model no longer says, so its head is taken to be new
            body = [weight for name, weight in part.base_model.named_parameters() if "pooler" not in name]
            head = part.get_output_embeddings()
            loaded = [*body, *(head.parameters() if head is not None else ())]
        yield from (weight for weight in loaded if weight not in of_adapter)
    # A new LoRA adapter has no effect yet, as one of its two matrices is zero.
    if any(local_part(weight).any() for weight, name in of_adapter.items() if ".lora_B." in name):
        yield from (weight for weight, name in of_adapter.items() if "lora_" in name)


def _pretrained_rows(model: nn.Module) -> dict[nn.Parameter, int]:
    """Return how many rows of each grown table came with the model. Those for new tokens are drawn."""
    rows: dict[nn.Parameter, int] = {}
    for part in _named_models(model):
        size = getattr(part.config.get_text_config(), "vocab_size", None)
        with suppress(OSError, ValueError):  # an object may outlive its folder
            stored, _ = part.config.get_config_dict(part.name_or_path, local_files_only=True)
            original = (stored.get("text_config") or stored).get("vocab_size")
            if size and original and original < size:
                rows |= {weight: original for weight in part.parameters() if weight.shape[:1] == (size,)}
    return rows

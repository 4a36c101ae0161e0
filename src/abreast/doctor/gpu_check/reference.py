"""The plain PyTorch loop that abreast is compared with, and the measure of their difference."""

import math
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

Tensors = dict[str, torch.Tensor]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FP32_LIMIT = 1e-4
"""Many times what another order of summation does, and well under the error of fp16 or TF32."""
_LEAST_SHARE = 0.05
"""Of the typical update. Some tensors, such as the bias of keys, have a true gradient of zero."""
_FP16_LOSS_SCALE = 1024


def padded(rows: list[dict[str, Any]]) -> Tensors:
    def column(name: str, filler: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row[name]) for row in rows], True, filler)

    ids = column("input_ids", 0)
    if isinstance(rows[0]["labels"], list):
        labels = column("labels", -100)
    else:
        labels = torch.tensor([row["labels"] for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def plain_updates(
    model: Any, batches: list[Tensors], learning_rate: float, device: torch.device, precision: str
) -> Tensors:
    """Takes an SGD step on each batch with the model's own loss. Returns each trained weight's change."""
    trained = {name: weight for name, weight in model.to(device).named_parameters() if weight.requires_grad}
    before = {name: weight.detach().clone() for name, weight in trained.items()}
    scale = _FP16_LOSS_SCALE if precision == "fp16" else 1
    optimizer = torch.optim.SGD(trained.values(), learning_rate / scale)
    model.train()
    for batch in batches:
        with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
            loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        (loss * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: (weight.detach() - before[name]).cpu() for name, weight in trained.items()}


def worst_error(updates: Tensors, expected: Tensors, weights: Tensors) -> tuple[float, str]:
    """The largest relative error in the update of any one tensor, and that tensor's name.

    The last bit of a weight does not count, since adding an update to the weight rounds it.
    """
    typical = _rms(torch.cat([update.flatten() for update in expected.values()]))
    errors = []
    for name, update in expected.items():
        last_bit = torch.finfo(torch.float32).eps * weights[name].detach().abs()
        difference = ((updates[name] - update).abs() - last_bit).clamp(min=0)
        error = _rms(difference) / max(_rms(update), _LEAST_SHARE * typical)
        errors.append((math.inf if math.isnan(error) else error, name))
    return max(errors)


def _rms(tensor: torch.Tensor) -> float:
    return tensor.double().square().mean().sqrt().item()

"""Chooses the precision to train in, from what the user asked for and what the device supports."""

from typing import Literal

from abreast.cluster.devices import DeviceKind
from abreast.errors import UsageError
from abreast.notices import logger
from abreast.options import Precision

_OVERFLOW_IN_FP16 = {"t5", "mt5", "umt5", "longt5", "switch_transformers", "t5gemma"}
_MAY_OVERFLOW = "This model comes in bf16, and may overflow in fp16. If its loss is non-finite, use fp32."


def choose_precision(
    asked: Precision | Literal["auto"], kind: DeviceKind, model_type: str = "", is_bf16_model: bool = False
) -> tuple[Precision, str, list[str]]:
    """Return the precision, the reason for it, and any warnings."""
    overflows = model_type in _OVERFLOW_IN_FP16
    risks = [_MAY_OVERFLOW] if is_bf16_model and kind.is_gpu and not overflows else []
    if asked == "auto":
        if kind.has_bf16:
            return "bf16", f"the {kind.name} computes it natively", []
        if kind.is_gpu and not overflows:
            return "fp16", f"the {kind.name} has no bf16; the loss is scaled", risks
        return (
            "fp32",
            f"the {kind.name} has no bf16" + (", and T5 overflows in fp16" if kind.is_gpu else ""),
            [],
        )
    if asked == "bf16" and not kind.has_bf16:
        if kind.is_gpu:
            raise UsageError(f"The {kind.name} has no bf16. Use precision auto, fp16 or fp32.")
        return asked, "as given", ["This CPU only emulates bf16, which is many times slower than fp32."]
    if asked != "fp16":
        return asked, "as given", []
    warnings = (
        ["T5 overflows in fp16, which ends in a non-finite loss. Use bf16 or fp32."] if overflows else []
    )
    if kind.is_gpu:
        return asked, "as given; the loss is scaled", warnings + risks
    return "fp32", "in place of fp16", ["fp16 needs a GPU, so this run falls back to fp32.", *warnings]


def warn_without_tf32(asked: bool, kind: DeviceKind) -> None:
    """Warn if the GPU has no TF32, since torch ignores it silently. It came with bf16."""
    if asked and kind.is_gpu and not kind.has_bf16:
        logger.warning(f"tf32 has no effect: the {kind.name} has no TF32.")

"""Keeps transformers and peft from importing code that a model's files name, unless the user trusts it."""

from typing import Any

import transformers

from abreast.compat.transformers import forget_kernels_except
from abreast.errors import UsageError
from abreast.options import Settings

_BUILT_IN_KERNELS = ("eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")


def drop_named_kernels(config: Any) -> None:
    """Leave the model its default kernels in the place of any that would be downloaded from the hub.

    A kernel changes no result. The user's own `attn_implementation` is applied later, whatever it names.
    """
    installed = ["flash_attention_2"] if transformers.utils.is_flash_attn_2_available() else []
    forget_kernels_except(config, [*_BUILT_IN_KERNELS, *installed])


def refuse_named_module(adapter_config: dict[str, Any], name: str, settings: Settings) -> None:
    """peft imports the module `megatron_core` of an adapter that has a `megatron_config`."""
    if adapter_config.get("megatron_config") and not settings.trust_remote_code:
        module = adapter_config.get("megatron_core", "megatron.core")
        raise UsageError(
            f"The adapter in {name} asks for the module {module!r} to be imported. If you trust that code, "
            "add --trust_remote_code."
        )

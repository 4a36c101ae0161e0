"""Adds LoRA adapters to a model, through peft."""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from abreast.errors import UsageError, did_you_mean
from abreast.options import Settings
from abreast.parallel.parameters import set_tensor

_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)],
    "gate_proj": [("gate_proj",)],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}
"""Each fused parameter, with the ways in which checkpoints and recipes name the layers that it holds."""


def require_lora_inputs(settings: Settings, only_planning: bool) -> None:
    if settings.lora_r and settings.model is None:
        raise UsageError(
            "lora_r adapts a pretrained model. Give --model, or train all of the random weights."
        )
    needs = {"lora_r": "peft"} | ({} if only_planning else {"load_in_4bit": "bitsandbytes"})
    for option, package in needs.items():
        if getattr(settings, option) and importlib.util.find_spec(package) is None:
            raise UsageError(f"{option} needs the package {package}. Run: pip install {package}")


def add_adapter(
    model: Any,
    settings: Settings,
    peft_task: str | None,
    towers: Sequence[str] = (),
    *,
    as_text_model: bool = False,
) -> Any:
    """Wrap the model in peft's. The default targets leave the modules in `towers` alone.

    With `as_text_model`, a multimodal model gets the adapter that its language model would get alone.
    """
    import peft

    targets: Any = settings.lora_target_modules
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    excluded = towers if targets is None or as_text_model else ()
    for_experts: dict[str, Any] = {}
    if targets is None and as_text_model:
        targets = usual.get(model.config.get_text_config().model_type, "all-linear")
    elif targets == ["all-linear"] or (targets is None and model.config.model_type not in usual):
        targets = "all-linear"
    elif targets:
        of_experts, for_experts = _expert_targets(model, targets, settings)
        targets = _layer_targets(model, targets, of_experts)
    if as_text_model and model.config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        peft_task = None  # peft then records the model's own class, for AutoPeftModel
    requested = _with_tied_modules(model, settings.lora_modules_to_save or [])
    head = _head_modules(model) if _has_task_head(model) else []
    lora_config = peft.LoraConfig(
        task_type=peft_task,
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=targets,
        exclude_modules=rf"({'|'.join(map(re.escape, excluded))})(\..*)?" if excluded else None,
        modules_to_save=_outermost(model, [*head, *requested]) or None,
        revision=settings.model_revision,
        **for_experts,
    )
    with _unrounded_initial_values(), _explained_dropout(settings):
        adapted = peft.get_peft_model(model, lora_config)
    if requested:
        _tie_copies(adapted)
    if as_text_model and targets == "all-linear":  # short names also match the language model alone
        short_names = {name.rpartition(".")[2] for name in adapted.targeted_module_names}
        adapted.active_peft_config.target_modules = short_names
    for layer in adapted.modules():
        if hasattr(layer, "cast_input_dtype_enabled"):
            layer.cast_input_dtype_enabled = False  # autocast would only undo peft's cast to fp32
    return trainable_in_fp32(adapted)


def trainable_in_fp32(model: Any) -> Any:
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return model


@contextmanager
def _explained_dropout(settings: Settings) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not (settings.lora_dropout and "lora_dropout" in str(error)):
            raise
        raise UsageError(
            "lora_dropout cannot apply to the fused experts that this adapter reaches. Remove it, or name "
            "only the attention's layers in lora_target_modules."
        ) from error


@contextmanager
def _unrounded_initial_values() -> Iterator[None]:
    """Give the trainable parameters created inside their values as drawn, whatever they are cast to later.

    peft draws an adapter in fp32 and rounds it to the frozen weights' type, which depends on `precision`.
    """
    drawn: dict[tuple[nn.Module, str], torch.Tensor] = {}

    def remember(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        drawn.setdefault((module, name), parameter.data)  # shares the memory that is initialised in place

    with nn.modules.module.register_module_parameter_registration_hook(remember):
        yield
    for (module, name), values in drawn.items():
        if (parameter := getattr(module, name)).requires_grad:
            parameter.data = values.to(parameter.device)


def base_model_of(model: Any) -> Any:
    """Return the transformers model inside a peft wrapper. Its adapted layers stay in place."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_stock(model: Any) -> bool:
    """Whether the model's class is one of transformers' own, rather than user or hub code."""
    return type(base_model_of(model)).__module__.startswith("transformers.")


def _has_task_head(model: Any) -> bool:
    """Whether the model ends in a head other than a language model's, such as a classifier's."""
    return model.base_model is not model and model.get_output_embeddings() is None


def _head_modules(model: Any) -> list[str]:
    """Return the names of the head and the pooler. They may be new, so they train and are saved."""
    beside_body = [(name, part) for name, part in model.named_children() if part is not model.base_model]
    parts = [*beside_body, ("pooler", getattr(model.base_model, "pooler", None))]
    return [name for name, part in parts if part is not None and list(part.parameters())]


def _layer_targets(model: Any, targets: list[str], of_experts: set[str]) -> list[str]:
    """Return the targets that name layers. Refuse one that names neither a layer nor fused experts."""
    layers = [
        name[: -len(".weight")]
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight.ndim == 2 and name.endswith(".weight")
    ]
    kinds = sorted({layer.rpartition(".")[2] for layer in layers})
    found = [target for target in targets if any(_matches(layer, target) for layer in layers)]
    for target in targets:
        if target not in (*found, *of_experts):
            raise UsageError(
                f"lora_target_modules: the model has no layer {target!r}.{did_you_mean(target, kinds)} "
                f"It has {', '.join(kinds)}."
            )
    return found


def _matches(module: str, name: str) -> bool:
    return f".{module}".endswith(f".{name}")


def _with_tied_modules(model: Any, names: list[str]) -> list[str]:
    """Check the names of the modules to train in full, and add the modules that share a weight with them."""
    modules = {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if path and next(module.parameters(), None) is not None
    }
    kinds = sorted({kind for path in modules if not (kind := path.rpartition(".")[2]).isdecimal()})
    weights: set[nn.Parameter] = set()
    for name in names:
        found = {path: module for path, module in modules.items() if _matches(path, name)}
        if not found:
            raise UsageError(
                f"lora_modules_to_save: the model has no module {name!r} with weights."
                f"{did_you_mean(name, kinds)} It has {', '.join(kinds)}."
            )
        for path, module in found.items():
            if isinstance(module, nn.ModuleList | nn.ModuleDict):
                raise UsageError(
                    f"lora_modules_to_save: {name!r} is a list of modules. Name its members, "
                    f"such as {path}.{next(module.named_children())[0]}."
                )
            weights.update(module.parameters())
    if any(not weight.is_floating_point() for weight in weights):
        raise UsageError(
            "lora_modules_to_save: these modules hold 4-bit weights, which cannot train. Name only "
            "embeddings, norms and the head, or remove load_in_4bit."
        )
    sharing = [path for path, module in modules.items() if weights & set(module.parameters(recurse=False))]
    # peft 0.18 would take "norm" to mean input_layernorm too, so such a name gives way to the full paths.
    exact = [name for name in names if all(_matches(path, name) for path in modules if path.endswith(name))]
    named = [path for path in modules if any(_matches(path, name) for name in names)]
    return [*exact, *named, *sharing]


def _outermost(model: Any, names: list[str]) -> list[str]:
    """Drop the names that add no module to the earlier names, or only modules inside those of others."""
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    found = {name: [path for path in paths if _matches(path, name)] for name in names}
    prefixes = tuple({f"{path}." for matched in found.values() for path in matched})
    kept: list[str] = []
    covered: set[str] = set()
    for name, matched in found.items():
        if outer := {path for path in matched if not path.startswith(prefixes)} - covered:
            kept.append(name)
            covered |= outer
    return kept


def _tie_copies(adapted: Any) -> None:
    """peft trains a separate copy of each module to save. Tie the copies as their originals are tied."""
    import peft

    copies: dict[nn.Parameter, nn.Parameter] = {}
    for wrapper in list(adapted.modules()):
        if isinstance(wrapper, peft.utils.ModulesToSaveWrapper):
            copy = wrapper.modules_to_save[adapted.active_adapter]
            for name, original in wrapper.original_module.named_parameters(remove_duplicate=False):
                set_tensor(copy, name, copies.setdefault(original, copy.get_parameter(name)))


def _expert_targets(
    model: Any, targets: Sequence[str], settings: Settings
) -> tuple[set[str], dict[str, Any]]:
    """Return the targets that name fused experts, and the arguments of `LoraConfig` that adapt those.

    peft does the same for some architectures. For the others it would adapt only the shared experts.
    """
    fused = {name for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name}
    reached: set[str] = set()
    parameters, ranks, alphas = [], {}, {}
    for leaf, spellings in _PARTS.items():
        if not any(name.endswith(f".{leaf}") for name in fused):
            continue
        for parts in spellings:
            if not (named := [part for part in parts if part in targets]):
                continue
            if len(named) < len(parts):
                raise UsageError(
                    f"lora_target_modules: the experts of this model hold {' and '.join(parts)} as one "
                    f"weight, so {named[0]} cannot be adapted alone. Name both, or neither."
                )
            reached.update(parts)
            parameters.append(leaf)
            if len(parts) > 1:  # each part gets its rank, at the same scale
                pattern = rf".*\.{re.escape(leaf)}"
                ranks[pattern], alphas[pattern] = (
                    len(parts) * each for each in (settings.lora_r or 0, settings.lora_alpha)
                )
    arguments = {"target_parameters": sorted(set(parameters)), "rank_pattern": ranks, "alpha_pattern": alphas}
    return reached, arguments if reached else {}

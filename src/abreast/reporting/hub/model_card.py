"""The README of an uploaded model: what it is, how to load it, how it was trained and what it scored."""

import json
import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from abreast.options import Settings
from abreast.options.settings import MathematicsOptions
from abreast.ownership.names import ADAPTER_CONFIG
from abreast.ownership.unrecorded import read_object
from abreast.reporting.hub.model_files import holds_adapter, is_local
from abreast.reporting.sanitize import public_settings
from abreast.version import VERSION

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_PIPELINE_TAGS = {
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForImageTextToText": "image-text-to-text",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
}
_ALWAYS_SHOWN = ("learning_rate", "lr_scheduler_type", "optim", "seed")
_SHOWN_IF_GIVEN = (
    *MathematicsOptions.model_fields,
    *("source_prefix", "max_length", "max_target_length", "packing"),
    *("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save", "load_in_4bit"),
)
_FROM_SUMMARY = ("steps", "epochs", "best_step", "batch_size", "precision", "devices", "train_tokens")
_PEFT_CLASSES = re.compile("(Seq2SeqLM|CausalLM|(Sequence|Token)Classification|QuestionAnswering)$")


def model_card(
    repo_id: str, folder: Path, settings: Settings, summary: Mapping[str, Any], facts: Mapping[str, Any]
) -> str:
    """Return the model card. It names no local path, since it may become public."""
    base, data = _on_the_hub(settings.model), _on_the_hub(settings.dataset_name)
    is_adapter = holds_adapter(folder, settings)
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": _PIPELINE_TAGS.get(facts["auto_class"]),
        "base_model": base,
        "datasets": data and [data],
        "tags": ["abreast", "lora"] if is_adapter else ["abreast"],
    }
    origin = f"from `{base}`" if base else "from a local model" if settings.model else "from random weights"
    examples = f"{facts['examples']['train']:,} examples" + (f" of `{data}`" if data else "")
    scores = {name: value for name, value in summary.items() if name.startswith(("eval_", "test_"))}
    kind = "LoRA adapter" if is_adapter else "model"
    libraries = f"abreast {VERSION}, transformers {version('transformers')}, torch {version('torch')}"
    sections = [
        f"---\n{yaml.safe_dump({name: value for name, value in metadata.items() if value})}---",
        f"# {repo_id.rpartition('/')[2]}",
        f"This {facts['task']} {kind} was trained {origin} on {examples}.",
        f"```python\n{loading_code(repo_id, folder, settings, facts)}\n```",
        *(["## Results", _table("Metric", scores)] if scores else []),
        "## Training",
        _table("Setting", _training(settings, summary)),
        f"Trained with {libraries}.",
    ]
    return "\n\n".join(sections) + "\n"


def _on_the_hub(name: str | None) -> str | None:
    return name if name and _HUB_NAME.fullmatch(name) and not is_local(name) else None


def _training(settings: Settings, summary: Mapping[str, Any]) -> dict[str, Any]:
    values = public_settings(settings)
    given = [name for name in _SHOWN_IF_GIVEN if name in settings.model_fields_set and name in values]
    return {name: values[name] for name in (*_ALWAYS_SHOWN, *given)} | {
        name: summary[name] for name in _FROM_SUMMARY if name in summary
    }


def _table(heading: str, values: Mapping[str, Any]) -> str:
    rows = (f"| {name} | `{_cell(value)}` |" for name, value in values.items())
    return "\n".join([f"| {heading} | Value |", "|---|---|", *rows])


def _cell(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text.replace("`", "'").replace("|", r"\|").replace("\n", r"\n")


def loading_code(repo_id: str, folder: Path, settings: Settings, facts: Mapping[str, Any]) -> str:
    """Return code that defines `model`. `folder` holds the files that go to the repository."""
    auto_class = facts["auto_class"]
    source = f'"{repo_id}"' + (f', revision="{settings.hub_revision}"' if settings.hub_revision else "")
    trust = ", trust_remote_code=True" if settings.trust_remote_code else ""
    if not holds_adapter(folder, settings):
        return (
            f"from transformers import {auto_class}\n\nmodel = {auto_class}.from_pretrained({source}{trust})"
        )
    base = read_object(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    has_base_config, is_base_named = (folder / "base_config").exists(), bool(base) and not is_local(str(base))
    if has_base_config or not is_base_named:
        from_peft, from_transformers, lines, arguments = ["PeftModel"], [auto_class], [], ["folder"]
        if is_base_named:
            from_peft.insert(0, "PeftConfig")
            lines.append(f"adapter = PeftConfig.from_pretrained({source})")
            arguments = ["adapter.base_model_name_or_path", "revision=adapter.revision"]
        else:  # the folder's own name tells nothing about the machine
            name = Path(settings.model or base or "base").absolute().name
            lines += ["# The base model is not on the hub.", f"folder = {json.dumps(f'./{name}')}"]
        if has_base_config:
            from_transformers.insert(0, "AutoConfig")
            lines.append(f'config = AutoConfig.from_pretrained({source}, subfolder="base_config"{trust})')
            arguments += ["config=config", "ignore_mismatched_sizes=True"]
        lines += [f"base = {auto_class}.from_pretrained(", f"    {', '.join(arguments)}{trust}", ")"]
        if rows := facts.get("grown_vocabulary"):
            lines.append(f"base.resize_token_embeddings({rows})")
        lines.append(f"model = PeftModel.from_pretrained(base, {source})")
    else:
        has_class = _PEFT_CLASSES.search(auto_class)
        peft_class = auto_class.replace("Auto", "AutoPeft") if has_class else "AutoPeftModel"
        from_peft, from_transformers = [peft_class], []
        lines = [f"model = {peft_class}.from_pretrained({source}{trust})"]
    if (folder / "generation_config.json").exists():  # peft would keep the base model's
        from_transformers.append("GenerationConfig")
        lines.append(f"model.get_base_model().generation_config = GenerationConfig.from_pretrained({source})")
    imports = [f"from peft import {', '.join(from_peft)}"]
    if from_transformers:
        imports.append(f"from transformers import {', '.join(from_transformers)}")
    return "\n".join([*imports, "", *lines])

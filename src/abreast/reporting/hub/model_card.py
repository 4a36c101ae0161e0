"""The README of an uploaded model: what it is, how to load it, how it was trained and what it scored."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from abreast.options import Settings
from abreast.options.settings import MathematicsOptions
from abreast.reporting.hub.loading_code import loading_code
from abreast.reporting.hub.local_paths import is_local
from abreast.reporting.hub.model_files import holds_adapter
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

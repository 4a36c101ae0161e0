"""What earlier releases stored and did otherwise, so that their runs go on as they began.

Records without a `version` are theirs. Nothing else in `run` knows how they differ from today's.
"""

import hashlib
import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from abreast.fingerprint.comparison import Comparison
from abreast.models.added_tokens import AddedTokens
from abreast.models.lora import base_model_of
from abreast.models.source import load_config
from abreast.options import Settings
from abreast.run.identity import PARAMETERS_VERSION, RECORD_VERSION
from abreast.run.objects import UserObjects
from abreast.run.recipe import DATA_SETTINGS, MODEL_SETTINGS
from abreast.tasks.embedding import Embedding
from abreast.tasks.user_task import is_built_in
from abreast.training.job import STREAMED_FILES, Job

EARLIER_RELEASE = (
    "An earlier release of abreast began that run. If the data is the same, this release trains on it "
    "otherwise: see its changelog. Finish the run with that release, or export its checkpoint and train that "
    "model in a new output_dir."
)
_LEARNING_RATE, _MAX_LENGTH, _MAX_TARGET_LENGTH = 5e-5, 1024, 128
EARLIER_SWITCHES = {"keep_rows_without_targets": True, "mask_own_positives": False}
_NEWER_OPTIONS = {
    "beta": 0.1,
    "loss_type": "sigmoid",
    "temperature": 0.05,
    "lora_modules_to_save": [],
    "bnb_4bit_use_double_quant": False,
    "train_weights": None,
    "compute_loss": None,
}
"""What the first release did, which had no such options."""
_OPTIONAL_OUTPUTS = ("save_dtype", "compute_metrics", "validation", "test")
_FOLLOW_THE_RELEASE = ("training data", "validation data", "examples of each source", "labels", "loss")
"""The entries that can differ although the command and its files are the same."""
_SAMPLES_OF_A_FILE, _SAMPLE_BYTES, _SAMPLES_OF_A_WEIGHT = 64, 2**14, 4096


def is_earlier(record: dict[str, Any]) -> bool:
    return "version" not in record


def predates_streaming(record: dict[str, Any]) -> bool:
    """Whether the run began when `streaming` had no effect."""
    return "streamed" not in record


def earlier_defaults(record: dict[str, Any], given: Settings, objects: UserObjects) -> list[dict[str, Any]]:
    """Return the defaults that the run may have begun with, the likeliest first."""
    identity = record["identity"]
    sure: dict[str, Any] = (
        {"learning_rate": _LEARNING_RATE} if identity["learning_rate"] == _LEARNING_RATE else {}
    )
    sure |= EARLIER_SWITCHES
    is_multi_label = "set_format" in record.get("recipe", {}).get("metadata", {})
    if identity["task"] == "classification" and identity["labels"] is None and not is_multi_label:
        sure["regression"] = True  # a head of one output was trained by squared error, even on 0 and 1
    config = objects.model.config if objects.model else load_config(given)
    lengths = earlier_lengths(record, config, objects.find_tokenizer(given))
    return [sure | lengths, sure] if lengths else [sure]  # the first release did not say if it read ids


def earlier_lengths(record: dict[str, Any], config: Any, tokenizer: Any) -> dict[str, int]:
    """Return the lengths to which the run cut its texts for lack of given ones. Ids were never cut."""
    recipe = record.get("recipe", {})
    if tokenizer is None or "input_ids" in recipe.get("metadata", {}).get("columns", {}).get("read", ()):
        return {}
    config = config if config.is_encoder_decoder else config.get_text_config()
    declared = max(getattr(config, "max_position_embeddings", None) or 0, 0)
    lengths = {
        "max_length": min(limit for limit in (declared, tokenizer.model_max_length, _MAX_LENGTH) if limit),
        "max_target_length": _MAX_TARGET_LENGTH,
    }
    return {name: length for name, length in lengths.items() if name not in recipe.get("settings", {})}


def earlier_recipe(record: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return as much of a recipe as the `run.json` of a run that stored none can give."""
    defaults = Settings.model_validate({}).model_dump(mode="json") | {"max_target_length": _MAX_TARGET_LENGTH}
    names = [name for name in (*DATA_SETTINGS, *MODEL_SETTINGS) if name in settings]
    return {
        "task": settings.get("task") or record["identity"]["task"],
        "settings": {name: settings[name] for name in names if settings[name] != defaults[name]},
    }


def upgraded(stored: dict[str, Any], current: dict[str, Any], job: Job, objects: UserObjects) -> Any:
    """Return the stored record in today's terms, so that it is compared on what it holds, and no more."""
    if not is_earlier(stored):
        return stored
    now, before = current["identity"], _NEWER_OPTIONS | stored["identity"]
    as_then = {
        "model": _sampled_object(objects.model.file) if objects.model else sampled_files(job.settings.model),
        "config_name": sampled_files(job.settings.config_name),
        "task": job.task.name if is_built_in(job.task) else _task_by_source(type(job.task)),
        "compute_loss": _function_by_source(objects.compute_loss),
    }
    identity = now | before | {name: now[name] for name, value in as_then.items() if before[name] == value}
    if (files := before.get(STREAMED_FILES)) and now.get(STREAMED_FILES, "").startswith(files):
        identity[STREAMED_FILES] = now[STREAMED_FILES]
    outputs = {name: value for name, value in current["outputs"].items() if name not in _OPTIONAL_OUTPUTS}
    outputs |= stored["outputs"]
    if objects.compute_metrics and outputs.get("compute_metrics") == _function_by_source(
        objects.compute_metrics
    ):
        outputs["compute_metrics"] = job.metrics_name
    return stored | {"version": RECORD_VERSION, "identity": identity, "outputs": outputs}


def earlier_doubts(stored: dict[str, Any], job: Job, objects: UserObjects) -> list[str]:
    """Return what an earlier release's record says too little of. It knew code without what that reads."""
    subjects = {
        "the model object": objects.model,
        "compute_loss": objects.compute_loss,
        "task": not is_built_in(job.task),
    }
    return [name for name, is_used in subjects.items() if is_used and is_earlier(stored)]


def changed_loss(stored: dict[str, Any], job: Job) -> dict[str, tuple[str, str]]:
    """Return the difference if the loss is not the one that the run began with."""
    if not (is_earlier(stored) and isinstance(job.task, Embedding)):
        return {}
    if job.task.embedder.width:
        return {"loss": ("of whole vectors", f"of their first {job.task.embedder.width} numbers")}
    return {}


def release_explains(stored: dict[str, Any], comparison: Comparison) -> bool:
    """Whether the differences may all come from the upgrade, rather than from another command."""
    return is_earlier(stored) and set(comparison.differences) <= set(_FOLLOW_THE_RELEASE)


def as_begun(job: Job, record: dict[str, Any], stored: dict[str, Any]) -> tuple[Job, dict[str, Any]]:
    """Return the job and its record, changed to build the parameters that the stored run began with.

    In version 1, added tokens had no rows of their own under LoRA, and AutoModelForCausalLM dropped towers.
    """
    if predates_streaming(stored):  # so that its later checkpoints say the same
        record = {name: value for name, value in record.items() if name != "streamed"}
    if stored.get("parameters_version", 1) == PARAMETERS_VERSION:
        return job, record
    now = job.model_spec
    begun = replace(now, auto_class=job.task.auto_class, added_tokens=AddedTokens())
    if now.added_tokens.new or now.auto_class != begun.auto_class:
        lack = (
            "with frozen embeddings for added tokens" if now.added_tokens.new else "without the vision tower"
        )
        job.notices.append(
            f"An earlier version of abreast began this run {lack}, and it goes on so. "
            "A run in a new output_dir does not."
        )
    return replace(job, model_spec=begun), record | {"parameters_version": 1}


def sampled_files(name: str | None) -> str | None:
    """Identify a model's folder as earlier releases did."""
    if name is None or not os.path.exists(name):
        return name
    path, digest = Path(name), hashlib.sha256()
    patterns = ("config.json", "model*.safetensors", "pytorch_model*.bin")
    files = sorted(file for pattern in patterns for file in path.glob(pattern)) if path.is_dir() else [path]
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in range(0, size, max(size // _SAMPLES_OF_A_FILE, _SAMPLE_BYTES)):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE_BYTES))
    return f"files with the checksum {digest.hexdigest()[:16]}"


def _sampled_object(file: Path) -> str:
    """`file` is the pickle that this process has made of the user's object."""
    model, digest = torch.load(file, "cpu", weights_only=False, mmap=True), hashlib.sha256()
    for name, weight in model.named_parameters():
        digest.update(f"{name} {list(weight.shape)} {weight.requires_grad}".encode())
    if (inner := base_model_of(model)).name_or_path:
        table = inner.get_input_embeddings().weight.detach().flatten()
        sample = table[: table.numel() // 2 : max(1, table.numel() // _SAMPLES_OF_A_WEIGHT)]
        digest.update(sample.float().numpy().tobytes())
    return f"an object with the checksum {digest.hexdigest()[:16]}"


def _function_by_source(function: Any) -> str | None:
    if function is None:
        return None
    function = getattr(function, "func", function)
    named = function if inspect.isroutine(function) else type(function)
    source = _source(named)
    return named.__name__ if source is None else _with_checksum(named.__name__, source)


def _task_by_source(kind: Any) -> str:
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("abreast.", "abc", "builtins"))]
    texts = []
    for name, value in (member for base in own for member in vars(base).items()):
        if name.startswith("__") or name == "_abc_impl":
            continue
        is_plain = isinstance(value, str | int | float | tuple | list | dict | None)
        value = getattr(value, "fget", value)
        text = repr(value) if is_plain else _source(value) or getattr(value, "__name__", type(value).__name__)
        texts.append(f"{name} {text}")
    return _with_checksum(kind.name, repr(texts))


def _source(value: Any) -> str | None:
    try:
        return inspect.getsource(value)
    except (OSError, TypeError):  # it was typed at a prompt, or is no code
        return None


def _with_checksum(name: str, text: str) -> str:
    return f"{name} with the checksum {hashlib.sha256(text.encode()).hexdigest()[:16]}"

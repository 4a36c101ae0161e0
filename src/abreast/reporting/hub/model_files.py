"""Which files of a folder are the model. The folder may hold anything else."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from abreast.options import Settings
from abreast.ownership.ledger import Ledger
from abreast.ownership.names import CARD, MERGED_FILES, MODEL_FILES
from abreast.ownership.unrecorded import read_object

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_CONFIGS = (
    *("config.json", "generation_config.json", "base_config/config.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
_NAMING_CODE = ("config.json", "tokenizer_config.json")
_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("vocab.txt", "vocab*.json", "*_vocab.json", "merges.txt", "*.model", "*.spm", "*.tiktoken"),
    *("tekken.json", "bpe.codes", "dict.txt", "*.tokenizer", "byte_maps.json", "emoji.json"),
    *("normalizer.json", "word_pronunciation.json", "word_shape.json"),
)


def holds_adapter(folder: Path, settings: Settings) -> bool:
    """Whether the run saved an adapter: its own, or that of a peft model that was given as an object."""
    has_weights = any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
    return bool(settings.lora_r) or ((folder / _ADAPTER[0]).exists() and not has_weights)


def model_files(folder: Path, settings: Settings) -> dict[str, Path]:
    """Return the model's files, by their path in the repository.

    They are those that its save wrote, and those with the usual names, since releases kept no ledger.
    """
    saved = [name for name in Ledger(folder).names(is_model=True) if name != CARD]
    has_own_code = any("auto_map" in read_object(folder / name) for name in _NAMING_CODE)
    lacks_code = (
        settings.trust_remote_code and has_own_code and not any(name.endswith(".py") for name in saved)
    )
    shared = [*_CONFIGS, *_TOKENIZER, *(["*.py"] if lacks_code else [])]
    patterns = [*shared, *(_ADAPTER if holds_adapter(folder, settings) else _WEIGHTS)]
    if settings.merge_lora:
        patterns += [f"merged/{pattern}" for pattern in (*shared, *_WEIGHTS)]
    files = {*(folder / name for name in saved), *(file for each in patterns for file in folder.glob(each))}
    return {file.relative_to(folder).as_posix(): file for file in sorted(files) if file.is_file()}


def folder_files(folder: Path, left_out: Collection[str]) -> dict[str, Path]:
    """Return all files of a script's folder but hidden ones and those that match `left_out`."""
    files = {
        file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()
    }
    return {
        name: file
        for name, file in files.items()
        if "/." not in name and not any(fnmatchcase(name, pattern) for pattern in left_out)
    }


def superseded_by(names: Collection[str]) -> list[str]:
    """Patterns of older files that would be loaded with these. An adapter may lie beside its base."""
    return [*MERGED_FILES, *(() if _ADAPTER[0] in names else MODEL_FILES)]

"""Finds the files of a checkpoint that `save_pretrained` does not write, and that belong with its model."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from abreast.models.embedder import MODULES, OWN_CONFIG, READING_CONFIGS
from abreast.models.origin import Origin

PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
)
PROCESSOR_TEMPLATE = "chat_template.json"
SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
"""transformers no longer saves these, and converters such as llama.cpp's read them."""
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_TASK_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice")


def read_stored_files(origin: Origin, auto_class: str, *, has_own_tokenizer: bool = True) -> dict[str, bytes]:
    """Return them by name. A new head on an embedding model takes the place of its pooling."""
    names = [*PROCESSOR_FILES, *([PROCESSOR_TEMPLATE, *SENTENCEPIECE_FILES] if has_own_tokenizer else [])]
    has_new_head = auto_class.endswith(_TASK_HEADS) and not any(
        name.endswith(auto_class.rpartition("For")[2])
        for name in origin.json("config.json").get("architectures") or ()
    )
    names += [] if has_new_head else embedder_files(origin)
    return {name: file.read_bytes() for name in names if (file := origin.file(name))}


def embedder_files(origin: Origin) -> list[str]:
    """Return the names that sentence-transformers' files may have, if the model has such files."""
    paths = [str(each.get("path", "")) for each in origin.json(MODULES, list) if isinstance(each, dict)]
    inside = [path for path in map(PurePosixPath, paths) if not path.is_absolute() and ".." not in path.parts]
    of_modules = [f"{path}/{name}" for path in inside if path.parts for name in _MODULE_FILES]
    return [MODULES, OWN_CONFIG, *READING_CONFIGS, *of_modules] if paths else []


def write_stored_files(files: Mapping[str, bytes], folder: Path) -> None:
    """Add the files to a saved model. What the save itself has written is newer, and stays."""
    for name, content in files.items():
        has_newer_template = name == PROCESSOR_TEMPLATE and (folder / "chat_template.jinja").exists()
        if not (has_newer_template or (folder / name).exists()):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

"""Checksums of a model's files, and the commit of a model on the hub."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from transformers.utils import cached_file

from abreast.data.store import cache_folder
from abreast.files import write_whole
from abreast.ownership.unrecorded import read_object

_READ_BY_LOADING = (
    *("config.json", "model*.safetensors", "pytorch_model*.bin"),
    *("adapter_config.json", "adapter_model.*", "modeling*.py", "configuration*.py"),
    *("modules.json", "*_Pooling/config.json", "config_sentence_transformers.json"),
    "sentence_*_config.json",
)
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_LEAST_BYTES_TO_REMEMBER = 2**26
_SETTLED_SECONDS = 3
"""A file that is younger could change again without a change of its times, on a disk with coarse ones."""


def identify_model(name: str | None) -> str | None:
    """Identify a local model by every byte of its files, since its folder may move. A hub name stays."""
    if name is None or not os.path.exists(name):
        return name
    path = Path(name)
    return describe_files(_files_of_model(path) if path.is_dir() else [path])


def identify_config(name: str | None) -> str | None:
    is_folder = name is not None and os.path.isdir(name)
    return describe_files(list(Path(str(name)).glob("config.json"))) if is_folder else identify_model(name)


def hub_commit(name: str | None, hub_arguments: dict[str, Any]) -> str | None:
    """Return the commit that a name on the hub stands for now, or None for any other name."""
    if name is None or os.path.exists(name):
        return None
    for file in ("config.json", "model.safetensors", *_INDEXES, "pytorch_model.bin"):
        with suppress(OSError, ValueError):  # loading the model says why it has none of them
            if found := cached_file(name, file, **hub_arguments):
                return Path(found).parent.name
    return None


def describe_files(files: list[Path]) -> str:
    with ThreadPoolExecutor(8) as threads:
        checksums = "".join(threads.map(file_checksum, files))
    return f"files with the checksum {xxhash.xxh3_64_hexdigest(checksums.encode())}"


def file_checksum(file: Path) -> str:
    """Hash the whole file. A large one is read again only once its size, its times or its inode change."""
    status = file.stat()
    is_large = status.st_size >= _LEAST_BYTES_TO_REMEMBER
    facts = (file.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = cache_folder() / "checksums" / xxhash.xxh3_128_hexdigest(os.fsencode(repr(facts)))
    if is_large and note.is_file() and (known := note.read_text()):
        return known
    is_settled = time.time() - status.st_ctime > _SETTLED_SECONDS
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, xxhash.xxh3_128)
    if is_large and is_settled:
        with suppress(OSError):  # a cache that is read-only only costs time
            note.parent.mkdir(parents=True, exist_ok=True)
            write_whole(note, digest.hexdigest(), shared=True, durable=False)
    return digest.hexdigest()


def _files_of_model(folder: Path) -> list[Path]:
    """Return the files that shape the model. Others, such as its card, may come and go."""
    config = read_object(folder / "config.json")
    code = (str(path).rpartition(".")[0] + ".py" for path in (config.get("auto_map") or {}).values())
    named = [config.get("transformers_weights"), *code]
    for index in _INDEXES:
        named += (read_object(folder / index).get("weight_map") or {}).values()
    files = {file for pattern in _READ_BY_LOADING for file in folder.glob(pattern)}
    return sorted(file for file in files | {folder / str(name) for name in named} if file.is_file())

"""Finds what a plain save would lose of the checkpoint that a model came from: tensors, types and files."""

import functools
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
from transformers.modeling_utils import load_state_dict

from abreast.compat.transformers import is_expected_to_go_unread, key_renamer
from abreast.models.embedder import MODULES, OWN_CONFIG, READING_CONFIGS
from abreast.models.multimodal import TOWER_PART
from abreast.models.origin import Origin

Weights = dict[str, torch.Tensor]

_INDEX = "model.safetensors.index.json"
_SHARD_WITH_ADDITIONS = "5GB"
"""The last file is written a second time, with the unread tensors in it, so it should be small."""
_SAMPLES_OF_A_WEIGHT = 2**14
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
)
PROCESSOR_TEMPLATE = "chat_template.json"
SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
"""transformers no longer saves these, and converters such as llama.cpp's read them."""
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_TASK_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice")


class StoredTensors:
    """The tensors of a model's checkpoint. They are mapped from its files, and read only when used."""

    def __init__(self, model: Any, origin: Origin) -> None:
        self._model, self._origin = model, origin.as_downloaded()
        self._tensors = _tensors_of(self._origin)

    @functools.cached_property
    def _spellings(self) -> dict[str, list[str]]:
        """The names that each stored tensor may have in the model."""
        prefix, renamed = f"{self._model.base_model_prefix}.", key_renamer(self._model)
        return {
            key: [
                each
                for name in (renamed(key), key)
                for each in (name, prefix + name, name.removeprefix(prefix))
            ]
            for key in self._tensors
        }

    @functools.cached_property
    def _loaded(self) -> Weights:
        """The stored tensors that the model holds in the same shape, by its names for them."""
        state = self._model.state_dict()
        return {
            name: tensor
            for key, tensor in self._tensors.items()
            for name in self._spellings[key]
            if name in state and state[name].shape == tensor.shape and tensor.is_floating_point()
        }

    def unread(self) -> Weights:
        """Return the parts that transformers does not build, such as layers for speculative decoding.

        A head that was replaced is none of them, nor is a tensor of a module that the model does have.
        """
        model, config = self._model, self._origin.json("config.json")
        depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
        if (
            not self._tensors
            or (config.get("text_config") or config).get("num_hidden_layers", depth) != depth
        ):
            return {}  # the layers that were cut off would pass for such parts
        state, spelled = model.state_dict(), {name for names in self._spellings.values() for name in names}
        if 2 * len(spelled & state.keys()) < len(state):
            return {}  # the user has renamed the keys, so what was read cannot be told
        modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
        modules -= {"", model.base_model_prefix}
        buffers = {name.rpartition(".")[2] for name, _ in model.named_buffers()}
        derived = buffers - {name.rpartition(".")[2] for name in state}  # older versions stored these
        is_same_class = type(model).__name__ in (config.get("architectures") or ())
        is_language_model = model.get_output_embeddings() is not None

        is_text_part = "text_config" in config and model.config.get_text_config() is model.config

        def is_kept(key: str) -> bool:
            if key.rpartition(".")[2] in derived or (is_text_part and TOWER_PART.search(key)):
                return False
            if any(name in state or name.rpartition(".")[0] in modules for name in self._spellings[key]):
                return False
            is_of_body = key.startswith(f"{model.base_model_prefix}.")
            return is_same_class or (
                is_language_model and (is_of_body or is_expected_to_go_unread(model, key))
            )

        return {key: tensor for key, tensor in self._tensors.items() if is_kept(key)}

    def in_fp32_among_16_bits(self) -> Weights:
        """Return what a checkpoint of 16 bits holds in fp32, as its makers found that it needs that."""
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self._tensors.values():
            sizes[tensor.dtype] += tensor.numel()
        if 2 * sizes[torch.float32] >= sizes.total():
            return {}
        return {name: tensor for name, tensor in self._loaded.items() if tensor.dtype == torch.float32}

    def rounding_against_change(self, exact: Mapping[str, torch.Tensor], rounded: Weights) -> float:
        """Return how far rounding moves the changed weights, as a share of how far they are from stored."""
        change = error = 0.0
        for name in self._loaded.keys() & exact.keys():
            stride = exact[name].numel() // _SAMPLES_OF_A_WEIGHT | 1  # odd, so that it meets every column
            before, after, saved = (
                each[name].flatten()[::stride].double() for each in (self._loaded, exact, rounded)
            )
            if not after.equal(before):
                change += stride * (after - before).square().sum().item()
                error += stride * (saved - after).square().sum().item()
        return (error / change) ** 0.5 if change else 0.0

    def save_with(self, weights: Weights, folder: Path, **options: Any) -> None:
        """Call the model's `save_pretrained`, and add the unread tensors under the names that they had."""
        unread = self.unread()
        size = {"max_shard_size": _SHARD_WITH_ADDITIONS} if unread else {}
        self._model.save_pretrained(folder, state_dict=weights, **size, **options)
        # Not through `save_pretrained`, which would rename them as if the model had loaded them.
        if unread and (files := sorted(folder.glob("model*.safetensors"))):
            _add_tensors(unread, files[-1])


def _tensors_of(origin: Origin) -> Weights:
    for name in ("model.safetensors", "pytorch_model.bin"):
        shards = sorted(set(origin.json(f"{name}.index.json").get("weight_map", {}).values()))
        if files := list(filter(None, map(origin.file, [name] if origin.file(name) else shards))):
            tensors = {key: value for file in files for key, value in load_state_dict(str(file)).items()}
            return {key: value for key, value in tensors.items() if torch.is_tensor(value)}
    return {}


def _add_tensors(tensors: Weights, file: Path) -> None:
    added = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    larger = file.with_suffix(".larger")
    safetensors.torch.save_file(added | safetensors.torch.load_file(file), larger, metadata={"format": "pt"})
    larger.replace(file)
    if (index_file := file.with_name(_INDEX)).exists():
        index = json.loads(index_file.read_bytes())
        index["weight_map"] = dict.fromkeys(added, file.name) | index["weight_map"]
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in added.values())
        index_file.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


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

"""Maps the models and data that the user names to the paths where the job finds them."""

import os
import re
from pathlib import Path
from typing import Any

from abreast.data.paths import find_files
from abreast.errors import UsageError
from abreast.sagemaker.container.job_spec import ROOT
from abreast.sagemaker.files import files_under
from abreast.sagemaker.job_context import JobContext

MODEL_OPTIONS = ("model", "config_name", "tokenizer_name")
DATA_OPTIONS = ("train_file", "validation_file", "test_file", "dataset_name")
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges*", "*.model", "*.spm", "*_tokens*.json", "*.jinja")
_OF_MODEL = re.compile(r"((\d+_\w+|base_config|additional_chat_templates)/)?[^/]+")
"""The files of a model's folder, and those of sentence-transformers' modules and further templates."""
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".gguf")


def is_local(name: str) -> bool:
    """Whether `name` is a local path rather than a name on the hub."""
    if "{%" in name or "{{" in name:  # the text of a chat template
        return False
    first, slash, _ = name.partition("/")
    exists = os.path.exists(os.path.expanduser(name)) or bool(slash and os.path.isdir(first))
    return exists or name.startswith((".", "/", "~")) or name.count("/") > 1


def path_in_job(ctx: JobContext, option: str, value: Any) -> str | list[str]:
    """Return the option's path inside the job, and add the channels that it needs."""
    if isinstance(value, list) and value and all(isinstance(path, str) for path in value):
        return _paths_in_job(ctx, option, value)
    if not isinstance(value, str):
        raise UsageError(f"{option} holds rows in memory. For SageMaker, write them to a file and give that.")
    if option.endswith("_file"):
        paths = _paths_in_job(ctx, option, [value])
        return paths if paths[1:] else paths[0]
    if value.startswith("s3://") and option == "resume_from_checkpoint":
        return value
    if (remote := _remote(ctx, option, value)) or not (is_local(value) or option == "resume_from_checkpoint"):
        return remote or value
    path = Path(value).expanduser()
    if not path.exists():
        may_be_hub_name = not value.startswith((".", "/", "~")) and value.count("/") == 1
        if may_be_hub_name and option != "resume_from_checkpoint":
            return value  # a folder here may have the name of an owner on the hub
        raise UsageError(f"{option}: there is no file or folder {value!r}.")
    files = _model_files(ctx, option, path) if option in MODEL_OPTIONS else files_under(path)
    if not files:
        raise UsageError(f"{option}: {value} is not a folder with files in it.")
    folder = ctx.channels.add_files(option, files)
    return f"{folder}/{path.name}" if path.is_file() else folder


def sources_in_job(ctx: JobContext, sources: Any) -> list[str]:
    """Return one path for each source that `train_weights` mixes, however many files it has."""
    paths = [
        path_in_job(ctx, "train_file", each) for each in ([sources] if isinstance(sources, str) else sources)
    ]
    return [path if isinstance(path, str) else f"{os.path.commonpath(path)}/*/*" for path in paths]


def _remote(ctx: JobContext, option: str, path: str) -> str | None:
    if path.startswith("s3://"):
        return ctx.channels.add_s3(option.removesuffix("_file"), path)
    if path.startswith(f"{ROOT}/"):
        ctx.channels.check_path(option, path)
        return path
    return None


def _paths_in_job(ctx: JobContext, option: str, sources: list[str]) -> list[str]:
    """Return the sources' paths inside the job, in order. Local files share one channel."""
    found: list[str | Path] = []
    for source in sources:
        if remote := _remote(ctx, option, source):
            found.append(remote)
        elif os.path.isfile(Path(source, "state.json").expanduser()):  # a saved data set
            found.append(Path(source).expanduser())
        else:
            found += find_files(source, option)
    local = list(dict.fromkeys(path for path in found if isinstance(path, Path)))
    names = {path: (f"{n}/" if len(local) > 1 else "") + path.absolute().name for n, path in enumerate(local)}
    files = {key: file for path, name in names.items() for key, file in files_under(path, name).items()}
    folder = ctx.channels.add_files(option.removesuffix("_file"), files) if files else ""
    return [f"{folder}/{names[path]}" if isinstance(path, Path) else path for path in found]


def _model_files(ctx: JobContext, option: str, path: Path) -> dict[str, Path]:
    """Return the files that transformers loads, without an earlier run's checkpoints and logs."""
    if path.name.endswith(".tar.gz"):
        return {path.name: path}
    if path.is_file():  # a config, whose tokenizer may lie beside it
        beside = (file for pattern in (path.name, *_TOKENIZER_FILES) for file in path.parent.glob(pattern))
        return {file.name: file for file in beside if file.is_file()}
    files = {name: file for name, file in files_under(path).items() if _OF_MODEL.fullmatch(name)}
    weights = [name for name in files if name.endswith(_WEIGHTS) and "/" not in name]
    needed = [name for name in weights if name.endswith(".safetensors")]
    needed = needed or [name for name in weights if name.startswith("pytorch_model")]
    if option == "model" and not needed:
        tell = ctx.findings.warn if ctx.account.offline else ctx.findings.expect_failure
        tell(f"model: {path} holds no weights. To train from random ones, give it as config_name.")
    left_out = set(weights) - set(needed) if option == "model" else set(weights)
    return {name: file for name, file in files.items() if name not in left_out}

"""Takes this machine's paths out of the files that go to the hub. The files on the disk keep them."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

import yaml

from abreast.checkpoints.manifest import MANIFEST, Manifest
from abreast.ownership.names import CARD
from abreast.redaction import map_strings_with_keys

_MASK = "***"
"""A resume ignores what is masked in a run's record."""
_PATH_KEY = re.compile(r".*(_file|_path|_dir|_checkpoint)|model|config_name|tokenizer_name|origin")
_ABSOLUTE_PATH = re.compile(r"(?<![\w<:/.])(/[\w.@+-]+/[\w.@+-]+)[^\s'\",;)]*")
_CONFIGS = ("config.json", "trainer_state.json", "special_tokens_map.json")
_FRONT_MATTER = re.compile(r"\A---\n(.*?\n)---\n", re.DOTALL)


def is_local(name: str) -> bool:
    """Whether `name` is a path on this machine, and not a name on the hub."""
    return name.startswith(("/", "~", "./", "../")) or os.path.exists(name)


def public_content(name: str, file: Path) -> Path | bytes:
    """Return what to upload as `name`, which is the file itself unless it holds a local path."""
    base_name = PurePosixPath(name).name
    if base_name == CARD:
        clean = _card
    elif base_name == MANIFEST and any(file.parent.glob("shard-*")):
        clean = _manifest
    elif base_name.endswith(_CONFIGS):
        clean = _config
    else:
        return file
    text = file.read_text("utf-8", "surrogateescape")
    return file if (cleaned := clean(text)) == text else cleaned.encode("utf-8", "surrogateescape")


def _config(text: str) -> str:
    def cleaned(value: str, key: str) -> str | None:
        is_named = _PATH_KEY.fullmatch(key) and is_local(value)
        is_path = is_named or (_ABSOLUTE_PATH.match(value) and os.path.exists(value))
        return value if not is_path else "" if key.lstrip("_") == "name_or_path" else None

    try:
        content = json.loads(text)
    except ValueError:  # a script's own file, in a form of its own
        return text
    public = map_strings_with_keys(content, cleaned)
    return text if public == content else json.dumps(public, indent=2) + "\n"


def _manifest(text: str) -> str:
    def masked(value: str, key: str) -> str | None:
        if key == "chat_template":  # the record also has the template's text
            return None if os.path.exists(value) else value
        if key == "task" and (place := value.rpartition(":")[0]) and is_local(place):
            return value.replace(place, _MASK)
        if _PATH_KEY.fullmatch(key) and is_local(value):
            return _MASK
        return _ABSOLUTE_PATH.sub(lambda found: _MASK if os.path.exists(found[1]) else found[0], value)

    manifest = Manifest.parse(text.encode(), "The checkpoint")
    return replace(manifest, state=map_strings_with_keys(manifest.state, masked)).text()


def _card(text: str) -> str:
    """peft names the base model in a card's metadata, once alone and once in a tag."""
    found = _FRONT_MATTER.match(text)
    if not (found and isinstance(metadata := yaml.safe_load(found[1]), dict)):
        return text
    public = {
        key: value for key, value in metadata.items() if key != "base_model" or not is_local(str(value))
    }
    if isinstance(tags := public.get("tags"), list):
        bases = [str(tag).partition("base_model:adapter:")[2] for tag in tags]
        public["tags"] = [tag for tag, base in zip(tags, bases, strict=True) if not is_local(base)]
    return text if public == metadata else f"---\n{yaml.safe_dump(public)}---\n{text[found.end() :]}"

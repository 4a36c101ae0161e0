"""Reads a YAML or JSON file of options."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from abreast.decoding import UNICODE, detect_encoding
from abreast.errors import UsageError, did_you_mean
from abreast.options.parsing import shown
from abreast.redaction import redact

MAX_CONFIG_BYTES = 1 << 20


class _LineError(Exception):
    """Carries the line and the cause, but not the line's text, which may hold a token."""


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the options in the file as they are written. `resolve` interprets them."""
    file = Path(os.path.expanduser(path))
    try:
        text = _decode(_read_bytes(file))
        return _parse_json(text) if file.suffix.lower() == ".json" else _parse_yaml(text)
    except _LineError as error:
        line, cause = error.args
        raise UsageError(redact(f"{file}, line {line}: {cause}.")) from None
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply to be a config file.") from None


def _read_bytes(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        siblings = map(str, file.parent.glob("*")) if isinstance(error, FileNotFoundError) else []
        nearest = did_you_mean(
            str(file), [name for name in siblings if name.endswith((".yaml", ".yml", ".json"))]
        )
        raise UsageError(redact(f"Cannot read the config file {file}: {error.strerror}.{nearest}")) from None
    if len(content) > MAX_CONFIG_BYTES:
        raise UsageError(f"{file} is over 1 MiB, too large for a config file. Give data as train_file.")
    return content


def _decode(content: bytes) -> str:
    try:
        return content.decode(detect_encoding(content, UNICODE) or "utf-8")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise _LineError(line, "this is not Unicode text; save the file as UTF-8") from None


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _parse_json(text: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = {}
        for key, value in pairs:
            if key in mapping:
                # json reports no positions, so the key is looked for again.
                starts = [found.start() for found in re.finditer(rf'"{re.escape(key)}"\s*:', text)]
                raise _LineError(_line_at(text, max(starts, default=0)), f"{shown(key)} is given twice")
            mapping[key] = value
        return mapping

    try:
        return _require_mapping(json.loads(text, object_pairs_hook=without_repeats))
    except json.JSONDecodeError as error:
        raise _LineError(error.lineno, f"not valid JSON ({error.msg})") from None


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and guesses less than YAML 1.1: `no`, `010`, `1.10` and dates stay text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # PyYAML raises these for a value like `!!int x`.
            raise _LineError(node.start_mark.line + 1, "the value does not fit its tag") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _LineError(key.start_mark.line + 1, f"{shown(key.value)} is given twice")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"0|-?[1-9][0-9]{0,18}",
    "float": r"-?(0|[1-9][0-9]*)\.(0|[0-9]*[1-9])",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)


def _parse_yaml(text: str) -> dict[str, Any]:
    try:
        document = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise _LineError(line, f"not valid YAML ({cause})") from None
    except yaml.reader.ReaderError as error:
        raise _LineError(
            _line_at(text, error.position), "a control character; save the file as UTF-8"
        ) from None
    return {} if document is None else _require_mapping(document)


def _require_mapping(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise _LineError(1, "expected options by name, such as `learning_rate: 1e-4`")
    return document

"""The job's specification, which the client writes and the container reads, with placeholders for secrets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ROOT = "/opt/ml"
CHANNELS = f"{ROOT}/input/data"
OWN_CHANNEL = "abreast"
PACKAGE_FILE, SPEC_FILE, SOURCE_FILE = "abreast.zip", "orders.json", "sourcedir.tar.gz"
MODEL_OPTIONS = ("model", "config_name", "tokenizer_name")
SECRET_VARIABLE = "ABREAST_SECRET"
"""Names the secret in Secrets Manager, a JSON object that maps each placeholder to what it stands for."""
ENTRYPOINT = [
    "python3",
    "-c",
    f"import os, runpy; base = os.environ.get('SAGEMAKER_BASE_DIR', '{ROOT}'); "
    f"runpy.run_path(base + '/input/data/{OWN_CHANNEL}/{PACKAGE_FILE}', run_name='__main__')",
]


@dataclass(frozen=True)
class JobSpec:
    """Any string in the specification may hold placeholders for secrets, and paths under /opt/ml."""

    region: str
    requirements: list[str]
    """What abreast itself needs for this job, besides torch."""
    min_torch: list[int] = field(default_factory=list)
    """The major and minor version of the oldest torch that the image may have."""
    environment: dict[str, str] = field(default_factory=dict)
    """The variables that cannot be in the request."""

    options: dict[str, Any] = field(default_factory=dict)
    """The options of `abreast train`."""

    script: str | None = None
    """The script's path within the source folder."""
    arguments: list[str] = field(default_factory=list)
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    files_with_secrets: list[str] = field(default_factory=list)

    @property
    def command(self) -> str:
        return "run" if self.script else "train"


def replace_all(text: str, replacements: Mapping[str, str]) -> str:
    """Replace all keys in one pass, longest first, so that no replacement is replaced again."""
    if not replacements:
        return text
    pattern = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    return re.sub(pattern, lambda found: replacements[found[0]], text)


def replace_in_bytes(content: bytes, replacements: Mapping[str, str]) -> bytes:
    """Bytes that are not UTF-8 come through unchanged."""
    text = replace_all(content.decode(errors="surrogateescape"), replacements)
    return text.encode(errors="surrogateescape")

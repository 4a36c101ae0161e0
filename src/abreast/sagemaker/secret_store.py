"""Keeps secrets out of all that is sent, except to Secrets Manager. Elsewhere a placeholder replaces each."""

import json
import mmap
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abreast.redaction import HUB_TOKEN, MIN_SECRET_LENGTH, map_strings, redact
from abreast.sagemaker.account import FAILURES, Account, aws_errors, error_code
from abreast.sagemaker.container.job_spec import replace_all, replace_in_bytes

SECRET_PREFIX = "AmazonSageMaker-abreast-"
"""The policy AmazonSageMakerFullAccess lets a role read secrets whose names start with its own."""

_URL_PASSWORD = r"(?:://[^/\s:@]*:|https?://)([^/\s@:]+)@"
_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|credentials?|(api|access|secret|private|hf|hub|wandb)[_-]?key)$",
    re.IGNORECASE,
)
# A tokenizer's tokens, and counts of them.
_HARMLESS_NAME = re.compile(
    r"(^|[_-])(pad|eos|bos|unk|sep|cls|mask|stop|start|end|special|placeholder|image|per)[_-]token$",
    re.IGNORECASE,
)
_NOT_A_SECRET = re.compile(r"<.*>|\[.*\]|/opt/ml/.*|arn:aws.*")


class SecretStore:
    def __init__(self) -> None:
        self._placeholders: dict[str, str] = {}
        self._needed: set[str] = set()

    @property
    def is_needed(self) -> bool:
        return bool(self._needed)

    def add(self, secret: str | None) -> None:
        """Register a secret, unless it is so short that it would match ordinary words."""
        if secret and len(secret) >= MIN_SECRET_LENGTH:
            self._placeholders.setdefault(secret, f"(abreast-secret-{len(self._placeholders) + 1})")

    def search(self, name: str, value: Any) -> None:
        """Register the secrets in a value, which are recognised by its name or by their form."""
        if isinstance(value, Mapping):
            for key, part in value.items():
                self.search(str(key), part)
        elif isinstance(value, list | tuple):
            for part in value:
                self.search(name, part)
        elif isinstance(value, str):
            if _SECRET_NAME.search(name) and not (
                _HARMLESS_NAME.search(name) or _NOT_A_SECRET.fullmatch(value)
            ):
                self.add(value.strip())
            for secret in re.findall(HUB_TOKEN, value) + re.findall(_URL_PASSWORD, value):
                self.add(secret)

    def holds_secret(self, value: Any) -> bool:
        """Whether `value` contains a registered secret or a hub token. Lookalikes do not count."""
        replaced = map_strings(value, lambda text: replace_all(text, self._placeholders))
        return map_strings(replaced, lambda text: re.sub(HUB_TOKEN, "", text)) != value

    def masked(self, text: str) -> str:
        return redact(text, self._placeholders)

    def with_placeholders(self, value: Any) -> Any:
        """Return `value` with placeholders for its secrets, and mark those secrets as needed by the job."""

        def hide(text: str) -> str:
            self._needed |= {secret for secret in self._placeholders if secret in text}
            return replace_all(text, self._placeholders)

        return map_strings(value, hide)

    def is_in_file(self, file: Path) -> bool:
        """Whether the file contains one of the secrets registered so far."""
        if not self._placeholders or not file.stat().st_size:
            return False
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return any(content.find(secret.encode()) >= 0 for secret in self._placeholders)

    def file_with_placeholders(self, content: bytes) -> bytes:
        for token in re.findall(HUB_TOKEN.encode(), content):
            self.add(token.decode())
        found = {secret: text for secret, text in self._placeholders.items() if secret.encode() in content}
        self._needed |= set(found)
        return replace_in_bytes(content, found) if found else content

    def store(self, account: Account, name: str) -> str:
        """Store the secrets that the job needs in Secrets Manager, and return the ARN."""
        content = json.dumps({self._placeholders[secret]: secret for secret in self._needed})
        with aws_errors("store the job's secret", "secretsmanager:CreateSecret"):
            return account.client("secretsmanager").create_secret(Name=name, SecretString=content)["ARN"]


def delete_secret(account: Account, arn: str) -> str | None:
    """Delete a job's secret. Return a line for the user if it is still there."""
    if f":secret:{SECRET_PREFIX}" not in arn:
        return None
    try:
        account.client("secretsmanager").delete_secret(SecretId=arn, ForceDeleteWithoutRecovery=True)
    except FAILURES as error:
        if error_code(error) not in ("ResourceNotFoundException", "InvalidRequestException"):  # already gone
            return f"The job's secret {arn} stays, as it could not be deleted: {error}"
    return None

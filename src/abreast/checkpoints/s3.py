"""Stores checkpoints on S3. Uploads are atomic, so a checkpoint is complete once its manifest is there."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abreast.checkpoints.locks import LOCK
from abreast.checkpoints.manifest import MANIFEST, TENSOR_FILES, Manifest
from abreast.checkpoints.s3_lease import Lease
from abreast.checkpoints.store import SHARED_HISTORY, VACATED, CheckpointStore
from abreast.errors import JobError, UsageError
from abreast.files import explained_writes, remove

try:
    import boto3
    import botocore.config
    import botocore.exceptions
except ImportError as error:
    raise UsageError("Checkpoints on S3 need the package boto3. Run: pip install boto3") from error

_FAILURES = (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError, boto3.exceptions.Boto3Error)


@functools.cache
def _client() -> Any:
    return boto3.client("s3", config=botocore.config.Config(retries={"mode": "standard"}))


@dataclass(frozen=True)
class S3CheckpointStore(CheckpointStore):
    """A store under an S3 prefix. The local `root` holds only files being uploaded or downloaded."""

    uri: str

    is_remote = True

    def locked(self) -> AbstractContextManager[None]:
        return self._lease.held()

    @property
    def _lease(self) -> Lease:
        return Lease(self.uri, self._bucket, self._key(LOCK), self.owner, self._s3_client)

    def _require_lease(self) -> None:
        if self.owner:
            self._lease.require_not_taken()

    def where(self, step: int) -> str:
        return f"{self.uri}/step-{step}"

    @property
    def _bucket(self) -> str:
        return self.uri.split("/")[2]

    def _key(self, *parts: str) -> str:
        return "/".join([*self.uri.split("/")[3:], *parts])

    def _manifest_key(self, step: int) -> str:
        return self._key(f"step-{step}", MANIFEST)

    @contextmanager
    def _s3_client(self) -> Iterator[Any]:
        try:
            yield _client()
        except _FAILURES as error:
            raise JobError(
                f"Cannot use {self.uri} for checkpoints: {error}\nThe bucket must exist, and your "
                "credentials must allow s3:ListBucket, s3:GetObject, s3:PutObject and s3:DeleteObject."
            ) from error

    def _list(self, field: str, *parts: str, **options: str) -> list[dict[str, Any]]:
        with self._s3_client() as s3:
            paginator = s3.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=self._bucket, Prefix=self._key(*parts, ""), **options)
            return [entry for page in pages for entry in page.get(field, [])]

    def _stored_keys(self, step: int) -> list[str]:
        return [entry["Key"] for entry in self._list("Contents", f"step-{step}")]

    def _entry_names(self) -> list[str]:
        return [entry["Prefix"].split("/")[-2] for entry in self._list("CommonPrefixes", Delimiter="/")]

    def _read(self, *parts: str) -> bytes | None:
        with self._s3_client() as s3:
            try:
                return s3.get_object(Bucket=self._bucket, Key=self._key(*parts))["Body"].read()
            except s3.exceptions.NoSuchKey:
                return None

    def manifest(self, step: int) -> Manifest:
        return Manifest.parse(self._read(f"step-{step}", MANIFEST), self.where(step))

    def fetch(self, step: int) -> Manifest:
        manifest, folder = self.manifest(step), self.folder(step)
        stored = self._stored_keys(step)
        with explained_writes(folder), self._s3_client() as s3:
            folder.mkdir(parents=True, exist_ok=True)
            for stale in folder.glob(TENSOR_FILES):
                if stale.name not in manifest.files:
                    remove(stale)
            for name in manifest.files:
                if (key := self._key(f"step-{step}", name)) in stored:
                    s3.download_file(self._bucket, key, str(folder / name))
        manifest.verify(folder)
        return manifest

    def file_names(self, step: int) -> list[str]:
        return [key.removeprefix(self._key(f"step-{step}", "")) for key in self._stored_keys(step)]

    def upload_files(self, step: int, files: Iterable[Path]) -> None:
        self._require_lease()
        with self._s3_client() as s3:
            for file in files:
                s3.upload_file(str(file), self._bucket, self._key(f"step-{step}", file.name))
                file.unlink()

    def add_history_part(self, step: int, name: str, content: bytes | None, earlier: int | None) -> None:
        if earlier is None:
            with self._s3_client() as s3:
                s3.put_object(Bucket=self._bucket, Key=self._key(SHARED_HISTORY, name), Body=content)

    def read_history_part(self, step: int, name: str) -> bytes:
        return self._read(SHARED_HISTORY, name) or self._read(f"step-{step}", name) or b""

    def commit(self, manifest: Manifest) -> None:
        self._require_lease()
        key = self._manifest_key(manifest.step)
        with self._s3_client() as s3:
            s3.put_object(Bucket=self._bucket, Key=key, Body=manifest.text().encode())
        remove(self.staging_folder(manifest.step))
        self._remember(manifest)

    def prune(self, limit: int | None, best: int | None, left_over: Sequence[int] = ()) -> list[int]:
        deleted = super().prune(limit, best, left_over)
        used = {name for step in self.steps() for name in self._known(step).history}
        for entry in self._list("Contents", SHARED_HISTORY):
            name = entry["Key"].removeprefix(self._key(SHARED_HISTORY, ""))
            if name.startswith("history-") and name not in used:
                with self._s3_client() as s3:
                    s3.delete_object(Bucket=self._bucket, Key=entry["Key"])
        return deleted

    def delete(self, step: int) -> None:
        names = self.file_names(step)
        own = self._own_names(names)
        with self._s3_client() as s3:
            if set(names).difference(own, [VACATED]):
                s3.put_object(Bucket=self._bucket, Key=self._key(f"step-{step}", VACATED), Body=b"")
            elif VACATED in names:
                own.append(VACATED)
            for name in own:
                s3.delete_object(Bucket=self._bucket, Key=self._key(f"step-{step}", name))
        super().delete(step)

    def clean_up(self, after_step: int) -> list[int]:
        self._require_lease()
        with self._s3_client() as s3:  # a missing right to write should not wait for the first save
            s3.put_object(Bucket=self._bucket, Key=self._key(".writable"), Body=b"")
            s3.delete_object(Bucket=self._bucket, Key=self._key(".writable"))
        return super().clean_up(after_step)

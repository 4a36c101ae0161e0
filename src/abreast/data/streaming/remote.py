"""Reads files on S3 or on the hub by ranges of bytes, and repeats a read that failed on the network."""

import glob
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn, TypeVar

import fsspec
import tenacity
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import glob_translate

from abreast.data import paths
from abreast.errors import JobError, UsageError
from abreast.notices import logger
from abreast.redaction import redact

T = TypeVar("T")

_REQUEST_BYTES = 1 << 19
PAUSES = (0.5, 1, 2, 4, 8, 16, 30, 60)
"""The seconds before each further attempt."""

# By name, since those of botocore, urllib3, httpx, requests and aiohttp share no base.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "Timeout", "TimeoutException", "NetworkError", "ProtocolError"),
    *("HTTPClientError", "IncompleteRead", "IncompleteReadError", "ClientConnectionError", "gaierror"),
    *("ClientPayloadError", "ChunkedEncodingError"),
}


@dataclass(frozen=True)
class RemoteFile:
    """Has as much of `Path` as the readers use."""

    uri: str
    size: int
    read_range: Callable[[int, int], bytes]

    def __str__(self) -> str:
        return self.uri

    @property
    def name(self) -> str:
        return PurePosixPath(self.uri).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.uri).suffix

    def open(self, mode: str) -> io.BufferedReader:
        # The readers need `peek` and a `readline` with a limit, which fsspec's own buffer lacks.
        raw = _RangeReader(None, self, mode, cache_type="none", size=self.size)
        return io.BufferedReader(raw, _REQUEST_BYTES)


class _RangeReader(AbstractBufferedFile):
    def _fetch_range(self, start: int, end: int) -> bytes:
        return self.path.read_range(start, end)


def hub_file(uri: str, token: str | None) -> RemoteFile:
    system, path = fsspec.url_to_fs(uri, **({"token": token} if uri.startswith("hf://") else {}))

    def read_range(start: int, end: int) -> bytes:
        with system.open(path, "rb", cache_type="none") as file:
            file.seek(start)
            return file.read(end - start)

    if uri.startswith("hf://"):  # the listing is kept, which saves a request for each file's size
        retried(partial(system.ls, path.rpartition("/")[0]), uri)
    size = retried(partial(system.size, path), uri)
    return RemoteFile(uri, size, lambda start, end: retried(partial(read_range, start, end), uri))


def find_on_s3(uri: str, option: str) -> list[RemoteFile]:
    """Return the object, the data files under the prefix, or those that match the glob."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    s3, prefix = _S3(bucket), re.split(r"[*?[]", key)[0]
    found = {entry["Key"]: entry for entry in s3.request(partial(s3.list_objects, prefix), uri)}
    folder = key.rstrip("/") + "/" if key else ""
    if key in found and not key.endswith("/"):
        keys = [key]
    elif glob.has_magic(key):
        keys = [name for name in found if re.match(glob_translate(key), name) and not name.endswith("/")]
    else:
        inside = [Path(name.removeprefix(folder)) for name in found if name.startswith(folder)]
        files = [file for file in inside if paths.is_data_file(file)]
        paths.require_one_split(files, Path(), uri, option)
        keys = [folder + file.as_posix() for file in files]
    if not keys:
        raise UsageError(f"{option}: there is no data file at {uri}. Give an object, a prefix or a glob.")
    return [
        RemoteFile(f"s3://{bucket}/{name}", found[name]["Size"], partial(s3.read_range, found[name]))
        for name in paths.natural_sort(keys)
    ]


class _S3:
    def __init__(self, bucket: str) -> None:
        try:
            import boto3
            from botocore.config import Config
        except ImportError as error:
            raise UsageError("Data on S3 needs the package boto3. Run: pip install boto3") from error
        # botocore's own retries would leave out a response that breaks off midway.
        self._client = boto3.Session().client("s3", config=Config(retries={"total_max_attempts": 1}))
        self._bucket = bucket

    def request(self, call: Callable[[], T], uri: str) -> T:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return retried(call, uri)
        except (BotoCoreError, ClientError) as error:
            raise ReadError(
                f"{uri} cannot be read: {error}\nIt must exist and stay unchanged during the run, and your "
                "credentials must allow s3:ListBucket and s3:GetObject."
            ) from error

    def list_objects(self, prefix: str) -> list[dict[str, Any]]:
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
        return [entry for page in pages for entry in page.get("Contents", [])]

    def read_range(self, entry: dict[str, Any], start: int, end: int) -> bytes:
        wanted = {"Key": entry["Key"], "IfMatch": entry["ETag"], "Range": f"bytes={start}-{end - 1}"}
        return self.request(
            lambda: self._client.get_object(Bucket=self._bucket, **wanted)["Body"].read(),
            f"s3://{self._bucket}/{entry['Key']}",
        )


class ReadError(JobError):
    """A source could not be reached."""


def retried(read: Callable[[], T], name: str) -> T:
    """Return `read()`, which is called again after an error that may pass."""

    def cause(state: tenacity.RetryCallState) -> str:
        error = state.outcome and state.outcome.exception()
        return redact(f"{type(error).__name__}: {error}").rstrip(".")

    def announce(state: tenacity.RetryCallState) -> None:
        logger.warning(
            f"{name} could not be read ({cause(state)}). Trying again in {state.upcoming_sleep:g} s."
        )

    def give_up(state: tenacity.RetryCallState) -> NoReturn:
        raise ReadError(
            f"{name} could not be read in {state.attempt_number} attempts: {cause(state)}. Check the network."
        ) from (state.outcome.exception() if state.outcome else None)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, PAUSES)),
        stop=tenacity.stop_after_attempt(len(PAUSES) + 1),
        before_sleep=announce,
        retry_error_callback=give_up,
    )(read)


def _is_transient(error: BaseException | None) -> bool:
    if not isinstance(error, Exception) or isinstance(error, ReadError):  # the latter has had its retries
        return False
    return _may_pass(error) or _is_transient(error.__cause__ or error.__context__)


def _may_pass(error: BaseException) -> bool:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    return any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__)

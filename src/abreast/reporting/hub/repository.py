"""Commits to one repository on the hub, and replaces or deletes only what abreast uploaded.

Each commit's description lists its files with their checksums, so a later edit on the hub shows. Commits are
retried here, since the hub's client retries only file transfers.
"""

import hashlib
import io
import re
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
import tenacity
from huggingface_hub import errors
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # httpx2 from version 2 of the client

from abreast.checkpoints.manifest import MANIFEST
from abreast.errors import UsageError
from abreast.notices import logger
from abreast.options import Settings
from abreast.ownership.names import CARD, ENTRY_FILES, WEIGHTS, matching
from abreast.reporting.hub.model_files import public_content
from abreast.reporting.sanitize import cause_of, public_text

_HEADING = "Uploaded by abreast, with these checksums:"
_DIGITS = 12
_TITLES_OF_RELEASES = re.compile(r"End of training|Model save|Training in progress, step [0-9]+.*")
"""Earlier versions listed no files. Only these titles show that a training has filled the repository."""
RETRY_SECONDS = 600
"""How long an upload may wait for the hub, which is two of its rate-limit windows."""
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
_ATTEMPTS, _LONGEST_BACKOFF_SECONDS = 6, 16
_TRANSIENT_STATUSES = (408, 409, 412, 429)  # 409 and 412 mean that another commit got in the way
_CONNECTION_ERRORS = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError, ConnectionError)
_WEIGHTS = (*WEIGHTS, "pytorch_model*.bin", "adapter_model.bin")


def _checksums_of(content: Path | bytes) -> list[str]:
    """Return Git's checksum and the SHA-256. The hub has the first of a small file, else the second."""
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    digests = [hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False), hashlib.sha256()]
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as stream:
        while chunk := stream.read(2**20):
            for digest in digests:
                digest.update(chunk)
    return [digest.hexdigest()[:_DIGITS] for digest in digests]


def _description_of(checksums: Mapping[str, list[str]]) -> str:
    return "\n".join([_HEADING, *(" ".join([*each, name]) for name, each in sorted(checksums.items()))])


class Contents:
    def __init__(self, api: hub.HfApi, repo_id: str, branch: str | None) -> None:
        self.files = _files(api, repo_id, branch)
        """The checksum of each file, by its name."""
        self._on_main = _files(api, repo_id, None) if branch not in (None, "main") else {}
        self._uploaded: dict[str, set[str]] = defaultdict(set)
        self._has_unlisted_uploads = False
        for commit in api.list_repo_commits(repo_id, revision=branch):
            _, heading, listing = commit.message.partition(_HEADING)
            self._has_unlisted_uploads |= not heading and bool(_TITLES_OF_RELEASES.fullmatch(commit.title))
            for *checksums, name in re.findall(r"(?m)^(\w+) (\w+) (.+)$", listing):
                self._uploaded[name].update(checksums)

    def was_uploaded(self, name: str, checksums: Collection[str]) -> bool:
        return not self._uploaded[name].isdisjoint(checksums)

    def is_users(self, name: str) -> bool:
        """Whether the file is there, and to replace it would lose what somebody else has written."""
        if name not in self.files or self.was_uploaded(name, [self.files[name]]):
            return False
        is_spare = self._on_main.get(name) == self.files[name]  # a new branch starts as a copy
        return name == CARD or not (is_spare or (self._has_unlisted_uploads and not self._uploaded[name]))


def _files(api: hub.HfApi, repo_id: str, branch: str | None) -> dict[str, str]:
    return {
        entry.path: (entry.lfs.sha256 if entry.lfs else entry.blob_id)[:_DIGITS]
        for entry in api.list_repo_tree(repo_id, recursive=True, revision=branch)
        if isinstance(entry, hub.hf_api.RepoFile)
    }


class Repository:
    def __init__(self, settings: Settings, retry_seconds: float) -> None:
        """Open the repository, and create it if need be, since only that proves the token may."""
        token = settings.token.get_secret_value() if settings.token else hub.get_token()
        if hub.is_offline_mode():
            raise UsageError("push_to_hub cannot work while HF_HUB_OFFLINE is set. Drop one of the two.")
        if not token:
            raise UsageError(f"push_to_hub needs a hub token. {_LOG_IN}")
        self._api, self._branch = hub.HfApi(token=token), settings.hub_revision
        self.id = settings.hub_model_id or settings.output_dir.resolve().name
        self._kept = set[str]()
        self._retry = _retrying(retry_seconds)
        try:
            self.is_private = self._retry(self._open, settings.hub_private_repo is not False)
            contents = self._retry(Contents, self._api, self.id, self._branch)
        except Exception as error:
            raise UsageError(
                public_text(f"push_to_hub: {self._refusal(error, settings)}", settings)
            ) from None
        if settings.hub_private_repo and not self.is_private:
            raise UsageError(
                f"hub_private_repo is true, but {self.url} exists and is public. Make it private in its "
                "settings, or give another hub_model_id."
            )
        self._refuse_users(contents, matching(contents.files, _WEIGHTS))

    def _refuse_users(self, contents: Contents, names: Collection[str]) -> None:
        if name := next(filter(contents.is_users, names), None):
            raise UsageError(
                f"push_to_hub would replace {name} in {self.url}, and abreast did not upload it as it is "
                "now. Give another hub_model_id, or delete that file there."
            )

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.id}" + (f"/tree/{self._branch}" if self._branch else "")

    def _open(self, private: bool) -> bool:
        hub.utils.validate_repo_id(self.id)
        self.id = self._api.create_repo(self.id, private=private, exist_ok=True).repo_id
        self._api.auth_check(self.id, write=True)
        if self._branch:
            self._api.create_branch(self.id, branch=self._branch, exist_ok=True)
        return bool(self._api.model_info(self.id).private)

    def _refusal(self, error: Exception, settings: Settings) -> str:
        if isinstance(error, errors.HFValidationError):
            return (
                f"{self.id!r} cannot name a repository. Give hub_model_id as name or owner/name, "
                "of letters, digits, '-', '_' and '.'."
            )
        if _http_status(error) == 401:
            return f"the hub does not accept the token. {_LOG_IN}"
        if _http_status(error) in (403, 404):
            return f"the token may not write to {self.id}. Check the owner in hub_model_id. {_LOG_IN}"
        return f"cannot use {self.id} at {self._api.endpoint} ({cause_of(error, settings)})."

    def commit(self, title: str, files: Mapping[str, Path], replacing: Collection[str]) -> hub.CommitInfo:
        """Upload `files` without local paths, in one commit that deletes the others that match `replacing`.

        A file that somebody else has written there stays, unless the model needs its place, which is refused.
        """
        public = {name: public_content(name, file) for name, file in files.items()}
        checksums = {name: _checksums_of(content) for name, content in public.items()}
        # A retry after a lost response adds no second commit, since the client skips unchanged files.
        return self._retry(self._commit, title, public, checksums, replacing)

    def _commit(
        self,
        title: str,
        files: Mapping[str, Path | bytes],
        checksums: Mapping[str, list[str]],
        replacing: Collection[str],
    ) -> hub.CommitInfo:
        head = self._api.model_info(self.id, revision=self._branch).sha
        contents = Contents(self._api, self.id, self._branch)
        stale = [name for name in matching(sorted(contents.files), replacing) if name not in files]
        kept = [
            name for name in files if contents.is_users(name) and contents.files[name] not in checksums[name]
        ]
        # The others were edited from the very version that would go up again, so they are still right.
        outdated = [name for name in kept if not contents.was_uploaded(name, checksums[name])]
        self._refuse_users(contents, list(filter(_defines_a_model, [*stale, *outdated])))
        added = {name: content for name, content in files.items() if name not in kept}
        deleted = [name for name in stale if not contents.is_users(name)]
        commit = self._api.create_commit(
            self.id,
            [*map(hub.CommitOperationDelete, deleted), *map(hub.CommitOperationAdd, added, added.values())],
            commit_message=title,
            commit_description=_description_of({name: checksums[name] for name in added}),
            revision=self._branch,
            parent_commit=head,  # so that an edit in the meantime is seen by the retry
        )
        for name in sorted({*outdated, *stale} - {*deleted} - self._kept):
            logger.warning(f"{name} in {self.url} is kept, since abreast did not upload it as it is now.")
            self._kept.add(name)
        return commit


def _defines_a_model(name: str) -> bool:
    return bool(matching([PurePosixPath(name).name], [*_WEIGHTS, *ENTRY_FILES, "tokenizer.json", MANIFEST]))


def _retrying(max_seconds: float) -> tenacity.Retrying:
    """Return a caller that tries again after each transient error, and waits at most `max_seconds` in all."""

    def wait(state: tenacity.RetryCallState) -> float:
        requested = _retry_after(state.outcome.exception() if state.outcome else None)
        return max(2 ** (state.attempt_number - 1), requested or 0)

    def is_exhausted(state: tenacity.RetryCallState) -> bool:
        return state.attempt_number == _ATTEMPTS or state.idle_for + state.upcoming_sleep > max_seconds

    def pause(seconds: float) -> None:
        if seconds > _LONGEST_BACKOFF_SECONDS:
            logger.warning(f"The hub asks for a pause of {seconds:g} s. The upload goes on after it.")
        time.sleep(seconds)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: _retry_after(error) is not None),
        wait=wait,
        stop=is_exhausted,
        sleep=pause,
        reraise=True,
    )


def _http_status(error: BaseException) -> int:
    """Return the status of the hub's response, or 0 for any other error."""
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0


def _retry_after(error: BaseException | None) -> int | None:
    """Return the seconds that the hub asks us to wait, 0 if it names none, or None for a lasting error."""
    if isinstance(error, errors.HfHubHTTPError):
        if _http_status(error) < 500 and _http_status(error) not in _TRANSIENT_STATUSES:
            return None
        limit = parse_ratelimit_headers(error.response.headers)
        if limit and limit.remaining == 0:
            return limit.reset_in_seconds + 1  # the hub rounds down
        seconds = error.response.headers.get("Retry-After", "")
        return int(seconds) if seconds.isdecimal() else 0
    if isinstance(error, _CONNECTION_ERRORS):
        return 0
    # The client wraps a transfer's error.
    return _retry_after(error.__cause__) if isinstance(error, Exception) else None

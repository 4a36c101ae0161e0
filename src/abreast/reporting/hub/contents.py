"""Tells which files of a repository abreast uploaded, and may therefore replace or delete.

Each commit's description lists its files with their checksums, so a later edit on the hub shows.
"""

import hashlib
import io
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

import huggingface_hub as hub

from abreast.ownership.names import CARD

_HEADING = "Uploaded by abreast, with these checksums:"
_DIGITS = 12
_TITLES_OF_RELEASES = re.compile(r"End of training|Model save|Training in progress, step [0-9]+.*")
"""Earlier versions listed no files. Only these titles show that a training has filled the repository."""


def checksums_of(content: Path | bytes) -> list[str]:
    """Return Git's checksum and the SHA-256. The hub has the first of a small file, else the second."""
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    digests = [hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False), hashlib.sha256()]
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as stream:
        while chunk := stream.read(2**20):
            for digest in digests:
                digest.update(chunk)
    return [digest.hexdigest()[:_DIGITS] for digest in digests]


def description_of(checksums: Mapping[str, list[str]]) -> str:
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

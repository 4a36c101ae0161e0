"""A job's input channels: data on S3 where it lies, and local data to be uploaded."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from abreast.data.paths import format_of
from abreast.errors import UsageError, did_you_mean
from abreast.sagemaker.account import Account, split_uri
from abreast.sagemaker.container.job_spec import CHANNELS, OWN_CHANNEL
from abreast.sagemaker.findings import Findings
from abreast.sagemaker.source import files_under

_GLOB = re.compile(r"[*?[]")
_NAMES_SHOWN = 5


class Channels:
    def __init__(self, staging: str, account: Account, findings: Findings) -> None:
        self._staging, self._account, self._findings = staging, account, findings
        self.configs: dict[str, dict[str, Any]] = {}
        """Each channel's configuration for the request, by the channel's name."""
        self.uploads: dict[str, Path] = {}
        """The local files to upload, by their destination URI."""
        self._local_folders: dict[str, Path] = {}

    def add_inputs(self, inputs: Any) -> None:
        """`inputs` is what an estimator's `fit` takes."""
        named = inputs if isinstance(inputs, Mapping) else {} if inputs is None else {"training": inputs}
        for name, source in named.items():
            if name == OWN_CHANNEL:
                raise UsageError(f"The channel name {name!r} is abreast's own. Choose another.")
            if isinstance(getattr(source, "config", None), dict):  # a TrainingInput or FileSystemInput
                self.configs[name] = copy.deepcopy(source.config)
            elif isinstance(source, str) and source.startswith("s3://"):
                self.configs[name] = _on_s3(source)
            elif isinstance(source, str | os.PathLike):
                self._add_local_input(name, Path(os.fspath(source).removeprefix("file://")).expanduser())
                continue
            else:
                raise UsageError(f"The channel {name!r} should be an s3:// URI, a path or a TrainingInput.")
            self._require_objects(name)

    def _add_local_input(self, name: str, path: Path) -> None:
        files = {path.name: path} if path.is_file() else files_under(path)
        if not files:
            raise UsageError(f"The channel {name!r} is {path}, which is neither an s3:// URI nor has files.")
        self.add_files(name, files)
        self._local_folders[name] = path.parent if path.is_file() else path

    def add_files(self, name: str, files: Mapping[str, Path]) -> str:
        """Add a channel of local files, and return the folder where the job will find them."""
        name = self._free_name(name)
        self.configs[name] = _on_s3(f"{self._staging}/{name}/")
        self.uploads |= {f"{self._staging}/{name}/{key}": file for key, file in files.items()}
        return f"{CHANNELS}/{name}"

    def add_s3(self, name: str, uri: str) -> str:
        """Add a channel for an object, a folder or a glob on S3, and return its path in the job."""
        name, parts = self._free_name(name), uri.rstrip("/").split("/")
        fixed = next((place for place, part in enumerate(parts) if _GLOB.search(part)), len(parts))
        if fixed == len(parts) and self._is_object(uri):
            prefix, rest = uri, parts[-1:]
        else:  # without the slash, data/train would take in data/train-old
            prefix, rest = "/".join(parts[:fixed]) + "/", parts[fixed:]
        self.configs[name] = _on_s3(prefix)
        self._require_objects(name)
        return "/".join([CHANNELS, name, *rest])

    def _is_object(self, uri: str) -> bool:
        key = split_uri(uri)[1]
        if not key or key.endswith("/"):
            return False
        known = self._account.has_object(uri)
        return _looks_like_a_file(key) if known is None else known

    def _free_name(self, preferred: str) -> str:
        names = [preferred, *(f"{preferred}-{number}" for number in range(2, 999))]
        return next(name for name in names if name not in self.configs)

    def prefix(self, name: str) -> str | None:
        source = self.configs[name].get("DataSource", {}).get("S3DataSource", {})
        return source.get("S3Uri") if source.get("S3DataType") == "S3Prefix" else None

    def _require_objects(self, name: str) -> None:
        if (prefix := self.prefix(name)) and self._account.first_keys(prefix) == []:
            self._findings.expect_failure(f"There is nothing at {prefix}, for the channel {name!r}.")

    def check_path(self, option: str, path: str) -> None:
        """Check that a path in the job's data folder lies in a channel, and exists there."""
        name, rest = split_path(path)
        if not name:
            return
        if name not in self.configs:
            names = ", ".join(self.configs) or "none"
            self._findings.expect_failure(
                f"{option} is {path}, but the job has no channel {name!r}.{did_you_mean(name, self.configs)} "
                f"Its channels: {names}."
            )
        elif rest and (held := self._listing_if_missing(name, rest)):
            self._findings.expect_failure(
                f"{option} is {path}, but the channel {name!r} has no {rest}. It has {', '.join(held)}."
            )

    def _listing_if_missing(self, name: str, rest: str) -> list[str] | None:
        """If the channel is known to lack `rest`, list some of what it holds."""
        if not (prefix := self.prefix(name)):
            return None
        start, *pattern = _GLOB.split(rest)

        def is_among(held: list[str]) -> bool:
            return any(path == start or path.startswith(start if pattern else f"{start}/") for path in held)

        if name in self._local_folders:
            held = [uri.removeprefix(prefix) for uri in self.uploads if uri.startswith(prefix)]
            return None if is_among(held) else held[:_NAMES_SHOWN]
        if self._is_object(prefix):
            held = [prefix.rpartition("/")[2]]
            return None if is_among(held) else held
        # A prefix is a folder, or the start of some names in the folder above.
        folders = {prefix.rstrip("/") + "/", prefix.rpartition("/")[0] + "/"}
        for folder in (folder for folder in folders if (folder + start).startswith(prefix)):
            for probe in (start, f"{start}/"):
                keys = self._account.first_keys(folder + probe)
                if keys is None or is_among([key.removeprefix(split_uri(folder)[1]) for key in keys]):
                    return None
        keys = self._account.first_keys(prefix, _NAMES_SHOWN) or []
        return [key.removeprefix(split_uri(prefix)[1].rstrip("/") + "/") for key in keys]

    def origin(self, path: str) -> str | None:
        """Return the local path or the s3:// URI that a path in a channel comes from."""
        name, rest = split_path(path)
        if name in self._local_folders:
            prefix = self.prefix(name) or ""
            held = [file for uri, file in self.uploads.items() if uri.startswith(prefix)]
            return str(held[0] if len(held) == 1 and not rest else self._local_folders[name] / rest)
        uri = self.prefix(name) if name in self.configs else None
        return uri and f"{uri.rstrip('/')}/{rest}".rstrip("/")


def split_path(path: str) -> tuple[str, str]:
    """Split a path in the job into its channel and the rest. Both are empty outside the channels."""
    inside = PurePosixPath(path)
    parts = inside.relative_to(CHANNELS).parts if inside.is_relative_to(CHANNELS) else ()
    return "".join(parts[:1]), "/".join(parts[1:])


def _looks_like_a_file(key: str) -> bool:
    return bool(format_of(Path(key))) or key.endswith((".gz", ".arrow"))


def _on_s3(uri: str) -> dict[str, Any]:
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"DataSource": {"S3DataSource": source}}

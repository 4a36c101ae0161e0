"""Downloads a job's model and output."""

import tarfile
import tempfile
from contextlib import nullcontext
from pathlib import Path

from abreast.errors import JobError, UsageError
from abreast.ownership.model_folder import model_of_download
from abreast.sagemaker.account import Account, aws_errors, split_uri
from abreast.sagemaker.findings import say
from abreast.sagemaker.jobs import ENDED, TrainingJob, model_uri


def download_outputs(job: TrainingJob, folder: Path, overwrite: bool) -> None:
    """Download the model into `folder`, and the logs and other output into its `output/`."""
    description = job.describe()
    if description["TrainingJobStatus"] not in ENDED:
        raise UsageError(f"{job.name} is still running. Follow it: {job.command('logs')}")
    is_used = folder.is_dir() and any(folder.iterdir())
    if folder.is_file() or (is_used and not overwrite):
        raise UsageError(f"{folder} is not empty. Choose another output_dir, or add --overwrite_output_dir.")
    model = model_uri(description)
    beside = model.rpartition("/")[0]
    try:
        with model_of_download(folder) if is_used else nullcontext(folder) as place:
            has_model = _fetch(job.account, model, place)
        has_output = _fetch(
            job.account, f"{beside}/output{'.tar.gz' if model.endswith('.gz') else ''}", folder / "output"
        )
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror or error}.") from error
    if has_model:
        say("model", str(folder))
    if has_output:
        say("output", str(folder / "output"))
    job.require_success(description)
    if not has_model:
        raise JobError(f"There is no model in {model}. A script must save its model under SM_MODEL_DIR.")


def _fetch(account: Account, uri: str, folder: Path) -> bool:
    """Download and unpack `uri`, an archive or a folder, and return whether it held any file."""
    if not uri.endswith(".tar.gz"):
        return _fetch_folder(account, f"{uri}/", folder)
    if account.has_object(uri) is False:
        return False
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:  # /tmp may be too small for a model
        account.download(uri, archive := Path(scratch, "archive"))
        try:
            with tarfile.open(archive) as opened:
                opened.extractall(folder, filter="data")
                return any(member.isfile() for member in opened)
        except (tarfile.TarError, EOFError) as error:
            raise JobError(f"{uri} cannot be unpacked: {error}") from error


def _fetch_folder(account: Account, uri: str, folder: Path) -> bool:
    bucket, prefix = split_uri(uri)
    with aws_errors(f"list {uri}", "s3:ListBucket"):
        pages = account.client("s3").get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        names = [entry["Key"].removeprefix(prefix) for page in pages for entry in page.get("Contents", [])]
    names = [name for name in names if name and not name.endswith("/")]
    for name in names:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise JobError(f"{uri}{name} would be written outside {folder}.")
        account.download(uri + name, folder / name)
    return bool(names)

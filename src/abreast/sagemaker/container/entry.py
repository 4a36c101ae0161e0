"""Process 1 of every host: fetch the secrets, install what is lacking, run the command, sort the results."""

import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
import traceback
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from abreast.errors import AbreastError, JobError
from abreast.redaction import map_strings
from abreast.sagemaker.container import job_spec, packages
from abreast.sagemaker.container.host import (
    Host,
    cache_variables,
    driver_variables,
    search_path,
    toolkit_variables,
)
from abreast.sagemaker.container.job_spec import replace_all, replace_in_bytes
from abreast.sagemaker.container.processes import ProcessResult, Runner, StoppedError

_JOIN_SECONDS = 1800
"""Hosts install at their own pace, and their names can take a quarter of an hour to resolve."""

_LARGEST_SEARCHED_BYTES = 2**20
_REPORTS = ("logs", "runs", "reference", "failure.json")
"""All else belongs to the model, which may have folders, such as an embedder's pooling."""


def main() -> int:
    runner, host = Runner(), Host()
    for folder in (host.model, host.output_data, host.code):
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="abreast-", ignore_cleanup_errors=True) as work:
        try:
            return _do_job(host, runner, Path(work))
        except StoppedError as stop:  # no failure file, which could take the place of a peer's true one
            runner.say(str(stop))
            return stop.exit_status
        except AbreastError as error:
            reason = str(error)
        except Exception as error:  # the traceback must be masked, and SageMaker told
            runner.say(traceback.format_exc())
            reason = f"python-exception: {type(error).__name__}: {error}"
    runner.say(reason)
    _report_failure(host, runner, reason)
    return 1


def _report_failure(host: Host, runner: Runner, reason: str) -> None:
    host.failure.write_text(runner.masked(reason), "utf-8", "backslashreplace")


def _do_job(host: Host, runner: Runner, work: Path) -> int:
    written = json.loads((host.bundle / job_spec.SPEC_FILE).read_bytes())
    os.environ.setdefault("AWS_DEFAULT_REGION", written["region"])
    secrets = _fetch_secrets(runner, work / "boto3")
    runner.mask_secrets(secrets.values())
    spec = job_spec.JobSpec(**map_strings(written, lambda text: host.relocated(replace_all(text, secrets))))

    own_code, own_packages = work / "abreast", work / "packages"
    with zipfile.ZipFile(host.bundle / job_spec.PACKAGE_FILE) as archive:
        archive.extractall(own_code, [name for name in archive.namelist() if name != "__main__.py"])
    os.environ.update(spec.environment)
    os.environ.update(driver_variables() | cache_variables(work))
    images_path = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = search_path(own_code, images_path)

    if spec.script:
        _unpack_source(host, spec, secrets)
        os.environ.update(toolkit_variables(host, spec))
        packages.install_users_requirements(runner, host.code)
        output, folder, second_path = work / "output", host.code, host.code
        words = ["--output_dir", str(output), "--join_timeout", str(_JOIN_SECONDS)]
        words += [str(host.code / spec.script), *spec.arguments]
    else:
        output = work / "output" / spec.options["output_dir"]
        folder, second_path = host.reports, own_packages  # what a tracker writes in there is kept
        folder.mkdir(exist_ok=True)
        words = [str(_write_config(spec.options | {"output_dir": str(output)}, work))]
    packages.require_torch(spec.command, spec.min_torch)
    packages.install_to_folder(runner, spec.requirements, own_packages)

    last_error = work / "last-error"
    result = runner.python(
        ["-m", "abreast.sagemaker.container.command", own_packages, last_error, spec.command, *words],
        folder,
        {"PYTHONPATH": search_path(own_code, second_path, images_path)},
    )
    was_stopped = runner.stop_signal and result.status == 128 + runner.stop_signal
    if result.status and not was_stopped:
        _report_failure(host, runner, _failure_reason(output, last_error, result))
    collect_results(host, runner, output)
    if spec.script:
        _warn_of_saved_secrets(host, runner)
        _tidy_scripts_model(host, runner)
    return result.status


def _fetch_secrets(runner: Runner, spare_folder: Path) -> dict[str, str]:
    if not (secret := os.environ.pop(job_spec.SECRET_VARIABLE, None)):
        return {}
    packages.install_to_folder(runner, ["boto3"], spare_folder)
    sys.path.insert(0, str(spare_folder))
    try:
        return _read_secret(secret)
    finally:
        sys.path.remove(str(spare_folder))


def _read_secret(secret: str) -> dict[str, str]:
    import boto3
    import botocore.config
    import botocore.exceptions

    config = botocore.config.Config(retries={"mode": "standard", "max_attempts": 5}, connect_timeout=15)
    region = secret.split(":")[3]
    try:
        answer = boto3.client("secretsmanager", region, config=config).get_secret_value(SecretId=secret)
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
        raise JobError(
            "sagemaker-access-denied: the job cannot read its secret. The execution role needs "
            f"secretsmanager:GetSecretValue on {secret}, and a VPC needs a route to Secrets Manager.\n{error}"
        ) from error
    return json.loads(answer["SecretString"])


def _unpack_source(host: Host, spec: job_spec.JobSpec, secrets: dict[str, str]) -> None:
    _extract(host.bundle / job_spec.SOURCE_FILE, host.code)
    for file in (host.code / name for name in spec.files_with_secrets):
        file.write_bytes(replace_in_bytes(file.read_bytes(), secrets))


def _write_config(options: dict[str, Any], work: Path) -> Path:
    options = {"join_timeout": _JOIN_SECONDS} | options
    for name in job_spec.MODEL_OPTIONS:
        if options.get(name, "").endswith(".tar.gz"):  # an earlier job's model
            _extract(Path(options[name]), work / name)
            options[name] = str(work / name)
    config = work / "options.json"
    config.write_text(json.dumps(options))
    return config


def _extract(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")


def _holds_finished_run(output: Path) -> bool:
    return (output / "summary.json").exists()


def collect_results(host: Host, runner: Runner, output: Path) -> None:
    """Move the model and the logs from the command's `output_dir` to the folders that are uploaded."""
    entries = [entry for entry in output.glob("[!.]*") if entry.name != "checkpoints"]
    model = [entry for entry in entries if entry.name not in _REPORTS]
    if host.is_first and _holds_finished_run(output):
        _move(model, host.model)
    for report in [*output.glob("logs/*"), *output.glob("failure.json")]:
        if report.is_file() and runner.masks:
            report.write_bytes(replace_in_bytes(report.read_bytes(), runner.masks))
    _move([entry for entry in entries if entry.exists()], host.reports)


def _tidy_scripts_model(host: Host, runner: Runner) -> None:
    """Move checkpoints and other hosts' files out of the model folder, and delete nothing."""
    entries = list(host.model.glob("*"))
    if host.is_first:
        has_model = any(entry.name in ("config.json", "adapter_config.json") for entry in entries)
        entries = [entry for entry in entries if has_model and re.fullmatch(r"checkpoint-\d+", entry.name)]
    if entries:
        what = "its checkpoints" if host.is_first else f"what it wrote on {host.name}"
        runner.say(f"to leave the script's model alone in model.tar.gz, output.tar.gz gets {what}")
        _move(entries, host.reports / "model")


def _warn_of_saved_secrets(host: Host, runner: Runner) -> None:
    """Warn of secrets in the saved model, such as the Trainer's hub_token in training_args.bin."""
    for file in host.model.rglob("*") if runner.masks else ():
        if file.is_file() and file.stat().st_size <= _LARGEST_SEARCHED_BYTES:
            content = file.read_bytes()
            if any(secret.encode() in content for secret in runner.masks):
                name = file.relative_to(host.model)
                runner.say(f"warning: the script saved a secret in {name}. Do not share that file.")


def _move(entries: Iterable[Path], folder: Path) -> None:
    for entry in entries:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.move(entry, folder / entry.name)


def _failure_reason(output: Path, last_error: Path, result: ProcessResult) -> str:
    """Return the job's FailureReason, cause first, since SageMaker keeps only 1,024 characters."""
    cause = _cause(output, last_error, result)
    if not _holds_finished_run(output):
        return cause
    # Advice about the output folder is of no use, since that folder ends with the instance.
    lines = [line for line in cause.splitlines() if str(output) not in line]
    advice = (
        "The model was trained and is kept. Get it with `abreast sagemaker download`. "
        "If it did not reach the hub, `hf upload` sends it from there."
    )
    return "\n".join([*lines[:1], advice, *lines[1:]])


def _cause(output: Path, last_error: Path, result: ProcessResult) -> str:
    if (output / "failure.json").exists():
        failure = json.loads((output / "failure.json").read_bytes())
        return "\n".join(filter(None, [failure["headline"], failure["fix"]]))
    if last_error.exists() and (message := last_error.read_text("utf-8").strip()):
        return message
    if result.status > 128:
        return f"unknown: abreast's launcher was killed by signal {result.status - 128}."
    last_first = reversed(result.last_lines[-8:])
    return f"unknown: abreast ended with status {result.status}. Last lines first:\n" + "\n".join(last_first)

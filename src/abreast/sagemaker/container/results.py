"""Sorts what a run has left into the folders that SageMaker uploads from every host and merges."""

import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from abreast.sagemaker.container.host import Host
from abreast.sagemaker.container.processes import ProcessResult, Runner
from abreast.sagemaker.container.substitution import replace_in_bytes

_LARGEST_SEARCHED_BYTES = 2**20
_REPORTS = ("logs", "runs", "reference", "failure.json")
"""All else belongs to the model, which may have folders, such as an embedder's pooling."""


def holds_finished_run(output: Path) -> bool:
    return (output / "summary.json").exists()


def collect(host: Host, runner: Runner, output: Path) -> None:
    """Move the model and the logs from the command's `output_dir` to the folders that are uploaded."""
    entries = [entry for entry in output.glob("[!.]*") if entry.name != "checkpoints"]
    model = [entry for entry in entries if entry.name not in _REPORTS]
    if host.is_first and holds_finished_run(output):
        _move(model, host.model)
    for report in [*output.glob("logs/*"), *output.glob("failure.json")]:
        if report.is_file() and runner.masks:
            report.write_bytes(replace_in_bytes(report.read_bytes(), runner.masks))
    _move([entry for entry in entries if entry.exists()], host.reports)


def tidy_scripts_model(host: Host, runner: Runner) -> None:
    """Move checkpoints and other hosts' files out of the model folder, and delete nothing."""
    entries = list(host.model.glob("*"))
    if host.is_first:
        has_model = any(entry.name in ("config.json", "adapter_config.json") for entry in entries)
        entries = [entry for entry in entries if has_model and re.fullmatch(r"checkpoint-\d+", entry.name)]
    if entries:
        what = "its checkpoints" if host.is_first else f"what it wrote on {host.name}"
        runner.say(f"to leave the script's model alone in model.tar.gz, output.tar.gz gets {what}")
        _move(entries, host.reports / "model")


def warn_of_saved_secrets(host: Host, runner: Runner) -> None:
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


def failure_reason(output: Path, last_error: Path, result: ProcessResult) -> str:
    """Return the job's FailureReason, cause first, since SageMaker keeps only 1,024 characters."""
    cause = _cause(output, last_error, result)
    if not holds_finished_run(output):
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

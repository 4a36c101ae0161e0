"""Implements `abreast run` in the launching process."""

import contextlib
import importlib.machinery
import importlib.util
import os
import secrets
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from abreast.checkpoints.locks import locked_folder, process_owner, sharing_variables
from abreast.cluster.host import nearest_existing
from abreast.errors import UsageError, did_you_mean
from abreast.launcher import Nodes, explained
from abreast.launcher.rendezvous.join import describe_devices
from abreast.notices import logger
from abreast.options import resolve_quietly
from abreast.ownership.ledger import Ledger
from abreast.ownership.names import rank_logs
from abreast.scripts.accelerate import AccelerateConfig
from abreast.scripts.supervise import joined_job, run_with_restarts
from abreast.scripts.worker import UserScript, run_as_main

LOGS_FOLDER = "abreast-runs"
LAUNCHERS = ("python", "python3", "torchrun", "accelerate", "deepspeed")


def run_script(
    program: UserScript, flags: Mapping[str, Any], config_file: str | None, output_dir: str | None
) -> None:
    _require_runnable(program)
    config = AccelerateConfig(config_file) if config_file else None
    options = resolve_quietly(config.launch_options() if config else {}, flags)
    if config:
        config.choose_gpus()

    def make_call(restarts: int) -> tuple[Any, ...]:
        return run_as_main, program, restarts, options.max_restarts

    with joined_job(options, config.variables() if config else {}) as launch:
        nodes = launch.nodes
        folder, owner = _output_folder(output_dir, program, nodes), nodes.gather(process_owner())[0]
        variables = {**launch.environment, **sharing_variables(owner)}  # the script may train into the folder
        launch = replace(launch, log_dir=folder / "logs", environment=variables)
        with nodes.holding(locked_folder(folder, owner)), explained(folder):
            _claim_logs(folder, launch.world_size, nodes)
            devices = describe_devices(launch.world_size, launch.use_gpus)
            logger.info(f"{devices}. Every rank's output is in {launch.log_dir}")
            run_with_restarts("script", make_call, launch, options)


def _claim_logs(folder: Path, ranks: int, nodes: Nodes) -> None:
    """A plain file of a log's name is appended to, since releases left their logs unrecorded."""
    for log in (folder / name for name in rank_logs(ranks)):
        if log.is_symlink() or log.is_dir() or (log.exists() and log.stat().st_nlink > 1):
            raise UsageError(f"{log} is a link or a folder. Move it, or give another --output_dir.")
    Ledger(folder).claim(rank_logs(ranks))
    nodes.gather(None)  # since the script may write the ledger too


def _require_runnable(program: UserScript) -> None:
    target = Path(program.target)
    if program.is_module:
        top = program.target.partition(".")[0]  # to find the rest would run the package's code
        is_here = top and importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
        if target.suffix == ".py" and os.path.isfile(target):
            raise UsageError(f"{target} is a file, and -m takes a module's name. Leave out -m.")
        if not (is_here or (top and importlib.util.find_spec(top))):
            raise UsageError(f"There is no module named {top!r}, here or installed.")
    elif target.name in LAUNCHERS and not os.path.isdir(target):
        raise UsageError(f"abreast run starts Python itself. Leave out {target.name}: abreast run SCRIPT ...")
    elif not os.path.exists(target):
        nearest = did_you_mean(program.target, map(str, target.parent.glob("*.py")))
        raise UsageError(f"There is no script {program.target!r}.{nearest}")
    elif target.suffix == ".ipynb":
        raise UsageError(f"{target} is a notebook. Call abreast.launch(function) in one of its cells.")
    elif target.suffix == ".sh":
        raise UsageError(f"{target} is a shell script. Within it, replace `python` with `abreast run`.")
    elif target.is_dir() and not (target / "__main__.py").exists():
        raise UsageError(f"{target} is a folder without a __main__.py. Name the script in it.")
    elif not os.access(target, os.R_OK):
        raise UsageError(f"Cannot read the script {target}: permission denied.")


def _output_folder(output_dir: str | None, program: UserScript, nodes: Nodes) -> Path:
    stem = program.target if program.is_module else Path(program.target).absolute().stem
    name = nodes.gather(f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")[0]
    if output_dir is None and not os.access(".", os.W_OK):
        output_dir = tempfile.mkdtemp(prefix=f"{name}-")
    folder = Path(LOGS_FOLDER, name) if output_dir is None else Path(output_dir).expanduser()
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder / "logs")).close()
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write the logs in {folder}: {error.strerror}. Give another --output_dir."
        ) from None
    if output_dir is None:
        # The run does not depend on it, and one that exists may be the user's.
        with contextlib.suppress(OSError), Path(LOGS_FOLDER, ".gitignore").open("x") as file:
            file.write("*\n")
    return folder

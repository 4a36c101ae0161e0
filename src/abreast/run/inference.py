"""Runs one evaluation or prediction from the launching process."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from abreast.checkpoints.locks import locked_folder, new_owner
from abreast.errors import JobError, UsageError
from abreast.launcher import Interrupted, Launch, Nodes, explained, join_job, run_workers
from abreast.launcher.workers.standby import standby_bytes
from abreast.notices import logger
from abreast.options import Settings
from abreast.ownership.ledger import Ledger
from abreast.planner.hardware import Hardware, find_hardware
from abreast.reporting.terminal import Terminal
from abreast.run.agreement import common_hardware, require_same_inference
from abreast.run.inference_job import prepare_inference
from abreast.run.objects import NO_OBJECTS, UserObjects, stored_objects
from abreast.run.request import resolve_given, resolve_request
from abreast.run.room import require_inputs_elsewhere
from abreast.run.train import python_errors
from abreast.tasks.text.rows import Split
from abreast.training.inference import InferenceJob, Inferred, infer_on_this_rank
from abreast.training.outputs import write_predictions
from abreast.training.run_folder import RunFolder, require_writable

_PLACE = ("nodes", "node_rank", "master_addr", "devices", "use_cpu")
"""The settings that `join_job` fills in."""


def run_inference(
    layers: Sequence[Any], split: Split | None, objects: UserObjects = NO_OBJECTS, *, show: bool = True
) -> Inferred:
    """Evaluate on the validation split, predict for the test split, or with None do what the options ask.

    `layers` are those of `resolve`. With a `split`, predictions are written only to a given `output_dir`.
    """
    (given, splits), terminal = resolve_given(layers, split), Terminal()
    with ExitStack() as stack:
        if show:
            stack.enter_context(terminal.showing_notices())
        placed, nodes = stack.enter_context(join_job(given))
        if not (show and nodes.shows_output):
            terminal.mute()
        has_folder = split is None or "output_dir" in given.model_fields_set
        folder = RunFolder(given.output_dir) if "test" in splits and has_folder else None
        if folder and nodes.rank == 0:  # no other node writes there
            require_writable(folder.path, "output_dir")
            stack.enter_context(locked_folder(folder.path, new_owner()))
            _require_room_for_predictions(folder, given)
        request = resolve_request(layers, given, splits)
        settings = request.settings.model_copy(update={name: getattr(placed, name) for name in _PLACE})
        hardware = common_hardware(find_hardware(settings, held_bytes=standby_bytes()), nodes)
        job, reason = prepare_inference(replace(request, settings=settings), hardware, objects)
        require_same_inference(job, nodes)
        terminal.line("model", f"{request.source.name}, {job.task.name}")
        for split, store in job.stores.items():
            columns = ", ".join(store.metadata["columns"]["read"])
            terminal.line("data", f"{len(store):,} {split} examples, from the columns {columns}")
        terminal.line("devices", f"{hardware.describe()}, in {job.precision}; {reason}")
        result = _run_workers(job, settings, hardware, nodes, terminal)
        for name, value in result.figures.items():
            terminal.line(name, f"{value:.6g}")
        if folder and not result.rows and nodes.rank == 0:
            logger.warning(f"{job.task.name} has nothing to predict here: the test data is only scored.")
        elif folder and nodes.rank == 0:
            file = write_predictions(folder.predictions, result.rows, "request")
            terminal.line("done", f"The predictions are in {file}", "bold green")
    return result


def infer_with_objects(layers: Sequence[Any], split: Split | None, **others: Any) -> Inferred:
    with python_errors(), stored_objects(None, callbacks=None, **others) as objects:
        return run_inference(layers, split, objects)


def _require_room_for_predictions(folder: RunFolder, given: Settings) -> None:
    ledger, name = Ledger(folder.path), folder.predictions.name
    if ledger.obstacle(name):
        raise UsageError(
            f"{folder.predictions} has been edited, or was not written by abreast. "
            "Move it, or choose another output_dir."
        )
    if not ledger.owns(name):
        return
    if name in ledger.names(writer="run"):
        raise UsageError(
            f"{folder.predictions} belongs to the run in that folder. Choose another output_dir."
        )
    require_inputs_elsewhere(folder.path, [name], {}, given)
    if not given.overwrite_output_dir:
        raise UsageError(
            f"{folder.predictions} exists. Choose another output_dir, or add --overwrite_output_dir."
        )


def _run_workers(
    job: InferenceJob, settings: Settings, hardware: Hardware, nodes: Nodes, terminal: Terminal
) -> Inferred:
    secrets = {"HF_TOKEN": settings.token.get_secret_value()} if settings.token else {}
    workers = settings.devices or hardware.devices_per_node
    with _scratch_folder() as scratch, explained(scratch):
        logs = RunFolder(scratch).logs
        launch = Launch(workers, hardware.kind.is_gpu, logs, secrets, 0, nodes, settings.given_ddp_timeout)
        results = run_workers(
            launch,
            infer_on_this_rank,
            job,
            scratch,
            on_event=terminal.on_event,
            hang_timeout=settings.hang_timeout,
        )
    return results[0]


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yield a folder for the workers' logs. It outlasts a failure, whose message names them."""
    folder, has_failed = Path(tempfile.mkdtemp(prefix="abreast-logs-")), False
    try:
        yield folder
    except JobError as error:
        has_failed = not isinstance(error, Interrupted)
        raise
    finally:
        if not has_failed:
            shutil.rmtree(folder, ignore_errors=True)

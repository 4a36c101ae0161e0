"""Runs one training from the launching process: checks it, prepares it and supervises it to its end."""

import signal
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from abreast.checkpoints import open_store
from abreast.checkpoints.locks import locked_folder, new_owner
from abreast.checkpoints.store import CheckpointStore
from abreast.closed_output import discard_closed_output
from abreast.cluster.precision import tf32_notices
from abreast.errors import JobError, UsageError
from abreast.launcher import Interrupted, Nodes, explained, join_job, own_exception
from abreast.launcher.workers.standby import standby_bytes
from abreast.models.model_object import load_trained_weights
from abreast.models.source import require_weights
from abreast.options import Settings
from abreast.planner.hardware import find_hardware
from abreast.reporting import check_destinations
from abreast.reporting.terminal import Terminal
from abreast.run.agreement import common_hardware, require_same_job
from abreast.run.identity import as_begun, public_record, run_record
from abreast.run.objects import NO_OBJECTS, UserObjects, stored_objects
from abreast.run.prepare import prepare_job
from abreast.run.reporters import open_reporters, publish_again
from abreast.run.resume import PreviousRun, refusing_without_s3
from abreast.run.room import holds_its_model, require_base_elsewhere, require_room
from abreast.run.stream_server import serving
from abreast.run.streaming import without_streaming
from abreast.run.supervise import clean_up_folders, supervise
from abreast.training.job import Attempt, Job
from abreast.training.run_folder import RunFolder, require_writable


def run_training(settings: Settings, notices: list[str], objects: UserObjects = NO_OBJECTS) -> dict[str, Any]:
    with _finished_run(settings, notices, objects) as summary:
        return summary


@contextmanager
def _finished_run(settings: Settings, notices: list[str], objects: UserObjects) -> Iterator[dict[str, Any]]:
    """Train, and yield the summary while the folder is still locked."""
    terminal = Terminal()
    folder = RunFolder(settings.output_dir)
    with ExitStack() as stack:
        settings, nodes = stack.enter_context(join_job(settings, terminal.notice))
        is_first_node = terminal.is_first_node = nodes.rank == 0
        if not nodes.shows_output:
            terminal.mute()
        terminal.notices(notices)
        store = stack.enter_context(_locked_destinations(settings, folder, nodes))

        found: list[str] = []
        previous = PreviousRun.find(settings, folder, store, nodes, found)
        terminal.notices(found)
        attempt, is_done = _first_attempt(settings, objects, previous, store, nodes, terminal)
        attempt = replace(attempt, record=public_record(attempt.record, settings))
        is_done = is_done and holds_its_model(attempt, nodes)
        if not is_done:
            require_room(attempt.job, settings, nodes)
            terminal.print_job(attempt.job)
            if not attempt.job.plan.fits:
                raise UsageError(attempt.job.plan.verdict())
            if objects.model is None:
                require_weights(settings)
        terminal.notices(check_destinations(settings) if is_first_node else [])
        nodes.gather(None)  # so that no node changes its folder while another may still refuse
        if is_done:
            assert previous.summary is not None
            terminal.line(
                "done", f"{folder.path} holds this run, already finished. A larger max_steps extends it."
            )
            if is_first_node:
                publish_again(attempt.job, settings, previous.summary, terminal)
            yield previous.summary
            return

        clean_up_folders(attempt, nodes, folder)
        with open_reporters(attempt, settings, objects, terminal, is_first_node=is_first_node) as reporters:
            job, streams = replace(attempt.job, streams=()), attempt.job.streams if is_first_node else ()
            with explained(folder.path), serving(job.task, streams, terminal.notice) as address:
                summary = supervise(
                    replace(attempt, job=job, stream_address=address), settings, nodes, reporters
                )
            terminal.print_summary(summary, str(folder.path) if is_first_node else f"{folder.path} on node 0")
            reporters.finish(summary)
        yield summary


@contextmanager
def _locked_destinations(settings: Settings, folder: RunFolder, nodes: Nodes) -> Iterator[CheckpointStore]:
    """Lock the output folder and the checkpoints' store before they are read. Yield the store."""
    store = open_store(settings.checkpoint_uri, folder.checkpoints, nodes.gather(new_owner())[0])
    require_writable(folder.path, "output_dir")
    with nodes.holding(locked_folder(folder.path, store.owner)), ExitStack() as held:
        require_base_elsewhere(settings)
        folder.require_usable(settings.overwrite_output_dir)
        require_writable(store.root, "checkpoint_uri")
        nodes.gather(None)  # so that no node takes the store's new folder for the files of another program
        with refusing_without_s3():
            held.enter_context(nodes.holding(store.locked()))
        yield store


def _first_attempt(
    settings: Settings,
    objects: UserObjects,
    previous: PreviousRun,
    store: CheckpointStore,
    nodes: Nodes,
    terminal: Terminal,
) -> tuple[Attempt, bool]:
    """Return the first attempt at the run, and whether the run is already finished."""
    hardware = common_hardware(find_hardware(settings, held_bytes=standby_bytes()), nodes)
    new_id = nodes.gather(uuid.uuid4().hex)[0]  # by which the trackers know the run

    def prepare(given: Settings, batch_size: int | None) -> tuple[Job, dict[str, Any]]:
        job = prepare_job(given, hardware, batch_size=batch_size, objects=objects, notify=terminal.notice)
        job.notices.extend(tf32_notices(settings.tf32, hardware.kind))
        return job, run_record(job) | {"origin": settings.resume_from_checkpoint, "id": new_id}

    as_stored = settings
    if settings.streaming and previous.predates_streaming():
        as_stored, notice = without_streaming(settings, "the run began so; a new output_dir streams")
        terminal.notice(notice)
    job, record = prepare(as_stored, previous.batch_size())
    require_same_job(job, record, nodes)
    decision = previous.decide(record)
    if decision == "begin":
        if previous.batch_size() or as_stored is not settings:
            job, record = prepare(settings, None)
        return Attempt(job, job.plan.layout, record, store, None), False
    stored = previous.stored
    assert stored is not None
    job, record = as_begun(job, record, stored)
    if "streamed" not in stored:  # so that its later checkpoints say the same
        del record["streamed"]
    if stored["precision"] != record["precision"]:
        job.notices.append(f"The run began in {stored['precision']}, and goes on in {record['precision']}.")
    if previous.start and previous.start.store == store:  # from another run's checkpoint, this is a new run
        record["id"] = stored.get("id", new_id)
    return Attempt(job, job.plan.layout, record, store, previous.start), decision == "done"


@contextmanager
def python_errors() -> Iterator[None]:
    """Raise a job's failure as a Python caller expects it."""
    try:
        with discard_closed_output():
            yield
    except Interrupted as stop:
        if stop.signal == signal.SIGINT:  # Ctrl-C must get past the caller's `except Exception`
            raise KeyboardInterrupt(str(stop)) from None
        raise
    except JobError as error:
        raise own_exception(error) from None


def train_objects(settings: Settings, notices: list[str], model: Any, **others: Any) -> dict[str, Any]:
    with (
        python_errors(),
        stored_objects(model, **others) as objects,
        _finished_run(settings, notices, objects) as summary,
    ):
        if model is not None and not settings.lora_r and (settings.output_dir / "summary.json").exists():
            load_trained_weights(model, settings.output_dir)
    return summary

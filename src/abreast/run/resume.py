"""Finds what an earlier run left, and decides whether this run resumes it, replaces it or is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from abreast.checkpoints import open_store
from abreast.checkpoints.finding import TRAIN, Checkpoint, newest_checkpoint, newest_of_nodes
from abreast.checkpoints.manifest import MANIFEST, DamagedCheckpointError
from abreast.checkpoints.migrations import Inputs, Restated, restate, upgrade_advice
from abreast.checkpoints.store import STEP_NAME, CheckpointStore, SingleCheckpoint
from abreast.errors import JobError, UsageError
from abreast.fingerprint.comparison import Comparison, compare
from abreast.launcher import Nodes
from abreast.options import Settings
from abreast.redaction import matches_redacted
from abreast.run.identity import MODEL_COMMIT, compare_runs
from abreast.run.objects import UserObjects
from abreast.tasks.embedding import Embedding
from abreast.tasks.user_task import is_built_in
from abreast.training.job import Job
from abreast.training.run_folder import RunFolder


@contextmanager
def refusing_without_s3() -> Iterator[None]:
    """Make it a refusal that S3 is out of reach, since nothing has started yet."""
    try:
        yield
    except JobError as error:
        if type(error) is JobError:
            raise UsageError(str(error)) from error
        raise


def newest_on_any_node(store: CheckpointStore, nodes: Nodes) -> Checkpoint | None:
    """Return the newest sound checkpoint of `train` in the store."""
    return newest_of_nodes(store, newest_checkpoint(store, TRAIN), nodes.gather)


def named_checkpoint(uri: str, own: CheckpointStore, nodes: Nodes) -> Checkpoint:
    """Find the checkpoint at `uri`: a checkpoint, a run or a `checkpoints` folder. `own` is our store."""

    def store_at(place: str) -> CheckpointStore:
        store = open_store(place, own.root / ".resumed")
        return own if store.where(0) == own.where(0) else store

    parent, _, name = uri.rstrip("/").rpartition("/")
    numbered, path = STEP_NAME.fullmatch(name), Path(uri).expanduser()
    if numbered or (path / MANIFEST).exists():
        store = store_at(parent or ".") if numbered else SingleCheckpoint(path)
        if not numbered and path.resolve().parent == own.root:  # a link, such as "latest"
            numbered = STEP_NAME.fullmatch(path.resolve().name)
            store = own if numbered else store
        try:
            found = Checkpoint.read(store, int(numbered[1]) if numbered else 0, TRAIN).verified()
            resumption = newest_of_nodes(store, found, nodes.gather)
        except DamagedCheckpointError as damage:
            raise UsageError(f"resume_from_checkpoint: cannot resume from {uri}, as {damage}.") from damage
    else:
        inner = RunFolder(path).checkpoints
        resumption = newest_on_any_node(store_at(str(inner) if inner.is_dir() else uri), nodes)
    if resumption is None:
        is_trainers = (path / "trainer_state.json").exists()
        hint = " It is the Trainer's; to go on from its weights, give it as --model." if is_trainers else ""
        raise UsageError(f"resume_from_checkpoint: {uri} holds no sound checkpoint of abreast's.{hint}")
    return resumption


@dataclass(frozen=True)
class PreviousRun:
    settings: Settings
    record: dict[str, Any] | None
    """The record of the run in node 0's output folder."""
    summary: dict[str, Any] | None
    own: Checkpoint | None
    named: Checkpoint | None
    """The checkpoint in `resume_from_checkpoint`, unless this run began there and has come further."""

    @classmethod
    def find(
        cls, settings: Settings, folder: RunFolder, store: CheckpointStore, nodes: Nodes
    ) -> "PreviousRun":
        record, summary = nodes.gather(folder.read_outcome())[0]
        path, starts_over = settings.resume_from_checkpoint, summary and settings.overwrite_output_dir
        with refusing_without_s3():
            own = newest_on_any_node(store, nodes)
            came_further = own and matches_redacted(own.state["run"].get("origin"), path) and not starts_over
            named = named_checkpoint(path, store, nodes) if path and not came_further else None
        return cls(settings, record, summary, own, named)

    @property
    def start(self) -> Checkpoint | None:
        return self.named or self.own

    @property
    def stored(self) -> dict[str, Any] | None:
        if self.summary and not self.named:
            return self.record
        return self.start.state["run"] if self.start else None

    @property
    def continued(self) -> dict[str, Any] | None:
        """The record of the run that this one is to go on with, if it proves to be the same."""
        starts_over = self.summary and self.settings.overwrite_output_dir and not self.named
        return None if starts_over else self.stored

    def batch_size(self) -> int | None:
        """Return the stored global batch size if it was given per device, to keep it on any device count."""
        stored, per_device = self.stored, self.settings.batch_size_per_device
        if stored and per_device and stored["batch_size_per_device"] == per_device:
            return int(stored["identity"]["batch_size"])
        return None

    def compare(self, current: dict[str, Any], job: Job, objects: UserObjects) -> Comparison:
        assert self.stored is not None
        stored = _restated(self.stored, current, job, objects)
        comparison = compare_runs(stored.record, current)
        comparison.differences |= stored.differences
        comparison.doubts += stored.doubts
        return comparison

    def decide(
        self, current: dict[str, Any], job: Job, objects: UserObjects
    ) -> Literal["begin", "resume", "done"]:
        settings, stored, start = self.settings, self.stored, self.start
        if stored is None or (self.continued is None and not settings.resume_from_checkpoint):
            return "begin"
        comparison = self.compare(current, job, objects)
        place = start.where if start else settings.output_dir
        anew = "Choose another output_dir, or add --overwrite_output_dir to discard that run."
        if comparison.differences:
            advice, may_discard = (
                upgrade_advice(stored, comparison.differences),
                not settings.resume_from_checkpoint,
            )
            if may_discard and settings.overwrite_output_dir and not advice:
                return "begin"
            fix = "Restore these to resume it." + (f" {anew}" if may_discard else "")
            if commit := comparison.differences.get(MODEL_COMMIT):
                fix += f" The model as it was is --model_revision {commit[0]}."
            raise UsageError(
                f"This is not the run that {place} belongs to:{comparison.listed()}\n{advice or fix}"
            )
        if self.summary and comparison.doubts and stored["steps"] == current["steps"] and not self.named:
            raise UsageError(
                f"{settings.output_dir} holds a finished run that may or may not be this one, since these "
                f"cannot be compared in full: {', '.join(comparison.doubts)}. {anew}"
            )
        if not comparison.doubts and self._has_outputs_of(current, job, objects):
            return "done"
        if start is None:
            raise UsageError(f"{place} holds a finished run, with no checkpoint to go on from. {anew}")
        if self.named and not settings.overwrite_output_dir:
            is_same = self.own and self.own.manifest.is_copy_of(start.manifest)
            if (self.own or self.summary) and not is_same:
                raise UsageError(
                    f"Resuming from {place} would replace other work in {settings.output_dir}. {anew}"
                )
        comparison.warn_of_doubts()
        return "resume"

    def _has_outputs_of(self, current: dict[str, Any], job: Job, objects: UserObjects) -> bool:
        if not (self.summary and self.record):
            return False
        record = _restated(self.record, current, job, objects).record
        keys = ("steps", "origin") if self.named else ("steps",)
        return (
            all(matches_redacted(record.get(key), current[key]) for key in keys)
            and record["outputs"].keys() == current["outputs"].keys()
            and compare(record["outputs"], current["outputs"])
            == compare_runs(record, current)
            == Comparison()
        )


def _restated(stored: dict[str, Any], current: dict[str, Any], job: Job, objects: UserObjects) -> Restated:
    inputs = Inputs(
        job.settings.model,
        job.settings.config_name,
        objects.model.file if objects.model else None,
        None if is_built_in(job.task) else type(job.task),
        objects.compute_loss,
        objects.compute_metrics,
        job.task.embedder.width if isinstance(job.task, Embedding) else None,
    )
    return restate(stored, current, inputs)

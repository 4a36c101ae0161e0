"""Prepares a run's job, and decides whether it begins, goes on with a stored run or is finished already."""

import uuid
from dataclasses import dataclass, replace
from typing import Any

from abreast.checkpoints.migrations import PARAMETERS_VERSION, upgrade_advice
from abreast.checkpoints.store import CheckpointStore
from abreast.cluster.precision import warn_without_tf32
from abreast.errors import UsageError
from abreast.launcher import Nodes
from abreast.launcher.workers.standby import standby_bytes
from abreast.models.added_tokens import AddedTokens
from abreast.models.source import load_config
from abreast.notices import diverted
from abreast.options import Settings
from abreast.planner.hardware import Hardware, find_hardware
from abreast.run.agreement import common_hardware, require_same_job
from abreast.run.identity import left_to_defaults, run_record
from abreast.run.kept_values import kept_defaults, kept_revision, with_values
from abreast.run.objects import UserObjects
from abreast.run.prepare import prepare_job, quiet_libraries
from abreast.run.resume import PreviousRun
from abreast.run.streaming import without_streaming
from abreast.training.job import Attempt, Job

_Prepared = tuple[Job, dict[str, Any]]


def first_attempt(
    settings: Settings, objects: UserObjects, previous: PreviousRun, store: CheckpointStore, nodes: Nodes
) -> tuple[Attempt, bool]:
    """Return the first attempt at the run, and whether the run is already finished."""
    hardware = common_hardware(find_hardware(settings, held_bytes=standby_bytes()), nodes)
    new_id = nodes.gather(uuid.uuid4().hex)[0]  # by which the trackers know the run
    preparer = _Preparer(settings, objects, hardware)
    job, record = preparer.anew() if previous.continued is None else preparer.as_begun(previous)
    require_same_job(job, record, nodes)
    with diverted(job.notices.append):
        decision, stored = previous.decide(record, job, objects), previous.stored
    if decision == "begin" and previous.continued is not None:
        job, record = preparer.anew()
    record["id"] = new_id
    if decision == "begin":
        return Attempt(job, job.plan.layout, record, store, None), False
    assert stored is not None
    if stored["parameters_version"] != PARAMETERS_VERSION:
        job, record["parameters_version"] = with_plain_parameters(job), stored["parameters_version"]
    if stored["streamed"] is None:  # so that its later checkpoints say the same
        record["streamed"] = None
    if stored["precision"] != record["precision"]:
        job.notices.append(f"The run began in {stored['precision']}, and goes on in {record['precision']}.")
    if previous.start and previous.start.store == store:  # from another run's checkpoint, this is a new run
        record["id"] = stored.get("id", new_id)
    return Attempt(job, job.plan.layout, record, store, previous.start), decision == "done"


def with_plain_parameters(job: Job) -> Job:
    """Return the job with the task's own model class, and with no trained rows for added tokens."""
    now = job.model_spec
    plain = replace(now, auto_class=job.task.auto_class, added_tokens=AddedTokens())
    if now.added_tokens.new or now.auto_class != plain.auto_class:
        lack = (
            "with frozen embeddings for added tokens" if now.added_tokens.new else "without the vision tower"
        )
        job.notices.append(f"This run began {lack}, and it goes on so. A run in a new output_dir does not.")
    return replace(job, model_spec=plain)


@dataclass(frozen=True)
class _Preparer:
    given: Settings
    objects: UserObjects
    hardware: Hardware

    def anew(self) -> _Prepared:
        return self._prepare(self.given, self.objects, None)

    def as_begun(self, previous: PreviousRun) -> _Prepared:
        """Prepare the job as the stored run had it. If that cannot be, return the nearest to it."""
        stored, settings, objects = previous.continued, self.given, self.objects
        assert stored is not None
        if settings.streaming and stored["streamed"] is None:
            settings = without_streaming(settings, "the run began so; a new output_dir streams")
        with quiet_libraries():
            choices = kept_defaults(
                stored,
                settings,
                lambda: (
                    objects.model.config if objects.model else load_config(settings),
                    objects.find_tokenizer(settings),
                ),
            )
        # A finished run is not the result of a later commit, so the user has to say which is meant.
        if not previous.summary:
            choices = [values | kept_revision(stored, settings) for values in choices]
        variants = [objects]
        if (model := objects.model) and model.untrained != model.fingerprint:  # it may be this run's result
            variants.append(replace(objects, model=replace(model, fingerprint=model.untrained)))
        outcomes: list[_Prepared | UsageError] = []
        for values, variant in ((values, variant) for values in choices for variant in reversed(variants)):
            try:
                job, record = self._prepare(with_values(settings, values), variant, previous.batch_size())
            except UsageError as refusal:
                outcomes.append(refusal)
                continue
            if not previous.compare(record, job, objects).differences:
                job.notices.extend(_notices(values, job))
                return job, record
            outcomes.append((job, record))
        first = outcomes[0]
        if not isinstance(first, UsageError):
            return first
        if (advice := upgrade_advice(stored)) and not isinstance(outcomes[-1], UsageError):
            raise UsageError(f"The run cannot go on as it began. {first}\n{advice}") from first
        raise first

    def _prepare(self, settings: Settings, objects: UserObjects, batch_size: int | None) -> _Prepared:
        job = prepare_job(settings, self.hardware, batch_size=batch_size, objects=objects)
        with diverted(job.notices.append):
            warn_without_tf32(settings.tf32, self.hardware.kind)
        record = run_record(job, settings, left_to_defaults(self.given))
        return job, record | {"origin": settings.resume_from_checkpoint}


def _notices(values: dict[str, Any], job: Job) -> list[str]:
    matters = {
        "learning_rate": job.task.learning_rates is not None,
        "mask_own_positives": job.task.name == "embedding",
        "keep_rows_without_targets": any("left with no target" in notice for notice in job.notices),
    }
    shown = [f"{name} {value}" for name, value in values.items() if matters.get(name, True)]
    return [f"As when the run began: {', '.join(shown)}."] if shown else []

"""Starts the workers, and starts them again after a failure that need not recur."""

from dataclasses import replace
from typing import Any

from abreast.cluster.signals import SECONDS_TO_SAVE
from abreast.launcher import Launch, Nodes, TransientError, run_workers
from abreast.notices import logger
from abreast.options import Settings
from abreast.parallel.layout import Layout, OutOfMemoryError
from abreast.redaction import map_strings, redact
from abreast.run.reporters import Reporters
from abreast.run.resume import newest_on_any_node
from abreast.run.room import count_ranks
from abreast.training.job import Attempt
from abreast.training.run_folder import RunFolder
from abreast.training.worker import train_on_this_rank


def supervise(attempt: Attempt, settings: Settings, nodes: Nodes, reporters: Reporters) -> dict[str, Any]:
    """Run the workers to the end, with restarts where they may help, and return the summary."""
    terminal, restarts, hardware = reporters.terminal, 0, attempt.job.plan.hardware
    secrets = {"HF_TOKEN": settings.token.get_secret_value()} if settings.token else {}
    logs, workers = RunFolder(settings.output_dir).logs, settings.devices or hardware.devices_per_node
    launch = Launch(
        workers, hardware.kind.is_gpu, logs, secrets, SECONDS_TO_SAVE, nodes, settings.given_ddp_timeout
    )
    stage = nodes.gather(reporters.model_stage and str(reporters.model_stage))[0]
    attempt = replace(attempt, model_stage=stage)
    too_large: list[int] = []

    def on_event(event: dict[str, Any]) -> None:
        if event["kind"] == "out of memory":
            too_large.append(event["tokens"])
        reporters.on_event(event)

    while True:
        if start := attempt.start:
            terminal.line("resuming", f"from step {start.step:,} ({start.where})")
        try:
            with terminal.progress_bar(attempt.job.schedule.steps):
                summary, *_ = run_workers(
                    launch, train_on_this_rank, attempt, on_event=on_event, hang_timeout=settings.hang_timeout
                )
            assert summary is not None
            for of_node in nodes.gather(terminal.warnings.texts):
                terminal.warnings.add(*of_node)
            return summary
        except OutOfMemoryError:
            tokens = min((count for counts in nodes.gather(too_large) for count in counts), default=0)
            too_large.clear()
            if (layout := _smaller_layout(attempt.layout, tokens, settings)) is None:
                raise
            budget = f"{layout.micro_batch_tokens:,} tokens a micro-batch"
            recomputing = " and activation checkpointing" if layout.activation_checkpointing else ""
            logger.warning(f"Out of memory. Restarting with {budget}{recomputing}.")
            attempt = replace(attempt, layout=layout)
        except TransientError as error:
            if (restarts := restarts + 1) > settings.max_restarts:
                raise
            logger.warning(f"{str(error).splitlines()[-1]} Restart {restarts} of {settings.max_restarts}.")
        newest = newest_on_any_node(attempt.store, nodes)
        foreign = start if start and start.store != attempt.store else None
        attempt = replace(attempt, start=newest or foreign)
        clean_up_folders(attempt, nodes)
        reporters.rewind(attempt.start.step if attempt.start else 0)


def clean_up_folders(attempt: Attempt, nodes: Nodes, folder: RunFolder | None = None) -> None:
    """Delete stale checkpoints and outputs. The nodes take turns, since they may share a disk."""
    start, settings = attempt.start, attempt.job.settings
    own = start if start and start.store == attempt.store else None
    for node in range(nodes.count):
        if node == nodes.rank:
            attempt.store.clean_up(after_step=own.step if own else -1)
            if folder is not None:
                public = map_strings(settings.model_dump(mode="json"), redact)
                folder.begin(
                    attempt.record, public, afresh=own is None, ranks=count_ranks(attempt.job, nodes)
                )
        nodes.gather(None)


def _smaller_layout(layout: Layout, tokens: int, settings: Settings) -> Layout | None:
    if lowered := layout.with_smaller_budget(tokens):
        return lowered
    may_recompute = settings.activation_checkpointing is None and not layout.activation_checkpointing
    return replace(layout, activation_checkpointing=True) if may_recompute else None

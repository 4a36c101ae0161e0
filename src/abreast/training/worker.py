"""What each worker of `abreast.train` does: build the model and its Engine, train, write the outputs."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from abreast.cluster.devices import configure_kernels, limited_memory, peak_memory_bytes, trim_heap_eagerly
from abreast.cluster.ranks import join_ranks
from abreast.engine.engine import Engine, Step
from abreast.engine.mechanics import Mechanics
from abreast.fast_paths.remaining_run import RemainingRun
from abreast.launcher import defer_stops, send_event
from abreast.models.loading import build_meta_model, build_model, loading_device
from abreast.parallel.layout import OutOfMemoryError
from abreast.parallel.randomness import epoch_order
from abreast.parallel.splitting import Splitter
from abreast.planner.memory import should_trim_heap
from abreast.planner.workload import setup_for
from abreast.tasks.base import Task
from abreast.tasks.examples import Examples
from abreast.training.checkpointing import Checkpointing
from abreast.training.cursors import StreamError
from abreast.training.early_stopping import BestModel, EarlyStopping
from abreast.training.evaluation import Evaluator, prefixed
from abreast.training.hook import Stopped
from abreast.training.job import Attempt
from abreast.training.measuring import measure, require_predictions
from abreast.training.metrics_logger import MetricsLogger
from abreast.training.optimizers import build_optimizer, build_scheduler
from abreast.training.outputs import prediction_rows, write_model, write_predictions
from abreast.training.run_folder import RunFolder
from abreast.training.steps import steps_for

Send = Callable[[dict[str, Any]], None]


def train_on_this_rank(attempt: Attempt, send: Send = send_event) -> dict[str, Any] | None:
    """Return the summary, or None if a signal stopped the run. `send` passes an event to the launcher."""
    try:
        with limited_memory(join_ranks().device, attempt.job.settings.memory_limit):
            return Loop(attempt, send).run()
    except Stopped:
        return None
    except OutOfMemoryError as error:
        send({"kind": "out of memory", "tokens": error.tokens})
        raise


class Loop:
    def __init__(self, attempt: Attempt, send: Send) -> None:
        self.attempt, self.job, self.settings, self._send = attempt, attempt.job, attempt.job.settings, send
        self.ranks, self.folder = join_ranks(), RunFolder(self.settings.output_dir)
        self.examples = {
            split: Examples(store, self.settings.seed) for split, store in self.job.stores.items()
        }
        configure_kernels(deterministic=self.settings.full_determinism, tf32=self.settings.tf32)
        if should_trim_heap(self.settings, attempt.layout):
            trim_heap_eagerly(self.ranks.device)
        self.steps = steps_for(self)
        self.model = self._build_model()
        mechanics = self._choose_mechanics()
        self.task = self.job.task.using(mechanics.fast_paths)
        self.engine = self._build_engine(mechanics)
        self.engine.runner.statistics, self.engine.runner.step_loss = (
            len(self.task.statistics),
            self.task.step_loss,
        )
        self.engine.on_notice = self.notify
        self.is_done = False
        self.logger, self.checkpointing, self.evaluation = (
            MetricsLogger(self),
            Checkpointing(self),
            Evaluator(self),
        )
        # A checkpoint comes before its step's evaluation, which may be long.
        self.hooks = [self.logger, self.checkpointing, self.evaluation, BestModel(self), EarlyStopping(self)]

    def _build_model(self) -> Any:
        model_spec, precision = self.job.model_spec, self.job.plan.precision
        model: Any = None
        if self.attempt.layout.strategy != "fsdp" or self.ranks.rank == 0:
            device = loading_device(self.attempt.layout.strategy, self.ranks.device)
            model, notices = build_model(model_spec, precision, device)
            if not self.attempt.start:
                self.notify(*notices)
        additions = self.ranks.gather(getattr(model, "additions", None))[0] if self.settings.lora_r else None
        if model is None:  # rank 0 will send it its shards
            model = build_meta_model(model_spec, precision, additions)
        if model.can_generate():  # a model on the meta device has not read the checkpoint's
            model.generation_config.update(**self.ranks.gather(model.generation_config.to_dict())[0])
        return model

    def _choose_mechanics(self) -> Mechanics:
        setup = setup_for(
            self.model, self.job.task, self.ranks.kind, self.job.plan.precision, self.attempt.layout
        )
        mechanics = Mechanics.verified(replace(setup, remaining=self._remaining_run()), self.ranks)
        self.notify(*mechanics.fast_paths.notices)
        self.report("fast paths", paths=mechanics.fast_paths.as_json())
        return mechanics

    def _remaining_run(self) -> RemainingRun:
        schedule, start = self.job.schedule, self.attempt.start
        fixed_cost = self.ranks.kind.micro_batch_cost(sum(each.numel() for each in self.model.parameters()))
        return RemainingRun(
            self.examples["train"],
            schedule.batch_size,
            schedule.steps - (start.step if start else 0),
            self.job.plan.mean_tokens,
            Splitter(self.ranks.size, self.attempt.layout.micro_batch_tokens, fixed_cost),
        )

    def _build_engine(self, mechanics: Mechanics) -> Engine:
        settings, schedule = self.settings, self.job.schedule
        warmup_steps = schedule.in_steps(settings.warmup_steps)
        return Engine(
            self.model,
            optimizer=functools.partial(build_optimizer, settings, self.model),
            scheduler=functools.partial(build_scheduler, settings, schedule.steps, warmup_steps),
            loss=self.task.training_loss,
            collate=self.task.collate,
            length=self.task.size,
            batch_size=schedule.batch_size,
            shuffle=settings.shuffle,
            max_grad_norm=settings.max_grad_norm,
            seed=settings.seed,
            mechanics=mechanics,
        )

    @property
    def step(self) -> int:
        return self.engine.state.progress.steps

    def run(self) -> dict[str, Any]:
        self.annotate_examples()
        if self.job.compute_metrics:  # now, rather than at an evaluation that may be hours away
            require_predictions(
                self.task, self.engine, self.examples.get("validation") or self.examples["test"]
            )
        if start := self.attempt.start:
            self.checkpointing.resume(start)
        for hook in self.hooks:
            hook.before_training()
        defer_stops()
        with closing(self.steps):
            self._train(iter(self.steps))
        for hook in self.hooks:
            hook.after_training()
        return self._write_outputs()

    def _train(self, steps: Iterator[Step]) -> None:
        while self.step < self.job.schedule.steps and not self.is_done:
            try:
                step = next(steps)
            except StreamError as error:
                if not self.step:
                    raise
                self.checkpointing.save_for_repair()
                saved = f"Step {self.step:,} is saved. Once that is put right, the same command resumes."
                raise StreamError(f"{error}\n{saved}") from None
            result = self.engine.train_step(step)
            for hook in self.hooks:
                hook.after_step(result)

    def annotate_examples(self) -> None:
        """Let the task run the model as it was built, as dpo does for its reference."""
        if type(self.task).precompute_reference_outputs is Task.precompute_reference_outputs:
            return
        self.report("phase", text="running the untrained model")
        schedule, run = self.job.schedule, [self.attempt.record.get("identity"), self.job.plan.precision]
        for split, examples in self.examples.items():
            needed = np.arange(len(examples))
            if split == "train" and not self.settings.train_weights:  # under one epoch, only some are needed
                needed = (
                    epoch_order(len(examples), self.settings.seed, 0) if self.settings.shuffle else needed
                )
                needed = needed[: schedule.steps * schedule.batch_size]
            key = hashlib.sha256(json.dumps([*run, examples.store.fingerprint], sort_keys=True).encode())
            file = self.folder.annotations / f"{split}-{key.hexdigest()[:16]}.npy"
            if self.ranks.rank == 0:
                self.folder.claim_annotations(file.name)
            self.examples[split] = self.task.precompute_reference_outputs(
                self.engine, examples, needed.tolist(), file
            )

    def _write_outputs(self) -> dict[str, Any]:
        self.report("phase", text="saving")
        self.notify(*write_model(self.engine, self.model, self.job, self.folder.path))
        test_metrics = self._predict() if "test" in self.examples else {}
        schedule, plan = self.job.schedule, self.job.plan
        summary = {
            "steps": self.step,
            **self.steps.summary(),
            "batch_size": schedule.batch_size,
            "devices": self.ranks.size,
            "precision": plan.precision,
            **asdict(self.engine.runner.layout),
            "fast_paths": self.engine.fast_paths,
            "train_tokens": self.logger.totals.tokens,
            "train_seconds": self.logger.totals.seconds,
            "predicted_memory_bytes": plan.memory.total,
            "peak_memory_bytes": max(rank["peak_memory_bytes"] for rank in self.measure_ranks()),
            "resumed_from_step": self.attempt.start and self.attempt.start.step,
            **self.evaluation.summary,
            **prefixed("test", test_metrics),
        }
        if self.ranks.rank == 0:
            self.folder.finish(summary)
        return summary

    def _predict(self) -> dict[str, float]:
        self.report("phase", text="predicting")
        compute_metrics = self.job.compute_metrics
        evaluation = measure(self.task, self.engine, self.examples["test"], compute_metrics, predict=True)
        if evaluation.predictions is None:
            self.notify(
                "Plain text, or a task without predict, has nothing to predict: the test data is only scored."
            )
        elif self.ranks.rank == 0:
            write_predictions(self.folder.predictions, prediction_rows(evaluation, self.examples["test"]))
        return evaluation.metrics

    def measure_ranks(self) -> list[dict[str, Any]]:
        peak = {"peak_memory_bytes": peak_memory_bytes(self.ranks.device)}
        ranks = self.ranks.gather(self.engine.runner.seconds() | peak)
        self.report("ranks", ranks=ranks)
        return ranks

    def notify(self, *notices: str) -> None:
        for text in notices:
            self.report("notice", text=text)

    def report(self, kind: str, **details: Any) -> None:
        """Send an event to this node's launcher, which shows it and passes it to the trackers."""
        if self.ranks.local_rank == 0:
            self._send({"kind": kind, **details})

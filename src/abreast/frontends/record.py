"""Tells the user how a Trainer's run is laid out, and writes its `metrics.jsonl`, summary and report."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.checkpoints.history import to_json
from abreast.cluster.devices import peak_memory_bytes
from abreast.engine.engine import Engine
from abreast.launcher.rendezvous.join import describe_devices
from abreast.parallel.update import StepResult
from abreast.reporting import write_report
from abreast.reporting.warning_log import WarningLog
from abreast.scripts.supervise import tell
from abreast.frontends.batching import Batching
from abreast.training.run_folder import RunFolder

if TYPE_CHECKING:
    from abreast.frontends.trainer import Trainer


class RunRecord:
    def __init__(
        self,
        trainer: "Trainer",
        engine: Engine,
        batching: Batching,
        batch_size: int,
        resumed_from: int | None,
    ) -> None:
        self._trainer, self._engine, self._batching, self._ranks = (
            trainer,
            engine,
            batching,
            engine.runner.ranks,
        )
        self.batch_size, self._resumed_from = batch_size, resumed_from
        self._folder = RunFolder(Path(trainer.args.output_dir))
        self._tokens, self._seconds, self._clock = 0, 0.0, time.perf_counter()
        self._first_layout = engine.runner.layout
        self._by_rank: list[dict[str, Any]] = []
        self._taken: list[str] = []
        self._warnings = WarningLog()
        engine.on_notice = self.warn

    def tell(self, text: str) -> None:
        if self._ranks.rank == 0:
            tell(text)

    def warn(self, text: str) -> None:
        self._warnings.add(text)
        self.tell(text)

    def announce(self, notices: list[str]) -> None:
        mechanics, state = self._engine.runner.mechanics, self._trainer.state
        used = [name for name, outcome in self._engine.fast_paths.items() if outcome is True]
        if self._ranks.rank == 0:
            secrets = [self._trainer.args.hub_token]
            self._warnings.keep_in(self._folder.path, secrets, is_resumed=self._resumed_from is not None)
        for notice in notices:
            self.warn(notice)
        for line in [
            f"{state.max_steps:,} steps of {self.batch_size:,} examples on {self._hardware}, under "
            f"{mechanics.layout.strategy} in {mechanics.precision}, {self._batching.description}.",
            f"Fast paths: {', '.join(used) or 'none'}.",
            *[f"Resuming from step {state.global_step:,}."] * bool(state.global_step),
        ]:
            self.tell(line)
        if self._ranks.rank == 0:
            self._taken = self._folder.begin_without_record()
            for name in self._taken:
                self.warn(
                    f"{self._folder.path / name} is yours, so it is kept and there is no new report.html."
                )
            logged = [figures for figures in state.log_history if "train_runtime" not in figures]
            self._folder.restart_metrics(json.loads(json.dumps(logged, default=to_json)))
        self._clock = time.perf_counter()

    @property
    def _hardware(self) -> str:
        return describe_devices(self._ranks.size, self._ranks.kind.is_gpu)

    def add(self, result: StepResult) -> None:
        self._tokens += result.tokens * self._batching.counts_tokens

    def log(self, figures: dict[str, Any]) -> None:
        if self._ranks.rank == 0 and "train_runtime" not in figures:
            self._folder.append_metrics(json.loads(json.dumps(figures, default=to_json)))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time spent inside, such as an evaluation's, out of the training time."""
        self._engine.state.require_finite()  # which waits for the last step
        self._seconds += time.perf_counter() - self._clock
        yield
        self._clock = time.perf_counter()

    def finish(self) -> None:
        with self.paused():
            peak = {"peak_memory_bytes": peak_memory_bytes(self._ranks.device)}
            self._by_rank = self._ranks.gather(self._engine.runner.seconds() | peak)
        state, runner = self._trainer.state, self._engine.runner
        summary = {
            "steps": state.global_step,
            "epochs": state.epoch,
            "batch_size": self.batch_size,
            "devices": self._ranks.size,
            "precision": runner.mechanics.precision,
            **asdict(runner.layout),
            "batching": self._batching.description,
            "fast_paths": self._engine.fast_paths,
            "train_tokens": self._tokens,
            "train_seconds": self._seconds,
            "peak_memory_bytes": max(rank["peak_memory_bytes"] for rank in self._by_rank),
            "resumed_from_step": self._resumed_from,
            "warnings": self._warnings.texts,
        }
        if self._ranks.rank == 0:
            self._folder.finish(summary)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Write `report.html` at the end, however the run ends."""
        outcome, error = "finished", None
        try:
            yield
        except BaseException as failure:
            outcome, error = ("failed" if isinstance(failure, Exception) else "stopped"), str(failure)
            raise
        finally:
            self._trainer.record = None
            if self._ranks.rank == 0 and not self._taken:
                write_report(self._folder.path, self._plan(), outcome, error, ranks=self._by_rank)

    def _plan(self) -> dict[str, Any]:
        state = self._trainer.state
        return {
            "hardware": self._hardware,
            "batch_size": self.batch_size,
            "steps": state.max_steps,
            "epochs": state.num_train_epochs,
            "precision": self._engine.runner.mechanics.precision,
            **asdict(self._first_layout),
            "reasons": {"micro_batch_tokens": self._batching.description},
            "fast_paths": self._engine.fast_paths,
            "warnings": self._warnings.texts,
        }

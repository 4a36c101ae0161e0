"""`Trainer.train` on one rank: the Engine's steps, with the Trainer's callbacks between them."""

import math
import signal
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from transformers.trainer_callback import TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput, speed_metrics

from abreast.checkpoints.store import CheckpointStore
from abreast.cluster.devices import configure_kernels, limited_memory
from abreast.cluster.heartbeat import note_progress
from abreast.cluster.ranks import join_ranks
from abreast.cluster.signals import deferred_stops, stop_signal
from abreast.engine.engine import Step
from abreast.errors import UsageError
from abreast.models.float16 import widened
from abreast.parallel.update import StepResult
from abreast.frontends.batching import choose_batching
from abreast.frontends.checkpoints import TrainerCheckpoints, find_start
from abreast.frontends.destinations import locked_on_every_node
from abreast.frontends.engine_setup import build_engine, choose_mechanics, follows_metric
from abreast.frontends.feed import Feed
from abreast.frontends.reading import BatchReader, host_generators_kept, seed_host_generators
from abreast.frontends.record import RunRecord
from abreast.frontends.settings import settings_of

if TYPE_CHECKING:
    from abreast.frontends.trainer import Trainer

_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class TrainerLoop:
    def __init__(self, trainer: "Trainer", ignore_keys: list[str] | None) -> None:
        self.trainer, self.args, self.ranks = trainer, trainer.args, join_ranks()
        self._ignore_keys = ignore_keys
        self._unlogged: list[StepResult] = []
        self._losses: list[float] = []
        self._examples = 0

    def run(self, resume_from: Any) -> TrainOutput:
        with ExitStack() as stack:
            store = stack.enter_context(locked_on_every_node(self.args, self.trainer.lock_owner))
            settings = settings_of(self.args)[0]
            stack.enter_context(widened(self.trainer.model, is_mixed=settings.precision != "fp32"))
            stack.enter_context(limited_memory(self.ranks.device, settings.memory_limit))
            stack.callback(self._close_engine)
            self._prepare(resume_from, store)
            stack.enter_context(self.record.reporting())
            stack.callback(self.feed.close)
            stack.callback(self.checkpoints.close)
            stack.enter_context(host_generators_kept())
            started = time.time()
            with deferred_stops():
                self._train()
            return self._finish(started)

    def _close_engine(self) -> None:
        """Leave a plain model without gradients, for generation or another Trainer. Shards have to stay."""
        if (engine := self.trainer.engine) is not None and not engine.runner.strategy.lockstep:
            engine.close()

    def _prepare(self, resume_from: Any, store: CheckpointStore) -> None:
        trainer, args, ranks = self.trainer, self.args, self.ranks
        settings, notices = settings_of(args)
        configure_kernels(deterministic=settings.full_determinism, tf32=args.tf32)
        start = find_start(trainer, resume_from, store, ranks, notices)
        batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks.size
        if start and start.batch_size != batch_size:
            batch_size = start.batch_size
            notices.append(f"The batch stays {batch_size} examples a step, as in the run that is resumed.")
        dataset = trainer.usable(trainer.train_dataset)
        if len(set(ranks.gather(len(dataset)))) > 1:
            raise UsageError("The ranks were given training data of different lengths. Give each all of it.")
        seed = args.seed if args.data_seed is None else args.data_seed
        batching = choose_batching(
            trainer, BatchReader(dataset, trainer.data_collator, seed), settings, ranks
        )
        self._epoch_size = Feed(batching, len(dataset), batch_size, args).epoch_size
        self._reset_state(batch_size)
        trainer.create_own_optimizer()
        steps = trainer.state.max_steps - (start.step if start else 0)
        mechanics, remarks = choose_mechanics(trainer, batching, settings, ranks, batch_size, steps)
        batching = batching.following(mechanics.fast_paths)
        self.feed = Feed(batching, len(dataset), batch_size, args)
        self.engine = trainer.engine = build_engine(
            trainer, batching, self.feed.collate, mechanics, settings, batch_size
        )
        self.checkpoints = TrainerCheckpoints(trainer, self.engine, store)
        if start and start.state["engine"]["progress"]["epoch_size"] != self._epoch_size:
            raise UsageError(
                f"{start.store.where(start.step)} is of a run on other data. Resume with the same."
            )
        self.checkpoints.begin(start, notices)
        self.engine.state.progress.epoch_size = self._epoch_size
        self.record = trainer.record = RunRecord(
            trainer, self.engine, batching, batch_size, start.step if start else None
        )
        self.record.announce(notices + remarks)

    def _reset_state(self, batch_size: int) -> None:
        trainer, args = self.trainer, self.args
        self._steps_per_epoch = math.ceil(self._epoch_size / batch_size)
        if not self._steps_per_epoch:
            raise UsageError(
                "There is no step to take: the training data is empty, or dataloader_drop_last drops it."
            )
        steps = (
            args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self._steps_per_epoch)
        )
        trainer.state = TrainerState(
            max_steps=steps,
            num_train_epochs=math.ceil(steps / self._steps_per_epoch),
            train_batch_size=args.per_device_train_batch_size,
            is_local_process_zero=self.ranks.local_rank == 0,
            is_world_process_zero=self.ranks.rank == 0,
        )
        trainer.state.compute_steps(args, steps)
        trainer.control = TrainerControl()

    def _train(self) -> None:
        trainer, state, progress = self.trainer, self.trainer.state, self.engine.state.progress
        handler = trainer.callback_handler
        handler.model, handler.optimizer, handler.lr_scheduler = (
            trainer.model,
            trainer.optimizer,
            trainer.lr_scheduler,
        )
        handler.train_dataloader = trainer.get_train_dataloader()
        self._call("on_train_begin")
        if self.args.eval_on_start and not state.global_step:
            trainer.evaluate(ignore_keys=self._ignore_keys)
        for epoch in range(progress.finished_epochs, state.num_train_epochs):
            if state.global_step >= state.max_steps:
                break
            self._call("on_epoch_begin")
            for step in self.feed.steps(
                self.engine.runner, epoch, progress.examples * (epoch == progress.epoch)
            ):
                self._step(step)
                if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
                    break
            self._call("on_epoch_end")
            self._act()
            if trainer.control.should_training_stop:
                break

    def _step(self, step: Step) -> None:
        state = self.trainer.state
        self._call("on_step_begin")
        # For models that draw from NumPy, as SpecAugment does.
        seed_host_generators(self.args.seed, state.global_step, self.ranks.rank, 0)
        result = self.engine.train_step(step)
        self._unlogged.append(result)
        self._examples += sum(len(unit.value) for unit in step.examples)
        self.record.add(result)
        self._call("on_optimizer_step")
        batch_size = self.record.batch_size
        state.global_step = result.step
        state.epoch = step.epoch + math.ceil(step.end / batch_size) / self._steps_per_epoch
        self._call("on_step_end")
        self._act()

    def _call(self, event: str) -> None:
        trainer = self.trainer
        trainer.control = getattr(trainer.callback_handler, event)(self.args, trainer.state, trainer.control)

    def _agree(self) -> bool:
        """A callback may have set a flag on one rank only. Returns whether a signal has come."""
        control = self.trainer.control
        flags = [bool(getattr(control, name)) for name in _FLAGS]
        *flags, is_signalled = self.ranks.any_rank([*flags, stop_signal() is not None])
        vars(control).update(zip(_FLAGS, flags, strict=True))
        return is_signalled

    def _act(self) -> None:
        """Log, evaluate and save, as the callbacks ask."""
        trainer, is_signalled = self.trainer, self._agree()
        if trainer.control.should_log and self._unlogged:
            last, losses = self._unlogged[-1], self._take_losses()
            figures = {"grad_norm": last.grad_norm, "learning_rate": last.learning_rate}
            trainer.log({"loss": sum(losses) / len(losses), **figures})
        if trainer.control.should_evaluate:
            with self.record.paused():
                is_best = self._note_evaluation(trainer.evaluate(ignore_keys=self._ignore_keys))
            if self.args.save_strategy == "best":
                trainer.control.should_save = is_best
            trainer.control.should_save |= is_best and self.args.load_best_model_at_end
            self._agree()
        if trainer.control.should_save or is_signalled:
            with self.record.paused():
                trainer.finish_upload()
                self.checkpoints.save(routine=trainer.control.should_save)
                trainer.upload_checkpoint(self.checkpoints.model_folder(trainer.state.global_step))
            note_progress(step=False)
            self._call("on_save")
        if is_signalled:
            self.record.tell(f"Stopped after step {trainer.state.global_step:,}, which is saved.")
            number = next(filter(None, self.ranks.gather(stop_signal())))
            raise (
                KeyboardInterrupt
                if number == signal.SIGINT and self.ranks.size == 1
                else SystemExit(128 + number)
            )

    def _take_losses(self) -> list[float]:
        losses, self._unlogged = [result.loss for result in self._unlogged], []
        self._losses += losses
        return losses

    def _note_evaluation(self, metrics: dict[str, float]) -> bool:
        """Return whether this evaluation is the best so far."""
        args, state = self.args, self.trainer.state
        if args.metric_for_best_model is None:
            return False
        name = "eval_" + args.metric_for_best_model.removeprefix("eval_")
        metrics = self.ranks.gather(metrics)[0]  # a subclass may score on the first rank alone
        if name not in metrics:
            raise UsageError(
                f"metric_for_best_model: the evaluation gives no {name}. It gives {', '.join(metrics)}."
            )
        value = float(metrics[name])
        if follows_metric(self.trainer.lr_scheduler):
            self.trainer.lr_scheduler.step(value)
        best = state.best_metric
        if math.isnan(value) or not (
            best is None or (value > best if args.greater_is_better else value < best)
        ):
            return False
        state.best_metric = value
        if args.save_strategy != "no":
            state.best_global_step = state.global_step
        return True

    def _finish(self, started: float) -> TrainOutput:
        trainer, state = self.trainer, self.trainer.state
        self.engine.state.require_finite()
        self._take_losses()
        if self.args.load_best_model_at_end and (notice := self.checkpoints.load_best()):
            self.record.warn(notice)
        loss = sum(self._losses) / max(len(self._losses), 1)
        metrics = speed_metrics("train", started, num_samples=self._examples, num_steps=len(self._losses))
        metrics |= {"total_flos": state.total_flos, "train_loss": loss}
        trainer.log(metrics)
        self._call("on_train_end")
        trainer.finish_upload()
        self.record.finish()
        return TrainOutput(state.global_step, loss, metrics)

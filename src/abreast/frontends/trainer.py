"""`abreast.Trainer`: the interface of transformers' Trainer. `docs/trainer.md` says what differs."""

import inspect
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader
from transformers.integrations import get_reporting_integration_callbacks
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_callback import CallbackHandler, TrainerControl, TrainerState
from transformers.trainer_pt_utils import LabelSmoother
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput, speed_metrics
from transformers.utils import can_return_loss, find_labels

from abreast.checkpoints.locks import new_owner
from abreast.closed_output import discard_closed_output
from abreast.engine.engine import Engine
from abreast.errors import UsageError
from abreast.models.float16 import refuse_trained_float16
from abreast.models.lora import base_model_of
from abreast.models.model_object import require_trainable_module
from abreast.redaction import redact
from abreast.frontends.arguments import TrainingArguments
from abreast.frontends.destinations import locked_before_start
from abreast.frontends.engine_setup import default_optimizer, default_scheduler
from abreast.frontends.evaluation import run_batches, scored
from abreast.frontends.fingerprint import Fingerprints, fingerprinted
from abreast.frontends.loop import TrainerLoop
from abreast.frontends.model_config import take_special_tokens, using_cache
from abreast.frontends.model_device import place_model
from abreast.frontends.outputs import TrainerOutputs
from abreast.frontends.overrides import refuse_uncalled_methods, refuse_unsent_events
from abreast.frontends.placement import Placement
from abreast.frontends.reading import model_columns, without_unused_columns
from abreast.frontends.record import RunRecord
from abreast.frontends.settings import settings_of
from abreast.frontends.splittable import Counter, count_labels, count_next_tokens, predicts_next_token
from abreast.frontends.workers import on_workers, train_on_workers


class Trainer(TrainerOutputs):
    """Trains `model` on every device, whether the script was started plainly or by a launcher."""

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., Any] | None = None,
        compute_loss_func: Callable[..., torch.Tensor] | None = None,
        compute_metrics: Callable[..., dict[str, Any]] | None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[..., Any] | None = None,
        *,
        tokenizer: Any = None,
    ) -> None:
        refuse_uncalled_methods(type(self), Trainer)
        self.args = args = TrainingArguments() if args is None else args
        settings_of(args)  # so that what cannot be honoured is refused now
        if model is None and model_init is None:
            raise UsageError("Trainer needs a model, or a model_init that builds one.")
        if any(optimizers) and (model_init or optimizer_cls_and_kwargs):
            raise UsageError(
                "optimizers are bound to a model, and go with no model_init or optimizer_cls_and_kwargs."
            )
        if eval_dataset is None and args.eval_strategy != "no":
            raise UsageError(
                f"eval_strategy is {args.eval_strategy.value}, so Trainer needs an eval_dataset."
            )
        self.lock_owner = new_owner()
        args.run_name = args.run_name and redact(args.run_name)  # transformers' callbacks send it to trackers
        transformers.set_seed(args.seed)
        self.model_init, self.model = model_init, model
        if model is None:
            self.model = self.call_model_init()
        place_model(self.model, args)
        self.processing_class = tokenizer if processing_class is None else processing_class
        pads = isinstance(
            self.processing_class,
            transformers.PreTrainedTokenizerBase | transformers.SequenceFeatureExtractor,
        )
        usual = (
            transformers.DataCollatorWithPadding(self.processing_class)
            if pads
            else transformers.default_data_collator
        )
        self.data_collator = data_collator or usual
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.compute_loss_func, self.compute_metrics = compute_loss_func, compute_metrics
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        self.optimizer, self.lr_scheduler = self.given_optimizers = optimizers
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs
        kind = type(base_model_of(self.model))
        self.label_names = find_labels(kind) if args.label_names is None else args.label_names
        self.can_return_loss = can_return_loss(kind)
        self.label_smoother = (
            LabelSmoother(args.label_smoothing_factor) if args.label_smoothing_factor else None
        )
        self.engine: Engine | None = None
        self.record: RunRecord | None = None
        self.fingerprints = Fingerprints({}, {})
        self.state = TrainerState(
            is_local_process_zero=self.is_local_process_zero(),
            is_world_process_zero=self.is_world_process_zero(),
        )
        progress = transformers.PrinterCallback if args.disable_tqdm else transformers.ProgressCallback
        reporting = get_reporting_integration_callbacks(args.report_to)
        everything = [transformers.DefaultFlowCallback, *reporting, *(callbacks or ()), progress]
        self.callback_handler = CallbackHandler(everything, self.model, self.processing_class, *optimizers)
        refuse_unsent_events(self.callback_handler.callbacks)
        if args.push_to_hub:  # so that a missing right shows before any training
            self.init_hf_repo()
        self.control = self.callback_handler.on_init_end(args, self.state, TrainerControl())

    @property
    def tokenizer(self) -> Any:
        return self.processing_class

    def call_model_init(self, trial: Any = None) -> Any:
        assert self.model_init is not None
        return self.model_init(trial) if inspect.signature(self.model_init).parameters else self.model_init()

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)
        refuse_unsent_events(self.callback_handler.callbacks)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Train, and leave the trained weights in `model`."""
        if self.train_dataset is None or trial is not None:
            raise UsageError("train needs a train_dataset, and takes no trial of a hyperparameter search.")
        if self.engine is not None and self.model_init is None:
            self.engine.close()
        self.engine, (self.optimizer, self.lr_scheduler) = None, self.given_optimizers
        discard_closed_output()  # for good, since a script prints more before it saves its model
        with locked_before_start(self.args, self.lock_owner):
            if self.model_init is not None:
                transformers.set_seed(self.args.seed)
                self.model = self.callback_handler.model = self.call_model_init()
            place_model(self.model, self.args)
            require_trainable_module(self.model)
            take_special_tokens(self.model, self.processing_class)
            if self.args.fp16:  # as in transformers. Without it, `TrainerLoop` trains such weights in fp32.
                refuse_trained_float16(self.model)
            resumes = bool(resume_from_checkpoint)
            with fingerprinted(self, resumes=resumes) as self.fingerprints:
                if Placement.of(self.args).workers:
                    return train_on_workers(self, resume_from_checkpoint, ignore_keys_for_eval)
                return self.train_here(resume_from_checkpoint, ignore_keys_for_eval)

    def train_here(self, resume_from: Any, ignore_keys: list[str] | None) -> TrainOutput:
        return TrainerLoop(self, ignore_keys).run(resume_from)

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        self.create_optimizer()
        self.create_scheduler(num_training_steps=num_training_steps, optimizer=self.optimizer)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            self.optimizer = default_optimizer(
                self, (each for each in self.model.parameters() if each.requires_grad)
            )
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None:
            self.lr_scheduler = default_scheduler(self.args, optimizer or self.optimizer, num_training_steps)
        return self.lr_scheduler

    def create_own_optimizer(self) -> None:
        """Let a subclass build its optimizer. Ours waits until the model is spread over the devices."""
        if self.overrides_method("create_optimizer") or self.overrides_method(
            "create_optimizer_and_scheduler"
        ):
            self.create_optimizer_and_scheduler(num_training_steps=self.state.max_steps)

    def overrides_method(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(Trainer, name)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return the mean loss of `inputs`. `num_items_in_batch` counts the targets of these alone."""
        takes_labels = (self.label_smoother or self.compute_loss_func) and "labels" in inputs
        labels = inputs.pop("labels") if takes_labels else None
        outputs = model(**inputs)
        if self.compute_loss_func is not None:
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=num_items_in_batch)
        elif self.label_smoother is not None and labels is not None:
            loss = self.label_smoother(outputs, labels, shift_labels=self._is_causal)
        elif isinstance(outputs, Mapping) and "loss" not in outputs:
            raise UsageError(
                f"The model gave no loss for a batch of {', '.join(inputs)}. Name the column of labels as "
                f"the model does ({', '.join(self.label_names) or 'labels'}), or override compute_loss."
            )
        else:
            loss = outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]
        return (loss, outputs) if return_outputs else loss

    @property
    def has_own_loss(self) -> bool:
        return bool(self.compute_loss_func or self.label_smoother or self.overrides_method("compute_loss"))

    @property
    def _is_causal(self) -> bool:
        return type(base_model_of(self.model)).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()

    def mean_loss(self, model: Any, batch: Any, count: Any, **options: Any) -> Any:
        """Call `compute_loss`, which may be written for a Trainer older than `num_items_in_batch`."""
        accepted = inspect.signature(self.compute_loss).parameters.values()
        if any(each.name == "num_items_in_batch" or each.kind is each.VAR_KEYWORD for each in accepted):
            options["num_items_in_batch"] = None if count is None else torch.as_tensor(count)
        with using_cache(model, self.args.use_cache):
            return self.compute_loss(model, dict(batch) if isinstance(batch, Mapping) else batch, **options)

    def counter_of_own_batches(self, batch: Any) -> Counter | None:
        """Say what weighs a whole batch. The Trainer weighs all alike, unless the loss counts targets."""
        if not (isinstance(batch, Mapping) and torch.is_tensor(batch.get("labels"))):
            return None
        if predicts_next_token(self.model) and (
            self.compute_loss_func or not self.overrides_method("compute_loss")
        ):
            return count_next_tokens
        return count_labels if self.compute_loss_func else None

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        logs["epoch"] = self.state.epoch
        self.state.log_history.append({**logs, "step": self.state.global_step})
        if self.record is not None:
            self.record.log(self.state.log_history[-1])
        self.control = self.callback_handler.on_log(self.args, self.state, self.control, logs)

    def usable(self, dataset: Any) -> Any:
        """Return the data set without the columns that `remove_unused_columns` drops."""
        columns = model_columns(self.model, self.label_names) if self.args.remove_unused_columns else None
        return without_unused_columns(dataset, columns)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return a loader to look at. Training does not go through it."""
        size = self.args.per_device_train_batch_size
        return DataLoader(self.usable(self.train_dataset), size, shuffle=True, collate_fn=self.data_collator)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if dataset is None and self.eval_dataset is None:
            raise UsageError("evaluate needs an eval_dataset.")
        return self._in_order(self.eval_dataset if dataset is None else dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        return self._in_order(test_dataset)

    def _in_order(self, dataset: Any) -> DataLoader[Any]:
        return DataLoader(
            self.usable(dataset), self.args.per_device_eval_batch_size, collate_fn=self.data_collator
        )

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, dict):
            parts = (
                self.evaluate(part, ignore_keys=ignore_keys, metric_key_prefix=f"{metric_key_prefix}_{name}")
                for name, part in dataset.items()
            )
            return {name: value for metrics in parts for name, value in metrics.items()}
        loader, loss_only = self.get_eval_dataloader(dataset), True if self.compute_metrics is None else None
        metrics = self._timed_loop(loader, "Evaluation", loss_only, ignore_keys, metric_key_prefix).metrics
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        loader = self.get_test_dataloader(test_dataset)
        output = self._timed_loop(loader, "Prediction", None, ignore_keys, metric_key_prefix)
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, output.metrics)
        return PredictionOutput(output.predictions, output.label_ids, output.metrics)

    def _timed_loop(
        self, loader: Any, description: str, loss_only: bool | None, ignore_keys: Any, prefix: str
    ) -> Any:
        started = time.time()
        output: Any = self.evaluation_loop(
            loader,
            description,
            prediction_loss_only=loss_only,
            ignore_keys=ignore_keys,
            metric_key_prefix=prefix,
        )
        steps = math.ceil(len(loader) / Placement.of(self.args).world_size)
        output.metrics.update(speed_metrics(prefix, started, num_samples=output.num_samples, num_steps=steps))
        return output

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        if Placement.of(self.args).workers:
            results = on_workers(self, run_batches, dataloader, loss_only, ignore_keys)
        else:
            results = run_batches(self, dataloader, loss_only, ignore_keys)
        return scored(self, results, metric_key_prefix)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """Return a batch's loss, its outputs and its labels."""
        names = self.label_names
        has_loss = all(inputs.get(name) is not None for name in names) if names else self.can_return_loss
        labels = tuple(inputs[name] for name in names) if has_loss else None
        loss = None
        if has_loss:
            counter = self.counter_of_own_batches(inputs) if self.compute_loss_func else None
            count = counter and counter(inputs, 0)
            loss, outputs = self.mean_loss(model, inputs, count, return_outputs=True)
            loss = loss.detach().mean()
        else:
            with using_cache(model, self.args.use_cache):
                outputs = model(**inputs)
        if prediction_loss_only:
            return loss, None, None
        if isinstance(outputs, Mapping):
            usual = getattr(getattr(self.model, "config", None), "keys_to_ignore_at_inference", ())
            dropped = {"loss", "cache", "past_key_values", *(usual if ignore_keys is None else ignore_keys)}
            outputs = tuple(value for name, value in outputs.items() if name not in dropped)
        elif has_loss:
            outputs = outputs[1:]
        return loss, _only(outputs), _only(labels)


def _only(values: Any) -> Any:
    return values[0] if isinstance(values, tuple) and len(values) == 1 else values

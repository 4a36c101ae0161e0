"""`abreast.Seq2SeqTrainer`, which can evaluate by generating."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.trainer_utils import PredictionOutput

from abreast.errors import UsageError
from abreast.frontends.arguments import Seq2SeqTrainingArguments
from abreast.frontends.trainer import Trainer

_USUAL_MAX_LENGTH = 20
"""What `generate` takes where nothing else is said."""


class Seq2SeqTrainer(Trainer):
    @functools.wraps(Trainer.__init__)  # type: ignore[misc]
    def __init__(self, model: Any = None, args: Any = None, *others: Any, **options: Any) -> None:
        args = Seq2SeqTrainingArguments() if args is None else args
        if not hasattr(args, "predict_with_generate"):
            raise UsageError("Seq2SeqTrainer needs Seq2SeqTrainingArguments.")
        super().__init__(model, args, *others, **options)
        self._gen_kwargs: dict[str, Any] = {}  # transformers' own name, which subclasses set
        if isinstance(given := args.generation_config, GenerationConfig):
            self.model.generation_config = copy.deepcopy(given)
        elif given is not None:
            path = Path(given)
            source = (path.parent, path.name) if path.is_file() else (given,)
            self.model.generation_config = GenerationConfig.from_pretrained(*source)

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **generation: Any,
    ) -> dict[str, float]:
        if isinstance(dataset := self.eval_dataset if eval_dataset is None else eval_dataset, dict):
            parts = (
                self.evaluate(part, ignore_keys, f"{metric_key_prefix}_{name}", **generation)
                for name, part in dataset.items()
            )
            return {name: value for metrics in parts for name, value in metrics.items()}
        self._gen_kwargs = self._with_arguments(generation)
        return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **generation: Any,
    ) -> PredictionOutput:
        self._gen_kwargs = self._with_arguments(generation)
        return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    def _with_arguments(self, generation: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in generation.items() if value is not None}
        usual = {"num_beams": self.args.generation_num_beams}
        if "max_new_tokens" not in given:
            usual["max_length"] = self.args.generation_max_length
        return usual | given

    def prediction_step(
        self,
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **generation: Any,
    ) -> tuple[Any, Any, Any]:
        if not self.args.predict_with_generate or prediction_loss_only:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        labels = inputs.get("labels")
        prompt = {name: value for name, value in inputs.items() if name != "labels"}
        # Decoder inputs that the collator made from the labels would give the answer away.
        if labels is not None and getattr(inputs.get("decoder_input_ids"), "shape", None) == labels.shape:
            prompt = {name: value for name, value in prompt.items() if not name.startswith("decoder_")}
        options = {
            name: value for name, value in (generation or self._gen_kwargs).items() if value is not None
        }
        is_sharded = self.engine is not None and self.engine.runner.strategy.lockstep
        answers = model.generate(**prompt, **{"synced_gpus": is_sharded, **options})
        loss = None if labels is None else super().prediction_step(model, inputs, True)[0]
        return loss, self._padded(answers), None if labels is None else self._padded(labels)

    def _padded(self, ids: torch.Tensor) -> torch.Tensor:
        """Pad to the model's longest answer, as transformers does."""
        config = self.model.generation_config
        length = config.max_length or _USUAL_MAX_LENGTH
        if ids.shape[1] >= length and config.max_new_tokens is not None:
            length = config.max_new_tokens + 1
        holders = self.processing_class, self.model.config
        ids_of_padding = (
            getattr(each, f"{name}_token_id", None) for each in holders for name in ("pad", "eos")
        )
        padding = next((each for each in ids_of_padding if each is not None), 0)
        return torch.nn.functional.pad(ids, (0, max(0, length - ids.shape[1])), value=padding)

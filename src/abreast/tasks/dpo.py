"""Direct preference optimisation: a causal model learns to favour the chosen answer more than it did."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy, logsigmoid

from abreast.data import Row, Table
from abreast.fast_paths.base import Setup
from abreast.fast_paths.chunked_loss import ChunkedLoss, target_states
from abreast.fast_paths.cuda_graphs import CudaGraphs
from abreast.files import written_whole
from abreast.models.dropout import turn_off_dropout
from abreast.parallel.splitting import ExampleSize
from abreast.tasks.base import Evaluation
from abreast.tasks.causal_lm import CausalLM
from abreast.tasks.examples import Example, Examples
from abreast.tasks.text.preferences import PreferenceReader, require_own_loss, truncated
from abreast.tasks.text.rows import IGNORED, EncodingLog, Fields
from abreast.tasks.text.sequences import all_sequences, as_example, joined, padded_size
from abreast.tasks.text_task import Batch
from abreast.tasks.token_task import count_targets


class DPO(CausalLM):
    """`loss` stays the cross-entropy, on which the fast paths are tried."""

    name = "dpo"
    learning_rates = (1e-6, 1e-5)
    metrics: Mapping[str, str] = {"reward_accuracy": "max", "reward_margin": "max"}
    token_settings = (*CausalLM.token_settings, "max_prompt_length")
    statistics = ("reward_accuracy", "reward_margin")
    allowed_fast_paths = tuple(path for path in CausalLM.allowed_fast_paths if path is not CudaGraphs)

    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]:
        reader, stop_ids = PreferenceReader(table, self.settings, self.vocabulary, log), set()
        log.metadata["has_prompts"] = True
        for row, pair in reader.pairs():
            dialogues = reader.dialogues(row, pair)
            stop_ids |= dialogues[0].stop_ids
            log.metadata["stop_ids"] = sorted(stop_ids)
            both = [
                {"input_ids": each.input_ids, "labels": [IGNORED, *each.labels[1:]]} for each in dialogues
            ]
            if kept := truncated(self._with_short_prompt(both, row, log), self.max_length, row, log):
                yield joined(kept)

    def _with_short_prompt(self, both: list[Fields], row: Row, log: EncodingLog) -> list[Fields]:
        limit = self.settings.max_prompt_length
        prompt = min(int(np.argmax(np.array(each["labels"]) != IGNORED)) for each in both)
        if limit is None or prompt <= limit:
            return both
        log.count(f"with a prompt cut to its last {limit} tokens", row)
        return [{name: values[prompt - limit :] for name, values in each.items()} for each in both]

    def load_metadata(self, metadata: dict[str, Any] | None) -> None:
        require_own_loss(self)
        super().load_metadata(metadata)

    def prepare_model(self, setup: Setup) -> None:
        super().prepare_model(setup)
        turn_off_dropout(setup.model)  # its noise would drown the small differences from the reference

    def longest(self, tokens: int, labels: int) -> Example:
        return as_example([self.sample(tokens), self.sample(tokens, offset=1)])

    def token_counts(self, example: Example) -> ExampleSize:
        tokens = padded_size(example, is_unpadded=self.is_unpadded).tokens
        return self._counts(tokens, count_targets(example["labels"][1:]))

    def collate(self, examples: list[Example]) -> Batch:
        sequences = all_sequences(self, examples)
        counts = torch.tensor([count_targets(each["labels"][1:]) for each in sequences])
        reference = np.array([example.get("reference", (0, 0)) for example in examples], np.float32)
        extras = {
            "counts": counts,
            "owners": torch.repeat_interleave(counts),
            "reference": torch.from_numpy(reference),
        }
        return super().collate(sequences)._replace(extras=extras)

    def training_loss(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        extras, chunked = batch.extras, self.fast_paths.get(ChunkedLoss)
        if chunked is None:
            return self._summed(self._log_probabilities(model, batch), extras)
        # The chunked loss makes its gradient with its value, so each token's weight must be known before.
        layer, states = model.get_output_embeddings(), target_states(model, batch)
        totals = self._by_sequence(chunked.log_probabilities(layer, states, batch.targets), extras)
        summed, figures = self._summed(totals, extras)
        weights = -self._slopes(totals, extras).flatten()[extras["owners"]]
        weighted = chunked.of_states(layer, states, batch.targets, 0, None, weights)
        return summed + (weighted - weighted.detach()), figures

    def _log_probabilities(self, model: Any, batch: Batch) -> torch.Tensor:
        """Return [pairs, 2]: those of the chosen answer and of the rejected one."""
        if (chunked := self.fast_paths.get(ChunkedLoss)) and not torch.is_grad_enabled():
            states = target_states(model, batch)
            of_tokens = chunked.log_probabilities(model.get_output_embeddings(), states, batch.targets)
        else:
            logits = self.logits(model, batch).flatten(0, -2)[batch.positions].float()
            of_tokens = -cross_entropy(logits, batch.targets, reduction="none")
        return self._by_sequence(of_tokens, batch.extras)

    @staticmethod
    def _by_sequence(of_tokens: torch.Tensor, extras: dict[str, Any]) -> torch.Tensor:
        # In fp64, since the loss is a small difference of these sums.
        sums = of_tokens.new_zeros(len(extras["counts"]), dtype=torch.float64)
        return sums.index_add(0, extras["owners"], of_tokens.double()).view(-1, 2)

    def _preference(self, totals: torch.Tensor, extras: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return how much more than the reference the model favours each chosen, and the derivative."""
        factors = totals.new_ones(totals.shape)
        factors[:, 1] = -1
        if self.settings.loss_type == "ipo":  # for each token, as in TRL
            factors = factors / extras["counts"].view(-1, 2).clamp(min=1)
        return ((totals - extras["reference"]) * factors).sum(1), factors

    def _losses(self, preference: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each pair's loss, and its derivative."""
        beta = self.settings.beta
        if self.settings.loss_type == "ipo":
            excess = preference - 1 / (2 * beta)
            return excess.square(), 2 * excess
        if self.settings.loss_type == "hinge":
            return (1 - beta * preference).relu(), -beta * (beta * preference < 1).to(preference.dtype)
        return -logsigmoid(beta * preference), -beta * (-beta * preference).sigmoid()

    def _slopes(self, totals: torch.Tensor, extras: dict[str, Any]) -> torch.Tensor:
        preference, factors = self._preference(totals, extras)
        return (self._losses(preference)[1][:, None] * factors).float()

    def _margins(self, totals: torch.Tensor, extras: dict[str, Any]) -> torch.Tensor:
        rewards = self.settings.beta * (totals.detach().float() - extras["reference"])
        return rewards[:, 0] - rewards[:, 1]

    def _summed(self, totals: torch.Tensor, extras: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        margins = self._margins(totals, extras)
        figures = torch.stack([torch.ones_like(margins), margins > 0, margins]).sum(1)
        return self._losses(self._preference(totals, extras)[0])[0].sum().float(), figures

    def predict(self, model: Any, batch: Any) -> list[Any]:
        return self._log_probabilities(model, batch).tolist()

    def annotate(self, engine: Any, examples: Examples, needed: Sequence[int], file: Path) -> Examples:
        """Compute the reference's log-probabilities once, so that no second model stays in memory."""
        ranks, known = engine.runner.ranks, None
        if ranks.rank == 0:
            known = np.load(file) if file.exists() else np.full((len(examples), 2), np.nan, np.float32)
        reference = ranks.gather(known)[0]
        if missing := [index for index in needed if np.isnan(reference[index, 0])]:
            reference[missing] = engine.predict(
                replace(examples, store=examples.store.select(np.array(missing))), self.predict
            )
            if ranks.rank == 0:
                file.parent.mkdir(parents=True, exist_ok=True)
                with written_whole(file) as partial, partial.open("wb") as stream:
                    np.save(stream, reference)
        return replace(examples, annotations={"reference": reference})

    def evaluate(self, engine: Any, examples: Examples, *, predict: bool = False) -> Evaluation:
        totals = torch.tensor(engine.predict(examples, self.predict), dtype=torch.float64)
        counts = [count_targets(each["labels"][1:]) for each in all_sequences(self, list(examples))]
        extras = {
            "counts": torch.tensor(counts),
            "reference": torch.from_numpy(examples.annotations["reference"]),
        }
        summed, (pairs, *sums) = self._summed(totals, extras)
        metrics = {
            name: (total / pairs).item()
            for name, total in zip(("loss", *self.statistics), (summed, *sums), strict=True)
        }
        return Evaluation(metrics, self._margins(totals, extras).tolist())

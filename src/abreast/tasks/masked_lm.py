"""Predicting hidden tokens from those around them, as BERT was trained."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from abreast.data import Table
from abreast.errors import UsageError
from abreast.fast_paths.batch_layout import Batch, pad
from abreast.fast_paths.chunked_loss import ChunkedLoss
from abreast.fast_paths.padded_batches import PaddedBatches, StandardLoss
from abreast.fast_paths.skip_unread_tokens import SkipUnreadTokens
from abreast.parallel.splitting import ExampleSize
from abreast.tasks.examples import Example
from abreast.tasks.text.completions import plain_text_ids
from abreast.tasks.text.rows import IGNORED, EncodingLog, Fields, named_column
from abreast.tasks.text.token_ids import holds_ids, id_rows
from abreast.tasks.text_task import COMMON_FAST_PATHS, TokenObjective, TokenTask


class MaskedLMObjective(TokenObjective):
    """Its examples come with their tokens hidden already, and with labels on those."""

    name = "masked-lm"
    allowed_fast_paths = (*COMMON_FAST_PATHS, ChunkedLoss, SkipUnreadTokens)

    @property
    def _target_share(self) -> float:
        return self.loss_options.mlm_probability

    def longest(self, tokens: int, labels: int) -> Example:
        ids = self.vocabulary.non_special_ids(tokens, 0)
        targets = max(1, round(tokens * self._target_share))
        return Example({"input_ids": ids, "labels": np.where(np.arange(tokens) < targets, ids, IGNORED)})

    def token_counts(self, example: Example) -> ExampleSize:
        tokens = len(example["input_ids"])
        return self._counts(tokens, round(tokens * self._target_share))


class MaskedLM(TokenTask, MaskedLMObjective):
    name = "masked-lm"
    auto_class = "AutoModelForMaskedLM"

    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]:
        ready_made = holds_ids(table, self.settings)
        if (
            not (ready_made and named_column(table, "labels"))
            and self.vocabulary.tokenizer.mask_token_id is None
        ):
            raise UsageError(
                f"{self.name} needs a tokenizer with a mask token. Give one with --tokenizer_name."
            )
        if ready_made:
            yield from (
                fields
                for _, fields in id_rows(table, self.settings, self.vocabulary, log, aligned_labels=True)
            )
        else:
            texts = plain_text_ids(table, self.settings, self.vocabulary, log, causal=False)
            yield from ({"input_ids": ids} for ids in texts)

    def collate(self, examples: list[Example]) -> Batch:
        return super().collate([self.masked(example) for example in examples])

    def masked(self, example: Example) -> Example:
        """Return the example with this epoch's targets chosen and hidden, unless it has labels of its own."""
        if "labels" in example:
            return example
        ids = example["input_ids"]
        random = np.random.RandomState(example.seed)
        chosen = self._choose(len(ids), random) & ~np.isin(ids, self._special_ids)
        hidden = np.where(chosen, self._replacements(ids, random), ids)
        return Example(
            {**example, "input_ids": hidden, "labels": np.where(chosen, ids, IGNORED)}, example.seed
        )

    @functools.cached_property
    def _special_ids(self) -> list[int]:
        return self.vocabulary.tokenizer.all_special_ids

    def _choose(self, length: int, random: np.random.RandomState) -> np.ndarray:
        return random.random_sample(length) < self.settings.mlm_probability

    def _replacements(self, ids: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """Draw what replaces each token: 80% the mask token, 10% any token, 10% the token itself."""
        tokenizer, draw = self.vocabulary.tokenizer, random.random_sample(len(ids))
        any_token = random.randint(self._tokens_known, size=len(ids))
        return np.select([draw < 0.8, draw < 0.9], [tokenizer.mask_token_id, any_token], ids)

    @functools.cached_property
    def _tokens_known(self) -> int:
        return len(self.vocabulary.tokenizer)


class PermutationLM(MaskedLM):
    """Predicting spans of tokens in a random order, as XLNet was trained."""

    name = "permutation-lm"
    auto_class = "AutoModelForCausalLM"
    allowed_fast_paths = (PaddedBatches, StandardLoss, ChunkedLoss)

    @property
    def _target_share(self) -> float:
        return self.settings.plm_probability

    def token_counts(self, example: Example) -> ExampleSize:
        size = super().token_counts(example)
        return size._replace(decoder_tokens=size.targets)  # each target goes through the layers as a query

    def sample(self, tokens: int, offset: int = 0) -> Example:
        ids = self.vocabulary.non_special_ids(tokens, offset)
        targets = max(5, round(tokens * self._target_share))
        return Example(
            {"input_ids": ids, "labels": np.where(np.arange(tokens)[::-1] < targets, ids, IGNORED)}
        )

    def _choose(self, length: int, random: np.random.RandomState) -> np.ndarray:
        """Choose one span in each stretch of text that is `1 / plm_probability` times as long as it."""
        chosen = np.zeros(length, dtype=bool)
        start = 0
        while start < length:
            span = random.randint(1, self.settings.max_span_length + 1)
            context = max(span, round(span / self.settings.plm_probability))
            first = start + random.randint(context - span + 1)
            chosen[first : first + span] = True
            start += context
        return chosen

    def _replacements(self, ids: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        return np.full_like(ids, self.vocabulary.tokenizer.mask_token_id)

    def collate(self, examples: list[Example]) -> Batch:
        masked = [self.masked(example) for example in examples]
        inputs = self._lay_out(masked).inputs
        places = [np.flatnonzero(example["labels"] != IGNORED) for example in masked]
        labels = pad([example["labels"][at] for example, at in zip(masked, places, strict=True)], IGNORED)
        count, width = inputs["input_ids"].shape
        order = torch.full((count, width), -1)
        target_mapping = torch.zeros(count, labels.shape[1], width)
        for row, (example, at) in enumerate(zip(masked, places, strict=True)):
            order[row, at] = torch.from_numpy(np.random.RandomState([*example.seed, 1]).permutation(len(at)))
            target_mapping[row, np.arange(len(at)), at] = 1
        # A position sees all context, and those targets that come before it in the order.
        unseen = (order[:, None, :] >= 0) & (order[:, :, None] <= order[:, None, :])
        inputs |= {"perm_mask": unseen.float(), "target_mapping": target_mapping, "use_mems": False}
        inputs["attention_mask"] = inputs["attention_mask"].float()
        positions = (labels.flatten() != IGNORED).nonzero()[:, 0]
        return Batch(inputs | {"labels": labels}, labels.flatten()[positions], positions)

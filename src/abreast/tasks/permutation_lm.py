"""Predicting spans of tokens in a random order, as XLNet was trained."""

import numpy as np
import torch

from abreast.fast_paths.batch_layout import Batch, pad
from abreast.fast_paths.chunked_loss import ChunkedLoss
from abreast.fast_paths.padded_batches import PaddedBatches, StandardLoss
from abreast.parallel.splitting import ExampleSize
from abreast.tasks.examples import Example
from abreast.tasks.masked_lm import MaskedLM
from abreast.tasks.text.rows import IGNORED


class PermutationLM(MaskedLM):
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

"""Predicting the next token: of plain text, of a prompt's completion, or of an assistant's turns."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from abreast.data import Table
from abreast.fast_paths.base import Setup
from abreast.fast_paths.batch_layout import joined
from abreast.fast_paths.chunked_loss import ChunkedLoss
from abreast.fast_paths.context_parallel import ContextParallel
from abreast.fast_paths.padded_batches import LeftPaddedPrompts, PackedRows, SkipAttentionMask
from abreast.tasks.examples import Example
from abreast.tasks.generation import GeneratingTask
from abreast.tasks.text import rows
from abreast.tasks.text.completions import Dialogue, plain_text_ids
from abreast.tasks.text.dialogues import DialogueReader
from abreast.tasks.text.rows import IGNORED, EncodingLog, Fields
from abreast.tasks.text.token_ids import TARGET_MASKS, holds_ids, id_rows
from abreast.tasks.text_task import COMMON_FAST_PATHS, TokenObjective, count_targets

_EXAMPLES_AT_ONCE = 1000


class CausalLMObjective(TokenObjective):
    name = "causal-lm"
    predicts_next_token = always_caches = True
    allowed_fast_paths = (
        *COMMON_FAST_PATHS,
        LeftPaddedPrompts,
        SkipAttentionMask,
        PackedRows,
        ChunkedLoss,
        ContextParallel,
    )

    def longest(self, tokens: int, labels: int) -> Example:
        example = super().longest(tokens, labels)
        lengths = {"lengths": np.array([tokens - 1, 1])} if self.packed_length else {}
        return Example({**example, "labels": example["input_ids"], **lengths})


class CausalLM(GeneratingTask, CausalLMObjective):
    name = "causal-lm"
    auto_class = "AutoModelForCausalLM"
    peft_task = "CAUSAL_LM"

    def configure(self) -> None:
        if getattr(self.config, "is_decoder", None) is False:
            self.config.is_decoder = True  # or BERT's family would see the token that it is to predict
        self.packed_length = self.vocabulary.block_length if self.settings.packing else 0
        self._trained_on_prompts = False
        self._stop_ids: list[int] = []

    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]:
        reader = DialogueReader(table, self.settings, self.vocabulary, log)
        if holds_ids(table, self.settings):
            log.metadata["has_prompts"] = rows.named_column(table, "labels", *TARGET_MASKS) is not None
            for _, fields in id_rows(table, self.settings, self.vocabulary, log, aligned_labels=True):
                log.cuts.add_answer(count_targets(np.array(fields.get("labels", ()))))
                yield {"labels": fields["input_ids"], **fields}
        elif (dialogues := reader.dialogues(requires_targets=self._trained_on_prompts)) is not None:
            log.metadata["has_prompts"] = True
            for row, dialogue in dialogues:
                log.metadata["stop_ids"] = sorted({*log.metadata.get("stop_ids", ()), *dialogue.stop_ids})
                if not log.drops_after_cut(row, dialogue.labels, self.max_length, self.settings):
                    yield self._fitted(dialogue, log)
        else:
            log.metadata["has_prompts"] = False
            for ids in plain_text_ids(table, self.settings, self.vocabulary, log, causal=True):
                yield {"input_ids": ids, "labels": ids}

    def pack(self, examples: Iterator[Fields], log: EncodingLog) -> Iterator[Fields]:
        packs = self.settings.packing and log.split == "train"
        return _packed(examples, self.vocabulary.block_length) if packs else examples

    def load_metadata(self, metadata: dict[str, Any] | None) -> None:
        super().load_metadata(metadata)
        self._trained_on_prompts = bool(metadata and metadata["has_prompts"])
        self._stop_ids = (metadata or {}).get("stop_ids", [])

    def prepare_model(self, setup: Setup) -> None:
        """Make generation stop at the tokens that end an answer in the training data."""
        super().prepare_model(setup)
        generation = setup.model.generation_config
        given = generation.eos_token_id
        known = [given] if isinstance(given, int) else list(given or ())
        if added := [token for token in self._stop_ids if token not in known]:
            generation.eos_token_id = known + added

    @property
    def has_prompts(self) -> bool:
        """Whether the run may generate. A model that trained on plain text continues its test data."""
        return self._trained_on_prompts or bool(
            self.settings.test_file or self.settings.predict_with_generate
        )

    def cache_key(self) -> Any:
        return self._trained_on_prompts

    def _fitted(self, dialogue: Dialogue, log: EncodingLog) -> Fields:
        limit = self.vocabulary.max_length
        log.cuts.add_answer(count_targets(np.array(dialogue.labels[:limit])))
        fields: Fields = {"input_ids": dialogue.input_ids[:limit], "labels": dialogue.labels[:limit]}
        if log.split != "train" or self.settings.validation_split_percentage:
            fields["prompt_ids"] = dialogue.prompt_ids[-(limit - 1) :]
        return fields | self._reference(log, dialogue.answer)

    def _prompt(self, example: Example) -> Example:
        if "prompt_ids" in example:
            return Example({"input_ids": example["prompt_ids"]})
        first_target = np.append(example["labels"] != IGNORED, True).argmax()
        return Example({"input_ids": example["input_ids"][: max(1, first_target)]})


def _packed(examples: Iterable[Fields], length: int) -> Iterator[Fields]:
    """Pack each 1,000 examples by best-fit decreasing. A row's `lengths` mark where its examples end."""
    remaining = iter(examples)
    while window := list(itertools.islice(remaining, _EXAMPLES_AT_ONCE)):
        packs: list[list[int]] = []
        by_room: list[tuple[int, int]] = []
        for index in sorted(range(len(window)), key=lambda index: -len(window[index]["input_ids"])):
            tokens = len(window[index]["input_ids"])
            place = bisect.bisect_left(by_room, (tokens, 0))
            room, chosen = by_room.pop(place) if place < len(by_room) else (length, len(packs))
            if chosen == len(packs):
                packs.append([])
            packs[chosen].append(index)
            bisect.insort(by_room, (room - tokens, chosen))
        for indices in sorted(sorted(indices) for indices in packs):
            members = [window[index] for index in indices]
            # No example's first token is predicted from the one before it.
            yield joined(
                [
                    {"input_ids": each["input_ids"], "labels": [IGNORED, *each["labels"][1:]]}
                    for each in members
                ]
            )

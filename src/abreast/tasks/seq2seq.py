"""Text to text, with an encoder-decoder model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from abreast.data import Row, Table
from abreast.errors import UsageError, did_you_mean
from abreast.fast_paths.base import Setup
from abreast.fast_paths.batch_layout import Batch
from abreast.fast_paths.chunked_loss import ChunkedLoss
from abreast.parallel.splitting import ExampleSize
from abreast.tasks.examples import Example
from abreast.tasks.generation import GeneratingTask
from abreast.tasks.text import rows
from abreast.tasks.text.rows import IGNORED, EncodingLog, Fields
from abreast.tasks.text.token_ids import allowed_length, holds_ids, id_list, id_rows
from abreast.tasks.text.vocabulary import shortened
from abreast.tasks.text_task import COMMON_FAST_PATHS, TokenObjective, count_targets


class Seq2SeqObjective(TokenObjective):
    name = "seq2seq"
    always_caches = True
    allowed_fast_paths = (*COMMON_FAST_PATHS, ChunkedLoss)

    def longest(self, tokens: int, labels: int) -> Example:
        return Example({**self.sample(tokens), "labels": self.sample(max(labels, 1))["labels"]})

    def token_counts(self, example: Example) -> ExampleSize:
        labels = example["labels"]
        return self._counts(len(example["input_ids"]), count_targets(labels), max(1, len(labels)))

    def collate(self, examples: list[Example]) -> Batch:
        labels = [each["labels"] if len(each["labels"]) else np.array([IGNORED]) for each in examples]
        layout = self._lay_out(examples)
        layout.add_decoder(labels, self.config)
        return layout.token_batch(labels)


class Seq2Seq(GeneratingTask, Seq2SeqObjective):
    name = "seq2seq"
    auto_class = "AutoModelForSeq2SeqLM"
    peft_task = "SEQ_2_SEQ_LM"

    def configure(self) -> None:
        settings, config, vocabulary = self.settings, self.config, self.vocabulary
        if getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = vocabulary.pad_id
        self._target_language_id = None
        tokenizer = vocabulary.optional_tokenizer
        if hasattr(tokenizer, "src_lang") and (settings.source_lang or settings.target_lang):
            self._set_languages(tokenizer, settings.source_lang, settings.target_lang)

    def _set_languages(self, tokenizer: Any, source: str | None, target: str | None) -> None:
        """A multilingual tokenizer marks each text with its language."""
        known = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_vocab()
        for language in filter(None, (source, target)):
            if language not in known:
                raise UsageError(
                    f"The tokenizer has no language {language!r}.{did_you_mean(language, known)}"
                )
        if source:
            tokenizer.src_lang = source
        if target:
            tokenizer.tgt_lang = target
            self._target_language_id = known[target]

    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]:
        if holds_ids(table, self.settings):
            yield from self._encode_ids(table, log)
            return
        limit = self.vocabulary.max_target_length
        kept = (
            item for item in self._pairs(table, log) if not log.skips(item[0], text=item[1], target=item[2])
        )
        for batch, texts, targets in rows.in_batches(kept):
            inputs = rows.framed_inputs(
                self.vocabulary, log, batch, [self.settings.source_prefix + text for text in texts]
            )
            starts = [shortened(self.vocabulary, target, limit) for target in targets]
            all_labels = self.vocabulary.encode(text_target=starts)["input_ids"]
            for row, fields, target, start, labels in zip(
                batch, inputs, targets, starts, all_labels, strict=True
            ):
                _count_target(row, len(labels), limit, log)
                if len(labels) > limit:
                    labels = self.vocabulary.encode(
                        text_target=start, truncation=True, max_length=limit
                    ).input_ids
                yield {
                    "input_ids": fields["input_ids"],
                    "labels": labels if target else [],
                    **self._reference(log, target),
                }

    def _pairs(self, table: Table, log: EncodingLog) -> Iterator[tuple[Row, str, str]]:
        settings = self.settings
        languages = [
            language.split("_")[0] for language in (settings.source_lang, settings.target_lang) if language
        ]
        if settings.text_column is None and (nested := rows.named_column(table, "translation")):
            if len(languages) < 2:
                raise UsageError(f"{table.name} holds translations. Give --source_lang and --target_lang.")
            return (_translation(row, nested, languages[0], languages[1], log) for row in table)
        target = rows.target_column(
            table, settings, log, [*languages[1:], *rows.TARGET_COLUMNS, *rows.LABEL_COLUMNS[:2]]
        )
        text = rows.text_column(table, settings, [*languages[:1], *rows.TEXT_COLUMNS], besides=target)
        context = rows.context_column(table, settings, text)
        return ((row, rows.prompt_of(row, text, context), rows.text_of(row, target)) for row in table)

    def _encode_ids(self, table: Table, log: EncodingLog) -> Iterator[Fields]:
        column = rows.target_column(table, self.settings, log, ["labels"])
        for row, fields in id_rows(table, self.settings, self.vocabulary, log):
            labels = id_list(row, column, self.vocabulary.size, ignorable=True) if column else []
            while labels and labels[-1] == IGNORED:
                labels.pop()
            kept = allowed_length(labels, "max_target_length", self.settings, self.vocabulary, row)
            _count_target(row, len(labels), kept, log)
            yield {"input_ids": fields["input_ids"], "labels": labels[:kept]}

    def prepare_model(self, setup: Setup) -> None:
        super().prepare_model(setup)
        if self._target_language_id is not None:
            # mBART starts with the language; its successors put it after the start token.
            role = (
                "decoder_start_token_id"
                if self.config.model_type == "mbart" and not self.vocabulary.special_affixes[0]
                else "forced_bos_token_id"
            )
            setattr(setup.model.generation_config, role, self._target_language_id)

    def _prompt(self, example: Example) -> Example:
        return example


def _count_target(row: Row, tokens: int, limit: int, log: EncodingLog) -> None:
    log.cuts.add(tokens, min(tokens, limit), limit, "max_target_length")
    log.cuts.add_answer(min(tokens, limit))
    if tokens > limit:
        log.count(f"truncated to max_target_length {limit}", row)


def _translation(row: Row, column: str, source: str, target: str, log: EncodingLog) -> tuple[Row, str, str]:
    texts = rows.unpacked(row.values.get(column))
    needed = [source] if log.split == "test" else [source, target]
    if not isinstance(texts, dict) or not all(language in texts for language in needed):
        raise UsageError(f"{row.where}: {column} must hold a text for {' and '.join(needed)}.")
    inner = Row(texts, row.where)
    return row, rows.text_of(inner, source), rows.text_of(inner, target)

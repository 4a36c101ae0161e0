"""One tag for each word, as in named-entity recognition."""

import functools
import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel
from torch.nn.functional import cross_entropy

from abreast.data import Row, Table
from abreast.data.concat_table import unlike_headers_error
from abreast.data.printed import why_unreadable
from abreast.data.table import normalize_name, pluralize, quote_list
from abreast.errors import UsageError
from abreast.fast_paths.batch_layout import Batch
from abreast.options import Settings
from abreast.tasks.base import Evaluation, Evaluator, predicted_in_parts
from abreast.tasks.examples import Example, Examples
from abreast.tasks.text import rows
from abreast.tasks.text.label_values import DistinctLabels, is_blank, list_in, single_values
from abreast.tasks.text.labels import LabelReader, Labels, has_head
from abreast.tasks.text.metrics import TagTally, span_scheme, tags_outside_scheme
from abreast.tasks.text.rows import IGNORED, EncodingLog, Fields
from abreast.tasks.text.token_ids import holds_ids, id_rows
from abreast.tasks.text_task import TokenTask

NO_TOKEN = -1
"""Stands in `word_starts` for a word that was cut off, or that the tokenizer drops."""
WORD_COLUMNS = ("tokens", "words")
_TAG_COLUMNS = ("ner_tags", "tags", "labels")
TAG_COLUMN = re.compile(r"(.*_)?(tags?|labels?)|ner|pos|upos|xpos|slots")
_MEANT_AS_LIST = re.compile(r"""\[(['"]\S|[-\d\s]+\s\.\.\.\s[-\d\s]+\]$|([^\s,]+,\s*)+[^\s,]+\]$)""")
"""Split at its spaces, such a text would give words and tags with brackets, quotes and commas."""
WRITE_AS_WORDS = (
    'Write each sentence as a row with one tag for each word: {"tokens": ["Ann", "left"], '
    '"ner_tags": ["B-PER", "O"]}.'
)


class TokenClassification(TokenTask):
    """An example has `labels` for its tokens, and in `word_starts` where each word's first token is."""

    name = "token-classification"
    auto_class = "AutoModelForTokenClassification"
    peft_task = "TOKEN_CLS"
    metrics: Mapping[str, str] = dict.fromkeys(("precision", "recall", "f1", "accuracy"), "max")
    has_classes = True

    labels: Labels

    @property
    def tags(self) -> list[str]:
        """The names of the head's outputs."""
        assert self.labels.names is not None
        return self.labels.names

    def configure(self) -> None:
        if self.settings.source_prefix:
            raise UsageError(f"source_prefix would add words without tags to {self.name}. Remove it.")
        tokenizer: Any = self.vocabulary.optional_tokenizer
        splitter = getattr(getattr(tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
        if isinstance(splitter, ByteLevel):
            # Set on the tokenizer, so that the saved one splits words as training did.
            splitter.add_prefix_space = True
            tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True

    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]:
        ready_made = holds_ids(table, self.settings)
        words = rows.named_column(table, "input_ids") if ready_made else _word_column(table, self.settings)
        assert words is not None
        column = tag_column(table, self.settings, required=log.split != "test")
        _require_in_each_file(table, [words, column] if column and log.split != "test" else [words])
        if log.split == "train":
            assert column is not None
            self.labels = self._find_tags(table, column)
            log.metadata["labels"] = self.labels.to_metadata()
        reader = _TagReader(LabelReader(self.labels, table, column, log), words, column, log)
        examples = (self._encode_ids if ready_made else self._encode_words)(table, reader, log)
        yield from self.labels.counted(examples, log)

    def label_columns(self, table: Table) -> set[str | None]:
        return {tag_column(table, self.settings, required=False)}

    def _find_tags(self, table: Table, column: str) -> Labels:
        config = self.config
        if has_head(config, "ForSequenceClassification"):
            # Its classes are those of whole texts, and say nothing of what a tag's number means.
            config = SimpleNamespace(id2label={0: "LABEL_0", 1: "LABEL_1"}, num_labels=2, architectures=None)
        distinct = DistinctLabels(table, column, functools.partial(items_of, column=column))
        labels = Labels.find(distinct, column, config, False, as_numbers=True, head="ForTokenClassification")
        if all(name.isdigit() for name in labels.names or ()):
            table.note(
                "the tags are numbers without names, so F1 is over words. For F1 over entities, give them "
                "names such as B-PER: in the rows, as a ClassLabel, or in the model's id2label."
            )
        if odd := tags_outside_scheme(labels.names or ()):
            table.note(
                f"the tags {quote_list(odd, 5)} do not say where an entity begins and ends, so F1 is over "
                "words. For F1 over entities, write all tags in one scheme, such as B-PER, I-PER and O."
            )
        return labels

    def _encode_ids(self, table: Table, reader: "_TagReader", log: EncodingLog) -> Iterator[Fields]:
        mask_column = rows.named_column(table, "attention_mask")
        for row, fields in id_rows(table, self.settings, self.vocabulary, log):
            if (tags := reader.read(row, len(items_of(row, reader.words)))) is None:
                continue
            if mask_column:
                tags = [tag for tag, kept in zip(tags, items_of(row, mask_column), strict=True) if kept]
            length = len(fields["input_ids"])
            # Without tags nothing shows where words begin, so every token gets a prediction.
            starts = [at for at, tag in enumerate(tags) if tag != IGNORED] or range(len(tags))
            word_starts = [at if at < length else NO_TOKEN for at in starts]
            yield {**fields, "labels": tags[:length], "word_starts": word_starts}

    def _encode_words(self, table: Table, reader: "_TagReader", log: EncodingLog) -> Iterator[Fields]:
        def tagged() -> Iterator[tuple[Row, list[str], list[int]]]:
            for row in table:
                words = _words_of(row, reader.words)
                tags = reader.read(row, len(words))
                if tags is not None:
                    yield row, words, tags

        space = self._space_before_words()
        for batch, sentences, all_tags in rows.in_batches(tagged()):
            distinct = list({word for words in sentences for word in words if word})
            pieces = self.vocabulary.ids([space + word for word in distinct]) if distinct else []
            ids_of = dict(zip(distinct, pieces, strict=True))
            for row, words, tags in zip(batch, sentences, all_tags, strict=True):
                yield self._joined(row, [ids_of.get(word, []) for word in words], tags, log)

    def _space_before_words(self) -> str:
        """Return the space that a word needs to get the tokens which it has within a sentence, if any."""
        sentence, bare, spaced = self.vocabulary.ids(["in the", "the", " the"])
        return " " if sentence[-len(bare) :] != bare and sentence[-len(spaced) :] == spaced else ""

    def _joined(self, row: Row, words: list[list[int]], tags: list[int], log: EncodingLog) -> Fields:
        before, after = self.vocabulary.special_affixes
        ids, starts, end = list(before), [], self.max_length - len(after)
        for pieces in words:
            starts.append(len(ids) if pieces and len(ids) < end else NO_TOKEN)
            ids += pieces
        kept = len(starts) - starts.count(NO_TOKEN)
        log.cuts.add(sum(map(bool, words)), kept, self.max_length)
        if len(ids) > end:
            log.count(f"truncated to max_length {self.max_length}", row)
        if not all(words):
            log.count("with a word that has no tokens, and so gets no tag", row)
        ids = ids[:end] + after or [self.vocabulary.pad_id]
        tag_at = dict(zip(starts, tags, strict=True))
        labels = [tag_at.get(at, IGNORED) for at in range(len(ids))]
        return {"input_ids": ids, "labels": labels, "word_starts": starts}

    def cache_key(self) -> Any:
        labels = vars(self).get("labels")
        return [self.config.architectures, self.config.id2label, labels and labels.to_metadata()]

    def load_metadata(self, metadata: dict[str, Any] | None) -> None:
        config = self.config
        if metadata is None:
            self.labels = Labels([str(config.id2label[n]) for n in range(config.num_labels)], numbered=True)
        else:
            self.labels = Labels(**metadata["labels"])
        config.id2label = dict(enumerate(self.tags))
        config.label2id = {name: number for number, name in enumerate(self.tags)}

    def sample(self, tokens: int, offset: int = 0) -> Example:
        ids = self.vocabulary.non_special_ids(tokens, offset)
        return Example({"input_ids": ids, "labels": ids % self.config.num_labels})

    def predict(self, model: Any, batch: Batch) -> list[np.ndarray]:
        """Return the logits of each example's tokens, and then those of any padding."""
        return [part.numpy() for part in batch.by_sequence(self.logits(model, batch).float().cpu())]

    def probabilities(self, logits: np.ndarray, example: Example) -> list[dict[str, float] | None]:
        """Return each word's probability of every tag, from what `predict` gave for the example."""
        shares = torch.tensor(logits).softmax(-1).tolist()
        return [
            None if at == NO_TOKEN else dict(zip(self.tags, shares[at], strict=True))
            for at in example["word_starts"]
        ]

    def evaluate(self, engine: Evaluator, examples: Examples, *, predict: bool = False) -> Evaluation:
        names, smoothing = self.tags, self.settings.label_smoothing_factor
        tally, summed, kept = TagTally(span_scheme(names)), 0.0, []
        for part, all_logits in predicted_in_parts(engine, examples, self.predict):
            for example, logits in zip(part, all_logits, strict=True):
                tagged = np.flatnonzero(example["labels"] != IGNORED)
                scores, truths = torch.tensor(logits[tagged]), torch.tensor(example["labels"][tagged]).long()
                if len(tagged):
                    tally.add(*([names[n] for n in side.tolist()] for side in (scores.argmax(1), truths)))
                    summed += cross_entropy(scores, truths, reduction="sum", label_smoothing=smoothing).item()
                if predict:
                    kept.append((logits, example))
        metrics = {}
        if tally.words:
            is_standard = not (self.compute_loss or self.uses_own_loss)
            metrics = {"loss": summed / tally.words if is_standard else engine.evaluate(examples)}
            metrics |= tally.scores()
        if not predict:
            return Evaluation(metrics)
        predictions = [
            [None if at == NO_TOKEN else names[logits[at].argmax()] for at in example["word_starts"]]
            for logits, example in kept
        ]
        details = [{"scores": self.probabilities(*each)} for each in kept]
        raw = [logits for logits, _ in kept], [example["labels"] for _, example in kept]
        return Evaluation(metrics, predictions, details, raw if metrics else None)


class _TagReader:
    """Turns the tags of one table's rows into class numbers."""

    def __init__(self, reader: LabelReader, words: str, column: str | None, log: EncodingLog) -> None:
        self.words, self._reader, self._column, self._log = words, reader, column, log

    def read(self, row: Row, length: int) -> list[int] | None:
        """Return a number for each of the row's `length` words, or None if the row is to be skipped."""
        tags, column = items_of(row, self._column), self._column
        if column is None or not tags:
            return None if self._log.skips(row, **{"list of tags": None}) else [IGNORED] * length
        if len(tags) != length:
            raise UsageError(
                f"{row.where}: {column} has {pluralize(len(tags), 'tag')}, and {self.words} has {length}. "
                "Give each exactly one tag, or -100 for none."
            )
        cells = [Row({column: tag}, row.where) for tag in tags]
        numbers = [int((self._reader.read(cell) or [IGNORED])[0]) for cell in cells]
        if any(n == IGNORED and not self._reader.is_hidden(c) for n, c in zip(numbers, cells, strict=True)):
            self._log.count("with an empty tag, whose word is left untagged", row)
        return numbers


def _require_in_each_file(table: Table, columns: list[str]) -> None:
    complete = [all(rows.named_column(file, column) for column in columns) for file in table.files()]
    if not all(complete):
        lacking = table.files()[complete.index(False)]
        raise unlike_headers_error(next(file for file in table.files() if file is not lacking), lacking)


def _word_column(table: Table, settings: Settings) -> str:
    return rows.required_column(table, settings, "text_column", [*WORD_COLUMNS, *rows.TEXT_COLUMNS])


def tag_column(table: Table, settings: Settings, *, required: bool) -> str | None:
    """Return the column that was named, else a usual one, else the only one with a name like `pos_tags`."""
    if settings.target_column and not required:
        return rows.named_column(table, settings.target_column)
    if column := rows.optional_column(table, settings, "target_column", _TAG_COLUMNS):
        return column
    others = [column for column in table.columns if TAG_COLUMN.fullmatch(normalize_name(column))]
    if len(others) == 1:
        return others[0]
    if others and required:
        raise UsageError(f"{table.name} has the tags {quote_list(others)}. Choose one with --target_column.")
    return rows.required_column(table, settings, "target_column", _TAG_COLUMNS) if required else None


def items_in(value: Any) -> list[Any]:
    """Return a cell's words or tags: those of a list, or of a text with spaces between them."""
    if (items := list_in(value)) is not None:
        return items
    if is_blank(value):
        return []
    return value.split() if isinstance(value, str) else [value]


def items_of(row: Row, column: str | None) -> list[Any]:
    if column is None:
        return []
    value = row.values.get(column)
    items = list_in(value)
    if items is None and isinstance(value, str) and _MEANT_AS_LIST.match(value.strip()):
        raise UsageError(f"{row.where}: {column} must be a list.{why_unreadable(value)}")
    return single_values(row, column, items_in(value) if items is None else items, WRITE_AS_WORDS)


def _words_of(row: Row, column: str) -> list[str]:
    return [rows.text_of(Row({column: word}, row.where), column).strip() for word in items_of(row, column)]

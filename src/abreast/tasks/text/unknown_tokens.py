"""Counts the tokens that stand for text which the tokenizer cannot write, and finds examples of that text."""

import itertools
from collections.abc import Iterator, Sequence

from abreast.data import Table
from abreast.data.table import pluralize, quote_list
from abreast.tasks.text.rows import Fields, texts_in
from abreast.tasks.text.vocabulary import Vocabulary

_EXAMPLES = 8
_ROWS_AT_ONCE = 200
_CHARACTERS_SEARCHED = 100_000
_LONGEST_WORD = 200


class UnknownTokens:
    def __init__(self, vocabulary: Vocabulary, task: str) -> None:
        self._vocabulary, self._task = vocabulary, task
        tokenizer = vocabulary.optional_tokenizer
        self._id = getattr(tokenizer, "unk_token_id", None)
        # A byte-level tokenizer such as GPT-2's loses nothing, and calls its end of text unknown.
        if self._id in [getattr(tokenizer, f"{name}_token_id", None) for name in ("eos", "bos")]:
            self._id = None
        self.in_inputs = self.in_targets = 0

    def count(self, example: Fields) -> None:
        if self._id is None:
            return
        in_input_ids = example["input_ids"].count(self._id)
        in_labels = 0 if self._task.endswith("classification") else example.get("labels", []).count(self._id)
        self.in_targets += in_labels
        # Only an encoder-decoder's targets are not among its inputs as well.
        self.in_inputs += in_input_ids if self._task == "seq2seq" else max(0, in_input_ids - in_labels)

    def notices(self, split: str, table: Table, columns: Sequence[str]) -> list[str]:
        """`columns` are those of the table in which to look for the lost text."""
        if not (self.in_inputs or self.in_targets):
            return []
        notice = (
            f"The {split} data has {pluralize(self.in_inputs, 'unknown token')} "
            f"({self._vocabulary.tokenizer.unk_token}) in its inputs and {self.in_targets:,} in its targets."
        )
        if lost := self._lost_text(table, columns):
            notice += (
                f" The tokenizer cannot encode {quote_list(lost)}, so the model can neither read nor write "
                "such text. Add it with tokenizer.add_tokens and give the saved tokenizer as "
                "--tokenizer_name, or choose a model whose tokenizer has it."
            )
        return [notice]

    def _lost_text(self, table: Table, columns: Sequence[str]) -> list[str]:
        """Search the rows, a batch at a time, until some words turn out to hold an unknown token."""
        unknown, remaining = self._vocabulary.tokenizer.unk_token, iter(table)
        words_by_row = (
            [word for text in texts_in([row.values.get(name) for name in columns]) for word in _words(text)]
            for row in remaining
        )
        while batch := list(itertools.islice(words_by_row, _ROWS_AT_ONCE)):
            words = [word for word in dict.fromkeys(itertools.chain(*batch)) if unknown not in word]
            lost: list[str] = []
            for word in self._with_unknown(words)[: _EXAMPLES * 100]:
                characters = self._with_unknown(list(word))
                is_lost_whole = not characters or (
                    len(characters) == len(word) and word.isascii() and word.isalnum()
                )
                lost += [word] if is_lost_whole else characters
            if lost:
                return list(dict.fromkeys(lost))[:_EXAMPLES]
        return []

    def _with_unknown(self, texts: list[str]) -> list[str]:
        all_ids = self._vocabulary.ids(texts) if texts else []
        return [text for text, ids in zip(texts, all_ids, strict=True) if self._id in ids]


def _words(text: str) -> Iterator[str]:
    return (word[:_LONGEST_WORD] for word in text[:_CHARACTERS_SEARCHED].split())

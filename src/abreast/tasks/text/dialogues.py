"""Reads a table for a causal model as chats, as instructions, or as prompts with completions."""

import functools
from collections.abc import Iterator

from abreast.data import Row, Table
from abreast.data.table import normalize_name
from abreast.errors import UsageError
from abreast.options import Settings
from abreast.tasks.text import rows
from abreast.tasks.text.chat.conversation import (
    Conversation,
    ConversationReader,
    Message,
    holds_messages,
    is_message_list,
)
from abreast.tasks.text.chat.encoder import ChatEncoder
from abreast.tasks.text.completions import Dialogue, encode_completions
from abreast.tasks.text.rows import IGNORED, EncodingLog, RowSample
from abreast.tasks.text.vocabulary import Vocabulary


class DialogueReader:
    def __init__(self, table: Table, settings: Settings, vocabulary: Vocabulary, log: EncodingLog) -> None:
        self._table, self._settings, self._vocabulary, self._log = table, settings, vocabulary, log

    def dialogues(self, *, requires_targets: bool) -> Iterator[tuple[Row, Dialogue]] | None:
        """Return None if the table holds plain text."""
        table, settings = self._table, self._settings
        chat = rows.optional_column(table, settings, "text_column", rows.CHAT_COLUMNS)
        if not chat and (only := self._only_text_column()) and self._holds_messages(only):
            chat = only
        has_completion = settings.target_column or rows.named_column(table, "completion")
        if chat and not has_completion and self._holds_messages(chat):
            return self._encoded(self._chats(chat, None))
        # A column of whole texts is what its owner wants trained on, whatever stands beside it.
        whole_text = settings.text_column or rows.named_column(table, "text")
        usual = rows.TARGET_COLUMNS[:1] if whole_text else rows.TARGET_COLUMNS
        if requires_targets:
            target = rows.target_column(table, settings, self._log, usual)
        elif (target := rows.optional_column(table, settings, "target_column", usual)) is None:
            return None
        prompt = chat if chat and self._holds_messages(chat) else None
        prompt = prompt or rows.text_column(table, settings, besides=target)
        if self._holds_messages(prompt):
            return self._encoded(self._chats(prompt, target))
        if target and self._holds_messages(target) and not settings.target_column:
            raise UsageError(
                f"{table.name}: {target} holds messages, and {prompt} a text. Write both as messages or as "
                f"texts. To train on the text of {target} as it stands, name it with --target_column."
            )
        reader = ConversationReader(table)
        is_instruction = prompt.strip().lower() == "instruction" or reader.system or reader.history
        if is_instruction and self._vocabulary.tokenizer.chat_template:
            return self._encoded(self._instructions(prompt, target))
        return self._completions(prompt, target)

    def _only_text_column(self) -> str | None:
        """Return the column that plain text would be read from, where no other could hold an answer."""
        table = self._table
        if rows.named_column(table, *rows.TARGET_COLUMNS) or table.is_plain_text:
            return None
        return table.columns[0] if len(table.columns) == 1 else rows.named_column(table, "text")

    @functools.cached_property
    def _sample(self) -> RowSample:
        return RowSample(self._table)

    def _holds_messages(self, column: str) -> bool:
        """A few chats as text among other texts may be quoted, unless the column is named for chats."""
        name = normalize_name(column)
        is_sure = holds_messages if name in rows.CHAT_COLUMNS else is_message_list
        return any(map(is_sure, self._sample.values(name))) or self._sample.mostly(name, holds_messages)

    def _chats(self, column: str, answers: str | None) -> Iterator[tuple[Row, Conversation]]:
        if self._settings.source_prefix:
            raise UsageError("source_prefix does not apply to conversations. Put it in a system message.")
        reader = ConversationReader(self._table)
        has_turns = bool(answers and self._holds_messages(answers))
        for row in self._table:
            messages = reader.messages(row, column)
            if not messages:
                raise UsageError(f"{row.where}: {column} holds no message. Remove the row.")
            completion = _completion(reader, row, answers, has_turns=has_turns) if answers else None
            yield row, reader.read(row, messages, completion)

    def _instructions(self, column: str, target: str | None) -> Iterator[tuple[Row, Conversation]]:
        reader = ConversationReader(self._table)
        for row, prompt, answer in self._pairs(column, target):
            messages = [{"role": "user", "content": prompt}]
            if answer:
                messages.append({"role": "assistant", "content": answer})
            yield row, reader.read(row, messages)

    def _encoded(self, conversations: Iterator[tuple[Row, Conversation]]) -> Iterator[tuple[Row, Dialogue]]:
        log = self._log
        with_prompts = log.split != "train" or bool(self._settings.validation_split_percentage)
        encoder = ChatEncoder(self._vocabulary, log, with_prompts=with_prompts)
        for number, (row, conversation) in enumerate(conversations):
            dialogue = encoder.encode(row, conversation)
            if not number and self._settings.chat_template and log.split == "train":
                self._note_missing_tokens(encoder.missing_tokens())
            if any(label != IGNORED for label in dialogue.labels) or not log.skips(row, answer=None):
                yield row, dialogue

    def _note_missing_tokens(self, missing: list[str]) -> None:
        if missing:
            self._table.note(
                f"chat_template writes {', '.join(missing)}, which the tokenizer does not have as tokens. "
                "Add them to it with add_special_tokens, and give it as --tokenizer_name."
            )

    def _completions(self, column: str, target: str | None) -> Iterator[tuple[Row, Dialogue]]:
        if self._settings.chat_template:
            self._table.note("prompts and completions are joined as they stand, without chat_template.")
        reader = ConversationReader(self._table)
        for batch, prompts, answers in rows.in_batches(self._pairs(column, target)):
            for row in batch:
                if rows.text_of(row, reader.system).strip() or reader.earlier_turns(row):
                    raise UsageError(
                        f"{row.where} has a system prompt or a history, and the tokenizer has no chat "
                        "template to write them. Give --chat_template, or put them in the prompt."
                    )
            yield from zip(batch, encode_completions(self._vocabulary, prompts, answers), strict=True)

    def _pairs(self, column: str, target: str | None) -> Iterator[tuple[Row, str, str]]:
        context = rows.context_column(self._table, self._settings, column)
        for row in self._table:
            prompt, answer = rows.prompt_of(row, column, context), rows.text_of(row, target)
            if not self._log.skips(row, completion=answer):
                yield row, self._settings.source_prefix + prompt, answer


def _completion(reader: ConversationReader, row: Row, column: str, *, has_turns: bool) -> list[Message]:
    """A prompt of messages may be answered by messages, or by a text, which may itself spell a list."""
    value = row.values.get(column)
    if isinstance(value, list) or holds_messages(value) or (has_turns and rows.unpacked(value) == []):
        return reader.messages(row, column)
    answer = rows.text_of(row, column)
    return [{"role": "assistant", "content": answer}] if answer.strip() else []

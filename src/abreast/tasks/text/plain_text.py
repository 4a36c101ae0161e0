"""Plain text as examples: one for each row, or all rows joined and cut into blocks."""

from collections.abc import Iterator

from abreast.data import Row, Table
from abreast.errors import UsageError
from abreast.options import Settings
from abreast.tasks.text import rows
from abreast.tasks.text.completions import has_ended, starting_with
from abreast.tasks.text.long_texts import PIECE_CHARACTERS, ids_in_pieces, shortened
from abreast.tasks.text.rows import EncodingLog
from abreast.tasks.text.vocabulary import Vocabulary


def plain_text_ids(
    table: Table, settings: Settings, vocabulary: Vocabulary, log: EncodingLog, *, causal: bool
) -> Iterator[list[int]]:
    column = rows.text_column(table, settings, ["text", *rows.TEXT_COLUMNS])
    line_by_line = settings.line_by_line
    if line_by_line is None:
        line_by_line = settings.packing or not table.is_plain_text
    # Joined, the lines of a text file are one text, and the rows of a table stay separate ones.
    one_text = table.is_plain_text and not line_by_line
    before, after = vocabulary.special_affixes
    closing = [] if one_text or (line_by_line and not causal) else vocabulary.end_ids
    after = [] if causal else after
    limit = vocabulary.max_length if line_by_line else vocabulary.block_length
    room = limit - len(before) - len(after)
    if room < 1:
        raise UsageError(f"max_length {limit} leaves no room beside the special tokens.")

    texts = ((row, rows.text_of(row, column)) for row in table)
    line_end = "\n" if one_text else ""
    kept = (
        (row, settings.source_prefix + text + line_end)
        for row, text in texts
        if not log.skips(row, text=text)
    )
    if not line_by_line:
        for block in _blocks(_joined(vocabulary, kept, closing), room):
            yield starting_with(before, block) + after
        return
    for batch, lines in rows.in_batches((row, shortened(vocabulary, text, limit)) for row, text in kept):
        for row, line, ids in zip(batch, lines, vocabulary.ids(lines), strict=True):
            # A text may spell out the special tokens that the tokenizer would add.
            if ids[: len(before)] == before:
                ids = ids[len(before) :]
            if after and ids[-len(after) :] == after:
                ids = ids[: -len(after)]
            if not has_ended(vocabulary, line, ids):
                ids = ids + closing
            log.cuts.add(len(ids), min(len(ids), room), limit)
            if len(ids) > room:
                log.count(f"truncated to max_length {limit}", row)
            yield [*before, *ids[:room], *after] or [vocabulary.pad_id]


def _joined(
    vocabulary: Vocabulary, texts: Iterator[tuple[Row, str]], closing: list[int]
) -> Iterator[list[int]]:
    """Yield the ids of all texts in pieces, with `closing` after each text."""
    for _, lines in rows.in_batches(texts):
        short = vocabulary.ids([line if len(line) <= PIECE_CHARACTERS else "" for line in lines])
        for line, ids in zip(lines, short, strict=True):
            if len(line) > PIECE_CHARACTERS:
                yield from ids_in_pieces(vocabulary, line)
            yield ids if has_ended(vocabulary, line, ids) else ids + closing


def _blocks(pieces: Iterator[list[int]], length: int) -> Iterator[list[int]]:
    pending: list[int] = []
    for piece in pieces:
        pending += piece
        whole = len(pending) - len(pending) % length
        yield from (pending[start : start + length] for start in range(0, whole, length))
        del pending[:whole]
    if pending:
        yield pending

"""Token ids for text that needs no chat template: a prompt with its completion, or plain text."""

from collections.abc import Iterator
from typing import NamedTuple

from abreast.data import Row, Table
from abreast.errors import UsageError
from abreast.options import Settings
from abreast.tasks.text import rows
from abreast.tasks.text.rows import IGNORED, EncodingLog
from abreast.tasks.text.vocabulary import PIECE_CHARACTERS, Vocabulary, ids_in_pieces, shortened


class Dialogue(NamedTuple):
    """A prompt and its answer as the model sees them."""

    input_ids: list[int]
    labels: list[int]
    prompt_ids: list[int]
    """What to generate from: all before the last answer."""
    answer: str
    stop_ids: set[int]
    """The tokens with which the model is taught to end an answer."""


def encode_completions(vocabulary: Vocabulary, prompts: list[str], answers: list[str]) -> list[Dialogue]:
    """The prompt keeps the ids that it has by itself, since it is tokenised by itself at inference."""
    opening, closing = vocabulary.special_affixes[0], vocabulary.end_ids
    prompts = [shortened(vocabulary, prompt, vocabulary.max_length, keep_end=True) for prompt in prompts]
    kept_answers = [shortened(vocabulary, answer, vocabulary.max_length) for answer in answers]
    all_prompt_ids = vocabulary.ids(prompts)
    all_answer_ids = _continuations(vocabulary, prompts, all_prompt_ids, kept_answers)
    dialogues = []
    for prompt_ids, answer, answer_ids in zip(all_prompt_ids, answers, all_answer_ids, strict=True):
        prompt_ids = _starting_with(opening, prompt_ids) or closing
        if answer and not _has_ended(vocabulary, answer, answer_ids):
            answer_ids = answer_ids + closing
        labels = [IGNORED] * len(prompt_ids) + answer_ids
        dialogues.append(Dialogue(prompt_ids + answer_ids, labels, prompt_ids, answer, set(closing)))
    return dialogues


def _starting_with(opening: list[int], ids: list[int]) -> list[int]:
    """Put the tokenizer's opening tokens before the ids, unless the text has spelled them out."""
    return ids if ids[: len(opening)] == opening else opening + ids


def _has_ended(vocabulary: Vocabulary, text: str, ids: list[int]) -> bool:
    """Whether a text closes with the end-of-text token already, or with that and white space."""
    eos = vocabulary.tokenizer.eos_token
    return ids[-1:] == vocabulary.end_ids or bool(eos and text.rstrip().endswith(eos))


def _continuations(
    vocabulary: Vocabulary, prompts: list[str], all_prompt_ids: list[list[int]], answers: list[str]
) -> list[list[int]]:
    """Tokenise each answer as it stands after its prompt. Alone, it may get a space before it."""
    all_joined = vocabulary.ids([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
    unknown = [vocabulary.tokenizer.unk_token_id]
    continuations: list[list[int]] = []
    straddling = []
    for index, (prompt_ids, joined) in enumerate(zip(all_prompt_ids, all_joined, strict=True)):
        continuations.append(joined[len(prompt_ids) :])
        if joined[: len(prompt_ids)] != prompt_ids or prompt_ids[-1:] == unknown:
            straddling.append(index)
    if not straddling:
        return continuations
    # A token of the joined text lies across the boundary. A line break stands in for the prompt there.
    texts = [answers[index] for index in straddling]
    line_break, *after_break = vocabulary.ids(["\n", *("\n" + text for text in texts)])
    for index, ids, alone in zip(straddling, after_break, vocabulary.ids(texts), strict=True):
        is_apart = ids[: len(line_break)] == line_break
        continuations[index] = ids[len(line_break) :] if is_apart else alone
    return continuations


def plain_text_ids(
    table: Table, settings: Settings, vocabulary: Vocabulary, log: EncodingLog, *, causal: bool
) -> Iterator[list[int]]:
    """Yield an example for each row, or all rows joined and cut into blocks."""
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
            yield _starting_with(before, block) + after
        return
    for batch, lines in rows.in_batches((row, shortened(vocabulary, text, limit)) for row, text in kept):
        for row, line, ids in zip(batch, lines, vocabulary.ids(lines), strict=True):
            # A text may spell out the special tokens that the tokenizer would add.
            if ids[: len(before)] == before:
                ids = ids[len(before) :]
            if after and ids[-len(after) :] == after:
                ids = ids[: -len(after)]
            if not _has_ended(vocabulary, line, ids):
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
            yield ids if _has_ended(vocabulary, line, ids) else ids + closing


def _blocks(pieces: Iterator[list[int]], length: int) -> Iterator[list[int]]:
    pending: list[int] = []
    for piece in pieces:
        pending += piece
        whole = len(pending) - len(pending) % length
        yield from (pending[start : start + length] for start in range(0, whole, length))
        del pending[:whole]
    if pending:
        yield pending

"""Decodes stored examples, to show the user what will be trained."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from abreast.data import TokenStore
from abreast.fast_paths.batch_layout import sequences_of
from abreast.tasks.base import Task
from abreast.tasks.classification import Classification, MultiLabelClassification
from abreast.tasks.examples import Example, Examples
from abreast.tasks.masked_lm import MaskedLM
from abreast.tasks.seq2seq import Seq2Seq
from abreast.tasks.text.rows import IGNORED
from abreast.tasks.text_task import TextTask
from abreast.tasks.token_classification import TokenClassification


class Segment(NamedTuple):
    text: str
    is_target: bool = False


@dataclass(frozen=True)
class DecodedExample:
    input: str
    """Every token that the model is given."""
    targets: list[str]
    """One text for each run of trained tokens, or each label or tag."""
    segments: list[Segment]
    """The input with the targets in their places, or after it where they are not part of it."""


@dataclass(frozen=True)
class Preview:
    task: str
    columns: dict[str, list[str]]
    """The names of those that are `read` and `unread`."""
    classes: dict[str, int]
    examples: list[DecodedExample]

    @classmethod
    def of(cls, task: Task, store: TokenStore, count: int) -> "Preview":
        """Decode the first `count` training examples, with the masks of the first epoch."""
        examples = itertools.islice(Examples(store, task.settings.seed), count)
        decoded = [_decoded(task, example) for example in examples]
        return cls(task.name, store.metadata["columns"], store.metadata.get("class_counts", {}), decoded)

    def as_json(self) -> dict[str, Any]:
        examples = [{"input": example.input, "targets": example.targets} for example in self.examples]
        classes = {"classes": self.classes} if self.classes else {}
        return {"task": self.task, "columns": self.columns, **classes, "examples": examples}


def _decoded(task: Task, example: Example) -> DecodedExample:
    if not isinstance(task, TextTask):  # only its author knows which fields are targets
        texts = [_text(task, ids) for name, ids in example.items() if name.endswith("input_ids")]
        others = {name: np.asarray(value).tolist() for name, value in example.items()}
        fields = [
            f"{name}: {value}" for name, value in others.items() if not name.endswith(("_ids", "_mask"))
        ]
        return _with_targets_after("\n".join(texts), fields)
    if task.sequence_roles:
        return _decoded_sequences(task, sequences_of(example))
    if isinstance(task, MaskedLM):
        example = task.masked(example)
    ids, labels = example["input_ids"], example["labels"]
    if isinstance(task, TokenClassification):
        return _decoded_tags(task, ids, labels)
    if isinstance(task, MultiLabelClassification):
        return _with_targets_after(_text(task, ids), [task.classes[n] for n in labels if n != IGNORED])
    if isinstance(task, Classification):
        names = None if task.labels.one_logit else task.labels.names
        return _with_targets_after(
            _text(task, ids), [names[each] if names else f"{each:g}" for each in labels]
        )
    if isinstance(task, Seq2Seq):
        return _with_targets_after(
            _text(task, ids), [_text(task, labels[run]) for run, on in _runs(labels) if on]
        )
    if not isinstance(task, MaskedLM):
        labels = np.append(IGNORED, labels[1:])  # nothing comes before the first token, to predict it from
    targets = [_text(task, labels[run]) for run, is_target in _runs(labels) if is_target]
    return DecodedExample(
        _text(task, ids), targets, _segments(task, np.where(labels == IGNORED, ids, labels), labels)
    )


def _decoded_sequences(task: TextTask, sequences: list[Any]) -> DecodedExample:
    """Show each sequence by its role. The targets are the answers, or else the texts that are compared."""
    roles, segments, targets = task.sequence_roles, [], []
    for number, sequence in enumerate(sequences):
        role, ids = roles[min(number, len(roles) - 1)], sequence["input_ids"]
        if "labels" in sequence:
            own = _segments(task, ids, sequence["labels"])
        else:
            own = [Segment(_text(task, ids), role != "anchor")]
        segments += [Segment(f"{' ' * bool(number)}{role}: "), *own]
        targets += [text.strip() for text, is_target in own if is_target]
    return DecodedExample("\n".join(_text(task, each["input_ids"]) for each in sequences), targets, segments)


def _decoded_tags(task: TokenClassification, ids: np.ndarray, labels: np.ndarray) -> DecodedExample:
    """Show each tag after the token that carries it."""
    segments, start = [], 0
    for at in np.flatnonzero(labels != IGNORED).tolist():
        segments += [
            Segment(_run_text(task, ids, slice(start, at + 1))),
            Segment(task.tags[labels[at]], True),
        ]
        start = at + 1
    segments.append(Segment(_run_text(task, ids, slice(start, len(ids)))))
    return DecodedExample(_text(task, ids), [text for text, is_target in segments if is_target], segments)


def _with_targets_after(text: str, targets: list[str]) -> DecodedExample:
    marked = [segment for target in targets for segment in (Segment(" -> "), Segment(target, True))]
    return DecodedExample(text, targets, [Segment(text), *marked])


def _runs(labels: np.ndarray) -> list[tuple[slice, bool]]:
    """Cut the positions into runs, and say of each whether it is trained."""
    is_target = labels != IGNORED
    cuts = [0, *(np.flatnonzero(np.diff(is_target)) + 1), len(labels)] if len(labels) else []
    return [(slice(start, end), bool(is_target[start])) for start, end in itertools.pairwise(cuts)]


def _segments(task: Task, ids: np.ndarray, labels: np.ndarray) -> list[Segment]:
    return [Segment(_run_text(task, ids, run), is_target) for run, is_target in _runs(labels)]


def _run_text(task: Task, ids: np.ndarray, run: slice) -> str:
    # Decoded alone, a run would lose the space that joins it to the token before.
    start = max(run.start - 1, 0)
    before, joined = _text(task, ids[start : run.start]), _text(task, ids[start : run.stop])
    return joined.removeprefix(before) if joined.startswith(before) else _text(task, ids[run])


def _text(task: Task, ids: np.ndarray) -> str:
    tokenizer = task.vocabulary.optional_tokenizer
    if tokenizer is None:
        return " ".join(map(str, ids.tolist()))
    return tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)

"""Scores the tags of words: by entity where they mark spans, and otherwise word by word."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_OUTSIDE = "O"
_NO_ENTITY = re.compile(r"[o0x_-]|out(side)?|other|none|pad|[\[<].*[\]>]", re.IGNORECASE)
"""The tag outside all entities, and those that some corpora give to padding and special tokens."""
_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (r"(?P<role>[BIMELSUW])([-_:.](?P<type>.+))?", r"((?P<type>.+)[-_:.])?(?P<role>[BIMELSUW])")
]
_SECOND_TAG = re.compile(r"[|+,;/ ][BIMELSU]-|-[BIMELSU][|+,;/ ]")
"""In the tag of a word that lies within two entities, such as B-ORG|I-LOC."""


class SpanTag(NamedTuple):
    type: str | None
    may_continue: bool
    """Whether it joins an open entity of its type."""
    stays_open: bool


Scheme = Mapping[str, SpanTag]


def span_scheme(names: Sequence[str]) -> Scheme | None:
    """Return what each tag of an entity means, or None unless all tags have a plain meaning.

    The letters are those of BIO, IOE, BIOES, BILOU, BMES and BMEWO, before or after the type.
    """
    inside = {name for name in names if not _NO_ENTITY.fullmatch(name)}
    for form in _FORMS:
        found = {name: match for name in inside if (match := form.fullmatch(name))}
        roles = {name: match["role"].upper() for name, match in found.items()}
        if len(found) == len(inside) and {"B", "I"} & {*roles.values()}:
            if any(map(_SECOND_TAG.search, inside)):
                return None
            return {
                name: SpanTag(found[name]["type"], role in "IMEL", role in "BIM")
                for name, role in roles.items()
            }
    return None


def tags_outside_scheme(names: Sequence[str]) -> list[str]:
    """Return the tags that keep the others, which look like those of entities, from being scored so."""
    inside = [name for name in names if not _NO_ENTITY.fullmatch(name)]
    typed = [
        [name for name in inside if (match := form.fullmatch(name)) and match["type"]] for form in _FORMS
    ]
    usual = [name for name in max(typed, key=len) if not _SECOND_TAG.search(name)]
    return [name for name in inside if name not in usual] if usual and not span_scheme(names) else []


def entities(tags: Sequence[str], scheme: Scheme) -> set[tuple[str | None, int, int]]:
    """Return each entity's type, start and end. As in conlleval, an I- that continues nothing begins one."""
    found: list[tuple[str | None, int, int]] = []
    is_open = False
    for position, tag in enumerate(map(scheme.get, tags)):
        if tag is not None:
            continues = is_open and tag.may_continue and tag.type == found[-1][0]
            start = found.pop()[1] if continues else position
            found.append((tag.type, start, position + 1))
        is_open = tag is not None and tag.stays_open
    return set(found)


class TagTally:
    """Counts what the scores need, a sentence at a time. Without a scheme they are over words."""

    def __init__(self, scheme: Scheme | None) -> None:
        self._scheme = scheme
        self._hits: Counter[str] = Counter()
        self._guesses: Counter[str] = Counter()
        self._truths: Counter[str] = Counter()
        self._entities: Counter[str] = Counter()

    @property
    def words(self) -> int:
        return self._truths.total()

    def add(self, guesses: Sequence[str], truths: Sequence[str]) -> None:
        self._hits.update(truth for guess, truth in zip(guesses, truths, strict=True) if guess == truth)
        self._guesses.update(guesses)
        self._truths.update(truths)
        if self._scheme:
            guessed, true = entities(guesses, self._scheme), entities(truths, self._scheme)
            self._entities.update(hits=len(guessed & true), guessed=len(guessed), true=len(true))

    def scores(self) -> dict[str, float]:
        """Accuracy is always over words."""
        hits, guesses, truths = self._hits, self._guesses, self._truths
        if self._scheme:
            scores = _scores(**self._entities)
        else:
            tags = sorted({*guesses, *truths} - {_OUTSIDE}) or [_OUTSIDE]
            each = [_scores(hits[tag], guesses[tag], truths[tag]) for tag in tags]
            scores = {name: sum(score[name] for score in each) / len(each) for name in each[0]}
        return scores | {"accuracy": hits.total() / self.words}


def _scores(hits: int, guessed: int, true: int) -> dict[str, float]:
    return {
        "precision": hits / max(guessed, 1),
        "recall": hits / max(true, 1),
        "f1": 2 * hits / max(guessed + true, 1),
    }

"""Scores generated text, predicted classes and numbers, and the tags of words."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import regex

ROUGE_NAMES = ("rouge1", "rouge2", "rougeL")

# These scripts put no spaces between words. Line_Break=SA covers Thai, Lao, Khmer, Burmese and their kin.
_UNSPACED = r"[\p{L}\p{Nl}]&&[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Line_Break=SA}]--\p{Lm}"
_UNSPACED_LETTER = regex.compile(rf"(?V1)[{_UNSPACED}]")
_ROUGE_TOKEN = regex.compile(rf"(?V1)[{_UNSPACED}]\p{{M}}*|(?:[[\p{{L}}\p{{Nd}}]--[{_UNSPACED}]]\p{{M}}*)+")
_LETTER = regex.compile(r"\p{L}")
_NON_LATIN_LETTER = regex.compile(r"(?V1)[\p{L}--\p{Latin}]")
_HAN = regex.compile(r"\p{Han}")
_BLEU_ORDER = 4
_OUTSIDE = "O"
_NO_ENTITY = re.compile(r"[o0x_-]|out(side)?|other|none|pad|[\[<].*[\]>]", re.IGNORECASE)
"""The tag outside all entities, and those that some corpora give to padding and special tokens."""
_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (r"(?P<role>[BIMELSUW])([-_:.](?P<type>.+))?", r"((?P<type>.+)[-_:.])?(?P<role>[BIMELSUW])")
]
_SECOND_TAG = re.compile(r"[|+,;/ ][BIMELSU]-|-[BIMELSU][|+,;/ ]")
"""In the tag of a word that lies within two entities, such as B-ORG|I-LOC."""


def rouge(pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
    """Return the mean F-measures, from 0 to 100, of pairs of an answer and its reference."""
    from rouge_score.rouge_scorer import RougeScorer

    tokenizer = _RougeTokenizer()
    scorer = RougeScorer(ROUGE_NAMES, tokenizer=tokenizer)
    scores = []
    for answer, reference in pairs:
        score = {name: each.fmeasure for name, each in scorer.score(reference, answer).items()}
        if _is_written_in(_NON_LATIN_LETTER, reference) and len(tokenizer.tokenize(reference)) == 1:
            score["rouge2"] = score["rouge1"]  # a single word has no bigram to match
        scores.append(score)
    return {name: 100 * float(np.mean([score[name] for score in scores])) for name in ROUGE_NAMES}


class _RougeTokenizer:
    """Splits text of any script into words. The tokenizer of rouge_score drops all but a-z and 0-9."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._stem = functools.cache(DefaultTokenizer(use_stemmer=True).tokenize)

    def tokenize(self, text: str) -> list[str]:
        tokens: list[str] = []
        for word in _ROUGE_TOKEN.findall(unicodedata.normalize("NFC", text).lower()):
            tokens += self._stem(word) if word.isascii() else [word]
        return tokens


def bleu(pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
    """Return the corpus BLEU, from 0 to 100, of pairs of an answer and its reference."""
    from sacrebleu import BLEU

    all_references = " ".join(reference for _, reference in pairs)
    is_chinese = len(_HAN.findall(all_references)) > 0.9 * len(_UNSPACED_LETTER.findall(all_references))
    by_word = BLEU(tokenize="13a").tokenizer
    by_character = BLEU(tokenize="zh" if is_chinese else "char").tokenizer
    answers, references = [], []
    for answer, reference in pairs:
        tokenize = by_character if _is_written_in(_UNSPACED_LETTER, reference) else by_word
        answers.append(tokenize(unicodedata.normalize("NFC", answer).rstrip()))
        references.append(tokenize(unicodedata.normalize("NFC", reference).rstrip()))
    order = _BLEU_ORDER
    if _is_written_in(_NON_LATIN_LETTER, all_references):
        # An n-gram that is longer than every reference cannot match, and would make the score 0.
        order = min(order, max(len(reference.split()) for reference in references))
    scorer = BLEU(tokenize="none", force=True, max_ngram_order=order)
    return {"bleu": min(scorer.corpus_score(answers, [references]).score, 100.0)}


def _is_written_in(script: regex.Pattern[str], text: str) -> bool:
    """Return whether over a fifth of the letters are of the script, so that a quoted name does not count."""
    return 5 * len(script.findall(text)) > len(_LETTER.findall(text))


def class_scores(pairs: np.ndarray, classes: int) -> dict[str, float]:
    """Return accuracy, and the F1 of class 1 among two classes or else the mean over those that occur."""
    guesses, truths = pairs.T
    hits = np.bincount(truths[guesses == truths], minlength=classes)
    mentions = np.bincount(pairs.ravel(), minlength=classes)
    f1 = (2 * hits / mentions.clip(1))[[1] if classes == 2 else mentions > 0]
    return {"accuracy": float(hits.sum() / len(pairs)), "f1": float(f1.mean())}


def label_set_counts(guesses: np.ndarray, truths: np.ndarray) -> np.ndarray:
    """Reduce two tables of booleans, [examples, classes], to counts that add up over the parts of a split."""
    rows = [(guesses == truths).all(1).sum(), len(truths)]
    return np.column_stack([rows, [(guesses & truths).sum(0), guesses.sum(0) + truths.sum(0)]])


def label_set_scores(counts: np.ndarray) -> dict[str, float]:
    """Score what `label_set_counts` gives. The macro F1 is over the classes that occur."""
    (right, rows), (hits, mentions) = counts[:, 0], counts[:, 1:]
    micro = float(2 * hits.sum() / max(mentions.sum(), 1))
    macro = float((2 * hits / mentions.clip(1)).sum() / max(np.count_nonzero(mentions), 1))
    return {"accuracy": float(right / rows), "f1": micro, "f1_micro": micro, "f1_macro": macro}


def regression_scores(pairs: np.ndarray) -> dict[str, float]:
    guesses, truths = pairs.astype(float).T
    pearson = np.corrcoef(guesses, truths)[0, 1] if guesses.std() and truths.std() else 0
    return {"mse": float(np.mean((guesses - truths) ** 2)), "pearson": float(pearson)}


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

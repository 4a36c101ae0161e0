"""Scores generated text with ROUGE and BLEU, and predictions of classes and numbers."""

import functools
import unicodedata
from collections.abc import Sequence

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
    return {
        "accuracy": float(right / rows),
        "f1": micro,
        "f1_micro": micro,
        "f1_macro": macro,
    }


def regression_scores(pairs: np.ndarray) -> dict[str, float]:
    guesses, truths = pairs.astype(float).T
    pearson = np.corrcoef(guesses, truths)[0, 1] if guesses.std() and truths.std() else 0
    return {"mse": float(np.mean((guesses - truths) ** 2)), "pearson": float(pearson)}

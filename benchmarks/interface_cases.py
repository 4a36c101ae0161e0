"""A small model and real rows for each built-in task, for `interfaces.py`."""

import random
from dataclasses import replace
from pathlib import Path

import transformers
from conversations import short_exchanges
from peer_inputs import MODEL_KINDS, new_head
from workloads import DATA, WORKLOADS, Workload

import abreast

_GPT2, _MINILM = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
_TAGS = ["O", "B-LONG"]
_LARGE_STEPS = {"classification": 24, "token-classification": 24, "embedding": 12, "permutation-lm": 4}
"""The other tasks take two. Each then needs a few seconds of a CPU."""
NEW_TOKENS = 8


def _completions(rows: list[dict]) -> list[dict]:
    """With the space, a text has the same ids whether its two parts are joined before tokenising or after."""
    return [row | {"completion": " " + row["completion"]} for row in short_exchanges(rows)]


def _preferences(rows: list[dict]) -> list[dict]:
    rows = _completions(rows)
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
        for row, other in zip(rows[::2], rows[1::2], strict=False)
    ]


def _tagged_words(rows: list[dict]) -> list[dict]:
    """The shared data has no tags, and which words carry one does not change the time."""
    sentences = (row["text"].split() for row in rows)
    return [{"tokens": words, "tags": [_TAGS[len(word) > 6] for word in words]} for words in sentences]


def same_intent_pairs(rows: list[dict]) -> list[dict]:
    by_intent, draw = {}, random.Random(0)
    for row in rows:
        by_intent.setdefault(row["label"], []).append(row["text"])
    return [{"anchor": row["text"], "positive": draw.choice(by_intent[row["label"]])} for row in rows]


_DOLLY = replace(WORKLOADS["causal-lm"], model=_GPT2, convert=_completions)
_PAIRS = replace(_DOLLY, columns=("prompt", "chosen", "rejected"), convert=_preferences, batch_size=8)
_BANKING = replace(WORKLOADS["classification"], model=_MINILM, batch_size=16)
_WIKITEXT = replace(WORKLOADS["masked-lm"], max_length=128)
CASES = {
    case.task: case
    for case in [
        replace(WORKLOADS["seq2seq"], batch_size=8, max_length=256),
        _DOLLY,
        _WIKITEXT,
        replace(_WIKITEXT, task="permutation-lm"),
        _BANKING,
        replace(_BANKING, task="token-classification", columns=("tokens", "tags"), convert=_tagged_words),
        replace(_PAIRS, task="dpo"),
        replace(_PAIRS, task="reward"),
        replace(_BANKING, task="embedding", columns=("anchor", "positive"), convert=same_intent_pairs),
    ]
}


def sample(case: Workload, size: str, action: str, scale: int, seed: int) -> list[dict]:
    """Four rows, or a large input. That has twice the rows without training, which costs less for a row."""
    large = scale * _LARGE_STEPS.get(case.task, 2) * case.batch_size * (1 if action == "train" else 2)
    every = case.rows(DATA)
    rows = random.Random(seed).sample(every, 4 if size == "small" else min(large, len(every)))
    if action == "predict" and case.task not in ("dpo", "reward"):
        return [{case.columns[0]: row[case.columns[0]]} for row in rows]
    return rows


def after_training(case: Workload, folder: Path) -> Workload:
    """dpo evaluates a model against the one that it was trained from, and so needs a run's folder."""
    options = {"model": case.model, "task": case.task, "devices": 1, "max_steps": 1, "save_strategy": "no"}
    abreast.train(options, train_file=case.rows(DATA)[:2], batch_size=2, output_dir=folder)
    return replace(case, model=str(folder))


def with_whole_model(case: Workload, folder: Path) -> Workload:
    """Saves a model with the task's head, if the published one has none, so that it can be evaluated too."""
    heads = {
        "classification": new_head(case, case.rows(DATA)),
        "token-classification": {"id2label": dict(enumerate(_TAGS))},
        "reward": {"num_labels": 1},
    }
    if case.task not in (*heads, "permutation-lm"):
        return case
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
    if case.task == "permutation-lm":  # no small XLNet is published, so this one has random weights
        sizes = {"d_model": 256, "n_layer": 4, "n_head": 4, "d_inner": 1024}
        model = transformers.XLNetLMHeadModel(transformers.XLNetConfig(vocab_size=len(tokenizer), **sizes))
    else:
        kind = getattr(transformers, f"AutoModelFor{MODEL_KINDS[case.task]}")
        model = kind.from_pretrained(case.model, **heads[case.task])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return replace(case, model=str(folder))

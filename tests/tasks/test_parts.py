"""A classifier is evaluated in parts, and keeps no logits unless it is to predict."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from support.encoding import prepare

from abreast.tasks import base
from abreast.tasks.examples import Examples

CLASSES = 100
KINDS = {
    "classes": lambda n: {"text": f"w{n % 50}", "label": f"c{n % CLASSES}"},
    "sets": lambda n: {"text": f"w{n % 50}", "labels": [f"c{n % CLASSES}", "c0"]},
    "numbers": lambda n: {"text": f"w{n % 50}", "label": n % 7 / 4},
    "tags": lambda n: {"tokens": [f"w{n % 50}", "w1"], "ner_tags": [f"B-{n % (CLASSES - 1)}", "O"]},
}


def evaluator(kind, rows):
    task, stores, _ = prepare("bert", [KINDS[kind](n) for n in range(rows)])
    table = np.random.default_rng(0).normal(size=(64, task.config.num_labels)).astype(np.float32)

    def predict(examples, _):
        logits = [table[example["input_ids"]] for example in examples]
        return logits if kind == "tags" else [each[1].tolist() for each in logits]

    engine = SimpleNamespace(predict=predict, evaluate=lambda _: 0.0)
    return lambda count, **options: task.evaluate(engine, Examples(stores["train"][:count], 0), **options)


@pytest.fixture(autouse=True)
def standard_loss(monkeypatch):
    monkeypatch.setattr("abreast.tasks.text_task.TextObjective.uses_own_loss", False)


@pytest.mark.parametrize("kind", KINDS)
def test_parts_give_the_result_of_the_whole(monkeypatch, kind):
    evaluate = evaluator(kind, 200)
    whole = evaluate(200, predict=True)
    monkeypatch.setattr(base, "_EXAMPLES_IN_PART", 33)
    cut = evaluate(200, predict=True)
    assert cut.metrics == pytest.approx(whole.metrics)
    assert evaluate(200).metrics == cut.metrics
    assert (cut.predictions, cut.details) == (whole.predictions, whole.details)
    np.testing.assert_equal(cut.raw, whole.raw)


@pytest.mark.parametrize("kind", ["classes", "sets", "tags"])
def test_memory_does_not_grow_by_the_logits(monkeypatch, kind):
    monkeypatch.setattr(base, "_EXAMPLES_IN_PART", 100)
    evaluate, peaks = evaluator(kind, 1200), []
    for count in (200, 1200):
        tracemalloc.start()
        evaluate(count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 1000 * CLASSES  # a quarter of the further examples' logits in fp32

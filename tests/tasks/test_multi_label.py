"""Rows with several labels. The data is model-written."""

from types import SimpleNamespace

import pytest
import torch
from support import tiny
from support.encoding import prepare

from abreast.errors import UsageError
from abreast.tasks.examples import Examples

MULTI_LABEL = "multi_label_classification"
COLUMNS = [{"text": "w1", "rude": 1, "spam": 0}, {"text": "w2", "rude": 1, "spam": 1}]


def labelled(*cells):
    return [{"text": "w1", "labels": cell} for cell in cells]


def sets_of(task, store):
    return [" ".join(task.classes[n] for n in example["labels"] if n >= 0) for example in store]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (labelled(["b", "a"], [], None, ["b"]), ["a b", "", "b"]),
        (labelled('["b", "a"]', "[]", "['b']"), ["a b", "", "b"]),
        (labelled("a,b", "b, a", "c"), ["a b", "a b", "c"]),
        (labelled("a|b", "b|c", "c"), ["a b", "b c", "c"]),
        (labelled("3", "7", "3,7", "1,3,7"), ["3", "7", "3 7", "1 3 7"]),
        (labelled([0, 1], [1], [5]), ["0 1", "1", "5"]),
        (labelled([1, 0, 1], [0.0, 0.0, 0.0]), ["0 2", ""]),
        (labelled([1, 0], [1, 1]), ["0", "0 1"]),
        ([{"input_ids": [8, 9, 10], "labels": labels} for labels in ([0, 2], [1])], ["0 2", "1"]),
        (COLUMNS, ["rude", "rude spam"]),
        ([{"id": 0, "comment_text": "w1 w2 w3", "1": 1, "2": 0}], ["1"]),
    ],
)
def test_each_form_gives_the_sets(rows, expected):
    task, stores, _ = prepare("bert", rows, validation_file=rows)
    assert (task.name, task.config.problem_type) == ("classification", MULTI_LABEL)
    assert sets_of(task, stores["train"]) == sets_of(task, stores["validation"]) == expected


@pytest.mark.parametrize(
    ("rows", "options", "names"),
    [
        (labelled(["a"], ["b"]), {}, ["a", "b"]),
        (labelled("Lyon, France", "Nice, France"), {}, ["Lyon, France", "Nice, France"]),
        (labelled("[0,5]", "[5,9]"), {}, ["[0,5]", "[5,9]"]),
        (labelled("a,b", "b,a"), {"regression": False}, ["a,b", "b,a"]),
        (COLUMNS, {"target_column": "spam"}, ["0", "1"]),
    ],
)
def test_single_labels_stay_single(rows, options, names):
    task, _, _ = prepare("bert", rows, **options)
    assert (task.labels.names, task.config.problem_type) == (names, "single_label_classification")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (labelled("Lyon, France", "France"), {}, "may list several classes, or be the name of one"),
        (labelled("3", "7", "3,7"), {}, "decimal comma"),
        (labelled([0.2, 0.8]), {}, "fractions"),
        (labelled([1, 0, 1], [1, 0]), {}, "row 2.*each of the 3 classes"),
        (labelled(["a", "b"]), {"validation_file": labelled(["a", "c"])}, "'c' does not occur"),
        (labelled(["a", "b"]), {"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ([{**row, "stars": 4} for row in COLUMNS], {}, "give --task classification"),
        ([*COLUMNS, {"text": "w1", "rude": 1, "spam": None}], {}, "row 3.*spam is empty"),
        (COLUMNS, {"validation_file": [{"text": "w1", "rude": 1}]}, "no column for 'spam'"),
    ],
)
def test_refusals_name_the_cause(rows, options, message):
    with pytest.raises(UsageError, match=message):
        prepare("bert", rows, **options)


@pytest.mark.parametrize(("rows", "numbers"), [(labelled("rude"), [2]), (COLUMNS[::-1], [0, 2])])
def test_a_trained_head_keeps_its_order_and_its_kind(rows, numbers):
    names = ["spam", "kind", "rude"]
    head = {"architectures": ["BertForSequenceClassification"], "problem_type": MULTI_LABEL}
    task, stores, _ = prepare(
        "bert", rows, config=tiny.config("bert", id2label=dict(enumerate(names)), **head)
    )
    assert (task.classes, stores["train"][0]["labels"].tolist()) == (names, numbers)


def test_predictions_are_lists_of_names_and_only_labelled_rows_are_scored():
    rows = labelled(["a", "b"], ["a"], [], None)
    task, stores, _ = prepare("bert", rows, test_file=rows)
    logits = [[1.0, 1.0], [1.0, 1.0], [-1.0, -1.0], [-1.0, 1.0]]
    evaluation = task.evaluate(
        SimpleNamespace(predict=lambda *_: logits), Examples(stores["test"], 0), predict=True
    )
    assert evaluation.predictions == [["a", "b"], ["a", "b"], [], ["b"]]
    loss = torch.nn.BCEWithLogitsLoss()(torch.tensor(logits[:3]), torch.tensor([[1.0, 1], [1, 0], [0, 0]]))
    assert evaluation.metrics == pytest.approx(
        {"loss": loss.item(), "accuracy": 2 / 3, "f1": 6 / 7, "f1_micro": 6 / 7, "f1_macro": 5 / 6}
    )
    assert task.probabilities(torch.zeros(1, 2)) == [{"a": 0.5, "b": 0.5}]

"""A classifier with one logit, on labels that say no and yes."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from support import tiny
from support.encoding import prepare
from torch.nn.functional import binary_cross_entropy_with_logits

from abreast.errors import UsageError
from abreast.tasks.examples import Examples
from abreast.training.outputs import prediction_rows


def reranker(**changes):
    return tiny.config("bert", num_labels=1, architectures=["BertForSequenceClassification"], **changes)


def pairs(*labels):
    return [{"query": "w1", "passage": f"w{n} w3", "label": label} for n, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("labels", "config", "options", "targets"),
    [
        ((0, 1), {}, {}, [0, 1]),
        (("1.0", "0"), {}, {}, [1, 0]),
        ((True, False), {}, {}, [1, 0]),
        ((1, 1), {"problem_type": "multi_label_classification"}, {}, [1, 1]),
        ((1, 0.25), {"problem_type": "multi_label_classification"}, {}, [1, 0.25]),
        ((0, 0.25), {"sentence_transformers": {}}, {}, [0, 0.25]),
        ((0, 0.25), {}, {}, None),
        ((0, 1, 2), {}, {}, None),
        ((0, 1), {"problem_type": "regression"}, {}, None),
        ((0, 1), {}, {"regression": True}, None),
    ],
)
def test_the_loss_is_the_one_that_the_head_was_trained_with(labels, config, options, targets):
    task, stores, _ = prepare("bert", pairs(*labels), config=reranker(**config), **options)
    model = transformers.BertForSequenceClassification(task.config).eval()
    batch = task.collate(list(Examples(stores["train"], 0)))
    logits = model(**batch.inputs).logits
    if targets is None:
        wanted = (logits[:, 0] - torch.tensor(labels)).square().sum()
    else:
        wanted = binary_cross_entropy_with_logits(
            logits[:, 0], torch.tensor(targets).float(), reduction="sum"
        )
    assert logits.shape[1] == 1
    torch.testing.assert_close(task.loss_of_logits(logits, batch, 0), wanted)
    torch.testing.assert_close(task.loss(model, batch)[0], wanted)  # the model's own, by its problem_type


def test_it_is_scored_as_two_classes_and_predicts_its_logit_at_the_place_of_the_row(tmp_path):
    (tmp_path / "new.csv").write_text("query,passage,label\nw1,w2,1\n,,\nw1,w3,0\nw1,w4,\nw1,w5,1\n")
    task, stores, _ = prepare("bert", pairs(0, 1), config=reranker(), test_file=str(tmp_path / "new.csv"))
    logits, examples = torch.tensor([2.0, -1.0, 0.5, -3.0]), Examples(stores["test"], 0)
    engine = SimpleNamespace(predict=lambda *_: logits[:, None].tolist())
    evaluation = task.evaluate(engine, examples, predict=True)
    loss = binary_cross_entropy_with_logits(logits[[0, 1, 3]], torch.tensor([1.0, 0, 1])).item()
    assert evaluation.metrics == pytest.approx({"loss": loss, "accuracy": 2 / 3, "f1": 2 / 3})
    rows = prediction_rows(evaluation, examples)
    assert [(row["index"], row["prediction"]) for row in rows] == [(0, 2), (2, -1), (3, 0.5), (4, -3)]
    assert [row["scores"]["1"] for row in rows] == pytest.approx(logits.sigmoid().tolist())


def test_a_label_that_is_no_probability_is_refused():
    with pytest.raises(UsageError, match="'3' is not from 0 to 1"):
        prepare("bert", pairs(0, 1), config=reranker(), validation_file=pairs(3))

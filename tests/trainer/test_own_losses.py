"""Which losses of the user's are split over micro-batches, and what they are a mean over."""

import re

import pytest
import torch
import transformers
from support import tiny
from torch.nn.functional import cross_entropy

from abreast.frontends.reading import BatchReader, ExampleKey
from abreast.frontends.splittable import LossProbe, count_next_tokens, find_counter

RARE = 40
ROWS = [{"input_ids": list(range(5, 8 + size)), "labels": list(range(5, 8 + size))} for size in range(4)]


@pytest.fixture
def model():
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, eos_token_id=9, **shape))


def outcome(model, of_tokens):
    def loss(model, batch, count):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        return of_tokens(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), count)

    reader = BatchReader(ROWS, transformers.DataCollatorForSeq2Seq(tiny.tokenizer()), 0)
    return find_counter(
        LossProbe.of(model, torch.device("cpu")), loss, reader, [ExampleKey(0, i) for i in range(4)]
    )


def each(logits, labels):
    return cross_entropy(logits, labels, reduction="none")


def weighted(logits, labels, count):
    weights = (labels != -100) * (1 + 9 * (labels == RARE))
    return (each(logits, labels) * weights).sum() / weights.sum()


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels, count: cross_entropy(logits, labels),
        lambda logits, labels, count: each(logits, labels).sum() / count,
        lambda logits, labels, count: each(logits, labels).sum() / (labels != -100).sum().clamp(min=1),
        lambda logits, labels, count: each(logits, labels)[labels != -100].mean(),
    ],
)
def test_a_causal_models_loss_is_a_mean_over_all_but_first_tokens(model, loss):
    assert outcome(model, loss) is count_next_tokens


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (weighted, "divides by a figure"),
        (
            lambda logits, labels, _: cross_entropy(logits, labels) * (2 if RARE in labels else 1),
            "reads the values",
        ),
        (lambda logits, labels, _: cross_entropy(logits[labels != RARE], labels[labels != RARE]), "selects"),
        (lambda logits, labels, _: cross_entropy(logits, labels.masked_fill(labels == RARE, -100)), "other"),
        (lambda logits, labels, _: cross_entropy(logits, labels).clamp(max=20), "bounds"),
    ],
)
def test_a_loss_that_is_no_mean_only_for_examples_that_were_not_tried_is_not_split(model, loss, reason):
    assert reason in outcome(model, loss)


def test_a_loss_that_fails_on_one_example_is_not_split_and_its_error_is_named(model):
    def needs_two(logits, labels, count):
        assert len(labels) > 6, "too few"
        return cross_entropy(logits, labels)

    assert re.search(r"AssertionError at test_own_losses.py:\d+ \(too few", outcome(model, needs_two))


def test_a_fault_in_abreasts_own_code_is_not_taken_for_the_users(model):
    reader = BatchReader(ROWS, transformers.DataCollatorForSeq2Seq(tiny.tokenizer()), 0)
    with pytest.raises(AttributeError, match="epoch"):
        find_counter(LossProbe.of(model, torch.device("cpu")), None, reader, [(0, 0)])

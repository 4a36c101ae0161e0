"""What is cut by default, and what happens to rows that a cut leaves without targets."""

import pytest
import transformers
from support import tiny

import abreast
from abreast.errors import UsageError
from abreast.options import resolve
from abreast.tasks.text.vocabulary import Vocabulary

LLAMA, T5 = ("llama", "causal-lm"), ("t5", "seq2seq")
ROOMY = {"max_position_embeddings": 4096}
SHORT = {"prompt": "w1", "completion": "w2"}


def words(count):
    return " ".join(["w3"] * count)


def longest(prepared, field="input_ids"):
    return int(prepared.stores["train"].lengths(field).max())


@pytest.mark.parametrize(
    ("model_type", "changes", "inputs", "targets"),
    [
        ("llama", ROOMY, 4096, 4096),
        ("qwen2", ROOMY | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, 16384, 16384),
        ("gpt2", {}, 1024, 1024),
        ("mpt", {}, 2048, 2048),
        ("roberta", {"max_position_embeddings": 514}, 512, 512),
        ("mpnet", {"max_position_embeddings": 514}, 512, 512),
        ("led", {}, 16384, 1024),
        ("t5", {}, 2**20, 2**20),
    ],
)
def test_the_default_limit_is_the_models_and_not_the_tokenizers(model_type, changes, inputs, targets):
    tokenizer = tiny.tokenizer()
    stating_less = type("Tokenizer", (), {"model_max_length": 256, "__len__": lambda _: len(tokenizer)})()
    config = transformers.AutoConfig.for_model(model_type, **changes)
    vocabulary = Vocabulary(resolve({"model": "unused"}), config, stating_less)
    assert (vocabulary.max_length, vocabulary.max_target_length) == (inputs, targets)


@pytest.mark.parametrize(
    ("row", "options", "tokens"),
    [
        ({"prompt": words(1100), "completion": "w4"}, {}, 1102),
        ({"prompt": words(1100), "completion": "w4"}, {"packing": True}, 1102),
        ({"prompt": words(1100), "completion": "w4"}, {"streaming": True, "max_steps": 1}, 1102),
        ({"text": words(1100)}, {}, 1101),
        ({"text": words(1100)}, {"line_by_line": False}, 1024),
        ({"prompt": words(1100), "chosen": " w4", "rejected": " w5"}, {}, 2 * 1102),
    ],
)
def test_a_long_row_is_kept_whole_and_planned_for(job, row, options, tokens):
    prepared = job(*LLAMA, [row] * 2, ROOMY, **options)
    assert longest(prepared) == prepared.task.planned_tokens == tokens
    assert "truncated" not in " ".join(prepared.notices)


def test_a_long_target_is_kept_whole_and_can_be_generated(job):
    prepared = job(*T5, [{"text": words(600), "summary": words(200)}])
    assert longest(prepared) >= 600
    assert longest(prepared, "labels") == prepared.task.new_tokens >= 200


@pytest.mark.parametrize(
    ("kept", "emptied"),
    [
        (SHORT, {"prompt": words(20), "completion": "w4"}),
        ({"input_ids": [5, 6], "labels": [-100, 6]}, {"input_ids": [5] * 20, "labels": [-100] * 19 + [5]}),
        (
            {"prompt": "w1", "chosen": " w4", "rejected": " w5"},
            {"prompt": words(20), "chosen": " w4", "rejected": " w5"},
        ),
    ],
)
def test_rows_left_without_targets_are_dropped_unless_they_are_most(job, kept, emptied):
    prepared = job(*LLAMA, [kept, emptied, kept], max_length=8)
    assert len(prepared.stores["train"]) == 2
    assert any(each.startswith("1 train row") and "max_length 8" in each for each in prepared.notices)
    with pytest.raises(UsageError, match=r"max_length 8 leaves 2 of the 3 rows .* raise max_length"):
        job(*LLAMA, [kept, emptied, emptied], max_length=8)


def test_most_targets_are_cut_off_only_on_request(job):
    rows = [{"text": words(200)}]
    with pytest.raises(UsageError, match=r"most targets.* give --max_length 64"):
        job("gpt2", "causal-lm", rows)
    assert longest(job("gpt2", "causal-lm", rows, max_length=64)) == 64


def test_a_row_that_the_memory_cannot_hold_is_refused_with_a_length_that_fits(job):
    plan = job(*T5, [{"text": words(9000), "summary": words(9000)}], memory_limit="700MiB").plan
    assert not plan.fits
    assert any("--max_length" in each and "--max_target_length" in each for each in plan.remedies)


def test_such_a_row_is_refused_before_an_evaluation_too(model_folder):
    rows, options = [{"text": words(30_000), "summary": "w4"}], {"use_cpu": True, "memory_limit": "700MiB"}
    with pytest.raises(UsageError, match=r"longest row has 30,00\d tokens.* give --max_length"):
        abreast.evaluate(model=model_folder(*T5), validation_file=rows, **options)


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({}, 1e-6),
        ({"lora_r": 2}, 1e-5),
        ({"task": "reward"}, 1e-4),
        ({"learning_rate": 5e-5}, 5e-5),
    ],
)
def test_preference_tasks_have_their_own_learning_rates(job, options, rate):
    prepared = job(*LLAMA, [{"prompt": "w1", "chosen": " w4", "rejected": " w5"}], **options)
    assert prepared.settings.learning_rate == rate
    assert any("learning_rate is" in each for each in prepared.notices) != ("learning_rate" in options)

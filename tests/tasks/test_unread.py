"""What a row holds is read as it was meant, known to be harmless, or refused."""

import numpy as np
import pandas
import pyarrow
import pytest
from support import chats, tiny
from support.chats import assistant, call, result, user
from support.encoding import prepare

from abreast.errors import UsageError

CHAT = [user("w1's"), assistant("w2\nw3")]
IDS = {"input_ids": [7, 8, 9, 10]}


def examples(model_type, rows, **options):
    tokenizer = chats.character_tokenizer(chats.TRL_TEMPLATES["qwen2_5"]) if model_type == "qwen2" else None
    task, stores, _ = prepare(model_type, rows, tokenizer, max_length=999 if tokenizer else 60, **options)
    fields = [{name: values.tolist() for name, values in each.items()} for each in stores["train"]]
    return type(task), fields, stores["train"].metadata.get("labels")


@pytest.mark.parametrize(
    ("model_type", "rows"),
    [
        ("llama", [{"messages": CHAT, "prompt": "w1's"}]),
        ("llama", [{"chat": CHAT}]),
        ("llama", [{"prompt": CHAT[:1], "completion": CHAT[1:]}]),
        ("llama", [{"instruction": "w1", "output": "w2", "history": [["w3", "w4"], ["w5", "w6"]]}]),
        ("llama", [{"prompt": CHAT[:1], "chosen": assistant("w4"), "rejected": assistant("w5")}]),
        ("llama", [IDS | {"labels": [-100, -100, 9, 10], "attention_mask": [1, 1, 1, 0]}]),
        (
            "qwen2",
            [
                {
                    "messages": [user("a"), assistant("", tool_calls=[call()]), result("b"), assistant("c")],
                    "tools": chats.TOOLS,
                    "chat_template_kwargs": {"enable_thinking": False},
                }
            ],
        ),
        ("bert", [{"tokens": ["w1", "'", "w2"], "ner_tags": ["B-PER", "O", "O"]}]),
        ("bert", [{"text": "w1", "labels": ["a", "b"]}, {"text": "w2", "labels": []}]),
        ("bert", [{"text": "w1", "labels": ["a"]}, {"text": "w2", "labels": ["b"]}]),
        ("bert", [{"anchor": "w1", "positive": ["w2"], "negatives": ["w3", "w4"]}]),
    ],
)
def test_lists_that_pandas_wrote_to_a_csv_give_the_same_examples(tmp_path, model_type, rows):
    frames = {"python": pandas.DataFrame(rows), "numpy": pyarrow.Table.from_pylist(rows).to_pandas()}
    wanted = examples(model_type, rows)
    for name, frame in frames.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
        assert examples(model_type, str(tmp_path / f"{name}.csv")) == wanted, name


@pytest.mark.parametrize(
    ("model_type", "row", "message"),
    [
        ("llama", {"input_ids": str(np.full(2000, 7))}, "left out, as NumPy does"),
        ("bert", {"tokens": str(np.full(2000, "w1")), "ner_tags": str(np.full(2000, "O"))}, "left out"),
        ("bert", {"tokens": "[w1, w2]", "ner_tags": "[O, B-PER]"}, "must be a list"),
        ("llama", {"messages": str(CHAT).replace("'", "\u2019")}, "cannot be read as a list"),
        ("bert", {"messages": str(CHAT)}, "holds chats, which masked-lm does not read"),
        ("llama", {"prompt": "w1", "completion": str(CHAT[1:])}, "completion holds messages"),
        ("llama", {"prompt": "w1", "completion": "w2", "tools": chats.TOOLS}, "not be given 'tools'"),
        ("llama", {"messages": CHAT, "functions": chats.TOOLS}, "not be given 'functions'"),
        ("llama", {"text": "w1", "sample_weight": "0.5"}, "'sample_weight' looks like a weight"),
        ("llama", {"chosen": "w1 w2", "rejected": "w1 w3", "Weight": 2}, "'Weight' looks like a weight"),
        ("t5", {"text": "w1", "target": "w2", "loss": False}, "turn the row's loss off"),
        ("llama", IDS | {"loss_mask": [0, 0, 1, 1]}, "'loss_mask' looks like a mask"),
        ("t5", IDS | {"labels": [7], "completion_mask": "[0 0 1 1]"}, "'completion_mask' looks like a mask"),
        ("llama", IDS | {"position_ids": [0, 1, 0, 1]}, "packed row"),
        ("llama", IDS | {"seq_lengths": [2, 2]}, "packed row"),
    ],
)
def test_what_would_be_lost_is_refused(model_type, row, message):
    with pytest.raises(UsageError, match=message):
        prepare(model_type, [row])


def test_every_row_is_checked():
    with pytest.raises(UsageError, match="row 1: messages must be a list"):
        prepare("llama", [{"messages": "w1"}, {"messages": str(CHAT)}])
    rows = [{"text": "w1", "label": number % 2, "weight": 1} for number in range(1200)]
    with pytest.raises(UsageError, match="row 1201: the column 'weight'"):
        prepare("bert", [*rows, rows[0] | {"weight": 3}])
    with pytest.raises(UsageError, match="row 1001 has the key 'system'"):
        prepare("llama", [{"messages": CHAT}] * 1000 + [{"messages": CHAT, "system": "w4"}])


def test_columns_that_change_nothing_or_are_read_pass():
    harmless = {
        "weight": 1.0,
        "loss": 2.3,
        "loss_mask": [1] * 4,
        "position_ids": [0, 1, 2, 3],
        "mask": "User",
    }
    assert examples("llama", [IDS | harmless]) == examples("llama", [IDS])
    rows = [{"text": "w1", "weight": 2.5}]
    assert examples("bert", rows, target_column="weight")[1][0]["labels"] == [2.5]
    assert len(prepare("llama", [{"text": "w1"}], test_file=rows)[1]["test"]) == 1


def test_tags_that_are_in_no_scheme_are_scored_by_word_with_a_notice():
    rows = [{"tokens": tiny.WORDS[:3], "ner_tags": ["B-PER", "I-PER", "DATE"]}]
    assert "'DATE' do not say where an entity begins" in " ".join(prepare("bert", rows)[2])

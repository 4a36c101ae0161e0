"""How preference pairs and the texts for embeddings are read."""

import json

import pytest

from abreast import UsageError
from abreast.run.prepare import preview_run


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def preview(model_folder):
    def show(rows, model=("llama", "causal-lm"), **options):
        return preview_run([{"model": model_folder(*model), "train_file": rows, **options}], 1, show=False)

    return show


PLAIN = "w1 w2 w3 </s>\nw1 w2 w4 </s>"
CHAT = "<user> w1 </s> <assistant> w3 </s>\n<user> w1 </s> <assistant> w4 </s>"
ASKED = [user("w1")]
RULES, BACK = [{"role": "system", "content": "w9"}], [assistant("w5"), user("w6")]


def pair_after(start, **columns):
    return {"chosen": [*start, assistant("w3")], "rejected": [*start, assistant("w4")], **columns}


@pytest.mark.parametrize(
    "row",
    [
        pair_after(BACK, prompt=RULES + ASKED),
        pair_after(BACK, prompt="w1", system="w9"),
        pair_after(ASKED + BACK, prompt=RULES),
        pair_after(ASKED + BACK, prompt=RULES + ASKED),
        pair_after(BACK[1:], prompt=RULES + ASKED + BACK[:1]),
        pair_after(RULES + ASKED + BACK, prompt=ASKED),
        pair_after(RULES + ASKED + BACK, prompt="w6"),
        {name: str(cell) for name, cell in pair_after(BACK, prompt=RULES + ASKED).items()},
    ],
)
def test_a_prompt_over_several_turns_is_given_whole_and_once(preview, row):
    (example,) = preview([row])["examples"]
    words = [word for word in example["input"].split() if word.startswith("w")]
    assert words == ["w9", "w1", "w5", "w6", "w3", "w9", "w1", "w5", "w6", "w4"]
    assert example["targets"] == ["w3 </s>", "w4 </s>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (pair_after(ASKED, prompt="w7"), "without the prompt in 'prompt'"),
        (pair_after(ASKED, prompt=[user("w7")]), "without the prompt in 'prompt'"),
        (pair_after([], prompt="w6", messages=ASKED + BACK), "'messages' has turns that the prompt lacks"),
        ({"system": "w9", "chosen": "w1 w3", "rejected": "w1 w4"}, "system prompt or a history"),
        ({"prompt": "w1", "input": "w7", "chosen": " w3", "rejected": " w4"}, "'prompt' without 'input'"),
    ],
)
def test_a_part_of_the_prompt_that_would_be_lost_is_refused(preview, row, message):
    with pytest.raises(UsageError, match=message):
        preview([row])


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": "w1 w2", "chosen": " w3", "rejected": " w4"}, PLAIN),
        ({"chosen": "w1 w2 w3", "rejected": "w1 w2 w4"}, PLAIN),
        ({"prompt": "w1", "chosen": "w1 w2 w3", "rejected": "w1 w2 w4"}, PLAIN),
        ({"prompt": ASKED, "chosen": [assistant("w3")], "rejected": [assistant("w4")]}, CHAT),
        ({"chosen": [*ASKED, assistant("w3")], "rejected": [*ASKED, assistant("w4")]}, CHAT),
        ({"prompt": "w1", "chosen": [*ASKED, assistant("w3")], "rejected": [*ASKED, assistant("w4")]}, CHAT),
        ({"prompt": "w1", "chosen": [assistant("w3")], "rejected": [assistant("w4")]}, CHAT),
        ({"prompt": json.dumps(ASKED), "chosen": "w3", "rejected": "w4"}, CHAT),
        ({"instruction": "w1", "input": "", "chosen": "w3", "rejected": "w4"}, CHAT),
        (
            {
                "conversations": [{"from": "human", "value": "w1"}],
                "chosen": {"from": "gpt", "value": "w3"},
                "rejected": {"from": "gpt", "value": "w4"},
            },
            CHAT,
        ),
    ],
)
def test_every_form_of_a_pair_trains_only_its_two_answers(preview, row, text):
    shown = preview([row])
    assert shown["task"] == "dpo"
    assert shown["examples"] == [{"input": text, "targets": ["w3 </s>", "w4 </s>"]}]


def test_earlier_answers_that_both_chats_share_are_no_targets(preview):
    start = [user("w1"), assistant("w2"), user("w5")]
    shown = preview([{"chosen": [*start, assistant("w3")], "rejected": [*start, assistant("w4")]}])
    assert shown["examples"][0]["targets"] == ["w3 </s>", "w4 </s>"]


def test_a_long_prompt_keeps_its_end(preview):
    shown = preview([{"prompt": "w5 w6 w1 w2", "chosen": " w3", "rejected": " w4"}], max_prompt_length=2)
    assert shown["examples"][0]["input"] == PLAIN


def test_pairs_that_teach_nothing_are_skipped_and_counted(preview):
    pairs = [("w1", " w2", " w2"), ("w1", " w2", None), ("w1 w2 w3 w4", " w5", " w6"), ("w1", " w2", " w3")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]
    notices = " ".join(preview(rows, max_length=4)["notices"])
    for words in ("are the same (", "an empty rejected", "the same within max_length 4"):
        assert words in notices


def test_an_encoder_learns_a_reward_from_the_prompt_and_the_answer_as_a_pair(preview):
    shown = preview([{"prompt": "w1", "chosen": "w2", "rejected": "w3"}], ("bert", "masked-lm"))
    assert (shown["task"], shown["examples"][0]["targets"]) == (
        "reward",
        ["<s> w1 </s> w2 </s>", "<s> w1 </s> w3 </s>"],
    )


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ({"prompt": "w1", "a": "w2", "b": "w3"}, {"task": "dpo"}, "needs chosen and rejected"),
        ({"chosen": [assistant("w3")], "rejected": [assistant("w4")]}, {}, "has no prompt"),
        (
            {"prompt": "w1", "chosen": "w2", "rejected": "w3"},
            {"label_smoothing_factor": 0.1},
            "do not apply to dpo",
        ),
        (
            {"prompt": "w1", "chosen": "w2", "rejected": "w3", "margin": "much"},
            {"task": "reward"},
            "a number",
        ),
        ({"anchor": "w1", "label": "w2"}, {"task": "embedding"}, "--text_pair_column"),
    ],
)
def test_what_cannot_be_read_is_refused(preview, row, options, words):
    with pytest.raises(UsageError, match=words):
        preview([row], **options)


@pytest.mark.parametrize(
    "row",
    [
        {"anchor": "w1", "positive": "w2", "negative_1": "w3", "negative_2": "w4"},
        {"query": "w1", "pos": ["w2"], "neg": ["w3", "w4"]},
    ],
)
def test_an_anchor_is_read_with_its_positive_and_all_its_negatives(preview, row):
    shown = preview([row], ("bert", "masked-lm"))
    assert (shown["task"], shown["examples"][0]["targets"]) == (
        "embedding",
        [f"<s> w{n} </s>" for n in (2, 3, 4)],
    )

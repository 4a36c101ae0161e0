"""Chats, instructions and completions in their usual forms, and the ids that they are trained as."""

import json
import string
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from support import chats
from support.chats import TRL_TEMPLATES, assistant, call, result, user
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from abreast.data import open_table
from abreast.errors import UsageError
from abreast.options import resolve
from abreast.run.objects import UserObjects
from abreast.tasks.causal_lm import CausalLM
from abreast.tasks.text.rows import EncodingLog
from abreast.tasks.text.vocabulary import Vocabulary

TEMPLATE = (
    "{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'user' %}<user>{% elif m.role == 'assistant' %}<bot>"
    "{% else %}{{ m.role }}:{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)


def encoded(rows, tokenizer=None, split="train", **options):
    tokenizer = tokenizer or chats.character_tokenizer(TEMPLATE)
    settings = resolve({"model": "m", "train_file": "rows.jsonl", **options})
    tokenizer = UserObjects(tokenizer=tokenizer).find_tokenizer(settings)
    config = transformers.LlamaConfig()
    task = CausalLM(settings, config, Vocabulary(settings, config, tokenizer))
    log, table = EncodingLog(split, {}), open_table(rows, name="rows")
    examples = list(task.encode_table(table, log))
    return SimpleNamespace(
        examples=examples,
        texts=[tokenizer.decode(example["input_ids"]) for example in examples],
        targets=[chats.targets(tokenizer, example["labels"]) for example in examples],
        notices=" ".join([*table.notices, *log.notices()]),
    )


def test_an_instruction_goes_through_the_template_with_its_system_prompt_and_history():
    row = {
        "instruction": "Add.",
        "input": "1 2",
        "output": "3",
        "system": "Be brief.",
        "history": [["a", "b"]],
    }
    for history in (row["history"], json.dumps(row["history"]), [user("a"), assistant("b")]):
        got = encoded([row | {"history": history}])
        assert got.texts == [
            "<bos>system:Be brief.<end><user>a<end><bot>b<end><user>Add.\n\n1 2<end><bot>3<end>"
        ]
        assert got.targets == [["b<end>", "3<end>"]]


def test_without_a_template_an_instruction_is_joined_and_a_system_prompt_refused():
    tokenizer = chats.character_tokenizer(None)
    assert encoded([{"instruction": "a", "output": "b", "system": ""}], tokenizer).texts == ["ab<eos>"]
    with pytest.raises(UsageError, match=r"system prompt.*--chat_template"):
        encoded([{"instruction": "a", "output": "b", "system": "c"}], tokenizer)


def test_sharegpt_trains_the_call_and_sees_the_observation():
    turns = [("human", "a"), ("function_call", '{"name": "f", "arguments": {"x": 1}}'), ("observation", "b")]
    conversation = [{"from": role, "value": value} for role, value in [*turns, ("gpt", "c")]]
    got = encoded([{"conversations": conversation, "system": "s", "tools": '[{"name": "f"}]'}])
    assert got.texts == [
        '<bos><tools>[{"type": "function", "function": {"name": "f"}}]'
        'system:s<end><user>a<end><bot>f{"x": 1}<end>tool:b<end><bot>c<end>'
    ]
    assert got.targets == [['f{"x": 1}<end>', "c<end>"]]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training", "qwen3"])
def test_a_turn_of_weight_zero_is_only_context(name):
    messages = [user("a"), assistant("b", weight=1), user("c"), assistant("d", weight=0)]
    got = encoded([{"messages": messages}], chats.character_tokenizer(TRL_TEMPLATES[name]))
    assert got.targets == [["b<|im_end|>"]]


def test_answers_may_come_first_and_follow_each_other():
    messages = [assistant("a"), user("b"), assistant("c", weight=0), assistant("d"), user("e")]
    assert encoded([{"messages": messages}]).targets == [["a<end>", "d<end>"]]


def test_text_parts_are_read():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert encoded([{"messages": [user(parts), assistant(parts)]}]).targets == [["ab<end>"]]


def test_parquet_and_arguments_as_text_give_what_json_objects_give(tmp_path):
    def rows(written):
        return [
            {
                "messages": [
                    user("a"),
                    assistant("", tool_calls=[call(key, written({key: 1}))]),
                    result("b"),
                ],
                "tools": [{"name": key, "parameters": {"properties": {key: {"type": "integer"}}}}],
            }
            for key in "xy"
        ]

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows(dict)), tmp_path / "rows.parquet")
    plain = encoded(rows(dict))
    assert plain.targets == [['x{"x": 1}<end>'], ['y{"y": 1}<end>']]
    assert encoded(str(tmp_path / "rows.parquet")).texts == encoded(rows(json.dumps)).texts == plain.texts


def test_a_null_argument_that_json_spells_out_is_kept():
    messages = [user("a"), assistant("", tool_calls=[call("f", {"x": None})])]
    assert encoded([{"messages": messages}]).targets == [['f{"x": null}<end>']]


def calling(*calls, **keys):
    """Rows whose messages all have the same keys, as those do that have been through Arrow."""
    asked = user("a") | {"tool_calls": None}
    return [{"messages": [asked, assistant("", tool_calls=[call(*each)])], **keys} for each in calls]


def as_parquet(rows, folder):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    return str(folder / "rows.parquet")


def test_an_argument_that_is_null_in_every_call_is_trained(tmp_path):
    rows = calling(("f", {"x": 1, "y": None}), ("f", {"x": 2, "y": None}))
    answers = [{"prompt": [user("a")], "completion": row["messages"][1:]} for row in rows]
    for data in (rows, answers, as_parquet(rows, tmp_path)):
        assert encoded(data).targets == [['f{"x": 1, "y": null}<end>'], ['f{"x": 2, "y": null}<end>']]


def test_json_that_was_written_from_arrow_gains_no_arguments():
    filled = pyarrow.Table.from_pylist(calling(("f", {"x": 1}), ("g", {"z": 2}))).to_pylist()
    assert encoded(filled).targets == [['f{"x": 1}<end>'], ['g{"z": 2}<end>']]


def test_the_schemas_say_whose_argument_is_always_null_or_the_data_is_refused(tmp_path):
    calls = ("f", {"x": 1, "y": None}), ("g", {"z": 2})
    with pytest.raises(UsageError, match="row 1: messages: the argument 'y' is null in every call"):
        encoded(as_parquet(calling(*calls), tmp_path))
    tools = [{"name": name, "parameters": {"properties": {key: {} for key in keys}}} for name, keys in calls]
    got = encoded(as_parquet(calling(*calls, tools=json.dumps(tools)), tmp_path))
    assert got.targets == [['f{"x": 1, "y": null}<end>'], ['g{"z": 2}<end>']]


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *((key, False, True) for key in ("loss", "train", "training", "trainable")),
        *((key, 0.0, 1) for key in ("loss_scale", "loss_weight", "loss_mask")),
        ("loss", "false", None),
        ("masked", True, False),
    ],
)
def test_a_flag_turns_the_loss_of_a_turn_off(key, off, on):
    messages = [user("a") | {key: off}, assistant("b", **{key: off}), user("c"), assistant("d", **{key: on})]
    assert encoded([{"messages": messages}]).targets == [["d<end>"]]


def test_a_key_may_be_a_note_or_be_read_by_the_template():
    notes = {"turn_id": 4, "createdAt": "noon", "metadata": {"by": "x"}, "refusal": None, "images": []}
    assert encoded([{"messages": [user("a") | notes, assistant("b", **notes)]}]).targets == [["b<end>"]]
    template = TEMPLATE.replace("{{ m.content }}", "{% if m.shout %}!{% endif %}{{ m.content }}")
    for shout, target in ((True, "!b<end>"), (False, "b<end>")):
        rows = [{"messages": [user("a"), assistant("b", shout=shout)]}]
        assert encoded(rows, chats.character_tokenizer(template)).targets == [[target]]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_reaches_the_template_under_any_of_its_names(key):
    rows = [{"messages": [user("a"), assistant("b", **{key: "Hm."})]}]
    for name in ("qwen3", "gptoss"):
        assert "Hm." in encoded(rows, chats.character_tokenizer(TRL_TEMPLATES[name])).targets[0][0]


@pytest.mark.parametrize("answer", ["['a', 'b']", "[]", '[{"name": "Al", "role": "cook"}]'])
def test_an_answer_may_spell_a_list(answer):
    assert encoded([{"prompt": [user("a")], "completion": answer}]).targets == [[f"{answer}<end>"]]


def test_template_arguments_of_a_row_are_passed_on():
    tokenizer = chats.character_tokenizer(TRL_TEMPLATES["qwen3"])
    row = {"messages": [user("a"), assistant("b")]}
    got = encoded([row, row | {"chat_template_kwargs": {"enable_thinking": False}}], tokenizer)
    assert got.targets == [["<think>\n\n</think>\n\nb<|im_end|>"], ["b<|im_end|>"]]


def test_reasoning_that_is_dropped_or_untrained_is_counted():
    rows = [{"messages": chats.CONVERSATIONS["reasoning"]}]
    assert "reasoning that the chat template leaves out" in encoded(rows).notices
    assert (
        "enable_thinking"
        in encoded(rows, chats.character_tokenizer(TRL_TEMPLATES["qwen3_5_nothink"])).notices
    )


def test_markers_that_leave_out_the_end_of_a_turn_do_not_keep_it_untrained():
    marked = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}"
    template = TEMPLATE.replace("{{ m.content }}", marked + "{{ m.content }}{% endif %}")
    got = encoded([{"messages": [user("a"), assistant("b")]}], chats.character_tokenizer(template))
    assert got.targets == [["b<end>"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user([{"type": "image_url", "image_url": "a.png"}]), assistant("b")]}, "'image_url'"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "weight 0.5"),
        ({"messages": [user("a"), assistant("b", loss_scale=2)]}, "loss_scale 2"),
        ({"messages": [user("a"), assistant("b", mask=True)]}, "message 2 has the key 'mask'"),
        ({"messages": [user("a"), assistant("b", train_detail=[{"end": 1}])]}, "the key 'train_detail'"),
        ({"messages": [user("a") | {"images": ["a.png"]}, assistant("b")]}, "the key 'images'"),
        ({"messages": [user("a") | {"train": True}, assistant("b")]}, "user turn whose key 'train'"),
        ({"messages": [user("a"), assistant("b", loss=False, weight=1)]}, "loss and weight disagree"),
        ({"messages": [user("a"), assistant([{"type": "text", "text": "b", "loss": False}])]}, "key 'loss'"),
        ({"messages": [user("a"), assistant("", tool_calls=[call() | {"weight": 0}])]}, "key 'weight'"),
        ({"messages": str([user("a"), assistant("b")])[:-2]}, "cut short"),
        ({"messages": [user("a"), assistant("", tool_calls=[call("f", "{x")])]}, "arguments.*not JSON"),
        ({"messages": [user("a"), assistant("b")], "tools": "weather"}, "tools is text, but not JSON"),
        ({"messages": [user("a"), assistant("b")], "history": ["a"]}, "history must be a list of pairs"),
        ({"messages": [chats.SYSTEM, user("a"), assistant("b")], "system": "c"}, "two different system"),
    ],
)
def test_refusals_name_the_cause(row, message):
    with pytest.raises(UsageError, match=f"row 1.*{message}"):
        encoded([row])


def test_a_template_that_drops_the_system_turn_is_refused():
    template = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(UsageError, match="leaves out a system turn"):
        encoded([{"messages": chats.CONVERSATIONS["system"]}], chats.character_tokenizer(template))


def test_chat_template_is_a_file_or_a_tokenizer(tmp_path):
    rows, tokenizer = [{"messages": [user("a"), assistant("b")]}], chats.character_tokenizer(None)
    chats.character_tokenizer(TEMPLATE).save_pretrained(tmp_path)
    for source in (tmp_path, tmp_path / "chat_template.jinja"):
        got = encoded(rows, tokenizer, chat_template=str(source))
        assert got.targets == [["b<end>"]]
        assert "chat_template writes <user>, <end>, <bot>, which the tokenizer does not have" in got.notices
    assert tokenizer.chat_template is None
    with pytest.raises(UsageError, match="no file"):
        encoded(rows, chat_template=str(tmp_path / "other.jinja"))


def sentencepiece_tokenizer():
    """It puts <s> and a space before a text, and has one token that spans a space and a letter."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁b", "\n", *string.ascii_letters]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "<s>{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


@pytest.mark.parametrize(
    ("row", "tokens"),
    [
        ({"prompt": "a\n", "completion": "b"}, "<s> ▁ a \n b </s>"),
        ({"prompt": "a", "completion": " b"}, "<s> ▁ a ▁b </s>"),
        ({"prompt": "a ", "completion": "b"}, "<s> ▁ a ▁ b </s>"),
        ({"prompt": "<s>a", "completion": "c</s>"}, "<s> a c </s>"),
        ({"text": "<s>a</s>"}, "<s> a </s>"),
        ({"text": "a</s>\n"}, "<s> ▁ a </s> \n"),
        ({"messages": [user("<s>a"), assistant("c</s>")]}, "<s> a </s> c </s>"),
    ],
)
def test_the_ids_trained_are_those_met_at_inference(row, tokens):
    tokenizer = sentencepiece_tokenizer()
    (example,) = encoded([row], tokenizer, "validation").examples
    assert tokenizer.convert_ids_to_tokens(example["input_ids"]) == tokens.split(" ")
    prompt_ids = example.get("prompt_ids", [])
    assert example["input_ids"][: len(prompt_ids)] == prompt_ids


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks"])
def test_a_mask_beside_ids_chooses_the_targets(mask):
    (example,) = encoded([{"input_ids": [5, 6, 7], mask: [0, 1, 1], "attention_mask": [1, 1, 0]}]).examples
    assert example == {"input_ids": [5, 6], "labels": [-100, 6]}


def test_block_size_joins_the_rows_of_a_table():
    rows = [{"text": "ab"}] * 3
    assert encoded(rows, block_size=6).texts == ["ab<eos>ab<eos>", "ab<eos>"]
    assert encoded(rows, block_size=6, line_by_line=True).texts == encoded(rows, max_length=6).texts


def test_generation_stops_at_the_token_that_ends_a_turn(tmp_path, job):
    tokenizer = chats.character_tokenizer(TEMPLATE)
    tokenizer.save_pretrained(tmp_path)
    rows = [{"messages": [user("a"), assistant("b")]}]
    task = job("llama", "causal-lm", rows, tokenizer_name=str(tmp_path)).task
    model = transformers.AutoModelForCausalLM.from_config(task.config)
    task.prepare_model(SimpleNamespace(model=model, kind=SimpleNamespace(attention_slowness=1)))
    assert model.generation_config.eos_token_id == [1, tokenizer.convert_tokens_to_ids("<end>")]

"""Which columns are read, which data is refused, sources of unlike shape, unknown tokens and long rows."""

import pickle
import random
from types import SimpleNamespace

import pytest
import transformers
from support import tiny
from support.encoding import prepare
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from abreast.data import Row
from abreast.errors import UsageError
from abreast.options import resolve
from abreast.run.tokenize import open_tables
from abreast.tasks.choice import choose_task
from abreast.tasks.text.rows import EncodingLog, framed_inputs
from abreast.tasks.text.vocabulary import Vocabulary, ids_in_pieces, shortened

MESSAGES = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
SPAN = {"text": ["w1"], "answer_start": [0]}


def inputs(stores, split="train"):
    names = tiny.SPECIAL + tiny.WORDS
    return [" ".join(names[n] for n in each["input_ids"] if names[n] in tiny.WORDS) for each in stores[split]]


def labelled(**row):
    return [{**row, "label": label} for label in (0, 1)]


@pytest.fixture
def files(tmp_path):
    def write(*sources):
        return [tiny.write_jsonl(tmp_path / f"{number}.jsonl", rows) for number, rows in enumerate(sources)]

    return write


@pytest.mark.parametrize(
    ("model", "row", "message"),
    [
        ("t5", {"question": "w1", "response_j": "w2", "response_k": "w3"}, "preference tuning"),
        ("llama", {"prompt": "w1", "completion": "w2", "label": False}, "KTO"),
        ("llama", {"messages": MESSAGES, "kto_tag": True}, "KTO"),
        ("t5", {"tokens": ["w1", "w2"], "ner_tags": [0, 3]}, "such as BERT"),
        ("bert", {"text": "w1 w2", "label": [[0, 2, "PER"]]}, "one tag for each word"),
        ("llama", {"input_ids": [2, 40, 41, 42], "labels": [-100, 1, 0, 2]}, "--task token-classification"),
        ("llama", {"query": "w1", "pos": ["w2"], "neg": ["w3"]}, "embedding"),
        ("llama", {"context": "w1", "question": "w2", "answers": SPAN}, "examples/extractive_qa.py"),
        ("bert", {"context": "w1", "question": "w2", "answer": "w1"}, "examples/extractive_qa.py"),
        ("t5", {"question": "w1", "choices": ["w2", "w3"], "answer": 1}, "multiple choice"),
        ("bert", {"text": "w1", "ending0": "w2", "ending1": "w3", "label": 1}, "multiple choice"),
        ("llama", {"file_name": "a.wav", "text": "w1"}, "audio or images"),
        ("llama", {"images": [{"path": "a.png"}], "messages": MESSAGES}, "audio or images"),
        ("bert", {"text": "w1", "follow_up": "w2 w3 w4", "label": 1}, "--text_pair_column 'follow_up'"),
        ("bert", {"question": "w1", "answer": "w2", "intent": "a"}, "--text_pair_column 'answer'"),
        ("bert", {"review": "w1", "stars": 4}, "--target_column 'stars'"),
        ("bert", {"sentence1": "w1", "sentence2": "w2"}, "never read 'sentence2'"),
        ("llama", {"prompt": "w1", "reply": "w2"}, "never read 'reply'"),
        ("llama", {"question": "w1", "sql": "w2 w3 w4"}, "never read 'sql'"),
        ("llama", {"text": "w1", "summary": "w2"}, "never read 'summary'"),
        ("t5", {"question": "w1", "schema": "w2", "answer": "w3"}, "without 'schema'"),
        ("llama", {"messages": MESSAGES, "context": "w9"}, "without 'context'"),
    ],
)
def test_data_that_would_train_the_wrong_thing_is_refused(model, row, message):
    with pytest.raises(UsageError, match=message):
        prepare(model, [row])


@pytest.mark.parametrize(
    ("model", "row", "task"),
    [
        ("llama", {"prompt": "w1", "chosen": "w2", "rejected": "w3"}, "dpo"),
        ("llama", {"chosen": MESSAGES, "rejected": MESSAGES}, "dpo"),
        ("llama", {"conversations": MESSAGES[:1], "chosen": "w2", "rejected": "w3"}, "dpo"),
        ("bert", {"Prompt": "w1", "Chosen_Response": "w2", "Rejected_Response": "w3"}, "reward"),
        ("bert", {"anchor": "w1", "positive": "w2"}, "embedding"),
        ("bert", {"tokens": ["w1", "w2"], "ner_tags": [0, 3]}, "token-classification"),
        ("llama", {"words": ["w1", "w2"], "upos": ["DET", "NOUN"]}, "token-classification"),
        ("bert", {"text": "w1 w2", "labels": "B-PER O"}, "token-classification"),
        ("bert", {"input_ids": [2, 40, 41, 42, 1], "labels": [-100, 1, 0, 2, -100]}, "token-classification"),
        ("bert", {"text": "w1 w2", "label": 1, "tokens": ["w1", "w2"], "ner_tags": [0, 3]}, "classification"),
    ],
)
def test_the_shape_of_the_data_chooses_the_task(model, row, task):
    settings = resolve({"model": "unused", "train_file": [row]})
    assert choose_task(settings, tiny.config(model), open_tables(settings)["train"]).name == task


def test_a_speech_model_is_refused():
    with pytest.raises(UsageError, match="speech recognition"):
        prepare("whisper", [{"text": "w1"}], config=transformers.WhisperConfig())


PREFERENCE = [{"prompt": "w1", "chosen": "w2", "rejected": "w3"}]
QUESTION = [{"id": "7", "title": "w8 w9 w9", "context": "w1", "question": "w2", "answer": "w3"}]


@pytest.mark.parametrize(
    ("model", "rows", "options", "expected"),
    [
        ("t5", QUESTION, {}, "w2 w1"),
        ("llama", QUESTION, {}, "w2 w1 w3"),
        ("t5", QUESTION, {"text_column": "question"}, "w2"),
        (
            "t5",
            QUESTION,
            {"task": "seq2seq", "text_column": "context", "text_pair_column": "question"},
            "w1 w2",
        ),
        ("t5", [{"article": "w1", "question": "w2", "answer": "w3"}], {}, "w1 w2"),
        ("t5", [{"prompt": "w1 w2", "context": "w2", "completion": "w3"}], {}, "w1 w2"),
        ("llama", PREFERENCE, {"target_column": "chosen"}, "w1 w2"),
        ("llama", PREFERENCE, {"text_column": "chosen"}, "w2"),
        ("llama", [{**PREFERENCE[0], "messages": MESSAGES}], {}, "w1 w2"),
        ("llama", [{"text": "w1 w2", "instruction": "w1", "output": "w2"}], {}, "w1 w2"),
        (
            "llama",
            [{"text": "w1", "url": "https://a.example/b", "image": "https://a.example/b.png"}],
            {},
            "w1",
        ),
        ("llama", [{"prompt": "w1", "completion": "w2", "category": "qa", "why": "w3 w4 w5"}], {}, "w1 w2"),
        ("bert", [{"text": "w1", "stars": 4}], {"task": "masked-lm"}, "w1"),
        ("bert", [{"input_ids": [8, 4, 4, 9], "labels": [-100, 10, 11, -100]}], {}, "w1 w2"),
        ("bert", labelled(question="w1", answer="w2"), {}, "w1 w2"),
        ("bert", labelled(sentence="w1", question="w2"), {}, "w2 w1"),
        ("bert", labelled(question="w1", answer="w2"), {"text_column": "question"}, "w1"),
        ("bert", labelled(text="w1", title="w2 w3 w4", product="Acme Super Blender"), {}, "w1"),
    ],
)
def test_the_columns_that_matter_are_read(model, rows, options, expected):
    _, stores, _ = prepare(model, rows, **options)
    assert inputs(stores)[0] == expected


def test_a_classifier_of_pairs_is_not_scored_on_single_texts():
    with pytest.raises(UsageError, match="same header"):
        prepare("bert", labelled(question="w1", answer="w2"), validation_file=labelled(question="w1"))


def test_sources_of_unlike_shape_give_the_examples_of_each_in_order(files):
    paths = files(
        [{"instruction": "w3", "output": "w4", "id": 1}], [{"messages": MESSAGES}], [{"text": "w5"}]
    )
    _, stores, _ = prepare("llama", paths, validation_file=paths)
    alone = [prepare("llama", path)[1]["train"][0] for path in paths]
    for store in stores.values():
        for name in ("input_ids", "labels"):
            assert [each[name].tolist() for each in store] == [each[name].tolist() for each in alone]
    read = ["instruction", "output", "messages", "text"]
    assert stores["train"].metadata["columns"] == {"read": read, "unread": ["id"]}


def test_sources_of_unlike_shape_share_their_classes(files):
    paths = files([{"text": "w1", "label": "dog"}], [{"review": "w2", "sentiment": "cat"}])
    task, stores, _ = prepare("bert", paths)
    assert task.labels.names == ["cat", "dog"]
    assert (inputs(stores), stores["train"].values("labels").tolist()) == (["w1", "w2"], [1, 0])


@pytest.mark.parametrize(
    ("model", "first", "second", "message"),
    [
        ("bert", {"text": "w1", "label": "a"}, {"text": "w1", "lable": "b"}, "same header"),
        ("bert", {"text": "w1"}, {"text": "w1", "label": "b"}, "same header"),
        ("bert", {"text": "w1", "label": "a"}, {"review": "w1", "label": 1}, "numbers.*names"),
        ("llama", {"prompt": "w1", "completion": "w2"}, {"prompt": "w1"}, "same header"),
        ("llama", {"prompt": "w1", "completion": "w2"}, {"prompt": "w1", "completoin": "w2"}, "'completoin'"),
        ("llama", {"text": "w1"}, {"count": 3}, "same header"),
        ("t5", QUESTION[0], {"contxt": "w1", "question": "w2", "answer": "w3"}, "'contxt'"),
        ("llama", {"messages": MESSAGES}, PREFERENCE[0], "preference tuning"),
    ],
)
def test_a_slip_in_one_header_is_refused(files, model, first, second, message):
    with pytest.raises(UsageError, match=message):
        prepare(model, files([first], [second]))


@pytest.mark.parametrize(
    ("model", "rows", "counts"),
    [
        ("t5", [{"text": "w1 §", "target": "{ w2 }"}], (1, 2)),
        ("llama", [{"prompt": "w1 §", "completion": "{ w2 }"}], (1, 2)),
        ("bert", [{"text": "§ { w2 }", "label": label} for label in ("cat", "dog")], (6, 0)),
    ],
)
def test_unknown_tokens_are_counted_and_named(model, rows, counts):
    _, _, (notice,) = prepare(model, rows)
    assert "has {} unknown token".format(*counts) in notice
    assert f"and {counts[1]} in its targets" in notice
    assert "cannot encode '§', '{', '}', so" in notice


@pytest.fixture(scope="module", params=[pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(split=False)])
def subwords(request):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = request.param
    backend.train_from_iterator(tiny.sentences(200), trainers.BpeTrainer(vocab_size=300, show_progress=False))
    settings = resolve({"model": "unused", "train_file": "unused", "max_length": 501})
    return Vocabulary(
        settings, tiny.config("llama"), transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    )


def long_text(words, seed):
    return " ".join(random.Random(seed).choices(tiny.WORDS, k=words))


@pytest.mark.parametrize(
    ("side", "words"),
    [
        ("left", [9000]),
        ("right", [9000]),
        ("left", [9000, 3]),
        ("right", [4500, 4600]),
        ("right", [4600, 4000]),
    ],
)
def test_a_long_text_is_cut_first_and_keeps_the_same_ids(subwords, side, words):
    subwords.tokenizer.truncation_side = side
    texts = [long_text(count, seed) for seed, count in enumerate(words)]
    (fields,) = framed_inputs(subwords, EncodingLog("train", {}), [Row({}, "")], *([text] for text in texts))
    assert fields["input_ids"] == subwords.tokenizer(*texts, truncation=True, max_length=501)["input_ids"]
    assert len(shortened(subwords, texts[0], 501)) <= 16_384 < len(texts[0])


def test_pieces_add_up_to_the_ids_of_the_whole_text(subwords, monkeypatch):
    monkeypatch.setattr("abreast.tasks.text.vocabulary.PIECE_CHARACTERS", 5000)
    text = long_text(5000, 0)
    pieces = list(ids_in_pieces(subwords, text))
    assert len(pieces) > 3
    assert [number for piece in pieces for number in piece] == subwords.ids([text])[0]


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class", "source", "target", "position"),
    [
        ("mbart", "MBartTokenizer", "de_DE", "ro_RO", 0),
        ("mbart", "MBart50Tokenizer", None, "ro_RO", 1),
        ("m2m_100", "NllbTokenizer", "deu_Latn", "ron_Latn", 1),
    ],
)
def test_a_saved_model_keeps_its_target_language(
    tmp_path, model_type, tokenizer_class, source, target, position
):
    tokenizer = getattr(transformers, tokenizer_class)()
    shape = {**tiny.SHAPES["bart"], "vocab_size": len(tokenizer), "decoder_start_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **shape)
    rows = [{"text": "a", "target": "b"}]
    task, stores, _ = prepare(model_type, rows, tokenizer, config, source_lang=source, target_lang=target)
    task = pickle.loads(pickle.dumps(task))  # as a worker gets it
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    task.prepare_model(SimpleNamespace(model=model, kind=SimpleNamespace(attention_slowness=1, is_gpu=False)))
    model.save_pretrained(tmp_path)
    task.tokenizer.save_pretrained(tmp_path)

    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    encoded = saved("a", text_target="b", return_tensors="pt")
    assert {name: encoded[name][0].tolist() for name in ("input_ids", "labels")} == {
        name: ids.tolist() for name, ids in stores["train"][0].items()
    }
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    assert model.generate(encoded["input_ids"], max_new_tokens=2)[0, position] == saved.convert_tokens_to_ids(
        target
    )

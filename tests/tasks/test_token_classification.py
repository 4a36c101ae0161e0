"""Reading words and their tags, and scoring them. The data is model-written."""

import pickle
from types import SimpleNamespace

import datasets
import pytest
import torch
import transformers
from support import tiny
from support.encoding import prepare
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from abreast.errors import UsageError
from abreast.tasks.examples import Examples
from abreast.tasks.text.metrics import TagTally, entities, span_scheme, tags_outside_scheme

NAMES = ["O", "B-PER", "I-PER"]
# The tokenizer makes two tokens of the first word.
ROW = {"tokens": ["w1 w2", "w3", "w4"], "ner_tags": ["B-PER", "I-PER", "O"]}
TAGS = [None, "B-PER", None, "I-PER", "O", None]


def tags_of(task, store):
    return [task.tags[number] if number >= 0 else None for number in store[0]["labels"]]


def tagger():
    return tiny.config("bert", id2label=dict(enumerate(NAMES)), architectures=["BertForTokenClassification"])


@pytest.mark.parametrize(
    "line",
    [
        '"[""w1 w2"", ""w3"", ""w4""]","[""B-PER"", ""I-PER"", ""O""]"',
        "\"['w1 w2', 'w3', 'w4']\",\"['B-PER', 'I-PER', 'O']\"",
        "['w1 w2' 'w3' 'w4'],B-PER I-PER O",
    ],
)
def test_the_first_token_of_a_word_carries_its_tag(tmp_path, line):
    (tmp_path / "rows.csv").write_text(f"tokens,tags\n{line}\n")
    task, stores, notices = prepare("bert", str(tmp_path / "rows.csv"))
    assert (tags_of(task, stores["train"]), notices) == (TAGS, [])
    assert stores["train"][0]["input_ids"].tolist() == tiny.tokenizer()("w1 w2 w3 w4")["input_ids"]


@pytest.mark.parametrize("as_parquet", [False, True])
def test_a_class_label_names_the_numbers(tmp_path, as_parquet):
    rows = datasets.Dataset.from_list([{**ROW, "pos_tags": [5, 6, 7], "ner_tags": [1, 2, 0]}])
    rows = rows.cast_column("ner_tags", datasets.Sequence(datasets.ClassLabel(names=NAMES)))
    rows.to_parquet(tmp_path / "rows.parquet")
    task, stores, _ = prepare("bert", str(tmp_path / "rows.parquet") if as_parquet else rows)
    assert (task.config.id2label, tags_of(task, stores["train"])) == (dict(enumerate(NAMES)), TAGS)


@pytest.mark.parametrize("tags", [ROW["ner_tags"], [1, 2, 0]])
def test_a_trained_head_keeps_its_order(tags):
    task, stores, notices = prepare("bert", [{**ROW, "ner_tags": tags}], config=tagger())
    assert (task.tags, tags_of(task, stores["train"]), notices) == (NAMES, TAGS, [])


def test_ids_lose_their_padding_and_unnamed_tags_get_a_notice():
    row = {"input_ids": [0, 2, 9, 8, 7], "attention_mask": [0, 1, 1, 1, 1], "labels": [0, -100, 3, 0, 1]}
    task, stores, (notice,) = prepare("bert", [row])
    assert tags_of(task, stores["train"]) == [None, "3", "0", "1"]
    assert "F1 is over words" in notice


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([ROW, {**ROW, "ner_tags": ["O"]}], {}, "row 2.*ner_tags has 1 tag, and tokens has 3"),
        ([{"input_ids": [7, 8, 9], "labels": tags} for tags in ([0, 1, 0], [1])], {}, "row 2.*has 1 tag"),
        ([ROW], {"validation_file": [{**ROW, "ner_tags": ["B-LOC"] * 3}]}, "'B-LOC' does not occur"),
        ([{"tokens": ["w1", "w2"], "pos_tags": [0, 1], "chunk_tags": [1, 0]}], {}, "--target_column"),
        ([{"text": "w1 B-PER"}, {"text": "w2 O"}], {}, "one tag for each word"),
        ([{"text": "w1 B-PER"}, {"text": "w2 O"}], {"task": "token-classification"}, "one tag for each word"),
    ],
)
def test_refusals_name_the_cause(rows, options, message):
    with pytest.raises(UsageError, match=message):
        prepare("bert", rows, **options)


@pytest.mark.parametrize("is_roberta", [True, False])
def test_a_byte_level_tokenizer_gets_its_prefix_space(tmp_path, is_roberta):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=False)])
    trainer = trainers.BpeTrainer(special_tokens=tiny.SPECIAL[:5], show_progress=False)
    backend.train_from_iterator(["the cat sat in the hat", "cat"], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    if is_roberta:
        vocabulary, merges = models.BPE.read_file(*backend.model.save(str(tmp_path)))
        tokenizer = transformers.RobertaTokenizer(vocab=vocabulary, merges=merges)
    expected = tokenizer(" the cat")["input_ids"]
    task, stores, _ = prepare("roberta", [{"tokens": ["the", "cat"], "tags": ["O", "B-PET"]}], tokenizer)
    assert stores["train"][0]["input_ids"].tolist() == expected
    if is_roberta:
        pickle.loads(pickle.dumps(task)).tokenizer.save_pretrained(tmp_path / "saved")
        saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
        assert saved(["the", "cat"], is_split_into_words=True)["input_ids"] == expected


def test_each_word_gets_a_prediction_and_cut_rows_are_counted():
    test = [ROW, {"tokens": ["", "w1"]}, {"tokens": []}]
    task, stores, notices = prepare("bert", [ROW], config=tagger(), test_file=test, max_length=5)
    assert "1 test row truncated to max_length 5" in " ".join(notices)

    def model(input_ids, **_):
        """Tags w1 as B-PER, and all else as O."""
        return SimpleNamespace(logits=torch.eye(3)[(input_ids == 8).long()])

    engine = SimpleNamespace(
        predict=lambda examples, function: function(model, task.collate(list(examples))),
        evaluate=lambda examples: 0.0,
    )
    examples = Examples(stores["test"], 0)
    evaluation = task.evaluate(engine, examples, predict=True)
    assert evaluation.predictions == [["B-PER", "O", None], [None, "B-PER"], []]
    assert (evaluation.metrics["accuracy"], evaluation.metrics["f1"]) == (0.5, 0)
    first, _, cut = task.probabilities(engine.predict(examples, task.predict)[0], examples[0])
    assert (max(first, key=first.get), sum(first.values()), cut) == ("B-PER", pytest.approx(1), None)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-A I-A O B-A B-A", {("A", 0, 2), ("A", 3, 4), ("A", 4, 5)}),
        ("I-A I-A I-B O I-B", {("A", 0, 2), ("B", 2, 3), ("B", 4, 5)}),
        ("S-A B-A E-A E-A I-A S-A", {("A", 0, 1), ("A", 1, 3), ("A", 3, 4), ("A", 4, 5), ("A", 5, 6)}),
        ("B-A-x L-A-x U-B", {("A-x", 0, 2), ("B", 2, 3)}),
        ("B I O", {(None, 0, 2)}),
        ("B-A M-A M-A E-A S-A B-A O E-A", {("A", 0, 4), ("A", 4, 5), ("A", 5, 6), ("A", 7, 8)}),
        ("b m e s", {(None, 0, 3), (None, 3, 4)}),
        ("I-A E-A I-A O W-B", {("A", 0, 2), ("A", 2, 3), ("B", 4, 5)}),
        ("A-B A-I O LOC_B LOC_E LOC_S", {("A", 0, 2), ("LOC", 3, 5), ("LOC", 5, 6)}),
        ("b-per i-per o b-per", {("per", 0, 2), ("per", 3, 4)}),
    ],
)
def test_entities_are_found(tags, expected):
    assert entities(tags.split(), span_scheme(tags.split())) == expected


def tag_scores(sentences, scheme):
    tally = TagTally(scheme)
    for sentence in sentences:
        tally.add(*zip(*sentence, strict=True))
    return tally.scores()


def test_an_entity_counts_only_if_it_is_whole_and_ends_with_its_sentence():
    sentences = [[("B-A", "B-A"), ("O", "I-A"), ("B-B", "B-B")], [("I-B", "B-B"), ("B-A", "O")]]
    expected = {"precision": 2 / 4, "recall": 2 / 3, "f1": 4 / 7, "accuracy": 2 / 5}
    assert tag_scores(sentences, span_scheme(["B-A", "I-A", "B-B", "I-B"])) == pytest.approx(expected)


def test_tags_that_mark_no_spans_are_scored_by_word():
    assert span_scheme([*NAMES, "PAD", "[CLS]"])
    for names in (["IN", "SYM", "O", "B"], ["S", "M", "L"], ["PER", "LOC", "O"]):
        assert (span_scheme(names), tags_outside_scheme(names)) == (None, [])
    for odd in ("MISC", "DB-PER", "B-PER|I-LOC", "LOC-B"):
        assert (span_scheme([*NAMES, odd]), tags_outside_scheme([*NAMES, odd])) == (None, [odd])
    scores = tag_scores([[("N", "N"), ("N", "V"), ("V", "V"), ("O", "O")]], None)
    assert scores == pytest.approx({"precision": 0.75, "recall": 0.75, "f1": 2 / 3, "accuracy": 0.75})

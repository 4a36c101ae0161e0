"""No row is lost or moved: not for a missing header, a blank row, or a quote late in a stream."""

from pathlib import Path

import pytest

from abreast.data import open_table
from abreast.data.streaming.opening import open_stream
from abreast.data.table import describe_places, places_of
from abreast.errors import UsageError


def places(table):
    return list(places_of(len(list(table)), describe_places(table)))


def streamed(name):
    return open_stream(name, name="train_file", encoding=None, expected=["text", "label"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text\na\n\n""\nb\nc\n\n'),
        ("a.csv", 'Report\n\ntext,label\n"a\n\na",1\n,\ntext,label\nb,1\nc,0\n'),
        ("a.tsv", "text\tlabel\na\t1\n\t\n\nb\t1\nc\t0\n"),
        ("a.txt", "a\n\n \nb\nc\n"),
        ("a.jsonl", '{"text": "a"}\n\n\n{"text": "b"}\n{"text": ""}\n'),
    ],
)
def test_skipped_rows_keep_their_places(table_of, name, content):
    assert places(table_of(content, name)) == places(streamed(name)) == [0, 3, 4]


def test_places_go_on_through_files_and_lists():
    Path("a.csv").write_text("text\n\na\n")
    Path("b.csv").write_text("Text\n\nb\n")
    assert places(open_table(["a.csv", "b.csv"], name="test_file")) == [1, 3]
    early, late = (open_table(texts, name="test_file") for texts in (["", "a b", "c"], ["a b", "", "c"]))
    assert (places(early), places(late)) == ([1, 2], [0, 2])
    assert early.fingerprint() != late.fingerprint()


def test_examples_that_are_not_rows_are_numbered():
    assert list(places_of(3, {"rows": 2, "gaps": [[1, 4]]})) == [0, 1, 2]


@pytest.mark.parametrize(
    "content",
    [
        "The ferry leaves at nine.\nBring a coat.\n",
        "calm sea\nhigh tide\nlow sun\n",
        "apple\npear\nplum\n",
        "Fine.\nThe deck was wet and the tea was cold.\n",
        "今天天气很好\n我们去公园吧\n",
        '"[5, 6]"\n"[7, 8]"\n',
    ],
)
def test_a_lone_column_without_a_header_is_refused(table_of, content):
    with pytest.raises(UsageError, match=r"line 1: the file seems to have no header.*--text_column"):
        table_of(content)
    first = content.partition("\n")[0].strip('"')
    assert table_of(content, expected=[first]).columns == [first]


@pytest.mark.parametrize(
    ("name", "is_noted"),
    [("text", False), ("Tweet", False), ("0", False), ("utterance", True), ("Review Text", True)],
)
def test_a_lone_column_may_have_any_name(table_of, name, is_noted):
    table = table_of(f"{name}\ncalm sea\nhigh tide\n")
    assert (table.columns, len(list(table))) == ([name], 2)
    assert any("is read as the header" in notice for notice in table.notices) == is_noted


def test_a_name_stands_out_from_texts_without_spaces(table_of):
    assert table_of("utterance\n今天天气很好\n我们去公园吧\n").columns == ["utterance"]


@pytest.mark.parametrize(
    ("early", "late", "texts"),
    [
        ("a", ['"open', "b", 'shut" now'], ['"open', "b", 'shut" now']),
        ("a", ['"Hi" she said'], ['"Hi" she said']),
        ("a", ['"two\nlines"', '"say ""hi"""'], ["two\nlines", 'say "hi"']),
        ('"whole"', ['"open'], ['"open']),
        ('5" nail', ['"whole"'], ["whole"]),
    ],
)
def test_a_streamed_tsv_with_late_quotes_has_the_rows_of_the_table(table_of, early, late, texts):
    lines = [f"{text}\t1\n" for text in [early, *["a"] * 10_050, *late]]
    rows = list(table_of("text\tlabel\n" + "".join(lines), "a.tsv"))
    assert [row.values["text"] for row in rows[-len(texts) :]] == texts
    assert list(streamed("a.tsv")) == rows


def test_a_streamed_tsv_does_not_merge_rows_between_late_quotes():
    Path("a.tsv").write_text("text\tlabel\n" + "a\t1\n" * 10_050 + '"open\t1\nshut"\t0\n')
    with pytest.raises(UsageError, match="line 10052: a quote opens here and closes on a later line"):
        list(streamed("a.tsv"))

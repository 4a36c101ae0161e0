"""Encodings, compression, files of another kind and the limit on a row."""

import bz2
import gzip
import json
import lzma
from pathlib import Path

import pyarrow as pa
import pytest

from abreast.data import text_file
from abreast.data.file_bytes import CHUNK_BYTES
from abreast.data.limits import MAX_ROW_CHARACTERS
from abreast.data.sources import open_file
from abreast.errors import UsageError

MANY_LINES = b"text,label\r\n" + b"plain words,1\r\n" * 100_000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_encodings_are_found(table_of, encoding):
    text = "text\nL\u2019été à Köln “coûte” 5 €\n"
    table = table_of(text.encode(encoding))
    assert [row.values for row in table] == [{"text": text.splitlines()[1]}]
    assert bool(table.notices) == (encoding == "cp1252")
    assert table.fingerprint() == table_of(text, "clean.csv").fingerprint()


def test_windows_1252_that_shows_only_late(rows_of):
    assert rows_of(MANY_LINES + b"caf\xe9,2\r\n")[-1]["text"] == "café"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Это очень хороший фильм", "cp1251"),
        ("こんにちは世界", "shift_jis"),
        ("你好世界", "gb18030"),
        ("Zażółć gęślą jaźń, proszę pana i miłego dnia", "cp1250"),
        ("un café très léger", "mac_roman"),
    ],
)
def test_other_code_pages_must_be_named(rows_of, text, encoding):
    content = f"first\n{text}\n".encode(encoding)
    with pytest.raises(UsageError, match=r"a.txt, line 2: the byte .* encoding option"):
        rows_of(content, "a.txt")
    assert rows_of(content, "a.txt", encoding=encoding)[1] == {"text": text}


@pytest.mark.parametrize(("text", "encoding"), [("Say Привет to him", "cp1251"), ("café léger", "cp850")])
def test_what_passes_for_windows_1252_is_quoted_as_it_is_read(table_of, text, encoding):
    (notice,) = table_of(text.encode(encoding), "a.txt").notices
    assert text.encode(encoding).decode("cp1252")[:10] in notice
    assert "set encoding" in notice


@pytest.mark.parametrize(
    "text", ["é", "£5", "créé à l'été", "pää hyvää yötä", "add ½ cup", "10 m² 5µm", "ÉTÉ"]
)
def test_short_windows_1252(rows_of, text):
    assert rows_of(f"text\n{text}\n".encode("cp1252")) == [{"text": text}]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["t\x87xt,label,", "1;2;3;$%^&*" * 9, "a" + "so glad " * 200 + "😀" * 300])
def test_utf_16_needs_its_mark_or_the_option(rows_of, encoding, text):
    assert rows_of(f"\ufeff{text}".encode(encoding), "a.txt") == [{"text": text}]
    assert rows_of(text.encode(encoding), "a.txt", encoding=encoding) == [{"text": text}]
    with pytest.raises(UsageError, match=r"UTF-16 without a byte-order mark.*utf-16-le"):
        rows_of(text.encode(encoding), "a.txt")


@pytest.mark.parametrize(
    "between", [b"", b"plain words, and more of them, in between\n", MANY_LINES], ids=len
)
def test_a_stray_byte_does_not_make_utf_8_windows_1252(rows_of, between):
    with pytest.raises(UsageError, match="the byte 0xe9 after 'caf' is not valid UTF-8"):
        rows_of("thé\n".encode() + between + b"caf\xe9\n", "a.txt")


@pytest.mark.parametrize(
    "text", ["é\n" * 3000, "a" + "é" * 3000, "±÷½\x07©Ã", "a" * (CHUNK_BYTES - 1) + "é"], ids=len
)
@pytest.mark.parametrize("checks_all", [True, False])
def test_valid_utf_8_is_never_taken_for_anything_else(text, checks_all):
    Path("a.txt").write_bytes(text.encode())
    table = open_file(Path("a.txt"), None, [], checks_all=checks_all)
    assert ([row.values["text"] for row in table], table.notices) == (text.splitlines(), [])


def test_utf_8_after_windows_1252_is_read_with_a_notice(table_of):
    assert "read as Windows-1252" in table_of(b"caf\xe9\n" + MANY_LINES + "thé".encode(), "a.txt").notices[0]


def test_an_encoding_that_is_given_for_utf_8_draws_a_notice(table_of):
    assert "it looks like UTF-8" in table_of("text\nthé\n", encoding="cp1252").notices[0]
    assert not table_of("text\ntea\n", encoding="cp1252").notices


@pytest.mark.parametrize(
    "compress", [gzip.compress, bz2.compress, lzma.compress, lambda data: pa.compress(data, "zstd", True)]
)
def test_compression_is_found_by_content(rows_of, compress):
    content = compress(b"text\na\n") + compress(b"b\n")
    assert rows_of(content) == [{"text": "a"}, {"text": "b"}]
    with pytest.raises(UsageError, match=r"^train.csv: the compressed data is cut short"):
        rows_of(content[:-3])
    with pytest.raises(UsageError, match="compressed twice"):
        rows_of(compress(content))


def test_a_byte_order_mark_wins_over_the_option(rows_of):
    assert rows_of("text\né\n".encode("utf-16"), encoding="cp1251") == [{"text": "é"}]


BROKEN = {
    "line 100003: the byte 0xff after 'bad ' is not valid UTF-8": MANY_LINES
    + "é,1\r\n".encode()
    + b"bad \xff,1",
    "line 3: the byte .* not valid UTF-16": "text\nplain words\nmore".encode("utf-16")[:-1],
    "compressed data is cut short": gzip.compress(MANY_LINES)[:-20],
    "an Excel workbook": b"PK\x03\x04\x14\x00",
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "a web page": b"\n<!DOCTYPE html>\n<html>",
    "binary data": bytes(range(256)),
    "not a whole Parquet file": b"PAR1\x15\x04 and no more",
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_bytes_are_refused_on_opening(table_of, message):
    with pytest.raises(UsageError, match=f"^train.csv.*{message}"):
        table_of(BROKEN[message])


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl"])
def test_the_limit_on_a_row(rows_of, name):
    with pytest.raises(UsageError, match="line 2: the row is longer than the limit"):
        rows_of(b'{"text": "a"}\n{"text": "' + b"a" * MAX_ROW_CHARACTERS + b'"}\n', name)


@pytest.mark.parametrize("start", [b"", b"[\n", b'{"data": ['])
def test_a_huge_json_row_is_refused_without_reading_to_the_end(rows_of, start):
    # The end is cut off, which would be the error if the reader got there.
    content = gzip.compress(start + b'{"text": "') + gzip.compress(b"a" * MAX_ROW_CHARACTERS, 1) * 4
    with pytest.raises(UsageError, match="the row is longer than the limit"):
        rows_of(content[:-20], "a.json")


ROWS = '{"text": "a \\\\\\" ]}, \\\\"}, ' * 1100


@pytest.mark.parametrize("start", ["", "[", '{"data": [', f"[{ROWS}"], ids=len)
@pytest.mark.parametrize("unit", ['"a",', "[1],", '"]}\\"",\n'])
def test_a_huge_json_row_of_small_values_is_not_parsed(rows_of, monkeypatch, start, unit):
    for module in ("text_file", "json_row_length"):  # and not the parser, which would let it pass
        monkeypatch.setattr(f"abreast.data.{module}.MAX_ROW_CHARACTERS", 200_000)
    monkeypatch.setattr("abreast.data.json_row_length._BLOCK_CHARACTERS", 1001)
    monkeypatch.setattr("abreast.data.json_table._BLOCK_CHARACTERS", 1001)
    with pytest.raises(UsageError, match="line 1: the row is longer than the limit"):
        rows_of(start + '{"text": [' + unit * 100_000, "a.json")


@pytest.mark.parametrize("form", ["[{}]", '{{"about": {{"a": 1}}, "data" : [{}], "b": 2}}', "{}"])
def test_long_json_rows_within_the_limit_are_read_however_the_blocks_fall(rows_of, monkeypatch, form):
    rows = [{"text": '[{\\"é猫' * count + "\\", "ids": [[1]] * count} for count in range(12)]
    monkeypatch.setattr("abreast.data.json_row_length.MAX_ROW_CHARACTERS", 200)
    for size in (1, 2, 7):
        for module in ("json_table", "json_row_length"):
            monkeypatch.setattr(f"abreast.data.{module}._BLOCK_CHARACTERS", size)
        assert rows_of(form.format(json.dumps(rows, ensure_ascii=False)[1:-1]), "a.json") == rows


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_a_streamed_line_is_not_read_whole(monkeypatch, name):
    monkeypatch.setattr(text_file, "MAX_ROW_CHARACTERS", 3 << 20)
    Path(name).write_text("text\r" + "a" * (4 << 20))
    with pytest.raises(UsageError, match="line 2: the row is longer than the limit"):
        list(open_file(Path(name), None, ["text"], checks_all=False))


def test_a_json_array_on_one_line_may_pass_the_limit(rows_of, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_ROW_CHARACTERS", 20)
    content = '[{"text": "tea"}, {"text": "café"}]'.encode("cp1252")
    assert rows_of(content, "a.json") == [{"text": "tea"}, {"text": "café"}]


def test_plain_text_is_split_only_at_line_ends(table_of):
    table = table_of(' a, "b\r\n \nc\u2028d\x0ce\rtext', "a.txt")
    assert [row.values["text"] for row in table] == [' a, "b', "c\u2028d\x0ce", "text"]
    assert table.is_plain_text
    assert table.notices == ["a.txt: skipped 1 blank line."]


@pytest.mark.parametrize("name", ["sheet.txt", "no-extension"])
@pytest.mark.parametrize("content", ["text\tlabel\na\t1\n", "text,label\na,1\n", '{"text":"a","label":"1"}'])
def test_a_table_under_another_name(rows_of, name, content):
    assert rows_of(content, name) == [{"text": "a", "label": "1"}]

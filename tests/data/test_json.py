import json
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from abreast.data import json_table
from abreast.errors import UsageError

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda values: st.lists(values) | st.dictionaries(st.text(), values),
    max_leaves=6,
)
LAYOUTS = [
    lambda rows: "\n".join(json.dumps(row) for row in rows),
    lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in rows),
    lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    lambda rows: ",\n".join(json.dumps(row, indent=2) for row in rows),
    lambda rows: "".join(map(json.dumps, rows)),
    lambda rows: json.dumps(rows)[:-1] + ",\n]",
    json.dumps,
    lambda rows: json.dumps(rows, indent=1, ensure_ascii=False),
    lambda rows: json.dumps({"version": 1.25, "data": rows, "notes": ["a"]}),
    lambda rows: json.dumps({"data": rows}, indent=2),
]


@settings(
    derandomize=True, database=None, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    rows=st.lists(st.fixed_dictionaries({"text": st.text(), "label": VALUES}), min_size=1, max_size=5),
    layout=st.sampled_from(LAYOUTS),
    block=st.integers(1, 200),
)
def test_rows_round_trip_wherever_the_block_ends(rows_of, rows, layout, block):
    with patch.object(json_table, "_BLOCK_CHARACTERS", block):
        assert rows_of(layout(rows), "train.json") == rows


def test_lines_with_a_data_key_are_rows(rows_of):
    rows = [{"data": [{"a": 1}]}, {"data": [{"a": 2}]}]
    assert rows_of("\n".join(map(json.dumps, rows)), "train.jsonl") == rows


def test_an_array_may_hold_what_python_writes(rows_of):
    rows = [{"text": "NaN ,]", "numbers": [float("nan"), float("inf"), float("-inf"), 10**40, 1.0, 1e-320]}]
    assert repr(rows_of(json.dumps(rows), "train.json")) == repr(rows)


def test_places_in_an_array(table_of):
    table = table_of('{"n": 2,\n"data": [\n{\n"a": 1\n}, {"a": 2},\n\n{"a": 3}]}', "a.json")
    assert [row.where for row in table] == [f"a.json, line {n}, row {i}" for i, n in enumerate([3, 5, 7], 1)]


def test_an_array_of_texts(rows_of):
    assert rows_of('["a", "b"]', "train.json") == [{"text": "a"}, {"text": "b"}]


def test_columns_and_places(table_of):
    table = table_of('{"a": 1}\n\n{"b": 2}\n' + '{"a": 1}\n' * 1000 + '{"c": 3}', "train.jsonl")
    assert table.columns == ["a", "b"]
    assert list(table)[1].where == "train.jsonl, line 3"
    assert "'c'" in table.notices[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n{"a": "cut\n{"a": 3}', "line 2: not valid JSON.*line is cut short"),
        ('[{"a": 1},\n{"a": "cut', "line 2: not valid JSON.*file is cut short"),
        ('[{"a": 1},\n{"a": 2}', "line 2: not valid JSON.*file is cut short"),
        ('[{"a": 1},\n', "not valid JSON.*file is cut short"),
        ('[{"a": 1}\n{"a": 2}]', "line 2: not valid JSON.*Expecting a comma"),
        ('[{"a": 1},\n{"a": 1\n"b": 2}]', "line 2: not valid JSON.*on line 3"),
        ('[{"a": 1},\n{"a": 1, "a": 2}]', "line 2: an object has the key 'a' more than once"),
        ('[{"a": 1},\n{"a": "\\ud83d"}]', "line 2: .*lone surrogate"),
        ('[{"a": 1},\n2]', "line 2, row 2: a row must be an object.*a number"),
        ("{'a': 1}", "line 1: not valid JSON.*double quotes"),
        ('// note\n{"a": 1}', "line 1: not valid JSON.*no comments"),
        ('{"a": 1}\n[1]', "line 2: a row must be an object.*a list"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: more follows"),
        ('{"a": 1}\n{"a": 1, "a": 2}', "line 2: an object has the key 'a' more than once"),
        ('{"a": "\\ud83d\\ude00"}\n{"a": "\\ud83d"}', "line 2: .*lone surrogate"),
        ('{"text": {"0": "a", "1": "b"}}', 'orient="records"'),
        ('{"a": 1}\n{"a": 2,}', "line 2: not valid JSON.*Remove the comma"),
        ("[]", "is empty"),
        ("\n", "is empty"),
        pytest.param('{"a":' + "[" * 40 + "]" * 40 + "}", "line 1: .*nested deeper", id="deep"),
        pytest.param('{"a":' + "[" * 100_000, "line 1: .*nested deeper", id="very deep"),
    ],
)
def test_broken_files_are_refused(rows_of, content, message):
    with pytest.raises(UsageError, match=f"^train.json.*{message}"):
        rows_of(content, "train.json")

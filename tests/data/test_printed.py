"""Lists and objects that a cell holds as text."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast.data.printed import parse_printed, unpacked, why_unreadable

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(st.lists(VALUES, max_size=3))
def test_what_python_prints_is_read_back(value):
    assert parse_printed(str(value)) == value


@pytest.mark.parametrize(
    ("printed", "value"),
    [
        (np.arange(-100, 100), list(range(-100, 100))),
        (np.array(["it's", "a b", "]"]), ["it's", "a b", "]"]),
        (np.array([0.0, 1.0, 1e-9]), [0, 1, 1e-9]),
        (np.array([[True], [False]]), [[True], [False]]),
        (np.array([[1], [2, 3]], object), [[1], [2, 3]]),
        (np.array([{"a": np.array(["b"], object)}, {"a": np.array(["c"])}]), [{"a": ["b"]}, {"a": ["c"]}]),
        ([np.int64(5), np.str_("a"), np.float32(0.5), np.True_, ("b", "c")], [5, "a", 0.5, True, ["b", "c"]]),
        ("tensor([1, 2], dtype=torch.int32)", [1, 2]),
    ],
)
def test_what_numpy_and_torch_print_is_read(printed, value):
    assert unpacked(str(printed)) == value


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (str(np.arange(2000)), "left out"),
        ("['a', 'b'", "cut short"),
        ("[1] Smith, 2001", "follows its end"),
        ("[print('a')]", "neither a number nor a text"),
        ("[" * 5000, "nested too deeply"),
        (r"['\ud83d']", "surrogate"),
        (r"['\x']", "broken escape"),
    ],
    ids=range(7),
)
def test_any_other_text_stays_text(text, reason):
    assert unpacked(text) == text
    assert reason in why_unreadable(text)

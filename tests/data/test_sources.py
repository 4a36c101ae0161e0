"""Paths, Python objects and data sets."""

import gzip
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from abreast.data import open_dataset, open_table
from abreast.errors import UsageError

ROWS = [{"text": "NA", "label": "01"}, {"text": "b", "label": "1"}]
CSV = "text,label\nNA,01\nb,1\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())


def table(source):
    return open_table(source, name="train_file", expected_columns=["text", "label"])


def values(table):
    return [row.values for row in table]


@pytest.mark.parametrize("source", ["d [1]", Path("d [1]"), "d*/part*", ["d [1]/part2.csv", "d*/*.gz"]])
def test_several_files_are_one_table(source):
    write(
        {
            "d [1]/part2.csv": "text,label\nNA,01\n",
            "d [1]/part3.csv": "",
            "d [1]/part10.jsonl.gz": '{"Label": "1", "TEXT": "b"}',
            "d [1]/README.txt": "About",
            "d [1]/.ipynb_checkpoints/part2.csv": CSV,
        }
    )
    assert values(table(source)) == ROWS


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data/trian.csv", "train_file: there is no file .* Did you mean 'data/train.csv'"),
        ("dta/Train.csv", "Did you mean 'data/train.csv'"),
        (["data/train.csv", "data/tset.csv"], "Did you mean 'data/test.csv'"),
        ("data/*.parquet", "no file matches .* has 'test.csv', 'train.csv'"),
        ("data/train.csv/x", "there is no file"),
        ("data", "holds several splits"),
        ("odd", "odd/b.csv has the columns 'txet', but odd/a.csv has 'text', 'label'"),
        ("https://example.invalid/a.csv", "is a URL"),
        ("", "is empty"),
        ([], "is empty"),
        (iter(ROWS), "read more than once"),
        ([ROWS[0], "b"], "row 2 is of type str"),
        ({"text": ["a"], "label": []}, "all of one length"),
        ([{"text": "\ud83d"}], "row 1: .*lone surrogate"),
    ],
)
def test_bad_sources_are_refused(source, message):
    write({"data/train.csv": CSV, "data/test.csv": CSV, "odd/a.csv": CSV, "odd/b.csv": "txet\na\n"})
    with pytest.raises(UsageError, match=message):
        table(source)


def test_a_folder_is_read_as_far_as_possible_and_the_rest_is_named():
    write({"d/a.csv": CSV, "d/sheet.xlsx": "PK", "d/README.md": "About", "d/.DS_Store": ""})
    Path("d/b.jsonl.zst").write_bytes(pa.compress(b'{"text": "c", "label": "2"}', "zstd", True))
    for found in (table("d"), table(["d"]), open_dataset("d")["train"]):
        assert values(found) == [*ROWS, {"text": "c", "label": "2"}]
        [notice] = found.notices
        assert "did not read 'd/sheet.xlsx':" in notice
    assert not table("d/*.csv").notices


def test_files_keep_the_order_on_which_stored_runs_depend():
    names = ["train-b.txt", "train.txt", "train2.txt", "train10.txt"]
    Path("parts").mkdir()
    for name in names:
        Path("parts", name).write_text(name)
    assert [row.values["text"] for row in open_table("parts", name="train_file")] == names


def test_a_row_that_holds_itself_is_refused():
    row = {}
    row["text"] = row
    with pytest.raises(UsageError, match="nested deeper"):
        table([row])


def test_python_objects(datasets):
    import pandas as pd

    dataset = datasets.Dataset.from_list(ROWS)
    for source in (ROWS, pd.DataFrame(ROWS), dataset, dataset.with_format("numpy"), dataset.to_dict()):
        assert values(table(source)) == ROWS
    assert values(table(dataset.select([1]))) == ROWS[1:]
    assert (
        values(table(dataset.with_transform(lambda rows: {"n": [1] * len(rows["text"])}))) == [{"n": 1}] * 2
    )
    assert values(table([{"ids": np.arange(2), "label": np.int64(1)}])) == [{"ids": [0, 1], "label": 1}]
    assert values(table(pd.DataFrame({"text": ["a", None]})))[1] == {"text": None}
    assert values(table(["See notes.txt", " ", "b"])) == [{"text": "See notes.txt"}, {"text": "b"}]


def test_fingerprints_follow_content(datasets):
    write({"a.csv": CSV, "elsewhere/b.csv.gz": CSV, "edited.csv": CSV.replace("01", "02")})
    edited = [ROWS[0], {"text": "b", "label": "2"}]
    for first, same, other in [
        ("a.csv", "elsewhere/b.csv.gz", "edited.csv"),
        (ROWS, list(ROWS), edited),
        map(datasets.Dataset.from_list, (ROWS, ROWS, edited)),
    ]:
        assert table(first).fingerprint() == table(same).fingerprint() != table(other).fingerprint()


def test_class_names_survive_parquet_and_saving(datasets):
    dataset = datasets.Dataset.from_list(ROWS).class_encode_column("label")
    dataset.to_parquet("a.parquet")
    datasets.DatasetDict(train=dataset, dev=dataset).save_to_disk("saved")
    for found in (
        table(dataset),
        table("a.parquet"),
        table("saved/train"),
        open_dataset("saved")["validation"],
    ):
        assert values(found) == [{"text": "NA", "label": 0}, {"text": "b", "label": 1}]
        assert (found.class_names("label"), found.class_names("text")) == (["01", "1"], None)


def test_a_folder_of_splits():
    write({"set/train-0.csv": CSV, "set/train-1.csv": CSV, "set/dev/a.csv": CSV, "set/extra.csv": CSV})
    splits = open_dataset("set")
    assert {split: values(found) for split, found in splits.items()} == {
        "train": ROWS * 2,
        "validation": ROWS,
    }
    assert "extra.csv" in splits["train"].notices[0]


def test_a_card_chooses_the_files_and_csv_cells_stay_text(datasets):
    subset = "- config_name: {0}\n  data_files:\n  - split: train\n    path: {0}.{1}\n"
    card = f"---\nconfigs:\n{subset.format('en', 'csv')}{subset.format('de', 'csv')}---\n"
    write({"set/README.md": card, "set/en.csv": CSV, "set/de.csv": "text,label\nnein,0\n"})
    assert values(open_dataset("set", "en")["train"]) == ROWS
    with pytest.raises(UsageError, match=r"(?s)could not be loaded.*'en', 'de'"):
        open_dataset("set", "fr")
    write(
        {
            "other/README.md": f"---\nconfigs:\n{subset.format('en', 'jsonl')}---\n",
            "other/en.jsonl": '{"a":1}',
        }
    )
    assert values(open_dataset("other")["train"]) == [{"a": 1}]


def test_unknown_data_sets(datasets):
    write({"reviews/train.csv": CSV})
    with pytest.raises(UsageError, match="Did you mean 'reviews'"):
        open_dataset("./reveiws")
    with pytest.raises(UsageError, match="'nobody/nothing' could not be loaded"):
        open_dataset("nobody/nothing")


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("a.csv", "text,label\n", "{},1\n", ""), ("a.json", "[", '{{"text": "{}"}},', "{}]")],
)
def test_memory_does_not_grow_with_the_file(name, start, row, end):
    write({name: start + row.format("word " * 1000) * 6000 + end})
    tracemalloc.start()
    assert sum(1 for _ in table(name)) >= 6000
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < Path(name).stat().st_size / 2


def test_files_and_the_cache_need_no_heavy_import():
    write({"a.csv": CSV})
    script = (
        "import sys; from abreast.data import *; list(open_table('a.csv', name='x'));"
        "cached_store({}, lambda _: [{'ids': [1]}])[0][0];"
        "assert not {'torch', 'transformers', 'datasets', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

"""A stream has the rows of the table, in a seeded order, and goes on from any position."""

import bz2
import gzip
import json
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from abreast.data import open_table
from abreast.data.streaming import remote
from abreast.data.streaming.opening import open_stream, stream_dataset
from abreast.data.streaming.stream import Position
from abreast.errors import UsageError

CHUNK = 200
ROWS = [{"text": f'é{number} "a",\nb' + " c" * (number % 7), "label": "NA"} for number in range(600)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = "text,label\r\n" + "".join('"{}",NA\r\n'.format(row["text"].replace('"', '""')) for row in ROWS)
TEXT = "".join(f"line {number}" + ("\n", "\r\n", "\n\n", "\r")[number % 4] for number in range(600))


def parquet():
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), sink, row_group_size=70)
    return sink.getvalue().to_pybytes()


FILES = {
    "a.jsonl": LINES.encode(),
    "bom.jsonl": LINES.rstrip().encode("utf-8-sig"),
    "array.json": json.dumps(ROWS, indent=1).encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "misnamed.jsonl": gzip.compress(LINES.encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.csv": CSV.encode(),
    "titled.csv": f"Report\n\n{CSV}".encode("cp1252"),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "wide.csv": CSV.encode("utf-16"),
    "sheet.txt": CSV.replace('",NA', '"\tNA').replace("text,", "text\t").encode(),
    "a.txt": TEXT.encode(),
    "a.parquet": parquet(),
}


def stream_of(source):
    return open_stream(source, name="train_file", encoding=None, expected=("text", "label"))


def epoch_of(stream, seed=(1,), start=None):
    """Return each window's rows, with the position after it as a checkpoint holds it."""
    windows, start = [], Position(**start or {})
    for window in stream.windows(start, CHUNK, seed):
        windows.append(([row.values for row in window.rows], json.loads(json.dumps(asdict(window.end)))))
        if window.end.epoch > start.epoch:
            assert window.done == pytest.approx(1)
            return windows
    raise AssertionError("the windows ended")


def rows_in(windows):
    return [row for rows, _ in windows for row in rows]


def check_stream(source, rows):
    assert rows_in(epoch_of(stream_of(source), seed=None)) == rows
    windows = epoch_of(stream_of(source))
    assert len(windows) > 1
    assert sorted(map(str, rows_in(windows))) == sorted(map(str, rows))
    for number in {0, len(windows) // 2 - 1, len(windows) - 2}:
        assert epoch_of(stream_of(source), start=windows[number][1]) == windows[number + 1 :]


@pytest.mark.parametrize("name", FILES)
def test_a_file_has_the_rows_that_it_has_without_streaming(name):
    Path(name).write_bytes(FILES[name])
    table = open_table(name, name="train_file", expected_columns=("text", "label"))
    check_stream(name, [row.values for row in table])
    assert [row.where for row in stream_of(name)] == [row.where for row in table]


def test_a_folder_of_several_formats_and_rows_in_memory(datasets):
    Path("data").mkdir()
    for name in ("a.csv", "a.jsonl", "a.parquet"):
        Path("data", name).write_bytes(FILES[name])
    Path("data/empty.jsonl").touch()
    check_stream("data", ROWS * 3)
    check_stream(ROWS, ROWS)
    check_stream(datasets.Dataset.from_list(ROWS), ROWS)


def test_a_window_comes_from_all_over_a_file_by_the_seed_and_the_epoch():
    Path("a.jsonl").write_text(LINES)
    first, other, later = (
        [ROWS.index(row) for row in epoch_of(stream_of("a.jsonl"), seed, {"epoch": epoch})[0][0]]
        for seed, epoch in (((1,), 0), ((2,), 0), ((1,), 1))
    )
    assert max(first) - min(first) > 400
    assert first != other != later != first


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_resume_reads_nothing_before_its_position(name):
    content = FILES[name]
    Path(name).write_bytes(content)
    stream = stream_of(name)
    windows = epoch_of(stream, seed=None)
    (_, (offset, _), _), *_ = (start := windows[1][1])["reading"]
    Path(name).write_bytes(b"\xff" * (offset - 1) + content[offset - 1 :])
    assert epoch_of(stream, None, start) == windows[2:]
    assert len(json.dumps(start)) < 200


def test_a_bad_row_deep_in_a_file_is_located():
    good = (json.dumps({"text": "x" * 1000}) + "\n").encode() * 2200
    for bad, cause in ((b"{oops\n", "not valid JSON"), (b'{"text": "\xe9"}\n', "0xe9 is not valid UTF-8")):
        Path("a.jsonl").write_bytes(good + bad)
        with pytest.raises(UsageError, match=f"a.jsonl, line 2201: .*{cause}"):
            list(stream_of("a.jsonl"))
    Path("a.jsonl").write_bytes(bad + good)
    stream = stream_of("a.jsonl")
    assert next(iter(stream)).values == {"text": "é"}
    assert "read as Windows-1252" in stream.notices[0]


def test_an_iterable_dataset_resumes_by_its_state_unless_that_loses_rows(datasets):
    started = []

    def generate(shards):
        for shard in shards:
            started.append(shard)
            yield from ROWS[100 * shard : 100 * shard + 100]

    dataset = datasets.IterableDataset.from_generator(generate, gen_kwargs={"shards": list(range(6))})
    check_stream(dataset, ROWS)
    stream = stream_of(dataset)
    windows = epoch_of(stream)
    started.clear()
    assert epoch_of(stream, start=windows[-2][1]) == windows[-1:]
    assert set(started) <= {4, 5}

    shuffled = dataset.shuffle(seed=0, buffer_size=50)
    check_stream(shuffled, list(shuffled))


def test_a_network_error_is_retried_until_it_lasts(monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0))

    class IterableDataset:
        def __iter__(self):
            for number, row in enumerate(ROWS):
                if failures and number == failures[0]:
                    raise ConnectionResetError(failures.pop(0))
                yield row

    failures = []
    stream = stream_of(IterableDataset())
    failures += [100, 100, 300]
    assert rows_in(epoch_of(stream)) == ROWS
    assert not failures
    failures += [100] * 3
    with pytest.raises(remote.ReadError, match="in 3 attempts: ConnectionResetError"):
        epoch_of(stream)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.txt"])
def test_a_data_set_with_a_card_has_the_rows_that_it_has_without_streaming(datasets, name):
    from abreast.data import open_dataset

    Path("set").mkdir()
    Path("set", name).write_bytes(FILES[name])
    Path("set/README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files: {name}\n---\n")
    options = {"cache_dir": None, "token": None, "encoding": None, "expected": ("text",)}
    stream, table = stream_dataset("set", None, ["train"], **options)["train"], open_dataset("set")["train"]
    assert [row.values for row in stream] == [row.values for row in table]
    assert stream.is_plain_text == table.is_plain_text

"""Data on S3 is streamed where it lies, and a job on SageMaker gets one path for each source."""

import gzip
import json

import pytest

from abreast import UsageError
from abreast.data import open_table
from abreast.data.streaming import remote
from abreast.data.streaming.opening import open_stream
from abreast.data.streaming.stream import Position

from .stand_ins.user import write

ROWS = [{"text": f"row {number} " + "x" * 100} for number in range(300)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def stream_of(uri):
    return open_stream(uri, name="train_file", encoding=None, expected=("text",))


def test_an_object_a_prefix_and_a_glob(aws):
    aws.put("s3://data/web/part10.jsonl.gz", gzip.compress(LINES))
    aws.put("s3://data/web/part2.jsonl", b'{"text": "first"}\n')
    for other in ("web/README.txt", "web/_SUCCESS", "web-old/part1.jsonl"):
        aws.put(f"s3://data/{other}")
    everything = [{"text": "first"}, *ROWS]
    for uri, rows in (("web", everything), ("web/part*", everything), ("web/part10.jsonl.gz", ROWS)):
        assert [row.values for row in stream_of(f"s3://data/{uri}")] == rows
    with pytest.raises(UsageError, match="no data file at s3://data/we"):
        stream_of("s3://data/we")
    with pytest.raises(UsageError, match=r"s3://nowhere/a.csv cannot be read: .*NoSuchBucket"):
        stream_of("s3://nowhere/a.csv")
    with pytest.raises(UsageError, match="Give --streaming"):
        open_table("s3://data/web", name="train_file")


def test_a_busy_server_is_asked_again_and_a_changed_object_is_refused(aws, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0))
    monkeypatch.setattr(remote, "_REQUEST_BYTES", 4096)
    aws.put("s3://data/a.jsonl", LINES)
    stream = stream_of("s3://data/a.jsonl")

    def first_window():
        return [row.values for row in next(stream.windows(Position(), 1000, (1,))).rows]

    expected = first_window()
    aws.refuse("GET /data/a.jsonl", "SlowDown", "", 503, times=2)
    assert first_window() == expected
    aws.refuse("GET /data/a.jsonl", "SlowDown", "", 503, times=3)
    with pytest.raises(remote.ReadError, match="in 3 attempts"):
        first_window()
    aws.put("s3://data/a.jsonl", LINES.upper())
    with pytest.raises(remote.ReadError, match="stay unchanged"):
        first_window()


@pytest.mark.slow
def test_a_job_mounts_a_streamed_folder_and_keeps_its_sources_apart(aws, user, estimator):
    aws.put("s3://data/web/a.jsonl", LINES)
    write({"own/a.jsonl": '{"text": "a"}', "own/b.jsonl": '{"text": "b"}'})
    options = {"train_file": ["s3://data/web", "own"], "train_weights": [3, 1], "streaming": True}
    estimator(hyperparameters={"model": "some/model", "max_steps": 5, **options}).fit(wait=False)
    sent, channels = user.orders["options"], user.job.request["InputDataConfig"]
    assert sent["train_file"] == ["/opt/ml/input/data/train", "/opt/ml/input/data/train-2/*/*"]
    assert (sent["train_weights"], sent["streaming"]) == ([3, 1], True)
    assert sorted(user.uploaded("train-2")) == ["0/a.jsonl", "1/b.jsonl"]
    assert next(each for each in channels if each["ChannelName"] == "train")["InputMode"] == "FastFile"

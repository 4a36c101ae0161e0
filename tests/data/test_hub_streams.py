"""A data set on the hub is streamed by ranges of its files, through the real client and a local stand-in."""

import hashlib
import io
import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest
from flask import abort, request, send_file
from support.hub import Hub, Repo, running_hub

ROWS = [{"text": f"row {number} " + "x" * 200} for number in range(600)]
READER = """
import json, sys
import datasets
from abreast.data.streaming import remote
from abreast.data.streaming.opening import stream_dataset
from abreast.data.streaming.stream import Position

datasets.config.USE_PARQUET_EXPORT = False  # which would ask another host
remote.PAUSES, remote._REQUEST_BYTES = (0, 0), 8192
options = {"cache_dir": None, "token": None, "encoding": None, "expected": ("text",)}
epochs = {}
for name in sys.argv[1:]:
    stream, epochs[name] = stream_dataset(name, None, ["train"], **options)["train"], []
    for window in stream.windows(Position(), 1000, (1,)):
        epochs[name] += [row.values for row in window.rows]
        if window.end.epoch:
            break
print(json.dumps(epochs))
"""


class DatasetHub(Hub):
    def __init__(self):
        super().__init__()
        self.ranges = []
        api = "/api/datasets/<owner>/<name>"
        for method, rule, view in [
            ("GET", api, self.info),
            ("GET", f"{api}/revision/<branch>", self.info),
            ("GET", f"{api}/tree/<branch>", self.folder),
            ("GET", f"{api}/tree/<branch>/<path:folder>", self.folder),
            ("POST", f"{api}/paths-info/<branch>", self.paths_info),
            ("GET", "/datasets/<owner>/<name>/resolve/<branch>/<path:path>", self.download_range),
        ]:
            self.app.add_url_rule(rule, rule, view, methods=[method])

    def _entries(self, *repo):
        return [{"type": "directory", "path": "data", "oid": "0"}, *self.tree(*repo)]

    def folder(self, owner, name, branch, folder=""):
        entries = self._entries(owner, name, branch)
        if request.args["recursive"].lower() == "true":
            return [each for each in entries if each["path"].startswith(folder and f"{folder}/")]
        return [each for each in entries if each["path"].rpartition("/")[0] == folder]

    def paths_info(self, owner, name, branch):
        return [
            each
            for each in self._entries(owner, name, branch)
            if each["path"] in request.form.getlist("paths")
        ]

    def download_range(self, owner, name, branch, path):
        content, headers = self.download(owner, name, branch, path)
        if request.range:
            self.ranges.append(request.range.range_for_length(len(content)))
            if len(self.ranges) == 3:
                abort(503)
        response = send_file(io.BytesIO(content), "text/plain", etag=hashlib.sha1(content).hexdigest())
        response.headers["X-Repo-Commit"] = headers["X-Repo-Commit"]
        return response


def parquet(rows):
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), sink, row_group_size=50, compression="none")
    return sink.getvalue().to_pybytes()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.mark.slow
def test_each_row_of_the_train_split_comes_once_in_an_epoch_despite_a_busy_server(tmp_path):
    with running_hub(DatasetHub()) as hub:
        for ending, encode in {"parquet": parquet, "jsonl": json_lines}.items():
            parts = {"train-0": ROWS[:400], "train-1": ROWS[400:], "test-0": [{"text": "held out"}]}
            files = {f"data/{part}.{ending}": encode(rows) for part, rows in parts.items()}
            hub.repos[f"me/{ending}"] = Repo(branches={"main": files})
        variables = (
            os.environ | hub.environment | {"HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        )
        result = subprocess.run(
            [sys.executable, "-c", READER, *hub.repos],
            env=variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    assert result.returncode == 0, result.stderr
    for rows in json.loads(result.stdout).values():
        assert rows != ROWS
        assert sorted(map(str, rows)) == sorted(map(str, ROWS))
    assert len(hub.ranges) > 3
    assert max(end - start for start, end in hub.ranges) < len(json_lines(ROWS[:400]))

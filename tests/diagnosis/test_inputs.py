import gzip
import io
import json
import os
import subprocess
import sys

import pytest
from diagnosis.cases import text_of, verdict_on

import abreast
from abreast.cli import main
from abreast.diagnosis import diagnose

LOG = text_of("cuda-oom-train.rank-2")
VERDICT = ("cuda-oom-train", 2)
ERROR_LINE = next(number for number, line in enumerate(LOG.split("\n"), 1) if "OutOfMemory" in line)


@pytest.fixture
def explain(capsys):
    def run(*arguments):
        assert main(["explain", "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def of_rank(rank):
    return "".join(f"{line[9:]}\n" for line in LOG.split("\n") if line.startswith(f"[rank{rank}]: "))


ENCODED = {
    "plain": LOG.encode(),
    "gzip": gzip.compress(LOG.encode()),
    "gzip in two members": gzip.compress(LOG[:300].encode()) + gzip.compress(LOG[300:].encode()),
    "gzip without its end": gzip.compress(LOG.encode())[:-8],
    "PowerShell": LOG.replace("\n", "\r\n").encode("utf-16"),
    "gzipped UTF-16": gzip.compress(LOG.encode("utf-16")),
    "UTF-16 without a mark": LOG.encode("utf-16-le"),
    "big-endian UTF-16": f"\ufeff{LOG}".encode("utf-16-be"),
    "UTF-8 with a mark": LOG.encode("utf-8-sig"),
    "Windows-1252": LOG.replace("/job", "/café").encode("cp1252"),
}


@pytest.mark.parametrize("content", ENCODED.values(), ids=ENCODED)
def test_a_file_standard_input_and_bytes_are_read_alike(content, explain, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    for answer in (explain(write(tmp_path / "job", content)), explain("-"), abreast.explain(content)):
        assert (answer["cause"], answer["rank"], answer["line"]) == (*VERDICT, ERROR_LINE)


def test_the_command_reads_a_pipe_in_any_locale_and_imports_no_torch():
    ended = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "abreast", "explain"],
        input=LOG.replace("/job/train", "/job/训练").encode(),
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        timeout=60,
        check=True,
    )
    assert ended.stdout.startswith(b"cuda-oom-train: a GPU ran out of memory in training (rank 2)\n")
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.decode().splitlines()}
    assert "re2" in imported
    assert imported.isdisjoint({"torch", "transformers", "numpy", "pydantic"})


def test_the_cause_is_found_in_whichever_nodes_log_holds_it(explain, tmp_path):
    waiting, guilty = write(tmp_path / "a.out", text_of("unknown")), write(tmp_path / "b.out", LOG)
    assert explain(waiting)["cause"] == "unknown"
    for arguments in ([waiting, guilty], [guilty, waiting], [tmp_path]):
        answer = explain(*arguments)
        assert (answer["cause"], answer["rank"], answer["file"]) == (*VERDICT, str(guilty))


@pytest.mark.parametrize("name", ["logs/rank-{}.log", "none_x/attempt_0/{}/stderr.log", "1/rank.{}/stderr"])
def test_a_files_name_gives_its_rank(name, explain, tmp_path):
    for rank in (0, 2):
        write(tmp_path / name.format(rank), of_rank(rank))
    write(tmp_path / "vocab.txt", "KeyError: 'a token'\n")
    answer = explain(tmp_path)
    assert (answer["cause"], answer["rank"]) == VERDICT


def test_a_run_folder_is_explained_by_its_record_or_else_by_its_logs(explain, tmp_path):
    write(tmp_path / "run.json", "{}")
    write(tmp_path / "logs/rank-2.log", of_rank(2))
    recorded = abreast.explain(text_of("disk-full.rank-0"))
    failure = write(tmp_path / "failure.json", json.dumps(recorded))
    assert explain(tmp_path) == recorded
    assert explain(failure) == recorded
    for damaged in ('{"cause": "disk-f', "[]", json.dumps(recorded | {"rank": "first"}), "[" * 100_000):
        write(failure, damaged)
        assert explain(tmp_path)["cause"] == "cuda-oom-train"
    os.utime(failure, (0, 0))
    write(tmp_path / "summary.json", "{}")
    assert explain(tmp_path)["cause"] == "none"


def test_only_the_last_attempt_counts():
    log = f"{text_of('disk-full.rank-0')}=== abreast: new attempt\n{LOG}"
    assert verdict_on(log) == VERDICT


def test_a_fault_in_the_middle_of_a_large_log_is_found_with_its_line():
    filler = "".join(f"INFO:data:Read shard {number} {'.' * 400}\n" for number in range(4000))
    diagnosis = diagnose(filler + LOG + filler)
    assert (diagnosis.cause, diagnosis.rank, diagnosis.line) == (*VERDICT, 4000 + ERROR_LINE)


def test_a_fault_is_found_inside_one_long_line():
    error = "RuntimeError: CUDA error: invalid device ordinal"
    diagnosis = diagnose(f"{'x ' * 500_000}{error}{' y' * 500_000}")
    assert (diagnosis.cause, diagnosis.line) == ("invalid-device-ordinal", 1)
    assert error in diagnosis.evidence


@pytest.mark.parametrize("content", [b"", b"\n \n", gzip.compress(b"step 1", mtime=0)[:12]])
def test_a_log_without_content_is_not_called_healthy(content):
    assert verdict_on(content) == ("unknown", None)


@pytest.mark.parametrize(
    ("name", "complaint"), [("missing.log", "No such file"), ("x" * 300, "too long"), ("", "holds no logs")]
)
def test_what_cannot_be_read_is_refused_by_name(name, complaint, tmp_path, capsys):
    assert main(["explain", str(tmp_path / name)]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert str(tmp_path / name) in err
    assert complaint in err


def test_a_closed_standard_input_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", None)
    assert (main(["explain"]), main(["explain", "-"])) == (2, 2)
    assert "standard input" in capsys.readouterr().err


def test_python_callers_must_give_text(tmp_path):
    with pytest.raises(abreast.UsageError, match="text of the log"):
        abreast.explain(tmp_path)

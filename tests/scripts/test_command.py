import json
import os
import pty
import shutil
import subprocess
import sys

import pytest
from support.running import command

from abreast.cluster.mailbox import Mailbox
from abreast.launcher.workers.tee import Tee

pytestmark = pytest.mark.slow

ARGUMENTS = ["--output_dir", "x", "--help", "-m", "", "--", "--devices=9", "a b"]


@pytest.mark.real_starts
@pytest.mark.parametrize("target", [["link.py"], ["-m", "package"], ["package"]], ids=" ".join)
def test_a_script_runs_as_under_python(run, programs, tmp_path, target):
    (tmp_path / "package").mkdir()
    source = (programs / "like_python.py").read_text()
    if target != ["link.py"]:  # spawn does not import a __main__.py again
        source = source.replace('"spawn"', '"fork"')
    (tmp_path / "package/__main__.py").write_text(source)
    (tmp_path / "link.py").symlink_to("package/__main__.py")
    expected = subprocess.check_output([sys.executable, *target, *ARGUMENTS], cwd=tmp_path, text=True)
    (tmp_path / "unclosed.txt").unlink()

    ran = run(*target, *ARGUMENTS)
    assert (ran.status, ran.out) == (0, expected)
    assert "exit Point" in ran.out
    assert (tmp_path / "unclosed.txt").read_text() == "flushed"


def test_rank_0_is_shown_and_every_rank_is_logged(run, script, tmp_path):
    path = script("""
        print(f"out {rank} {os.environ['WORLD_SIZE']}")
        os.write(2, b"err %d\\n" % rank)
        time.sleep(1.5 * (rank == 1))
        os._exit(0) if rank == 2 else print("x" * 300_000)
    """)
    ran = run("--nproc-per-node=3", "--standalone", "--nnodes", 1, path)
    assert (ran.status, ran.out) == (0, "out 0 3\n" + "x" * 300_000 + "\n")
    (logs,) = tmp_path.glob("abreast-runs/script-*/logs")
    assert ran.err.splitlines() == [
        f"abreast: 3 CPU processes. Every rank's output is in {logs.relative_to(tmp_path)}",
        "err 0",
    ]
    for rank in range(3):
        assert {f"out {rank} 3", f"err {rank}"} <= set((logs / f"rank-{rank}.log").read_text().splitlines())


def test_in_the_log_one_stream_never_runs_into_the_others_line(tmp_path, capfd):
    mailbox, tee = Mailbox(tmp_path), Tee()
    with tee.connected(mailbox, tmp_path / "log"):
        for stream, text in [
            ("stdout", "half"),
            ("stdout", " a line"),
            ("stderr", "err\n"),
            ("stdout", "on"),
        ]:
            getattr(mailbox, stream).write_text(text)
            tee.pump(0)
    assert (tmp_path / "log").read_text() == "half a line\nerr\non"
    assert capfd.readouterr() == ("half a lineon\n", "err\n")


@pytest.mark.real_starts
def test_on_a_terminal_rank_0_has_one_too_and_reads_the_input(script, tmp_path):
    path = script("print('sees', sys.stdout.isatty(), sys.stderr.isatty(), repr(sys.stdin.read()))")
    ours, theirs = pty.openpty()
    words = command("run", "--use_cpu", "true", "--devices", "2", "--output_dir", str(tmp_path), str(path))
    subprocess.run(words, input=b"typed", stdout=theirs, stderr=theirs, timeout=120, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"sees True True 'typed'\r\n" in terminal.read(4096)
    logs = [(tmp_path / f"logs/rank-{rank}.log").read_bytes() for rank in (0, 1)]
    assert logs == [b"sees True True 'typed'\n", b"sees False False ''\n"]


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        ("raise KeyError('label')", ["rank 1 raised KeyError: 'label'", 'script.py", line 4, in <module>']),
        ("sys.exit('no such file')", ["rank 1 raised SystemExit", "| no such file", "line 4"]),
        ("print('bad flag'); sys.exit(2)", ["sys.exit(2)", "| bad flag"]),
        ("os.kill(os.getpid(), signal.SIGTERM)", ["rank 1 was killed by SIGTERM"]),
    ],
)
def test_a_failure_ends_with_its_cause(run, script, tmp_path, fault, evidence):
    ran = run("--devices", 2, "--output_dir", "out", script(f"if rank == 1:\n    {fault}\ntime.sleep(600)"))
    assert ran.status == 1
    ending = "\n".join(ran.err.splitlines()[-25:])
    assert all(words in ending for words in evidence), ending
    assert json.loads((tmp_path / "out/failure.json").read_text())["rank"] == 1


def test_a_failed_script_has_its_traceback_and_exit_handlers(run, script):
    ran = run(script("import atexit\natexit.register(lambda: (time.sleep(1), print('recorded')))\n1 / 0"))
    assert (ran.status, ran.out) == (1, "recorded\n")
    assert ran.err.splitlines()[1] == "Traceback (most recent call last):"
    assert ran.err.splitlines()[2].endswith('script.py", line 5, in <module>')


def test_a_restart_is_counted_and_only_the_last_attempt_is_diagnosed(run, script, tmp_path):
    path = script("""
        count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if count == 0:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if sys.argv[1:]:
            raise KeyError(count)
    """)
    record = tmp_path / "out/failure.json"
    ran = run("--max-restarts", 1, "--output-dir", "out", path, "again")
    assert (ran.status, ran.err.count("Restart 1 of 1.")) == (1, 1)
    assert json.loads(record.read_text())["cause"] == "python-exception"

    ran = run("--output_dir", "out", path)
    diagnosis = json.loads(record.read_text())
    assert "memory" in diagnosis["headline"]
    assert ran.err.endswith(f"Fix: {diagnosis['fix']}\n")

    assert run("--max_restarts", 1, "--output_dir", "out", path).status == 0
    assert not record.exists()


def test_a_signal_is_passed_on_with_time_to_save(run, script):
    path = script("""
        def save(*_):
            time.sleep(2.5)  # long after rank 1 has died of it
            print("saved")
            sys.exit(0)

        if rank == 0:
            signal.signal(signal.SIGUSR1, lambda *_: os.kill(os.getppid(), signal.SIGTERM))
            signal.signal(signal.SIGTERM, save)
            while not os.path.exists("ready"):
                time.sleep(0.01)
            os.kill(os.getppid(), signal.SIGUSR1)
        else:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            open("ready", "w").close()
        time.sleep(600)
    """)
    ran = run("--devices", 2, "--max_restarts", 3, path)
    assert (ran.status, ran.out) == (143, "saved\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Nothing to run"),
        (["scrpt.py"], "Did you mean 'script.py'?"),
        (["python", "script.py"], "Leave out python"),
        (["-m", "script.py"], "Leave out -m"),
        (["-m", "no_such.module"], "no module named 'no_such'"),
        (["script.ipynb"], "abreast.launch"),
        (["."], "without a __main__.py"),
        (["--device", "2", "script.py"], "Did you mean 'devices'?"),
        (["--devices", "0", "script.py"], "devices should be greater"),
        (["--devices", "two", "script.py"], "devices should be a whole number"),
        (["--hang_timeout"], "needs a value"),
        (["--nodes", "2", "script.py"], "master_addr"),
        (["--output_dir", "script.py/logs", "script.py"], "Cannot write the logs"),
        (["--config_file", "none.yaml", "script.py"], "Cannot read the config file"),
    ],
)
def test_bad_requests_are_refused(run, script, tmp_path, words, message):
    shutil.copy(script("open('ran', 'w')"), tmp_path / "script.ipynb")
    ran = run(*words)
    assert ran.status == 2
    assert message in ran.err
    assert sorted(os.listdir(tmp_path)) == ["script.ipynb", "script.py"]


def test_the_command_is_light():
    heavy = "{'torch', 'transformers', 'datasets', 'accelerate', 'abreast.data', 'abreast.run'}"
    code = f"import sys, abreast.cli.run; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

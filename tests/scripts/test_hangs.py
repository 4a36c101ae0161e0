import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.campaign import names_the_rank, write_faulty_script

from abreast.cluster.mailbox import note_first_step
from abreast.launcher import Launch, TransientError, connect_nodes, note_progress, run_workers
from abreast.launcher.failures import hangs
from abreast.launcher.failures.hangs import summarize_stacks
from abreast.launcher.workers.stacks import RankStack
from abreast.launcher.workers.tracebacks import StackFrame

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fault", ["raise", "sleep"])
def test_the_guilty_rank_is_named_and_not_those_that_wait_for_it(run, tmp_path, fault):
    path = write_faulty_script(tmp_path)
    ran = run("--devices", 2, "--hang_timeout", 4, "--output_dir", "out", path, fault, 1, 3)
    assert ran.status == 1
    assert names_the_rank(ran.err, tmp_path / "out", fault, 1), ran.err


@pytest.mark.parametrize(
    ("blocking", "remark"),
    [
        ("ctypes.PyDLL(None).system(b'sleep 600')", ""),  # holds the GIL
        ("os.kill(os.getpid(), signal.SIGSTOP)", ", and stopped, by SIGSTOP or a debugger"),
    ],
)
def test_a_rank_that_cannot_answer_is_found(run, script, tmp_path, blocking, remark):
    path = script(f"""
        import ctypes, abreast.launcher
        open(f"ready-{{rank}}", "w").close()
        if rank == 1:
            while not (os.path.exists("ready-0") and os.path.exists("ready-2")): time.sleep(0.01)
            abreast.launcher.note_progress()
            {blocking}
        time.sleep(600)
    """)
    ran = run("--devices", 3, "--hang_timeout", 2, "--output_dir", "out", path)
    assert ran.status == 1
    assert f"ranks 0, 2 are at {path}:9, in <module>\n    time.sleep(600)\n" in ran.err
    assert f"rank 1 is at {path}:8, in <module>{remark}\n" in ran.err
    assert "made no progress for 2 seconds, after step 1: rank 1 is the odd one out." in ran.err
    diagnosis = json.loads((tmp_path / "out/failure.json").read_text())
    assert (diagnosis["cause"], diagnosis["rank"]) == ("hang", 1)


def test_a_rank_that_lets_a_collective_time_out_is_found(run, script):
    path = script("""
        open(f"ready-{rank}", "w").close()
        if rank == 0:
            while not (os.path.exists("ready-1") and os.path.exists("ready-2")): time.sleep(0.01)
            raise RuntimeError("[gloo/transport/tcp/unbound_buffer.cc] Timed out waiting 1000ms")
        if rank == 1:
            time.sleep(600)  # as a GPU's rank waits, in loss.item()
        time.sleep(600)
    """)
    ran = run("--devices", 3, path)
    assert f"rank 2 is at {path}:9" in ran.err
    assert "rank 2 stopped answering while rank 0 waited" in ran.err
    assert "gloo" not in ran.err


def test_slow_work_is_reported_but_only_a_stall_in_training_is_ended(tmp_path, monkeypatch):
    def work():
        note_progress(step=False)
        while not (tmp_path / "reported").exists():  # preprocessing, for longer than the timeout
            time.sleep(0.01)
        for is_step in [True] + [False] * 60:  # an evaluation, likewise
            note_progress(is_step)
            time.sleep(0.05)
        return "done"

    def on_event(event):
        events.append(event)
        (tmp_path / "reported").touch()

    events = []
    monkeypatch.setattr(hangs, "FIRST_REPORT_SECONDS", 2.5)
    assert run_workers(Launch(1, False, tmp_path), work, on_event=on_event, hang_timeout=2) == ["done"]
    assert events[0]["kind"] == "hang"
    assert "made no progress for 2.5 seconds, and has yet to take a step" in events[0]["text"]
    note_progress()  # outside a worker


def test_a_first_step_that_never_ends_is_a_hang(tmp_path, monkeypatch):
    def work():
        note_first_step()
        time.sleep(600)

    monkeypatch.setattr(hangs, "FIRST_REPORT_SECONDS", 0.5)
    with pytest.raises(TransientError, match="seconds, and has yet to take a step"):
        run_workers(Launch(1, False, tmp_path), work, hang_timeout=0.1)


def test_nodes_agree_on_a_hang_and_one_that_works_keeps_the_job_alive(tmp_path):
    def work():
        (tmp_path / os.environ["RANK"]).touch()
        if os.environ["RANK"] == "3":
            while not all((tmp_path / rank).exists() for rank in "012"):
                time.sleep(0.01)
            for _ in range(60):
                note_progress()
                time.sleep(0.05)
            time.sleep(601)
        time.sleep(600)

    def node(rank):
        with connect_nodes(2, rank, "127.0.0.1", port, 120) as nodes, pytest.raises(TransientError) as caught:
            run_workers(Launch(2, False, tmp_path, nodes=nodes), work, hang_timeout=[2, None][rank])
        return str(caught.value)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(node, (0, 1))
    assert first == second
    assert "ranks 0-2 are at" in first
    assert first.endswith("after step 60: rank 3 is the odd one out.")


def at(line, source="", file="train.py"):
    return RankStack("running", [StackFrame(file, line, "main", source)])


BARRIER = at(1, file="/lib/site-packages/torch/distributed/distributed_c10d.py")


@pytest.mark.parametrize(
    ("positions", "odd"),
    [
        ([at(2), BARRIER], [0]),
        ([at(3, "print(loss.item())"), at(2)], [1]),
        ([BARRIER, at(2), at(2)], [1, 2]),
        ([BARRIER, RankStack("finished", [])], [1]),
        ([at(2), RankStack("finished", [])], [0]),
        ([BARRIER, BARRIER], []),
        ([at(2), at(3)], []),
        ([BARRIER] * 50 + [at(line) for line in range(2, 40)] + [RankStack("stopped", [])], [88]),
    ],
)
def test_the_odd_rank_is_the_one_that_is_waited_for(positions, odd):
    found = summarize_stacks(dict(enumerate(positions)))
    assert found.odd_ranks == odd
    assert len(found.lines) <= 13

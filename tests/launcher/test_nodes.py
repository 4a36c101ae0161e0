"""Several nodes on loopback. Each launcher is a thread of the test."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from abreast.errors import AbreastError, JobError, UsageError
from abreast.launcher import (
    Interrupted,
    NodeLost,
    TransientError,
    connect_nodes,
    defer_stops,
    run_workers,
    send_event,
    stop_signal,
)
from abreast.launcher.rendezvous.nodes import RemoteError
from abreast.notices import diverted, muted

pytestmark = pytest.mark.slow

NODE_1 = f"node 1 ({socket.gethostname()}, 127.0.0.1)"


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def outcome_of(function, *args, **keywords):
    try:
        return function(*args, **keywords)
    except AbreastError as error:
        return error


def on_nodes(port, program, places=((2, 0), (2, 1)), join_seconds=60, **keywords):
    """What `program(nodes)` returns or raises on each node. A place is a count and a rank."""

    def node(place):
        with muted(), connect_nodes(*place, "127.0.0.1", port, join_seconds, **keywords) as nodes:
            return program(nodes)

    with ThreadPoolExecutor(len(places)) as pool:
        return list(pool.map(lambda place: outcome_of(node, place), places))


def test_a_node_alone_needs_nothing():
    def state():
        return psutil.Process().num_fds(), psutil.Process().children(), threading.active_count()

    before = state()
    with connect_nodes(1, 0, None, 0, 0) as nodes:
        assert (nodes.count, nodes.rank, nodes.gather({"a": (1,)})) == (1, 0, [{"a": [1]}])
        assert state() == before


def test_nodes_wait_for_a_late_master_and_a_busy_peer(port, capfd):
    lines, waiting = [], threading.Event()

    def node(rank):
        assert rank == 1 or waiting.wait(60)
        on_wait = (lambda line: (lines.append(line), waiting.set())) if rank else lambda line: None
        with diverted(on_wait), connect_nodes(2, rank, "localhost", port, 60, lost_seconds=1.5) as nodes:
            time.sleep(2 * rank)
            sockets = [each for child in psutil.Process().children() for each in child.net_connections()]
            return nodes.gather(rank), {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(node, [0, 1])) == [([0, 1], {("127.0.0.1", port)})] * 2
    assert lines == [f"Waiting up to 60 s for node 0 to arrive at localhost:{port}."]
    assert not psutil.Process().children()
    assert capfd.readouterr() == ("", "")


def test_every_node_takes_the_same_view_of_each_attempt(port, launch, capfd):
    class OwnError(UsageError):
        pass

    def fail(error):
        raise error

    def work(fault):
        defer_stops()
        if os.environ["RANK"] == "3":
            time.sleep(0.3)
            fault()
        if os.environ["RANK"] == "0":
            fail(RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer"))
        time.sleep(60)

    def place():
        names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK", "GLOO_SOCKET_IFNAME"
        return " ".join(os.environ[name] for name in names)

    faults = [
        lambda: os.kill(os.getpid(), signal.SIGKILL),
        lambda: fail(ValueError(os.environ["API_KEY"])),
        lambda: fail(NodeLost("One of ours.")),
        lambda: fail(OwnError("One of the user's.")),
    ]

    def program(nodes):
        job = launch(nodes=nodes, stop_seconds=60, environment={"API_KEY": f"secret-of-{nodes.rank}"})
        errors = [outcome_of(run_workers, job, work, fault) for fault in faults]
        errors.append(outcome_of(run_workers, launch(1 + nodes.rank, nodes=nodes), int))
        return errors, run_workers(job, place)

    (errors, first), (others, second) = on_nodes(port, program)
    assert first + second == ["0 0 4 0 lo", "1 1 4 0 lo", "2 0 4 1 lo", "3 1 4 1 lo"]
    assert list(map(str, errors)) == list(map(str, others))
    assert list(map(type, errors)) == [TransientError, JobError, NodeLost, UsageError, UsageError]
    assert list(map(type, others)) == [TransientError, JobError, NodeLost, OwnError, UsageError]
    killed, raised, ours, _, unequal = (str(error).splitlines() for error in errors)
    log = launch().log_dir / "rank-3.log"
    assert killed[0] == f"The job failed on {NODE_1}. The whole output of rank 3 is in {log}"
    assert killed[-1].startswith("rank 3 was killed by SIGKILL")
    assert raised[-1] == "rank 3 raised ValueError: ***"
    assert ours == [f"rank 3 on {NODE_1}: One of ours."]
    assert f"has 1 and {NODE_1} has 2" in unequal[0]
    assert capfd.readouterr() == ("", "")


def test_a_signal_to_one_worker_lets_every_node_save(port, launch, tmp_path):
    def work():
        defer_stops()
        (tmp_path / f"ready-{os.environ['RANK']}").touch()
        if os.environ["RANK"] == "1":
            while not (tmp_path / "ready-0").exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGTERM)
        while not stop_signal():
            time.sleep(0.01)
        time.sleep(0.3)
        send_event({"kind": "saved"})

    events = [], []
    errors = on_nodes(
        port,
        lambda nodes: run_workers(
            launch(1, nodes=nodes, stop_seconds=60), work, on_event=events[nodes.rank].append
        ),
    )
    assert [(type(error), error.exit_status) for error in errors] == [(Interrupted, 143)] * 2
    assert events == ([{"kind": "stopping", "signal": "SIGTERM"}, {"kind": "saved"}],) * 2


@pytest.mark.parametrize("guilty", [0, 1])
def test_an_error_on_one_node_is_raised_on_the_other(port, guilty):
    def program(nodes):
        if nodes.rank == guilty:
            raise UsageError("No such file.")
        if guilty == 0:
            time.sleep(1)  # until the store has gone
            nodes.gather(None)

    errors = on_nodes(port, program)
    assert list(map(type, errors)) == [UsageError] * 2
    assert str(errors[guilty]) == "No such file."
    assert str(errors[1 - guilty]) == f"node {guilty} ({socket.gethostname()}, 127.0.0.1): No such file."


def test_a_latecomer_is_refused_and_the_job_goes_on(port):
    def program(nodes):
        return nodes.gather(nodes.rank and str(on_nodes(port, print, [(2, 1)])[0]))

    first, second = on_nodes(port, program)
    assert first == second
    assert "already has all its 2 nodes" in first[1]


@pytest.mark.parametrize(
    ("places", "join_seconds", "message"),
    [
        ([(3, 0)], 0.5, "Waited 0.5 s at 127.0.0.1:{port}, but node 1, node 2 did not arrive"),
        ([(2, 1)], 0.5, "Waited 0.5 s at 127.0.0.1:{port}, but node 0 did not arrive"),
        ([(3, 0), (3, 1), (3, 1)], 10, "Two nodes have node_rank 1"),
        ([(2, 0), (3, 1)], 10, "disagree on their number"),
    ],
)
def test_a_meeting_that_cannot_work_is_refused_on_every_node(port, places, join_seconds, message, capfd):
    for error in on_nodes(port, print, places, join_seconds):
        assert isinstance(error, UsageError)
        assert message.format(port=port) in str(error)
    assert capfd.readouterr() == ("", "")


def test_a_bad_address_is_refused_at_once(port, monkeypatch):
    def refusal(*arguments):
        with pytest.raises(UsageError) as caught, connect_nodes(*arguments, join_seconds=60):
            pass
        return str(caught.value)

    def no_such_name(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    with socket.create_server(("127.0.0.1", port)):
        assert f"127.0.0.1:{port}. The port is in use" in refusal(2, 0, "127.0.0.1", port)
    assert "less than nodes (2), not 2" in refusal(2, 2, "127.0.0.1", port)
    assert "need master_addr" in refusal(2, 0, None, port)
    assert "names no machine" in refusal(2, 0, "0.0.0.0", port)
    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    assert "'nowhere' does not resolve" in refusal(2, 1, "nowhere", port)


@pytest.mark.parametrize(
    "name",
    ["builtins:SystemExit", "abreast.__main__:main", "abreast.errors:printable", "abreast.newer:Error"],
)
def test_only_abreasts_own_errors_are_built_from_a_name(name):
    assert type(RemoteError(name, "Words.").rebuild("")) is JobError

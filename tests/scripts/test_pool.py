"""This process as rank 0, beside workers that serve one call after another."""

import contextlib
import copy
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cloudpickle
import psutil
import pytest
import torch
import torch.distributed as dist

from abreast.cluster.ranks import join_ranks, new_cpu_group
from abreast.cluster.signals import defer_stops, stop_exception, stop_signal
from abreast.compat.torch import set_tf32, tf32_in_use
from abreast.errors import JobError, UsageError
from abreast.scripts.pool import WorkerPool

pytestmark = pytest.mark.slow
cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def pool():
    with contextlib.closing(WorkerPool(devices=3, use_cpu=True)) as pool:
        yield pool


@pytest.fixture(autouse=True)
def leaves_a_plain_process(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def state():
        variables = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        return variables, torch.get_num_threads(), dist.group.WORLD, sys.excepthook, join_ranks()

    join_ranks()
    before = state()
    yield
    assert state() == before


def on_all(pool, function, *args):
    with pool.running(function, *args):
        return function(*args)


def pids():
    return join_ranks().all_gather_object(os.getpid())


def wait_until_gone(numbers):
    def is_alive(number):
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(number)
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1

    deadline = time.monotonic() + 10
    while any(map(is_alive, numbers)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_workers_start_once_and_follow_the_callers_settings(pool, tmp_path, monkeypatch):
    def look():
        total = torch.ones(1)
        dist.all_reduce(total)
        place = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
        settings = os.getcwd(), sys.path[0], tf32_in_use(), os.getenv("LATE"), torch.get_num_threads()
        return join_ranks().all_gather_object((place, total.item(), *settings))

    with ThreadPoolExecutor(1) as thread:  # the workers outlive the thread that asked for them
        first = thread.submit(on_all, pool, pids).result()
    assert first[0] == os.getpid()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with monkeypatch.context() as patch, contextlib.ExitStack() as undo:
        patch.setattr(subprocess, "Popen", None)
        patch.setenv("LATE", "set")
        patch.setenv("OMP_NUM_THREADS", "3")
        undo.callback(set_tf32, *tf32_in_use())
        set_tf32(True, False)
        settings = str(tmp_path), str(tmp_path), (True, False), "set", 3
        assert on_all(pool, look) == [([str(n), str(n), "3", "3"], 3, *settings) for n in range(3)]
    assert on_all(pool, lambda: join_ranks().all_gather_object(os.getenv("LATE"))) == [None] * 3
    assert on_all(pool, pids) == first


def test_an_idle_worker_drops_the_calls_objects_and_survives_signals(pool, tmp_path):
    def watch(model):
        model.cycle = [model]
        weakref.finalize(model, (tmp_path / f"dropped-{os.environ['RANK']}").touch)
        return pids()

    before = on_all(pool, watch, kept := torch.nn.Linear(2, 2))
    assert sorted(file.name for file in tmp_path.glob("dropped-*")) == ["dropped-1", "dropped-2"]
    os.kill(before[1], signal.SIGINT)
    os.kill(before[2], signal.SIGTERM)
    assert on_all(pool, watch, kept) == before


def test_hooks_on_gradients_travel(pool):
    def backward(model):
        model(torch.ones(1)).backward()
        return join_ranks().all_gather_object(
            (model.weight.grad.item(), model.bias.grad.item(), model.weight.mark)
        )

    def add_weight(bias):
        bias.grad += model.weight.item()

    model = torch.nn.Linear(1, 1)
    model.weight.data.fill_(4)
    model.weight.mark = "kept"
    model.weight.register_hook(lambda gradient: gradient * 3)
    model.bias.register_post_accumulate_grad_hook(add_weight)
    assert on_all(pool, backward, model) == [(3, 5, "kept")] * 3


def test_a_method_and_an_argument_that_share_an_object_share_its_copy(pool):
    weight = torch.ones(1)

    class Holder:
        def weight(self):
            return weight

    def compare(holder, given):
        return join_ranks().all_gather_object(holder.weight() is given)

    for _ in range(2):
        with pool.running(compare, Holder(), weight):
            assert all(compare(Holder(), weight))


def test_what_cannot_be_copied_is_named(pool):
    before = on_all(pool, pids)
    holder = SimpleNamespace(callbacks=[1, SimpleNamespace(lock=threading.Lock())])
    with pytest.raises(UsageError, match=r"SimpleNamespace.callbacks\[1\].lock cannot be sent"):
        on_all(pool, print, holder)
    with pool.running(pids):
        with pytest.raises(UsageError, match="already a rank"):
            on_all(copy.deepcopy(pool), pids)
        assert pids() == before


def test_other_groups_of_this_process_go_on_working(pool):
    lone, group = join_ranks(), new_cpu_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    before, children = on_all(pool, pids), psutil.Process().children()
    with WorkerPool(devices=1, use_cpu=True).running(print, threading.Lock()) as ranks:
        assert (ranks.size, psutil.Process().children()) == (1, children)
        assert join_ranks() is ranks is not lone
    second = WorkerPool(devices=2, use_cpu=True)
    _, worker = on_all(second, pids)
    assert on_all(pool, pids) == before
    model(torch.ones(1)).backward()
    dist.broadcast(model.module.weight.grad, 0, group)
    assert (dist.get_world_size(), model.module.weight.grad.item()) == (1, 1)
    del second
    gc.collect()
    wait_until_gone([worker])


def test_a_signal_for_every_process_stops_them_at_one_step(pool, tmp_path, capfd):
    def loop():
        ranks, everyone = join_ranks(), pids()
        with defer_stops():
            for step in range(1000):
                ranks.barrier()
                for pid in everyone if (ranks.rank, step) == (0, 2) else ():
                    os.kill(pid, signal.SIGTERM)
                if ranks.any_rank([stop_signal() is not None])[0]:
                    time.sleep(0.3)
                    (tmp_path / f"saved-{ranks.rank}").write_text(str(step))
                    raise stop_exception(next(filter(None, ranks.all_gather_object(stop_signal()))))

    with pytest.raises(SystemExit) as caught:
        on_all(pool, loop)
    assert (caught.value.code, caught.value.__context__) == (143, None)
    assert [file.read_text() for file in tmp_path.glob("saved-*")] == ["2"] * 3
    assert capfd.readouterr() == ("", "")


def test_a_workers_exception_is_raised_while_the_caller_waits(pool, capfd):
    def work():
        if join_ranks().rank == 2:
            raise KeyError("no such label")
        dist.all_reduce(torch.ones(1))

    with pytest.raises(KeyError, match="no such label") as caught:
        on_all(pool, work)
    (note,) = caught.value.__notes__
    assert "rank 2" in note
    assert os.path.exists(note.splitlines()[0].split()[-1])
    assert caught.value.__suppress_context__
    assert capfd.readouterr() == ("", "")


@pytest.fixture(scope="module")
def pair():
    with contextlib.closing(WorkerPool(devices=2, use_cpu=True, ddp_timeout=3)) as pool:
        yield pool


def test_a_killed_worker_is_reported_while_the_caller_makes_a_group(pair):
    def work():
        return os.kill(os.getpid(), signal.SIGKILL) if join_ranks().rank else new_cpu_group()

    with pytest.raises(JobError, match="rank 1 was killed by SIGKILL"):
        on_all(pair, work)


def test_an_argument_that_does_not_load_in_a_worker_is_reported(pair, capfd):
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(ValueError, match="no number"):
        on_all(pair, print, Unloadable())
    assert capfd.readouterr() == ("", "")


def test_a_worker_that_hangs_is_reported_with_its_stack(pair):
    def dawdle():
        return time.sleep(600) if join_ranks().rank else join_ranks().barrier()

    with pytest.raises(JobError, match=r"(?s)in dawdle.*rank 1 stopped answering while rank 0 waited"):
        on_all(pair, dawdle)


def test_a_worker_that_never_finishes_is_reported(pair):
    with pytest.raises(JobError, match="rank 1 is still at work 3 s"), pair.running(time.sleep, 600):
        pass


def test_the_callers_own_exception_passes_and_ends_the_workers(pair):
    _, idle = on_all(pair, pids)
    os.kill(idle, signal.SIGKILL)  # the next call replaces it
    wait_until_gone([idle])
    error, everyone = ValueError("the caller's"), []

    def work():
        everyone.extend(pids())
        if join_ranks().rank == 0:
            raise error
        join_ranks().barrier()

    with pytest.raises(ValueError, match="caller's") as caught:
        on_all(pair, work)
    assert caught.value is error
    assert not hasattr(error, "__notes__")
    wait_until_gone(everyone[1:])


def test_a_second_ctrl_c_gets_through_a_collective(pool):
    def wait_for_the_workers():
        with defer_stops():
            for delay in (0.1, 1.1):
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            join_ranks().barrier()

    with pytest.raises(KeyboardInterrupt), pool.running(time.sleep, 600):
        wait_for_the_workers()


TASK = """
import os, signal, time
from abreast.cluster.ranks import join_ranks
from abreast.scripts.pool import WorkerPool

def work(failing):
    ranks = join_ranks()
    if ranks.rank == failing:
        raise KeyError("no such label")
    return ranks.all_gather_object(os.getpid())

pool = WorkerPool(use_cpu=True)
try:
    with pool.running(work, 1):
        work(1)
except Exception as error:
    print("no such label" in str(error))
with pool.running(work, None):
    print(*work(None))
"""


def test_the_tasks_of_a_scheduler_are_the_ranks(tmp_path):
    def start(rank):
        place = {"RANK": str(rank), "SIZE": "3", "LOCAL_SIZE": "3"}
        variables = {f"OMPI_COMM_WORLD_{name}": value for name, value in place.items()}
        variables |= {"PMIX_NAMESPACE": str(tmp_path), "TMPDIR": str(tmp_path)}
        command = [sys.executable, "-c", TASK]
        return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)

    with contextlib.ExitStack() as stack:
        tasks = [stack.enter_context(start(rank)) for rank in range(3)]
        for task in tasks:
            stack.callback(task.kill)
        expected = f"True\n{' '.join(str(task.pid) for task in tasks)}\n"
        assert [task.communicate(timeout=200)[0] for task in tasks] == [expected] * 3


KILLED = """
import os, signal
from abreast.scripts.pool import WorkerPool
import psutil

pool = WorkerPool(devices=2, use_cpu=True)
with pool.running(int):
    pass
print(*(child.pid for child in psutil.Process().children()), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_no_worker_outlives_a_killed_caller(tmp_path):
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    ran = subprocess.run([sys.executable, "-c", KILLED], env=variables, capture_output=True, timeout=100)
    assert ran.returncode == -signal.SIGKILL, ran.stderr
    reaper, worker = map(int, ran.stdout.split())
    wait_until_gone([reaper, worker])

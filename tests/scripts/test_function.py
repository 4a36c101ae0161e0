import contextlib
import functools
import io
import linecache
import os
import signal
import tempfile
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import init_process_group as join

from abreast.errors import JobError, UsageError
from abreast.scripts.function import launch_function, may_use

pytestmark = pytest.mark.slow

CELL = """
import io, os, torch, torch.distributed as dist

class Net(torch.nn.Linear):
    def scale(self):
        return SCALE

class Diverged(Exception):
    def __init__(self, step):
        super().__init__(f"at step {step}")
        self.step = step

def train(model):
    print("hello from", dist.get_rank())
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    torch.save(model, io.BytesIO())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        model(torch.full([4], dist.get_rank() + 1.0)).square().sum().backward()
        optimizer.step()
    return dist.get_rank(), total.item(), model

def fail():
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        raise Diverged(7)
    dist.barrier()

SCALE = 1
"""


@pytest.fixture
def cell(monkeypatch, tmp_path):
    """What a notebook defines: of `__main__`, with its source in linecache alone."""
    name, space = str(tmp_path / "kernel/1234.py"), {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(keepends=True), name))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    exec(compile(CELL, name, "exec"), space)
    return space


def test_a_cells_function_finds_a_group_is_shown_and_is_watched(cell, tmp_path):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        results = launch_function(cell["train"], [cell["Net"](4, 4)], devices=2, use_cpu=True)
    assert [(rank, total, type(model)) for rank, total, model in results] == [
        (rank, 3, cell["Net"]) for rank in (0, 1)
    ]
    assert out.getvalue() == "hello from 0\n"
    assert "ranks hold different weights" in err.getvalue()
    cell["SCALE"] = 2
    assert results[0][2].scale() == 2
    assert not list(tmp_path.glob("abreast-*"))


def test_the_workers_own_exception_is_raised(cell, capfd):
    with pytest.raises(cell["Diverged"]) as caught:
        launch_function(cell["fail"], [], devices=2, use_cpu=True)
    assert (str(caught.value), caught.value.step, caught.value.__context__) == ("at step 7", 7, None)
    (note,) = caught.value.__notes__
    assert "rank 1" in note
    assert "    raise Diverged(7)" in note
    assert os.path.exists(note.splitlines()[0].split()[-1])
    assert "gloo" not in capfd.readouterr().err


def test_an_interrupt_stops_the_workers():
    def work():
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)

    children, previous = psutil.Process().children(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            launch_function(work, [], use_cpu=True)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert psutil.Process().children() == children


def test_an_exit_does_not_end_the_caller(cell):
    with pytest.raises(JobError, match="rank 0 raised SystemExit"):
        launch_function(lambda: exec("raise SystemExit(3)"), [], use_cpu=True)


def test_what_cannot_be_launched_is_refused():
    spread = torch.nn.Linear(1, 1)
    spread.hf_device_map = {"a": 0, "b": 1}
    for arguments, options, message in [
        ((None, []), {}, "uncalled"),
        ((print, []), {"device": 2}, "Did you mean 'devices'"),
        ((print, []), {"epochs": 2}, "functools.partial"),
        ((print, []), {"devices": 0}, "devices"),
        ((print, [spread]), {"use_cpu": True}, "device_map"),
    ]:
        with pytest.raises(UsageError, match=message):
            launch_function(*arguments, **options)


def set_up():
    dist.init_process_group()


class Runner:
    @torch.no_grad()
    def __call__(self):
        return [set_up() for _ in "a"]


@pytest.mark.parametrize(
    ("function", "args", "joins"),
    [
        (set_up, [], True),
        (lambda: join(), [], True),
        (Runner(), [], True),
        (functools.partial(map, set_up), [], True),
        (lambda runner: runner(), [Runner()], True),
        (lambda: dist.all_reduce(torch.ones(1)), [torch.nn.Linear(1, 1)], False),
    ],
)
def test_code_that_makes_its_own_group_is_recognised(function, args, joins):
    assert may_use(function, args, "init_process_group") == joins

"""A process from the tests' fork server passes for a fresh interpreter."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from support import forking

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, random, sys, psutil
is_fork, me = "torch" in sys.modules, psutil.Process()
seen = {
    "place": [os.getppid(), os.getpgrp() == os.getpid(), os.getsid(0) == os.getpid(), os.getcwd()],
    "words": [sys.argv, list(filter(None, me.cmdline())), __name__, __file__, sys.path],
    "given": [os.environ["GIVEN"], me.environ()["GIVEN"], sys.stdin.read(), me.num_fds()],
}
draws = [hash("a")]
if is_fork:
    draws += [random.random(), sys.modules["numpy"].random.rand(), sys.modules["torch"].rand(()).item()]
print(json.dumps([is_fork, seen, draws]), flush=True)
sys.exit(3)
"""


@pytest.fixture
def start(tmp_path):
    if subprocess.Popen._execute_child is forking._real_start:
        pytest.skip("the fork server is not in use")
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(variables=None, **options):
        words, environment = [sys.executable, "script.py", "a b"], os.environ | {"GIVEN": "1"}
        options |= {"cwd": tmp_path, "env": environment | (variables or {}), "input": b"typed"}
        ended = subprocess.run(words, capture_output=True, **options)
        assert ended.returncode == 3, ended.stderr
        return json.loads(ended.stdout)

    return run


@pytest.mark.parametrize("options", [{}, {"process_group": 0}, {"start_new_session": True}], ids=str)
def test_a_fork_sees_what_a_fresh_interpreter_does(start, options):
    is_fork, seen, _ = start(**options)
    with forking.real_starts():
        is_other_fork, expected, _ = start(**options)

    assert (is_fork, is_other_fork) == (True, False)
    *given, descriptors = seen.pop("given")
    assert [*given, descriptors - 1] == expected.pop("given")  # one leads to its own server
    assert seen == expected


def test_neighbouring_ranks_share_no_seed(start):
    first, second, third = (start({"RANK": str(rank)})[2] for rank in range(3))

    assert not set(first) & set(second)
    assert not set(first[1:]) & set(third[1:])


@pytest.mark.parametrize("name", ["HF_HOME", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"])
def test_another_value_of_a_variable_that_imports_read_gets_a_real_start(start, name):
    assert not start({name: "2"})[0]


def test_a_change_that_stays_gets_a_new_server(start, monkeypatch):
    assert start()[0]
    with contextlib.ExitStack() as stack:
        stack.callback(forking.renew)
        stack.enter_context(monkeypatch.context()).setenv("HF_HUB_ETAG_TIMEOUT", "7")
        assert not start()[0]
        forking.renew()
        assert start()[0]

"""Has `subprocess.Popen` take workers, commands and scripts from a fork server, which saves their imports.

The fork is a true child of the caller, so signals, exit statuses and PDEATHSIG work as ever. Whatever a
fork could not imitate gets a real start, such as another value of a variable that an import has read.
"""

import contextlib
import ctypes
import gc
import inspect
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import psutil

WORKER = "abreast.launcher.workers.main"
MODULES = {
    WORKER,
    "abreast",
    "abreast.doctor.gpu_check.probe",
    "abreast.doctor.gpu_check.worker",
    "abreast.launcher.rendezvous.relay",
    "benchmarks.gpu_benchmark",
    "benchmarks.gpu_check",
}
"""What `python -m` may run in a fork. `python -c` always gets a real start, so it can test imports."""
READ_BY_C = (
    *("ATEN_", "CUDA_", "KMP_", "MKL_", "OMP_", "OPENBLAS_", "SIMULATED_"),
    *("LANG", "LC_", "LD_", "MALLOC_", "PYTHON", "TORCH_CPP_", "TORCH_DISTRIBUTED_DEBUG", "TZ"),
)
"""The beginnings of variables that are read early, and not through `os.environ`, which the server watches."""
APPLIED_BY_FORK = {"PYTHONPATH", "PYTHONUNBUFFERED"}
PADDING = "FORK_SERVER_PADDING"
"""A long variable, which makes room for a fork's own environment where /proc shows it."""
START_SERVER = (
    "import pathlib, sys; sys.path[0] = sys.argv[1]; "
    "exec(compile(pathlib.Path(sys.argv[1], 'fork_server.py').read_text(), '<frozen fork_server>', 'exec'))"
)
"""Its frames lie under those of each fork. With a file's name, abreast would take them for the user's."""
PR_SET_CHILD_SUBREAPER = 36
GC_THRESHOLD = 20_000
"""At Python's 700 new objects, searching for cycles takes a fifteenth of a tiny run."""

_real_start, _real_children = subprocess.Popen._execute_child, psutil.Process.children
_servers = {}
_basis = {}
"""The state of this process with which the servers start."""
is_enabled = True


@dataclass
class Server:
    pid: int
    control: socket.socket
    environment: dict
    read: set
    """The variables that its imports have read."""
    standard_path: list
    files: dict
    """The file of each top-level module that it has imported."""
    process: subprocess.Popen | None = None
    """None for the server of a fork. Either ends when `control` is closed."""

    def difference(self, environment, path):
        """Return what a fresh interpreter would have seen otherwise than this server, if anything."""
        for name in (environment.keys() | self.environment.keys()) - APPLIED_BY_FORK:
            is_read = name in self.read or name.startswith(READ_BY_C)
            if is_read and environment.get(name) != self.environment.get(name):
                return name
        standard = set(filter(os.path.isdir, self.standard_path))
        if standard <= set(path):  # what follows them shadows nothing, such as setuptools' `_vendor`
            path = path[: max(map(path.index, standard))]
        for folder in filter(os.path.isdir, set(path) - standard):
            for entry in os.listdir(folder):
                name = entry.removesuffix(".py")
                file = os.path.join(folder, entry if name != entry else f"{name}/__init__.py")
                is_imported = name in self.files or name == "sitecustomize"
                if is_imported and os.path.exists(file) and file != self.files.get(name):
                    return file
        return None

    def fork(self, request, streams):
        """Return the pid of a new child of this process."""
        ours, theirs = socket.socketpair()
        prctl = ctypes.CDLL(None).prctl
        prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        try:
            with ours:
                with theirs:
                    socket.send_fds(self.control, [b"f"], [theirs.fileno(), *streams])
                ours.sendall(pickle.dumps(request))
                answer = ours.recv(32)
        finally:
            prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
        assert answer, f"The fork server could not start {request['words']}."
        return int(answer)


def inherited_state():
    """Return what a process hands down to its children besides variables and files."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    names = ["Umask", "Uid", "SigBlk", "Cpus_allowed"]
    limits = [resource.getrlimit(getattr(resource, f"RLIMIT_{name}")) for name in ("AS", "DATA", "FSIZE")]
    ignored = [number for number in signal.Signals if signal.getsignal(number) == signal.SIG_IGN]
    return [*map(status.get, names), limits, ignored]


def install(server=None):
    """Fork from `server`, or from servers that start at their first use, with the present variables."""
    if server:
        _servers.update({0: server, 1: server})
    _basis.update(environment=dict(os.environ), cwd=os.getcwd(), inherited=inherited_state())
    subprocess.Popen._execute_child = _start
    psutil.Process.children = _children
    os.register_at_fork(after_in_child=_uninstall)


def renew():
    """Take on what earlier tests have left changed in this process, or every later start would be real."""
    if not _basis:
        return
    is_same = inherited_state() == _basis["inherited"]
    for number, server in list(_servers.items()):
        if not is_same or server.difference(os.environ, []):
            del _servers[number]
            with server.process:
                server.control.close()
    _basis.update(environment=dict(os.environ), inherited=inherited_state())


def freeze_survivors():
    """Spare later collections the objects that earlier cases have left. Every run collects twice."""
    gc.collect()
    gc.freeze()


@contextlib.contextmanager
def real_starts():
    """Start fresh interpreters in this block."""
    global is_enabled
    before, is_enabled = is_enabled, False
    try:
        yield
    finally:
        is_enabled = before


def _uninstall():
    subprocess.Popen._execute_child = _real_start
    while _servers:
        _servers.popitem()[1].control.close()  # or the server would outlive its client


def _children(process, recursive=False):
    """Leave out the servers, for the tests that look for processes that were left behind."""
    servers = {server.pid for server in _servers.values()}
    return [child for child in _real_children(process, recursive) if child.pid not in servers]


def _server(rank):
    """Odd ranks have a server of their own, so that neighbours differ in the order of their sets."""
    if (number := rank % 2) not in _servers:
        ours, theirs = socket.socketpair()
        folder, padding = str(Path(__file__).parent), " " * 100_000
        with theirs, real_starts():
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", START_SERVER, folder, str(theirs.fileno()), padding],
                env=_basis["environment"] | {PADDING: padding},
                cwd=_basis["cwd"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        with ours.makefile("rb") as file:
            assert file.peek(1), process.communicate()[0].decode()
            _servers[number] = Server(process.pid, ours, **pickle.load(file), process=process)
    return _servers[number]


def _request(given):
    """Return what the server needs to know of a call of Popen, or None if it is not one for a fork."""
    unusual = ["executable", "preexec_fn", "pass_fds", "shell", "uid", "gid", "gids"]
    if any(given[name] for name in unusual) or given["umask"] >= 0 or not isinstance(given["args"], list):
        return None
    words = [os.fsdecode(word) for word in given["args"]]
    program, *arguments = words
    flags = []
    while arguments and arguments[0] in ("-u", "-P"):
        flags.append(arguments.pop(0))
    cwd = os.path.abspath(given["cwd"] or ".")
    if program != sys.executable or not arguments or not os.path.isdir(cwd):
        return None
    if arguments[0] == "-m" and arguments[1] in MODULES:
        module, arguments, first = arguments[1], arguments[2:], cwd
    elif not flags and arguments[0].endswith(".py") and (script := Path(cwd, arguments[0])).is_file():
        module, first = None, str(script.resolve().parent)
    else:
        return None
    environment = {
        os.fsdecode(name): os.fsdecode(value)
        for name, value in (os.environ if given["env"] is None else given["env"]).items()
    }
    folders = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    group = os.getpgrp() if given["process_group"] < 0 else given["process_group"]
    return {
        "words": words,
        "flags": flags,
        "module": module,
        "arguments": arguments,
        "cwd": cwd,
        "environment": environment,
        "path": [*([] if "-P" in flags else [first]), *(os.path.abspath(Path(cwd, f)) for f in folders)],
        "group": None if given["start_new_session"] else group,
    }


def _start(process, *arguments):
    given = inspect.signature(_real_start).bind(process, *arguments).arguments
    # The main thread adopts a fork, but a worker is to die with the thread that has started it.
    may_fork = is_enabled and threading.current_thread() is threading.main_thread()
    if not (request := may_fork and _request(given)) or inherited_state() != _basis["inherited"]:
        return _real_start(process, *arguments)
    server = _server(int(request["environment"].get("RANK", 0)))
    if difference := server.difference(request["environment"], request["path"]):
        if log := os.environ.get("REAL_STARTS_LOG"):
            with open(log, "a") as file:
                print(difference, os.environ.get("PYTEST_CURRENT_TEST"), sep="\t", file=file)
        return _real_start(process, *arguments)
    request["path"] += [folder for folder in server.standard_path if folder not in request["path"]]
    ends = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
    process.pid = server.fork(request, [number if end < 0 else end for number, end in enumerate(ends)])
    process._child_created = True
    pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
    return process._close_pipe_fds(*(given[name] for name in pipes))

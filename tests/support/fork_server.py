"""Imports torch and transformers once, and forks processes that pass for fresh interpreters.

`support.forking` is the client. This file runs as a script.
"""

import ctypes
import gc
import importlib
import io
import os
import pickle
import runpy
import socket
import sys
import time
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import forking

PRELOADED = [
    "abreast.cli",
    "abreast.frontends.trainer",
    "abreast.parallel.fsdp",
    "abreast.parallel.zero1",
    "abreast.training.worker",
    "abreast.run.train",
    "datasets",
    "peft",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint",
    "transformers.models.bert.modeling_bert",
    "transformers.models.llama.modeling_llama",
]


def preload():
    """Import the libraries. Returns the names of the variables that they read, and what they set."""
    before, read, get = dict(os.environ), set(), os._Environ.__getitem__

    def recording(environment, name):
        if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):  # which read them all
            read.add(name)
        return get(environment, name)

    os._Environ.__getitem__ = recording
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    gc.set_threshold(forking.GC_THRESHOLD)
    gc.enable()
    os._Environ.__getitem__ = get
    return read, dict(os.environ.items() - before.items())


def serve(control):
    """Fork for each request, until the client ends. Returns only in a fork, with its request."""
    os.setpgid(0, 0)  # out of reach of a Ctrl-C that is meant for the client
    while descriptors := socket.recv_fds(control, 1, 4)[1]:
        if middle := os.fork():
            for descriptor in descriptors:
                os.close(descriptor)
            os.waitpid(middle, 0)
            continue
        middle = os.getpid()
        if os.fork():
            os._exit(0)
        while os.getppid() == middle:  # until the client, as a subreaper, has adopted this orphan
            time.sleep(0.001)
        control.close()
        channel, streams = socket.socket(fileno=descriptors[0]), descriptors[1:]
        with channel.makefile("rb") as file:
            return pickle.load(file), channel, streams
    os._exit(0)


def show_in_proc(words, environment):
    """Overwrite the command line and the environment that /proc shows. The reaper finds strays by them."""
    addresses = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:49])
    for strings in (words, [f"{name}={value}" for name, value in environment.items()]):
        start, end = next(addresses), next(addresses)
        content = b"\0".join(map(os.fsencode, strings)).ljust(end - start - 1, b"\0") + b"\0"
        assert len(content) == end - start, "the server's padding is too short"
        ctypes.memmove(start, content, len(content))


def take_streams(descriptors, is_unbuffered):
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # sys.stderr stays, since the libraries' log handlers hold it.
    sys.stdin = sys.__stdin__ = io.TextIOWrapper(
        io.BufferedReader(io.FileIO(0, closefd=False)), sys.stdin.encoding, sys.stdin.errors
    )
    if not is_unbuffered:
        sys.stdout = sys.__stdout__ = io.TextIOWrapper(
            io.BufferedWriter(io.FileIO(1, "w", closefd=False)),
            sys.stdout.encoding,
            sys.stdout.errors,
            line_buffering=os.isatty(1),
        )


def become(request, streams, set_by_imports):
    """Give this fork what a new process would have got from its parent, and random seeds of its own."""
    environment = request["environment"]
    if request["group"] is None:
        os.setsid()
    else:
        os.setpgid(0, request["group"])
    os.chdir(request["cwd"])
    take_streams(streams, "-u" in request["flags"] or environment.get("PYTHONUNBUFFERED"))
    os.environ.clear()
    os.environ.update(set_by_imports | environment)
    show_in_proc(request["words"], environment)
    sys.orig_argv, sys.path[:] = request["words"], request["path"]
    sys.path_importer_cache.clear()
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()  # `random` does so itself


def run(module, arguments):
    main = sys.modules["__main__"] = ModuleType("__main__")
    if module:
        sys.argv[:] = ["-m", *arguments]
        runpy._run_module_as_main(module)  # as the interpreter does; `run_module` takes `__main__` away again
    else:
        sys.argv[:] = arguments
        path = main.__file__ = os.path.abspath(arguments[0])
        main.__loader__ = SourceFileLoader("__main__", path)
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))


def main(control):
    del sys.path[0], sys.modules["forking"]  # a fork is to see nothing of the tests
    del os.environ[forking.PADDING]
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    standard_path = [folder for folder in sys.path if folder not in map(os.path.abspath, filter(None, given))]
    environment = dict(os.environ)
    read, set_by_imports = preload()
    files = {
        name: getattr(each, "__file__", None) for name, each in [*sys.modules.items()] if "." not in name
    }
    facts = {"environment": environment, "read": read, "standard_path": standard_path, "files": files}
    with control.makefile("wb") as file:
        pickle.dump(facts, file)

    request, channel, streams = serve(control)
    own_server = None
    while request["module"] != forking.WORKER:  # it may start workers, and can adopt only its own descendants
        ours, theirs = socket.socketpair()
        if pid := os.fork():
            theirs.close()
            own_server = forking.Server(pid, ours, **facts)
            break
        for descriptor in (ours.detach(), channel.detach(), *streams):
            os.close(descriptor)
        request, channel, streams = serve(theirs)
    become(request, streams, set_by_imports)
    if own_server:
        forking.install(own_server)
    with channel:
        channel.sendall(b"%d" % os.getpid())
    run(request["module"], request["arguments"])


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[2])))

"""The main program of a worker. It runs the call in its mailbox, and leaves the outcome there."""

import atexit
import contextlib
import ctypes
import faulthandler
import importlib
import json
import os
import pickle
import signal
import sys
import traceback
from typing import Any

from abreast.cluster.mailbox import Mailbox, share_progress
from abreast.cluster.timeouts import given_ddp_timeout, set_ddp_timeout
from abreast.files import write_whole
from abreast.importing import freeze_gc
from abreast.launcher.workers.pickling import pickled_result, read_call
from abreast.launcher.workers.stacks import answer_stack_requests
from abreast.launcher.workers.step_hook import StepHook
from abreast.launcher.workers.tracebacks import Failure, own_traceback
from abreast.redaction import redact

PR_SET_PDEATHSIG = 1


def main(launcher_pid: int, *arguments: str) -> None:
    """Run the worker. `arguments` are its log file and kind of code, or a standby's modules to import."""
    _die_with(launcher_pid)
    at_exit = contextlib.ExitStack()
    atexit.register(at_exit.close)  # first, so it runs last
    log_file, code = _stand_by(*arguments) if len(arguments) == 1 else arguments
    mailbox, is_script = Mailbox.of_this_worker(), code == "script"
    _redirect_streams(mailbox, log_file, keeps_input=is_script and os.environ["RANK"] == "0")
    faulthandler.enable()
    share_progress(mailbox)
    answer_stack_requests(mailbox)
    if code != "ours":
        sys.meta_path.insert(0, _TorchImportHook(mailbox))
    worker_pid = os.getpid()
    at_exit.callback(_end_script if is_script else _exit_without_teardown, mailbox, worker_pid)
    try:
        with freeze_gc():
            function, args = read_call(mailbox.call)
        result = function(*args)
        if not is_script:
            write_whole(mailbox.result, pickled_result(result), durable=False)
            mailbox.wait_for_release()
    except BaseException as error:
        if os.getpid() != worker_pid:  # a forked child on its way out does not speak for the rank
            raise
        failure = Failure.of(error)
        try:
            _print_error(error, log_file, as_python_would=is_script and not failure.lost_peer)
        finally:  # the log's disk may be full
            write_whole(mailbox.failure, pickle.dumps(failure), durable=False)


class _TorchImportHook:
    """Installs the step hook and the timeout as soon as the user's code imports torch's optimizers.

    We must not import torch ourselves: a script may set variables first, or never import it.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._ddp_timeout, self._is_done = mailbox, given_ddp_timeout(), False

    def find_spec(self, *_: object) -> None:  # finds nothing, but is called at every import
        module: Any = sys.modules.get("torch.optim.optimizer")
        if not self._is_done and hasattr(module, "register_optimizer_step_post_hook"):
            self._is_done = True
            module.register_optimizer_step_pre_hook(StepHook(self._mailbox).before_step)
            set_ddp_timeout(self._ddp_timeout)  # torch.distributed is imported by now, but has no group yet


def _die_with(launcher_pid: int) -> None:
    """Have the kernel kill this process when the launcher dies, in case the reaper is killed too."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != launcher_pid:
        sys.exit("The launcher has ended.")


def _stand_by(modules: str) -> list[str]:
    with freeze_gc(), contextlib.suppress(Exception):  # whatever needs one will report its error
        for module in modules.split(","):
            importlib.import_module(module)
    arguments, variables, early_errors = json.load(sys.stdin.buffer)
    os.environ.update(variables)
    with open(early_errors, "ab") as output:
        os.dup2(output.fileno(), 2)
    return arguments


def _redirect_streams(mailbox: Mailbox, log_file: str, keeps_input: bool) -> None:
    """Send output to the log, through the launcher if that shows it. Only rank 0 may keep stdin."""
    targets = {} if keeps_input else {0: os.open(os.devnull, os.O_RDONLY)}
    for number, channel in ((1, mailbox.stdout), (2, mailbox.stderr)):
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY
        targets[number] = os.open(channel if channel.exists() else log_file, flags)
    for number, descriptor in targets.items():
        os.dup2(descriptor, number)
        os.close(descriptor)


def _print_error(error: BaseException, log_file: str, as_python_would: bool) -> None:
    """Print the error as Python would, or only to the log, where a lost connection hides no cause."""
    error.__traceback__ = own_traceback(error)
    if not as_python_would:
        with open(log_file, "a", errors="backslashreplace") as log:
            log.write(redact("".join(traceback.format_exception(error))))
    elif not isinstance(error, SystemExit):
        sys.excepthook(type(error), error, error.__traceback__)
    elif not isinstance(error.code, int):
        print(error.code, file=sys.stderr)


def _end_script(mailbox: Mailbox, worker_pid: int) -> None:
    """Mark a script as finished, now that its threads and exit handlers have ended."""
    if os.getpid() == worker_pid and not mailbox.failure.exists():
        mailbox.result.touch()


def _exit_without_teardown(mailbox: Mailbox, worker_pid: int) -> None:
    """Exit after the exit handlers, since tearing down torch is slow and can hang or abort."""
    if os.getpid() == worker_pid:
        with contextlib.suppress(OSError, ValueError):  # the log is full, or the function closed the streams
            sys.stdout.flush()
            sys.stderr.flush()
        ctypes.CDLL(None).fflush(None)
        os._exit(0 if mailbox.result.exists() else 1)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])

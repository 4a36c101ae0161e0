import atexit
import contextlib
import gc
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
from support import forking
from support.compile_cache import compile_cache

TESTS = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--gpus", action="store_true", help="train on this machine's GPUs, where it has enough")
    parser.addoption("--real-starts", action="store_true", help="take no process from the fork server")


def pytest_configure(config):
    """Most tests are about processes and files. They start CPU ranks, whatever the machine has."""
    of_cuda = TESTS / "cuda"
    if not (
        config.getoption("gpus") or all(Path(each).resolve().is_relative_to(of_cuda) for each in config.args)
    ):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    config.addinivalue_line("markers", "real_starts: takes no process from the fork server")
    on_cpus = os.environ.get("CUDA_VISIBLE_DEVICES") == "" and "SIMULATED_CUDA" not in os.environ
    if on_cpus and sys.platform == "linux" and not config.getoption("real_starts"):
        forking.install()
        gc.set_threshold(forking.GC_THRESHOLD)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item, nextitem):
    is_real = item.get_closest_marker("real_starts") or item.path.is_relative_to(TESTS / "launcher")
    with forking.real_starts() if is_real else contextlib.nullcontext():
        result = yield
    if nextitem and nextitem.path != item.path:
        os.environ.pop("ABREAST_DDP_TIMEOUT", None)  # an Engine has set it for the rest of its process
        forking.renew()
        forking.freeze_survivors()
    return result


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["ABREAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the shared folder beside the checkout")
    return folder


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist the files with slow tests go first, so that the quick ones even out the workers' ends."""
    if hasattr(config, "workerinput"):
        slow = {item.path for item in items if item.get_closest_marker("slow")}
        items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    forking.renew()  # some libraries set variables as they are imported
    gc.freeze()  # or each full collection walks all of torch and transformers again
    atexit.register(gc.unfreeze)  # or the Triton of torch 2.16 reports its frozen objects as leaks


# A shell's background job ignores Ctrl-C, and so would every command that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tiny models gain nothing from threads, which spin while the other tests have the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# Tests break kernels and count traces, so none may find what another has left in the cache.
os.environ.setdefault("ABREAST_RECHECK", "1")
# Read when huggingface_hub is imported.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(compile_cache())
# accelerate imports boto3. A test that sets up no stand-in for AWS reaches only this port, which refuses it.
_no_aws = socket.socket()
_no_aws.bind(("127.0.0.1", 0))
os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{_no_aws.getsockname()[1]}"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["AWS_ACCESS_KEY_ID"] = os.environ["AWS_SECRET_ACCESS_KEY"] = "no-such-aws-key"

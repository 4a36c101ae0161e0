import atexit
import gc
import os
import signal
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--gpus", action="store_true", help="train on this machine's GPUs, where it has enough")


def pytest_configure(config):
    """Most tests are about processes and files. They start CPU ranks, whatever the machine has."""
    of_cuda = Path(__file__).parent / "cuda"
    if not (
        config.getoption("gpus") or all(Path(each).resolve().is_relative_to(of_cuda) for each in config.args)
    ):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["ABREAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # One for all of xdist's workers, so that the same kernels are not compiled twice.
    root = tmp_path_factory.getbasetemp()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(root.parent / "compiled")


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the shared folder beside the checkout")
    return folder


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and transformers again
    atexit.register(gc.unfreeze)  # or the Triton of torch 2.16 reports its frozen objects as leaks


# A shell's background job ignores Ctrl-C, and so would every command that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tiny models gain nothing from threads, which spin while the other tests have the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# Read when huggingface_hub is imported.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

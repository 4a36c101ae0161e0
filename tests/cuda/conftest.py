"""These tests need a CUDA device, real or simulated. `make test-cuda` runs them on simulated ones."""

import os
import sys

import pytest
import torch

IS_SIMULATED = "simulated_cuda.runtime" in sys.modules

if os.environ.get("SIMULATED_CUDA") and not IS_SIMULATED:  # or the whole tier would pass by skipping
    raise pytest.UsageError("SIMULATED_CUDA needs tests/simulated_cuda/startup on PYTHONPATH.")


@pytest.hookimpl(tryfirst=True)  # before any fixture starts workers
def pytest_runtest_setup(item):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device; `make test-cuda` simulates one")
    if item.get_closest_marker("simulated") and not IS_SIMULATED:
        pytest.skip("needs the simulated CUDA device")
    if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")


@pytest.fixture
def counted():
    """`with counted() as counts:` gives a block's launches, waits and exchanged bytes."""
    if not IS_SIMULATED:
        pytest.skip("needs the simulated CUDA device")
    from simulated_cuda.counting import counted

    return counted


@pytest.fixture(scope="session")
def is_simulated():
    return IS_SIMULATED

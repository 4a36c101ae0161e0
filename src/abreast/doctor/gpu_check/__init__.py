"""Trains small random models on this machine's devices and checks the results. See docs/gpu-check.md."""

import abreast.unix  # noqa: F401

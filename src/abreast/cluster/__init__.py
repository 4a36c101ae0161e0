"""Devices and ranks. All code that tells a GPU from a CPU is in `devices`."""

import abreast.unix  # noqa: F401

"""Faster imports of torch and transformers, in processes that are ours."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_gc() -> Iterator[None]:
    """What is made inside is never searched for cycles, which would take a sixth of an import's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or newer torch reports its frozen objects as leaked
        gc.enable()

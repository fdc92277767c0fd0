"""Pausing Python's garbage collector, which spends a sixth of a command's start on searching its imports."""

import atexit
import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """What is made inside is taken to live as long as the process, and is never searched."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        # Some extension modules report as a leak whatever is not collected at the end.
        atexit.register(gc.unfreeze)

"""Keeping Python's garbage collector out of work that it would only harm."""

import contextlib
import gc
import threading
from collections.abc import Iterator

# Python 3.12 freezes a few hundred objects itself. A program's `gc.freeze()` takes far more.
_MOST_FROZEN_BY_PYTHON = 1000


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A program that has turned it off finds it still off afterwards."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextlib.contextmanager
def for_imports() -> Iterator[None]:
    """What is made within this goes straight to the oldest generation.

    A large import makes no garbage, yet it sets off passes over all of torch's objects.
    """
    is_managed = gc.get_freeze_count() > _MOST_FROZEN_BY_PYTHON or not gc.isenabled()
    # During the pause, another thread could fork, or change the collector's settings.
    if is_managed or threading.active_count() > 1:
        yield
        return
    gc.collect(1)  # The program's own recent garbage must not become old.
    with paused():
        yield
        gc.freeze()
        gc.unfreeze()  # This puts every frozen object into the oldest generation.

"""Doing something on another thread, again and again, while a test trains."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def repeating(action, pause):
    """An error on that thread is raised as the block ends."""
    done = threading.Event()

    def repeat():
        while not done.wait(pause):
            action()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
    future.result()

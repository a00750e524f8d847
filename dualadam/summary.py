"""Under `install()`: what is printed when the process ends. Each backend adds a part of its own."""

import atexit
import functools
import os
import sys
import time
from collections.abc import Callable

from dualadam import notices

NO_TABLE = "no optimizer trained an embedding table."
_NO_OPTIMIZER = (
    "there was nothing to make lazy, since this process took no step with a stock optimizer of "
    "`torch.optim`, or of Keras on TensorFlow."
)
Part = Callable[[], list[str]]  # gives its lines, or none if its optimizers took no step


def heading(text: str) -> str:
    rank = os.environ.get("RANK")
    return f"dualadam on rank {rank}: {text}" if rank else f"dualadam: {text}"


def count_of_lazy(lazy: int, tables: int, kind: str) -> str:
    return heading(f"{lazy} of {tables} tables of {kind} were lazy.")


def count_of_small(small: int) -> list[str]:
    """The line that stands for all the small tables, if there are any."""
    count = "1 table is" if small == 1 else f"{small} tables are"
    return [f"{count} too small to gain, and took stock steps."] if small else []


class Summary:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._started = time.perf_counter()
        self._parts: list[Part] = []
        self._is_promised = False
        self._explanation = _NO_OPTIMIZER
        self._is_printed = False
        self._lines: list[str] | None = None

    @property
    def seconds(self) -> float:
        """How long the process has run."""
        return time.perf_counter() - self._started

    def promise(self) -> None:
        """Have it appear even if the process takes no step."""
        self._is_promised = True
        atexit.register(self._print)

    def explain(self, cause: str) -> None:
        """Say why no step was seen, for the case that none is."""
        self._explanation = cause

    def add(self, part: Part) -> None:
        import multiprocessing.util  # which takes a while, unless a framework has imported it

        self._parts.append(part)
        # Unlike `atexit`, this also runs in a forked worker.
        multiprocessing.util.Finalize(None, self._print, exitpriority=0)

    def lines(self) -> list[str]:
        """They are put together once, since the parts add up their tables as they answer."""
        if self._lines is None:
            self._lines = [line for part in self._parts for line in part()]
        if not self._lines and self._is_promised and notices.is_installed and not _is_worker():
            return [heading(self._explanation)]
        return self._lines

    def _print(self) -> None:
        if self._is_printed or os.getpid() != self._process:
            return
        self._is_printed = True
        lines = self.lines()
        if lines and sys.stderr:
            # The script may have left a progress bar, or another line with no end.
            sys.stderr.write("\n".join(["", *lines, ""]))


def _is_worker() -> bool:
    """A spawned worker, such as a data loader's, runs the script's `install()` once more."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def of_this_process() -> Summary:
    return _of_process(os.getpid())


@functools.cache
def _of_process(process: int) -> Summary:
    """A forked child starts a summary of its own."""
    return Summary()

"""Keeping a flush apart from the calls that other threads make with the same optimizer's tables."""

import contextlib
import threading
from collections.abc import Callable, Iterator

# A graph may be waiting for the very thread that wants to flush, as for a generator that calls the
# model. That is taken to be so once this many seconds have passed without a step.
_LONGEST_STALL = 2


class Turns:
    """Calls that expect rows to be behind may run together. A flush must run alone."""

    def __init__(self) -> None:
        self.lock = threading.Condition()  # held during a flush, and while gates are being set
        self.running_steps = 0
        self._running_calls = 0  # those steps, and the calls that only look rows up
        self._is_stalled = False

    @contextlib.contextmanager
    def running(self, is_step: bool) -> Iterator[None]:
        with self.lock:
            self._running_calls += 1
            self.running_steps += is_step
        try:
            yield
        finally:
            with self.lock:
                self._running_calls -= 1
                self.running_steps -= is_step
                self._is_stalled = False
                self.lock.notify_all()

    def wait_for_calls(self, count_steps: Callable[[], int]) -> None:
        """With the lock held. A call that takes many steps is waited for while they go on."""
        while self._running_calls and not self._is_stalled:
            steps = count_steps()
            if not self.lock.wait_for(lambda: not self._running_calls, _LONGEST_STALL):
                self._is_stalled = count_steps() == steps

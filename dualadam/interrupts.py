"""Keeping Python's signal handlers out of a step's writes, so that none finds it half taken."""

# `signal` wraps these two in conversions to enums, which would cost more than all the rest.
import _signal  # type: ignore[import-not-found]
import collections
import contextlib
import ctypes
import itertools
import operator
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType

# Those on which programs stop or save: Ctrl-C, and the notices of schedulers and of preemption.
_NAMES = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGXCPU SIGBREAK"
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES.split() if hasattr(signal, name)]
_sigaction = (lambda *_: 0) if sys.platform == "win32" else ctypes.PyDLL(None).sigaction
_Action = ctypes.c_uint64 * 32  # room for a `struct sigaction`, which is only saved and restored


def run_as_one(calls: Iterable[Callable[[], object]]) -> None:
    """Make calls that run no Python. Handlers run between bytecodes, so none can come between."""
    collections.deque(map(operator.call, calls), 0)


def _set_python_handler(number: int, handler: Callable[..., object]) -> None:
    """`signal.signal` alone would also drop a native handler, and the flags of `siginterrupt`."""
    native = _Action()
    save = partial(_sigaction, number, None, native)
    restore = partial(_sigaction, number, native, None)
    run_as_one((save, partial(_signal.signal, number, handler), restore))


class Deferred:
    """Within this context, signals are only noted. Their handlers run when it ends.

    Blocking the signals would not do: another thread would take them, and Python would still run
    their handlers on the main thread, wherever that is.
    """

    __slots__ = ("_handlers", "_noted")

    def __enter__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._noted: dict[int, FrameType | None] = {}  # the frame that each signal arrived in
        if threading.get_ident() != threading.main_thread().ident:
            return  # Python runs handlers only on the main thread.
        try:
            has_python_handler = map(callable, map(_signal.getsignal, _SIGNALS))
            for number in itertools.compress(_SIGNALS, has_python_handler):
                self._handlers[number] = _signal.getsignal(number)
                _set_python_handler(number, self._noted.setdefault)
        except BaseException:  # from a handler that was still in place
            Deferred.__exit__(self)
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._restore()
        except BaseException:  # from a handler that was back in place
            self._restore()
            raise
        finally:
            if self._noted:
                with contextlib.ExitStack() as stack:  # each runs, even if an earlier one raises
                    for number, frame in reversed(self._noted.items()):
                        stack.callback(self._handlers[number], number, frame)

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            _set_python_handler(number, handler)

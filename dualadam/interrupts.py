"""Holding back Python's signal handlers, so that a handler never finds a step half taken."""

# `signal` wraps these two in conversions to enums, which would cost more than all the rest.
import _signal  # type: ignore[import-not-found]
import signal
import threading
from typing import Any

# Those on which programs stop or save: Ctrl-C, and the notices of schedulers and of preemption.
_NAMES = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGXCPU SIGBREAK"
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES.split() if hasattr(signal, name)]


class Deferred:
    """Within this context, signals are only noted. Their handlers run when it ends.

    Blocking the signals would not do: another thread would take them, and Python would still run
    their handlers on the main thread, wherever that is.
    """

    __slots__ = ("_handlers", "_noted")

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._noted: list[tuple[int, Any]] | None = None
        if threading.get_ident() == threading.main_thread().ident:  # handlers run on no other
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._note)
            self._noted = []

    def _note(self, number: int, frame: Any) -> None:
        if self._noted is None:  # the context is just beginning or ending
            self._handlers[number](number, frame)
        else:
            self._noted.append((number, frame))

    def __exit__(self, *_: object) -> None:
        noted, self._noted = self._noted, None
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        if noted:
            self._deliver(noted)

    def _deliver(self, noted: list[tuple[int, Any]]) -> None:
        number, frame = noted[0]
        try:
            self._handlers[number](number, frame)
        finally:
            if rest := [x for x in noted if x[0] != number]:
                self._deliver(rest)

"""Waiting for the operations that other threads began on a tensor while it was plain.

Such an operation runs without the GIL, and passes no hook and no lock of ours. It would fail if its
tensor's memory were set aside meanwhile. Python cannot tell which tensors a thread is working on,
but it can tell where that thread is: once it is at another instruction, the operation has ended.

The clock only says how long to wait. No decision and no result depends on it.
"""

import gc
import sys
import threading
import time
from types import CodeType
from typing import NamedTuple

_NAP = 0.001  # seconds
# An operation takes its tensors' addresses as it starts, so one that lasts longer is no concern.
_MOST_NAPS = 100
_WAITING = threading.Condition.wait.__code__  # where the threads of tqdm and of loaders rest


class _Place(NamedTuple):
    code: CodeType
    instruction: int


class _Call(NamedTuple):
    thread: int
    place: _Place


_under_way: set[_Call] = set()
_idle: set[_Place] = set()  # where threads have been found asleep, as on a socket


def note_calls() -> None:
    """Call this once a plain tensor has been given our hooks."""
    if threading.active_count() > 1:
        _under_way.update(_calls())


def wait_for_calls() -> None:
    """Wait until the calls that were noted have ended."""
    if not _under_way:
        return
    noted = _under_way.copy()
    left = noted & _calls()
    started_at = time.process_time()
    for _ in range(_MOST_NAPS):
        if not left:
            break
        time.sleep(_NAP)
        left &= _calls()
    _under_way.difference_update(noted)
    was_idle = time.process_time() - started_at < _MOST_NAPS * _NAP / 4
    if was_idle:
        _idle.update(call.place for call in left)


def _calls() -> set[_Call]:
    # In early releases of Python 3.11, a garbage collection within `_current_frames` can deadlock.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        frames = sys._current_frames()  # noqa: SLF001
    finally:
        if was_collecting:
            gc.enable()
    del frames[threading.get_ident()]
    calls = set()
    for thread, frame in frames.items():
        place = _Place(frame.f_code, frame.f_lasti)
        if place.code is not _WAITING and place not in _idle:
            calls.add(_Call(thread, place))
    return calls

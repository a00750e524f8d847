"""Which objects the other threads are passing to a native function, such as a torch operation.

torch runs an operation without the GIL, and keeps no note of it. But the thread's innermost Python
frame has the operation's arguments on its *value stack* until it returns. Python has no interface
to that stack, so this reads the frame's memory. Its layout differs between releases, so the fields
are found by their values, and tried out before use.

A stack may also have the address of an object that an earlier call left there. So a call may be
found that does not use the object. That costs a table some dense steps, and never a result.

Arguments that a native function takes as `f(*arguments)` are not found, since the stack has only
their tuple.
"""

import ctypes
import functools
import operator
import sys
import threading
from collections.abc import Container
from types import CodeType, FrameType
from typing import NamedTuple

from dualadam import collector
from dualadam.patching import MismatchError

_WORD = ctypes.sizeof(ctypes.c_size_t)
_TAG_BITS = 0b11  # From Python 3.14 on, an address on the stack has flags in these.
_Words = ctypes.POINTER(ctypes.c_size_t)


class Call(NamedTuple):
    """A thread that is at some instruction, with an object on its stack."""

    thread: int
    code: CodeType
    instruction: int
    object_id: int


def calls_on(object_ids: Container[int]) -> set[Call]:
    """Those that other threads are making right now on any of these objects."""
    if threading.active_count() == 1:
        return set()
    return {
        Call(thread, frame.f_code, frame.f_lasti, address)
        for thread, frame in _frames_of_others().items()
        for address in _stack_of(frame)
        if address in object_ids
    }


@functools.cache
def check() -> None:
    """Raise `MismatchError` unless a call's argument is found in this release of Python."""

    def is_found(argument: object) -> bool:
        return id(argument) in _stack_of(sys._getframe(1))

    if not operator.call(is_found, object()):
        raise _mismatch()


def _frames_of_others() -> dict[int, FrameType]:
    # In early releases of Python 3.11, a garbage collection within `_current_frames` can deadlock.
    with collector.paused():
        frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def _stack_of(frame: FrameType) -> list[int]:
    pointer_offset, first_variable = _layout()
    code = frame.f_code
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    start = first_variable + variables
    # The data moves when its function returns. Slicing follows the pointer and copies the words in
    # one native call, so the other thread cannot run in between.
    data = _Words.from_address(id(frame) + pointer_offset)
    return [word & ~_TAG_BITS for word in data[start : start + code.co_stacksize]]


@functools.cache
def _layout() -> tuple[int, int]:
    """Where a frame points to its data, in bytes, and where that has the first variable, in words.

    The data is a header, the function's variables, and its stack. Once the function has returned,
    the data lies within the frame object. So the pointer is the word of such a frame that points
    into the frame itself, and the first variable is the word that has a known object's address.
    """

    def own_frame(variable: object) -> FrameType:
        return sys._getframe()

    marker = object()
    frame = own_frame(marker)
    address = id(frame)
    count = FrameType.__basicsize__ // _WORD + 1  # through the first variable
    words = [word & ~_TAG_BITS for word in (ctypes.c_size_t * count).from_address(address)]
    # It refers to this call's frame, and that cycle would keep the variables of all callers alive.
    del frame
    for number, word in enumerate(words):
        data_start = (word - address) // _WORD
        if number < data_start < count and id(marker) in words[data_start:]:
            return number * _WORD, words[data_start:].index(id(marker))
    raise _mismatch()


def _mismatch() -> MismatchError:
    version = sys.version.split()[0]
    return MismatchError(f"Python {version} does not keep a frame's stack where dualadam looks")

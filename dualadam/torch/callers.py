"""Looking at the code that uses a watched tensor."""

import dis
import functools
import os
import sys
from types import CodeType, FrameType
from typing import Any

import torch

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<string>",  # generated code
)
_TAKES_APART = ("LOAD_ATTR", "LOAD_METHOD", "BINARY_SUBSCR", "STORE_SUBSCR")
current_frame = sys._getframe  # noqa: SLF001 (documented)


def blame(operation: Any) -> str:
    """The operation, with the nearest line that called it from outside torch and dualadam."""
    name = getattr(operation, "__name__", str(operation))
    if name in ("__get__", "__set__"):
        name = f".{operation.__self__.__name__}" + (" = ..." if name == "__set__" else "")
    frame: FrameType | None = current_frame(1)
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return f"`{name}`" + (f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else "")


def caller() -> FrameType | None:
    """The frame that made the call which `__torch_function__` is handling."""
    frame: FrameType | None = current_frame(1)
    while frame and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    return frame and frame.f_back


def takes_result_apart(frame: FrameType | None) -> bool:
    """Whether `frame` is at `x.data` in `x.data.name` or `x.data[index]`.

    Then nothing else can get hold of that value. Where this cannot tell, it says no.
    """
    return frame is not None and _takes_apart(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=1024)
def _takes_apart(code: CodeType, offset: int) -> bool:
    instructions = list(dis.get_instructions(code))
    current = [x for x in instructions if x.offset <= offset][-1]
    start = _start(current)
    if current.argval != "data" or None in start:
        return False
    # An expression that contains this one, and starts where it does, has it as its left operand.
    later = (x for x in instructions if x.offset > offset and _start(x) == start)
    user = next((x for x in later if x.opname != "EXTENDED_ARG"), None)
    return user is not None and (user.opname in _TAKES_APART or user.argrepr == "[]")


def _start(instruction: Any) -> tuple[int | None, int | None]:
    return instruction.positions.lineno, instruction.positions.col_offset

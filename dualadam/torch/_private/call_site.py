"""Naming the user's line in a message. No result depends on it."""

import os
import sys
from types import CodeType, FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_NOT_THE_USERS = (
    _TORCH,
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    "<string>",  # generated code
)
# What torch wraps around a call, which says nothing of the operation.
_WRAPPERS = {"forward", "wrapper", "wrapped", "inner", "handle_torch_function"}
_DECORATORS = os.path.join(_TORCH, "utils", "_contextlib.py")  # such as `@torch.no_grad()`


def blame(operation: object) -> str:
    """The nearest line outside torch and dualadam, with the function of torch's that it called.

    That is `operation`, unless the line called a Python function, such as `clip_grad_norm_`.
    """
    operation = getattr(operation, "overloadpacket", operation)
    name = getattr(operation, "__name__", str(operation))
    if name in ("__get__", "__set__"):
        descriptor = getattr(operation, "__self__", None)
        attribute = getattr(descriptor, "__name__", "")
        name = f".{attribute} = ..." if name == "__set__" else f".{attribute}"
    frame: FrameType | None = sys._getframe(1)
    called = name
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        code = frame.f_code
        if not code.co_filename.startswith(_TORCH):
            called = name  # what we call ourselves does not count
        elif _names_an_operation(code):
            called = code.co_name
        frame = frame.f_back
    if frame is None:
        return f"`{called}`"
    return f"`{called}` at {frame.f_code.co_filename}:{frame.f_lineno}"


def _names_an_operation(code: CodeType) -> bool:
    is_wrapper = code.co_name in _WRAPPERS or code.co_filename == _DECORATORS
    return code.co_name[0].isalpha() and not is_wrapper

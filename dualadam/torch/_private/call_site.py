"""Naming the user's line in a message. No result depends on it."""

import os
import sys
from typing import Any

import torch

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    "<string>",  # generated code
)


def blame(operation: Any) -> str:
    """The operation, with the nearest line that called it from outside torch and dualadam."""
    name = getattr(operation, "__name__", str(operation))
    if name in ("__get__", "__set__"):
        name = f".{getattr(operation.__self__, '__name__', '')}" + " = ..." * (name == "__set__")
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return f"`{name}`" + (f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else "")

"""Noting the variables that `tf.data` pipelines read, since those run without Python.

A script makes its pipelines before its optimizer, so `install()` starts this as soon as TensorFlow
is imported. It therefore needs nothing of the Keras backend.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from dualadam.patches import for_keras

_IN_DATASET = "_dualadam_is_in_dataset"  # an attribute of a tensor that a pipeline has captured
_AUTOGRAPH = "tensorflow.python.data.ops.dataset_autograph"

noted_functions: set[str] = set()  # the names of the pipelines' functions that we have seen made
# Each is called with a new function: "loop" with the body of a loop, and "pipeline" with any other.
observers: dict[str, Callable[..., None]] = {}


class _Tracing(threading.local):
    is_loop_body = False  # of the innermost dataset's function that this thread is tracing


_tracing = _Tracing()


class Function(Protocol):
    name: bytes
    captured_inputs: Sequence[object]


class _Wrapper(Protocol):
    """TensorFlow's `StructuredFunctionWrapper`, which traces a function for a pipeline."""

    function: Function


def start() -> None:
    for_keras.DATASET_FUNCTION.apply(_noting)


def is_captured(handle: object) -> bool:
    return hasattr(handle, _IN_DATASET)


def is_loop_body(function: object) -> bool:
    """Whether this `tf.function` is that of `reduce`, or of a `for` that AutoGraph has converted.

    Such a function runs only within the call that makes it, so it is like any other.
    """
    return _tracing.is_loop_body and "_tf_data_function" in vars(function)["_attributes"]


def _noting(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def initialise(
        wrapper: _Wrapper, func: object, transformation_name: str, *args: object, **kwargs: object
    ) -> None:
        is_loop = transformation_name == "reduce()" or getattr(func, "__module__", "") == _AUTOGRAPH
        outer = _tracing.is_loop_body
        _tracing.is_loop_body = is_loop
        try:
            stock(wrapper, func, transformation_name, *args, **kwargs)
        finally:
            _tracing.is_loop_body = outer
        if isinstance(wrapper.function.name, bytes):  # or else it is one of TensorFlow 1's
            _note(wrapper.function, is_loop)

    return initialise


def _note(function: Function, is_loop: bool) -> None:
    noted_functions.add(function.name.decode())
    if not is_loop:
        for tensor in function.captured_inputs:
            setattr(tensor, _IN_DATASET, True)
    if observer := observers.get("loop" if is_loop else "pipeline"):
        observer(function)

"""Noting the variables that `tf.data` pipelines read, since those run without Python.

A script makes its pipelines before its optimizer, so `install()` starts this as soon as TensorFlow
is imported. It therefore needs nothing of the Keras backend.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from dualadam.patches import for_keras

_IN_DATASET = "_dualadam_is_in_dataset"  # an attribute of a tensor that a pipeline has captured

noted_functions: set[str] = set()  # the names of the pipelines' functions that we have seen made
# These are called with the tensors that each new function has captured.
observers: set[Callable[[Sequence[object]], None]] = set()


class _Wrapper(Protocol):
    """TensorFlow's `StructuredFunctionWrapper`, which traces a function for a pipeline."""

    function: "_Function"


class _Function(Protocol):
    name: bytes
    captured_inputs: Sequence[object]


def start() -> None:
    for_keras.DATASET_FUNCTION.apply(_noting)


def is_captured(handle: object) -> bool:
    return hasattr(handle, _IN_DATASET)


def _noting(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def initialise(wrapper: _Wrapper, *args: object, **kwargs: object) -> None:
        stock(wrapper, *args, **kwargs)
        name = wrapper.function.name
        if not isinstance(name, bytes):
            return  # It is one of TensorFlow 1's functions.
        noted_functions.add(name.decode())
        captured = wrapper.function.captured_inputs
        for tensor in captured:
            setattr(tensor, _IN_DATASET, True)
        for observer in observers:
            observer(captured)

    return initialise

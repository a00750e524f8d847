"""The steps and the weights of a script that trains with Keras, for a trial's observer.

A step may run within a graph. So each optimizer's own count is read whenever the script comes back
from a `tf.function`, or from a step that it has taken eagerly.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
import numpy.typing as npt

from dualadam import lazified_keras
from dualadam.patches import for_trial
from dualadam.trial.findings import Weight
from dualadam.trial.observer import SEED, Observer

_ROUNDING_OF_BFLOAT16 = 2**-7


class _Variable(Protocol):
    name: str

    def numpy(self) -> npt.NDArray[np.floating]: ...

    def assign(self, value: object) -> object: ...


class _Optimizer(Protocol):
    iterations: _Variable


class _Weight:
    def __init__(self, variable: _Variable) -> None:
        self.variable = variable
        dtype = variable.numpy().dtype
        rounding = _ROUNDING_OF_BFLOAT16 if dtype.name == "bfloat16" else float(np.finfo(dtype).eps)
        stored_as = "float64" if dtype == np.float64 else "float32"
        self.description = Weight(getattr(variable, "path", variable.name), stored_as, rounding)

    def parts(self) -> Iterator[memoryview]:
        yield np.ascontiguousarray(self.variable.numpy(), self.description.stored_as).data

    def nudge(self, seed: int) -> None:
        values = np.asarray(self.variable.numpy())
        signs = np.random.default_rng(seed).choice(np.array([-1, 1], np.int8), values.shape)
        factors = 1 + self.description.rounding * signs.astype(self.description.stored_as)
        self.variable.assign((values * factors).astype(values.dtype))


class _Training:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._weights: dict[int, _Weight] = {}
        self._optimizers: dict[int, tuple[_Optimizer, int]] = {}  # each with its count at step 0
        self._depth = 0  # of the main thread's calls of functions and steps

    def before_step(self, optimizer: _Optimizer, variables: Sequence[_Variable]) -> None:
        """Called as a step is taken eagerly, or traced."""
        is_known = id(optimizer) in self._optimizers
        if is_known and all(id(x) in self._weights for x in variables):
            return
        if lazified_keras.is_left_alone(optimizer):
            return
        with sys.modules["tensorflow"].init_scope():
            if not all(map(_has_values, variables)):
                return  # This trace has made them. It never runs, and another follows.
            if not is_known:
                # A script may compile its model anew for each epoch, and the steps go on.
                goes_on = any(id(x) in self._weights for x in variables)
                earlier = self._observer.steps if goes_on else 0
                self._optimizers[id(optimizer)] = optimizer, _count_of(optimizer) - earlier
            new = {id(x): _Weight(x) for x in variables if id(x) not in self._weights}
            self._weights |= new
            self._observer.add_weights(self, list(new.values()))

    def call(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        self._depth += 1
        try:
            result = function(*args, **kwargs)
            if self._depth == 1 and sys.modules["tensorflow"].executing_eagerly():
                counts = [_count_of(x) - first for x, first in self._optimizers.values()]
                self._observer.count(max(counts, default=0))
            return result
        finally:
            self._depth -= 1

    def finish_work(self, with_flush: bool) -> None:
        """Reading the count has waited for the device already.

        This always flushes, since the first flush is traced, which belongs in the warm-up.
        """
        for optimizer, _ in self._optimizers.values():
            getattr(optimizer, "flush", lambda: None)()

    def peak_bytes(self) -> dict[str, int]:
        config = sys.modules["tensorflow"].config
        if not config.list_logical_devices("GPU"):
            return {}
        return {"GPU": config.experimental.get_memory_info("GPU:0")["peak"]}

    def rank(self) -> None:
        """The workers of TensorFlow are started one by one, and not by the script."""

    def around_function(self, stock: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(stock)
        def wrapper(*args: object, **kwargs: object) -> object:
            return self.call(stock, *args, **kwargs)

        return wrapper

    def around_step_of_keras_3(self, stock: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(stock)
        def apply(
            optimizer: _Optimizer, grads: object, trainable_variables: list[_Variable] | None = None
        ) -> object:
            built_for: list[_Variable] = vars(optimizer).get("_trainable_variables", [])
            self.before_step(optimizer, trainable_variables or built_for)
            return self.call(stock, optimizer, grads, trainable_variables)

        return apply

    def around_step_of_keras_2(self, stock: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(stock)
        def apply_gradients(
            optimizer: _Optimizer,
            grads_and_vars: Iterable[tuple[object, _Variable]],
            *args: object,
            **kwargs: object,
        ) -> object:
            pairs = list(grads_and_vars)
            self.before_step(optimizer, [variable for _, variable in pairs])
            return self.call(stock, optimizer, pairs, *args, **kwargs)

        return apply_gradients


def _has_values(variable: _Variable) -> bool:
    """A variable of Keras 3 wraps one of TensorFlow."""
    inner = variable if hasattr(variable, "is_initialized") else vars(variable)["_value"]
    return bool(inner.is_initialized())


def _count_of(optimizer: _Optimizer) -> int:
    return int(optimizer.iterations.numpy())


@functools.cache
def _training_for(observer: Observer) -> _Training:
    return _Training(observer)


def watch(observer: Observer, package: str) -> None:
    """`package` has just been imported: "tensorflow", "keras" or "tf_keras"."""
    training = _training_for(observer)
    module = sys.modules[package]
    if package == "tensorflow":
        module.random.set_seed(SEED)
        for_trial.TF_FUNCTION.apply(training.around_function)
    elif package == "tf_keras":
        for patch in for_trial.KERAS_STEPS[package]:
            patch.apply(training.around_step_of_keras_2)
    elif module.__version__ >= "3" and module.backend.backend() == "tensorflow":
        for patch in for_trial.KERAS_STEPS[package]:
            patch.apply(training.around_step_of_keras_3)

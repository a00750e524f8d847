"""The parity kit's side of Keras."""

import importlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dualadam.tf import LazyAdam  # noqa: F401 (first, for its errors if Keras cannot serve)

# isort: split
import keras
import tensorflow as tf

from dualadam import spec
from dualadam.parity.records import Run, Step, class_for
from dualadam.spec.namespace import numpy_dtype
from dualadam.tf._private.internals import Optimizer, has_settable_rate
from dualadam.tf.core import arguments
from dualadam.tf.core.variables import Variable, dtype_name


def read_gradient(
    grad: tf.Tensor | tf.IndexedSlices,
) -> tuple[NDArray[np.integer] | None, NDArray[np.floating]]:
    if isinstance(grad, tf.IndexedSlices):
        return np.asarray(grad.indices), np.asarray(grad.values)
    return None, grad.numpy()


def assign(variable: Variable, value: NDArray[np.number]) -> None:
    variable.assign(value.astype(numpy_dtype(dtype_name(variable))))


def make_optimizer(rule: spec.Rule, lr: float, legacy: bool) -> Optimizer:
    package = importlib.import_module("dualadam.tf.legacy" if legacy else "dualadam.tf")
    return class_for(rule, package)(lr, **arguments.to_options(rule))


def start(
    factory: Callable[[], Optimizer], dense: bool, mode: str, table: NDArray[np.floating]
) -> Run:
    variable = keras.Variable(table.copy(), dtype=table.dtype.name, name="table")
    optimizer = factory()
    scale = 1.0
    if isinstance(optimizer, keras.optimizers.Optimizer):
        optimizer.build([variable])
    else:
        variable = variable.value
    lr = float(optimizer.learning_rate) if has_settable_rate(optimizer) else None

    def apply(ids: tf.Tensor | None, values: tf.Tensor) -> None:
        grad = values if ids is None else tf.IndexedSlices(values, ids, tf.constant(table.shape))
        optimizer.apply_gradients([(tf.convert_to_tensor(grad) if dense else grad, variable)])

    if mode != "eager":
        apply = tf.function(apply, jit_compile=mode == "xla", reduce_retracing=True)

    def step(step: Step) -> float:
        nonlocal scale
        if step.lr_scale != scale:
            if lr is None:
                raise ValueError(
                    "The trace changes the learning rate, and so does this optimizer's schedule. "
                    "Drop the schedule, or generate the trace with vary_lr=False."
                )
            scale = step.lr_scale
            optimizer.learning_rate = lr * scale
        rate = optimizer.learning_rate  # Keras 2 may give a schedule as it is
        rate = float(rate(optimizer.iterations) if callable(rate) else rate)
        apply(None if step.ids is None else tf.constant(step.ids), tf.constant(step.values))
        return rate

    return Run(step, variable.numpy, _declared(optimizer))


def _declared(optimizer: Optimizer) -> dict[str, object]:
    own = getattr(type(optimizer), "rule_type", None)
    kinds = [own] if own else spec.RULES.values()
    names = {x: name for kind in kinds for x, name in arguments.option_names(kind).items()}
    names |= {"clipvalue": "clipvalue", "clipnorm": "clipnorm", "global_clipnorm": "clipnorm"}
    found = ((name, getattr(optimizer, x, None)) for x, name in names.items())
    options = {name: float(x) if tf.is_tensor(x) else x for name, x in found if x is not None}
    return {"rule_type": own, "catch_up": hasattr(optimizer, "flush")} | options

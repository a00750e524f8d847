"""Splitting an L1 or L2 regularizer's share off a table's gradient, so that none need be dense.

The gradient that the tape returns is the usual dense one, for anyone to use. But in a graph it is
only a recipe: the sum of the lookups' rows and of a term that is marked here. A step takes those
parts instead, and TensorFlow drops the ops that nothing needs.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from dualadam.patches import for_keras
from dualadam.tf._private import internals
from dualadam.tf._private.internals import Variable, unwrap
from dualadam.tf.core.tables import is_large
from dualadam.tf.core.variables import allow_plain_reads

_MARK = "_dualadam_penalty"  # an attribute of a regularizer's gradient


class Penalty(NamedTuple):
    """Its gradient is `factors[0] * weight + factors[1] * sign(weight)`. A zero one has none."""

    variable: tf.Variable
    factors: tuple[tf.Tensor, ...] = ()
    value: tf.Tensor | None = None  # until this has been computed, the old weights are in use


def hook(package: str) -> None:
    """`package` is "keras" or "tf_keras"."""
    for patch in for_keras.of(package, for_keras.REGULARIZERS):
        patch.apply(_marking)


def _marking(stock: Callable[..., Any]) -> Any:
    @tf.autograph.experimental.do_not_convert
    @functools.wraps(stock)
    def call(regularizer: Any, x: Any) -> Any:
        variable = unwrap(x) if internals.is_variable(x) else None
        is_marked = variable is not None and not tf.executing_eagerly() and is_large(variable)
        if not is_marked or tf.distribute.has_strategy() or not internals.is_plain(x):
            return stock(regularizer, x)
        l1, l2 = (float(getattr(regularizer, name, 0)) for name in ("l1", "l2"))
        if not (l1 or l2):
            return _zero(variable)
        is_marked = (
            internals.under_gradient_tape() and not internals.in_xla()
        )  # XLA fuses it anyway
        return _penalty(variable, l1, l2) if is_marked else stock(regularizer, x)

    return call


def _zero(variable: Any) -> tf.Tensor:
    def gradient(_: tf.Tensor) -> list[tf.Tensor]:
        zeros = tf.fill(variable.shape, tf.zeros((), variable.dtype))
        setattr(zeros, _MARK, Penalty(variable))
        return [zeros]

    internals.depend_on(value := tf.identity(tf.zeros((), variable.dtype)), variable, gradient)
    return value


def _penalty(variable: Any, l1: float, l2: float) -> tf.Tensor:
    def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
        factors = upstream * (2 * l2), upstream * l1
        dense = factors[0] * weights + factors[1] * tf.sign(weights)
        setattr(dense, _MARK, Penalty(variable, factors, value))
        return [dense]

    allow_plain_reads(variable)
    with internals.unrecorded():
        weights = tf.convert_to_tensor(variable)
        terms = [2 * l2 * tf.nn.l2_loss(weights)] if l2 else []
        value = tf.add_n(terms + ([l1 * tf.reduce_sum(tf.abs(weights))] if l1 else []))
    internals.depend_on(value, variable, gradient)
    return value


def split(grad: Any, variable: Variable) -> tuple[Any, Penalty | None]:
    """The gradient's rows and its penalty, if it is their sum. Otherwise it is as it was."""
    if not tf.is_symbolic_tensor(grad):
        return grad, None
    total = grad
    while total.op.type in ("Identity", "IdentityN"):
        total = total.op.inputs[total.value_index]
    terms = list(total.op.inputs) if total.op.type == "AddN" else []
    penalties = [getattr(x, _MARK) for x in terms if hasattr(x, _MARK)]
    lookups = [x.op.inputs for x in terms if x.op.type == "UnsortedSegmentSum"]
    if not (lookups and len(penalties) == 1 == len(terms) - len(lookups)):
        return grad, None
    if penalties[0].variable is not unwrap(variable) or any(x[1].shape.rank != 1 for x in lookups):
        return grad, None
    values = tf.concat([x[0] for x in lookups], 0)
    return tf.IndexedSlices(
        values, tf.concat([tf.cast(x[1], tf.int64) for x in lookups], 0)
    ), penalties[0]

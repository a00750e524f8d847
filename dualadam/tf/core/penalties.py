"""Splitting an L1 or L2 regularizer's part off a table's gradient, so that none need be dense.

The gradient that the tape returns is the usual dense one, for anyone to use. But in a graph it is
only a recipe: the sum of the lookups' rows and of a term that is marked here. A step takes those
parts instead, and TensorFlow drops the ops that nothing needs.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from dualadam.patches import for_keras
from dualadam.tf._private import functions, internals
from dualadam.tf._private.internals import Raw, Variable, unwrap
from dualadam.tf.core.variables import allow_plain_reads, is_large, known_shape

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


def _marking(stock: Callable[..., tf.Tensor]) -> object:
    @tf.autograph.experimental.do_not_convert
    @functools.wraps(stock)
    def call(regularizer: object, x: "Variable | tf.Tensor") -> tf.Tensor:
        variable = unwrap(x) if internals.is_variable(x) else None
        if (
            variable is None
            or tf.executing_eagerly()
            or not (is_large(variable) and known_shape(variable))
        ):
            return stock(regularizer, x)
        if not (functions.current() and tf.compat.v1.executing_eagerly_outside_functions()):
            return stock(regularizer, x)  # as in TensorFlow 1
        if tf.distribute.has_strategy() or not internals.is_plain(x):
            return stock(regularizer, x)
        l1 = float(getattr(regularizer, "l1", 0))
        l2 = float(getattr(regularizer, "l2", 0))
        if not (l1 or l2):
            return _zero(variable)
        # XLA fuses the stock gradient anyway, so there it needs no mark.
        needs_mark = internals.under_gradient_tape() and not internals.in_xla()
        return _penalty(variable, l1, l2) if needs_mark else stock(regularizer, x)

    return call


def _zero(variable: tf.Variable) -> tf.Tensor:
    def gradient(_: tf.Tensor) -> list[tf.Tensor]:
        zeros = tf.fill(variable.shape, tf.zeros((), variable.dtype))
        setattr(zeros, _MARK, Penalty(variable))
        return [zeros]

    value = tf.identity(tf.zeros((), variable.dtype))
    internals.depend_on(value, variable, gradient)
    return value


def _penalty(variable: tf.Variable, l1: float, l2: float) -> tf.Tensor:
    def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
        factors = upstream * (2 * l2), upstream * l1
        dense = factors[0] * weights + factors[1] * tf.sign(weights)
        setattr(dense, _MARK, Penalty(variable, factors, value))
        return [dense]

    allow_plain_reads(variable)
    with internals.unrecorded():
        weights = tf.convert_to_tensor(variable)
        terms = []
        if l2:
            terms.append(2 * l2 * tf.nn.l2_loss(weights))
        if l1:
            terms.append(l1 * tf.reduce_sum(tf.abs(weights)))
        value = tf.add_n(terms)
    internals.depend_on(value, variable, gradient)
    return value


def split(grad: Raw, variable: Variable) -> tuple[Raw, Penalty | None]:
    """The gradient's rows and its penalty, if it is their sum. Otherwise it is as it was."""
    if not tf.is_symbolic_tensor(grad):
        return grad, None
    total = grad
    while total.op.type in ("Identity", "IdentityN"):
        total = total.op.inputs[total.value_index]
    terms = list(total.op.inputs) if total.op.type == "AddN" else []
    penalties = [getattr(x, _MARK) for x in terms if hasattr(x, _MARK)]
    lookups = [x.op.inputs for x in terms if x.op.type == "UnsortedSegmentSum"]
    is_their_sum = len(penalties) == 1 and len(terms) == len(lookups) + 1
    if not (lookups and is_their_sum):
        return grad, None
    if penalties[0].variable is not unwrap(variable) or any(x[1].shape.rank != 1 for x in lookups):
        return grad, None
    values = tf.concat([x[0] for x in lookups], 0)
    ids = tf.concat([tf.cast(x[1], tf.int64) for x in lookups], 0)
    return tf.IndexedSlices(values, ids), penalties[0]

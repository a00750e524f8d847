"""The executor on resource ops: gather the listed rows, run the plan, scatter them back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dualadam import spec
from dualadam.tf.core.gradients import Summed
from dualadam.tf.core.variables import Variable, allow_plain_reads, read, write


class Namespace:
    """`xp` for TensorFlow."""

    abs = tf.abs
    expm1 = tf.math.expm1
    maximum = tf.maximum
    sqrt = tf.sqrt
    where = tf.where
    cast = tf.cast
    static_range = range
    concatenate, stack = tf.concat, tf.stack

    @staticmethod
    def unstack(x: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(tf.unstack(x))

    @staticmethod
    def to_bits(x: tf.Tensor) -> tf.Tensor:
        return tf.bitcast(x, tf.int32)

    @staticmethod
    def from_bits(x: tf.Tensor) -> tf.Tensor:
        return tf.bitcast(x, tf.float32)

    @staticmethod
    def shift_right(x: tf.Tensor, bits: int) -> tf.Tensor:
        return tf.bitwise.right_shift(x, bits) & ((1 << 32 - bits) - 1)

    @staticmethod
    def row_sum(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(x, axis=1, keepdims=True)


def coefficients(rule: spec.Rule, plan: spec.Plan, lr: Any, step: tf.Tensor) -> spec.Coefficients:
    """This step's scalars, computed in float64 and then cast."""
    if tf.executing_eagerly():  # Python is much faster than a dozen scalar ops
        return rule.coefficients(plan, float(lr), int(step))
    if tf.is_tensor(lr):
        lr = tf.cast(lr, tf.float64)

    def cast(scalars: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(tf.cast(x, plan.compute_dtype) if tf.is_tensor(x) else x for x in scalars)

    exact = rule.coefficients(plan, lr, tf.cast(step, tf.float64), Namespace)
    return spec.Coefficients(*map(cast, exact))


def apply_rows(
    plan: spec.Plan,
    buffers: Sequence[Variable],
    grad: Summed,
    scalars: spec.Coefficients,
    noise_key: tf.Tensor | None,
    refresh: Callable[[Summed, list[tf.Tensor]], list[tf.Tensor]] | None = None,
) -> None:
    """Update `buffers` (the table, then its state). Each is written once, or XLA would copy it.

    `refresh` brings the listed rows up to date before the update.
    """
    rows, values, due = grad
    shape = tuple(buffers[0].shape)
    if not math.prod(shape):
        return
    width = math.prod(shape[1:])
    listed = [read(buffer, rows) for buffer in buffers]
    if refresh and rows is not None:
        listed = refresh(grad, listed)
    elements = None
    if plan.rounds:
        index = tf.range(math.prod(shape[:1])) if rows is None else tf.cast(rows, tf.int32)
        elements = index[:, None] * width + tf.range(width)

    as_rows = [
        _reshape(x, [-1, 1 if buffer.per_row else width])
        for x, buffer in zip(listed, plan.buffers, strict=True)
    ]
    values = _reshape(values, [-1, width])
    results = spec.step_rows(Namespace, plan, as_rows, values, width, scalars, elements, noise_key)
    for buffer, old, new in zip(buffers, listed, results, strict=True):
        new = _reshape(new, [-1, *buffer.shape[1:]] if shape else [])
        write(buffer, rows, new if due is None else tf.where(due, new, old))
    if rows is not None:
        allow_plain_reads(buffers[0])


def _reshape(x: tf.Tensor, shape: list[int]) -> tf.Tensor:
    # A matrix has the shape already, and in eager mode every op counts.
    return x if x.shape.rank == len(shape) == 2 else tf.reshape(x, shape)

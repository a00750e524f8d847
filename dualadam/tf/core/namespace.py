"""The formulas' functions, on TensorFlow tensors."""

from typing import TypeAlias

import tensorflow as tf

from dualadam.tf._private.internals import in_xla

Operand: TypeAlias = tf.Tensor | float


def _alike(x: Operand, y: tf.Tensor) -> tuple[tf.Tensor, Operand]:
    """TensorFlow takes the dtype from the first operand, even if that is a Python number."""
    return x if tf.is_tensor(x) else tf.constant(x, y.dtype), y


class Namespace:
    """`xp` for TensorFlow."""

    abs = tf.abs
    expm1 = tf.math.expm1
    sqrt = tf.sqrt
    cast = tf.cast
    static_range = range
    concatenate = tf.concat
    stack = tf.stack
    bits_dtype = tf.int32

    @staticmethod
    def maximum(x: Operand, y: Operand) -> tf.Tensor:
        return tf.maximum(*_alike(x, y))

    @staticmethod
    def minimum(x: Operand, y: Operand) -> tf.Tensor:
        return tf.minimum(*_alike(x, y))

    @staticmethod
    def where(condition: tf.Tensor, x: Operand, y: Operand) -> tf.Tensor:
        return tf.where(condition, *_alike(x, y))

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


class WideNamespace(Namespace):
    """Holds each 32 bits in an int64. The high half is never looked at, so results are the same."""

    bits_dtype = tf.int64

    @staticmethod
    def to_bits(x: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.bitcast(x, tf.int32), tf.int64)

    @staticmethod
    def from_bits(x: tf.Tensor) -> tf.Tensor:
        return tf.bitcast(tf.cast(x, tf.int32), tf.float32)


def for_rounding() -> type[Namespace]:
    """Outside XLA, TensorFlow does a GPU's int32 arithmetic on the host."""
    return WideNamespace if not in_xla() and tf.config.list_logical_devices("GPU") else Namespace

"""Compiling a formula with XLA, within a graph that is not compiled.

TensorFlow would run it as dozens of ops, each with a temporary. XLA makes one loop of them, but
compiles anew for every shape, so lists of rows are padded to one of a few lengths.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

from dualadam.tf._private.internals import in_xla, runtime, without_colocation
from dualadam.tf.core.variables import Variable, dtype_name, is_large

Result = TypeVar("Result")

_LENGTHS = [x << shift for shift in range(6, 29) for x in (4, 5, 6, 7)]


def can_fuse(buffers: Sequence[Variable]) -> bool:
    """Whether the arithmetic on a table and its slots is worth compiling here."""
    in_plain_graph = not (tf.executing_eagerly() or in_xla() or tf.distribute.has_strategy())
    is_exact = all(dtype_name(x) in ("float32", "float64") for x in buffers)
    return in_plain_graph and is_exact and is_large(buffers[0])


def padded(count: tf.Tensor, *lists: tf.Tensor) -> list[tf.Tensor]:
    """Each list ends `count` rows. It gains the zeros that bring those to one of the lengths."""
    extra = tf.gather(_LENGTHS, tf.searchsorted(_LENGTHS, count[None])) - count
    # The factor picks the end of the first dimension. Padding is free if it adds nothing.
    return [tf.pad(x, extra * np.eye(x.shape.rank, 2, 1, np.int32)) for x in lists]


def shared(function: Callable[..., Result], is_fused: bool) -> Callable[..., Result]:
    """A function of tensors that is traced once, however many tables and graphs call it."""
    # TensorFlow warns if one piece of code is traced often. It tells partial functions apart.
    traced: Callable[..., Result] = tf.function(
        functools.partial(function),
        autograph=False,
        reduce_retracing=True,
        jit_compile=is_fused or None,
    )

    def call(*arguments: tf.Tensor, **named: tf.Tensor) -> Result:
        # Within `embedding_lookup`, the cached graph would keep its first caller's variables alive.
        with without_colocation():
            return traced(*arguments, **named)

    return call


def cached(make: Callable[..., Result]) -> Callable[..., Result]:
    """For the maker of a traced function. That belongs to one runtime, which tests may replace."""

    @functools.lru_cache(maxsize=256)
    def make_in(owner: object, *arguments: Hashable) -> Result:
        return make(*arguments)

    return functools.wraps(make)(lambda *arguments: make_in(runtime(), *arguments))

"""Dynamic loss scaling that understands sparse gradients."""

import functools
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from dualadam.lazified_keras import is_lazified, passed_on
from dualadam.patches import for_keras
from dualadam.tf.core import gradients


@tf.autograph.experimental.do_not_convert
def all_finite(grads: Sequence[gradients.Raw | None]) -> tf.Tensor:
    """Whether every gradient is finite on every replica."""
    values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in grads if g is not None]
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in values])
    (overflows,) = gradients.all_reduce([tf.cast(~finite, tf.float32)])
    return tf.equal(overflows, 0)


@keras.saving.register_keras_serializable(package="dualadam")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):  # type: ignore[misc]
    """`keras.optimizers.LossScaleOptimizer` at a cost that follows the batch. Same arguments.

    An overflow on any replica skips the step on all, and halves the scale.

    >>> from dualadam.tf import LazyAdam
    >>> optimizer = LossScaleOptimizer(LazyAdam())

    Args:
        inner_optimizer: A dualadam optimizer.
        initial_scale: The first factor on the loss.
        dynamic_growth_steps: The scale doubles after this many steps without an overflow.
    """

    attach = passed_on("attach")
    detach = passed_on("detach")
    flush = passed_on("flush")
    report = passed_on("report")

    def check_finite(self, grads: Sequence[gradients.Raw | None]) -> tf.Tensor:
        """Whether every gradient is finite on every replica."""
        return all_finite(grads)


def mend_stock_wrapper() -> None:
    """Give Keras's own wrapper a sound overflow check, wherever it holds a lazy optimizer.

    Its check builds a table-sized mask, and misses an overflow among duplicate ids or on a later
    replica. `compile` adds that wrapper unasked under mixed_float16.
    """
    for_keras.OVERFLOW_CHECK.apply(_checking_by_rows)


def _checking_by_rows(stock: Callable[..., tf.Tensor]) -> object:
    @tf.autograph.experimental.do_not_convert
    @functools.wraps(stock)
    def check_finite(
        wrapper: keras.optimizers.LossScaleOptimizer, grads: Sequence[gradients.Raw | None]
    ) -> tf.Tensor:
        inner = wrapper.inner_optimizer
        is_lazy = hasattr(inner, "_catches_up") or is_lazified(inner)
        return all_finite(grads) if is_lazy else stock(wrapper, grads)

    return check_finite

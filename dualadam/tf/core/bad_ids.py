"""Raising for an id out of range: before the step's writes, or under XLA as soon as can be."""

from collections.abc import Iterable

import tensorflow as tf

from dualadam.tf._private.internals import (
    copies_of,
    fail_at_next_call_if,
    in_xla,
    is_writing_saved_model,
)
from dualadam.tf.core.gradients import Raw
from dualadam.tf.core.variables import Variable, on_each_copy, path, read, write

_FIX = "Check the ids against the table's size."


class IdCheck:
    """An optimizer's check of its gradients' ids.

    Code that XLA has compiled cannot raise. There a step skips such an id and sets a flag, for
    which the next call of the step raises, and so does `raise_if_flagged`.
    """

    def __init__(self) -> None:
        with tf.init_scope():
            self._flag = tf.Variable(0, False, dtype=tf.int64)

    def __call__(self, grads: Iterable[tuple[Variable, Raw]]) -> list[tf.Operation]:
        """The ops that the step's writes must wait for."""
        sparse = [x for x in grads if isinstance(x[1], tf.IndexedSlices)]
        if not in_xla():
            return [_assertion(variable, grad.indices) for variable, grad in sparse]
        if sparse and not is_writing_saved_model():
            ids = [(grad.indices, variable.shape[0]) for variable, grad in sparse]
            bad = tf.reduce_any([tf.reduce_any((x < 0) | (x >= height)) for x, height in ids])
            on_each_copy(self._flag, lambda: self._update_flag(tf.cast(bad, tf.int64)))
        return []

    def _update_flag(self, bad: tf.Tensor) -> None:
        problem = "an earlier gradient had an id out of range for its table"
        earlier = fail_at_next_call_if(read(self._flag), problem)
        write(self._flag, None, tf.maximum(earlier, bad))

    def raise_if_flagged(self) -> None:
        """Raise once for the ids that compiled steps have skipped. Steps can then go on."""
        copies = copies_of(self._flag)
        if tf.executing_eagerly() and any(copies):
            for copy in copies:
                copy.assign(0)
            message = f"Under XLA, a gradient had an id out of range for its table. {_FIX}"
            raise tf.errors.InvalidArgumentError(None, None, f"{message} That id was skipped.")


def _assertion(variable: Variable, ids: tf.Tensor) -> tf.Operation:
    height = variable.shape[0]
    low = -1 - tf.reduce_max(-1 - ids)  # On a GPU, TensorFlow has no `reduce_min` for int64.
    high = tf.reduce_max(ids)
    message = (
        f"The gradient of {path(variable)!r} has an id out of range for its {height} rows. "
        f"{_FIX} Nothing was updated. The ids span"
    )
    # `tf.debugging.Assert` would wrap this in a conditional.
    return tf.raw_ops.Assert(condition=(low >= 0) & (high < height), data=[message, low, high])

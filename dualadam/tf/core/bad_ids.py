"""Raising for an id out of range: before the step's writes, or under XLA as soon as can be."""

from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from dualadam.tf._private.internals import (
    fail_at_next_call_if,
    in_xla,
    is_writing_saved_model,
)
from dualadam.tf.core.gradients import Raw
from dualadam.tf.core.variables import (
    Variable,
    assign_now,
    new_variable,
    on_each_copy,
    path,
    read,
    read_now,
    write,
)

_FIX = "Check the ids against the table's size."
SKIPPED = f"Under XLA, a gradient had an id out of range for its table. {_FIX} That id was skipped."


class IdCheck:
    """An optimizer's check of its gradients' ids.

    Code that XLA has compiled cannot raise. There a step skips such an id and sets a flag, for
    which the next call of the step raises, and so does `raise_if_flagged`.
    """

    def __init__(self) -> None:
        self._flag: tf.Variable | None = None  # made when XLA first needs it

    def __call__(self, grads: Iterable[tuple[Variable, Raw]]) -> list[tf.Operation]:
        """The ops that the step's writes must wait for."""
        sparse = [x for x in grads if isinstance(x[1], tf.IndexedSlices)]
        if not in_xla():
            return [_assertion(variable, grad.indices) for variable, grad in sparse]
        self.flag(sparse, "an earlier gradient had an id out of range for its table")
        return []

    def flag(self, grads: Sequence[tuple[Variable, tf.IndexedSlices]], problem: str = "") -> None:
        """Under XLA, set the flag if an id is bad. With a `problem`, the next call then raises."""
        if not grads or is_writing_saved_model():
            return
        if self._flag is None:
            self._flag = new_variable(np.array(0, np.int64), grads[0][0])
        flag = self._flag
        ids = [(grad.indices, variable.shape[0]) for variable, grad in grads]
        is_bad = tf.reduce_any([tf.reduce_any((x < 0) | (x >= height)) for x, height in ids])

        def update() -> None:
            earlier = fail_at_next_call_if(read(flag), problem) if problem else read(flag)
            write(flag, None, tf.maximum(earlier, tf.cast(is_bad, tf.int64)))

        on_each_copy(flag, update)

    def was_flagged(self) -> bool:
        """Whether compiled steps have skipped an id since this was last asked."""
        if self._flag is None or not tf.executing_eagerly() or not read_now(self._flag):
            return False
        assign_now(self._flag, 0)
        return True

    def raise_if_flagged(self) -> None:
        """Raise once for the ids that compiled steps have skipped. Steps can then go on."""
        if self.was_flagged():
            raise tf.errors.InvalidArgumentError(None, None, SKIPPED)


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

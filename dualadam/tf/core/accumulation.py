"""Gradient accumulation whose cost follows the rows touched, with state of a fixed shape."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from dualadam.tf._private.internals import in_xla
from dualadam.tf.core.gradients import Summed
from dualadam.tf.core.variables import Variable, read, write

_XLA_CHUNK = 1024


class Accumulator(NamedTuple):
    """The sum of a variable's gradients since its last update, and the rows that they touched.

    The rows form a sparse set: `row` is in it if `place[row] < count` and
    `touched[place[row]] == row`. Zeroing `count` empties it, and nothing else is ever cleared.
    """

    total: Variable
    touched: Variable
    place: Variable
    count: Variable

    @property
    def height(self) -> int:
        return int(self.touched.shape[0])

    def add(self, grad: Summed) -> None:
        count = read(self.count)
        rows = tf.range(self.height, dtype=tf.int64) if grad.rows is None else grad.rows
        place = read(self.place, rows)
        known = (place < count) & (read(self.touched, place) == rows)
        as_column = tf.reshape(known, [-1, *[1] * (len(self.total.shape) - 1)])
        so_far = read(self.total, grad.rows)
        so_far = tf.where(as_column if self.total.shape.rank else known[0], so_far, 0)
        write(self.total, grad.rows, so_far + grad.values)

        new = tf.cast(~known & (rows < self.height), tf.int64)
        place = tf.where(known, place, count + tf.cumsum(new) - 1)
        write(self.place, rows, place)
        write(self.touched, tf.where(rows < self.height, place, self.height), rows)
        write(self.count, None, count + tf.reduce_sum(new))

    def clear_if(self, due: tf.Tensor) -> None:
        write(self.count, None, tf.where(due, tf.zeros((), tf.int64), read(self.count)))


class Mean(NamedTuple):
    """An accumulator's mean, in one part or several. It has no rows unless an update is `due`."""

    accumulator: Accumulator
    steps: int
    due: tf.Tensor
    dense: bool  # whether every row is known to be touched, or none

    def squared_norm(self) -> tf.Tensor:
        zero = tf.zeros((), self.accumulator.total.dtype)
        return self._fold(lambda total, part: total + part.squared_norm(), zero)

    def visit(self, function: Callable[[Summed], None]) -> None:
        def call(unused: tf.Tensor, part: Summed) -> tf.Tensor:
            function(part)
            return unused

        self._fold(call, tf.zeros(()))

    def _fold(
        self, function: Callable[[tf.Tensor, Summed], tf.Tensor], result: tf.Tensor
    ) -> tf.Tensor:
        total, touched, _, count = self.accumulator
        count = read(count) * tf.cast(self.due, tf.int64)
        if self.dense:
            return function(result, Summed(None, read(total) / self.steps, due=count > 0))
        if not in_xla():
            rows = read(touched, tf.range(count))
            return function(result, Summed(rows, read(total, rows) / self.steps))

        # XLA needs static shapes, so it takes the rows in chunks, in a loop.
        height = self.accumulator.height
        size = min(_XLA_CHUNK, height)

        def chunk(start: tf.Tensor, result: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            places = start + tf.range(size, dtype=tf.int64)
            rows = tf.where(places < count, read(touched, places), height)
            real = tf.reshape(places < count, [-1, *[1] * (len(total.shape) - 1)])
            values = tf.where(real, read(total, rows) / self.steps, 0)
            return start + size, function(result, Summed(rows, values))

        start = tf.zeros((), tf.int64)
        return tf.while_loop(lambda start, _: start < count, chunk, (start, result))[1]

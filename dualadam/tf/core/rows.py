"""The rows of a table that may be behind, and the ops that bring them up to date.

A lookup computes its rows' current values without storing them, and the step stores them along with
the update. So a step writes each table once, and inference writes nothing.

`last` holds the step at which each row was last up to date. While all of a table is up to date and
no lazy step is moving it, `last` holds `CURRENT` throughout. So steps that leave the table out, or
that update it whole, need not write to `last`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from dualadam.tf._private import internals
from dualadam.tf.core import fusing
from dualadam.tf.core.variables import Variable, allow_plain_reads, read, write, writes_last

CURRENT = 2**62
_ROWS_AT_ONCE = 16_384  # so that a flush needs no table-sized temporaries


class Rows(NamedTuple):
    """A table with all that catching it up takes: one replica's variables, or distributed ones."""

    buffers: Sequence[Variable]
    last: Variable
    history: Variable
    # It takes the last two arguments of `idle_steps.catch_up_function`.
    catch_up_function: Callable[[bool, bool], Callable[..., list[tf.Tensor]]]
    now: Callable[[], tf.Tensor]

    def current(
        self,
        last: tf.Tensor,
        stored: Sequence[tf.Tensor],
        weight_only: bool = False,
        is_fused: bool = False,
    ) -> list[tf.Tensor]:
        """The `stored` weights and slots of some rows, as they are after the latest step."""
        catch_up = self.catch_up_function(weight_only, is_fused)
        return list(catch_up(self.now() - last, read(self.history), *stored))

    def look_up(self, ids: tf.Tensor, stored: tf.Tensor) -> tf.Tensor:
        """The current weights of the rows `ids`, whose `stored` ones have been gathered."""
        if internals.in_xla():  # A branch would copy the slots, so here it holds only arithmetic.
            is_behind = ~self.is_current()
            needed = tf.where(is_behind, ids, tf.zeros_like(ids))
            last, *slots = (read(x, needed) for x in (self.last, *self.buffers[1:]))
            caught_up = functools.partial(self._weights, last, [stored, *slots])
            return tf.cond(is_behind, caught_up, lambda: stored)
        return tf.cond(self.is_current(), lambda: stored, lambda: self._caught_up(ids, stored))

    def _caught_up(self, ids: tf.Tensor, stored: tf.Tensor) -> tf.Tensor:
        is_fused = fusing.can_fuse(self.buffers)
        count = tf.size(ids)
        ids = tf.reshape(ids, [-1])
        weights = tf.reshape(stored, [-1, *self.buffers[0].shape[1:]])
        if is_fused:
            ids, weights = fusing.padded(count, ids, weights)
        last, *slots = (read(x, ids) for x in (self.last, *self.buffers[1:]))
        current = self._weights(last, [weights, *slots], is_fused)
        return tf.reshape(current[:count], tf.shape(stored))

    def _weights(
        self, last: tf.Tensor, stored: Sequence[tf.Tensor], is_fused: bool = False
    ) -> tf.Tensor:
        return self.current(last, stored, weight_only=True, is_fused=is_fused)[0]

    def is_current(self) -> tf.Tensor:
        return read(self.last, tf.constant(0, tf.int64)) >= CURRENT

    def catch_up_if(self, condition: tf.Tensor) -> None:
        """Bring every row up to date."""
        is_fused = self.last.shape[0] > 4 * _ROWS_AT_ONCE

        def catch_up(rows: tf.Tensor) -> None:
            stored = [read(x, rows) for x in self.buffers]
            current = self.current(read(self.last, rows), stored, is_fused=is_fused)
            with writes_last():
                for buffer, new in zip(self.buffers, current, strict=True):
                    write(buffer, rows, new)
                write(self.last, rows, self.now())

        if not tf.executing_eagerly() or condition:
            self._over_all_rows(condition, catch_up)

    def flush(self, condition: tf.Tensor | bool = True) -> None:
        """Bring every row up to date, unless the table is current already."""
        is_behind = ~self.is_current() & condition
        if tf.executing_eagerly() and not is_behind:
            return
        self.catch_up_if(is_behind)
        self._stamp_all(is_behind, tf.constant(CURRENT, tf.int64))
        allow_plain_reads(self.buffers[0])

    def start_ageing(self, now: tf.Tensor, condition: tf.Tensor | bool) -> None:
        """Before a lazy step: let the rows of a current table start to age."""
        self._stamp_all((read(self.last, tf.constant(0, tf.int64)) > now) & condition, now)

    def _stamp_all(self, condition: tf.Tensor, step: tf.Tensor) -> None:
        if internals.in_xla():
            self._over_all_rows(condition, lambda rows: write(self.last, rows, step))
        else:
            write(self.last, tf.range(tf.cast(condition, tf.int64) * self.last.shape[0]), step)

    def _over_all_rows(self, condition: tf.Tensor, visit: Callable[[tf.Tensor], None]) -> None:
        """A loop that may not run at all. In a branch, XLA would copy what is written."""
        height = self.last.shape[0]
        size = min(_ROWS_AT_ONCE, height)
        stop = tf.cast(condition, tf.int64) * height

        def chunk(start: tf.Tensor) -> tuple[tf.Tensor]:
            # The last chunk overlaps the one before, since XLA compiles anew for each size.
            visit(tf.minimum(start, height - size) + tf.range(size, dtype=tf.int64))
            return (start + size,)

        tf.while_loop(lambda start: start < stop, chunk, (tf.zeros((), tf.int64),))

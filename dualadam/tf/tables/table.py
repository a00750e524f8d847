"""Answering the reads of one variable, so that its rows can fall behind without anyone seeing it.

A lookup computes its rows' current values without storing them, and the step stores them along with
the update. So a step writes each table once, and inference writes nothing.

`last` holds the step at which each row was last up to date. While all of a table is up to date and
no lazy step is moving it, `last` holds `CURRENT` throughout. So steps that leave the table out, or
that update it whole, need not write to `last`.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from dualadam import interrupts, spec
from dualadam.spec.catch_up import IdleSteps
from dualadam.tf._private import graphs, internals, listening
from dualadam.tf._private.internals import unwrap
from dualadam.tf._private.listening import as_plain
from dualadam.tf.core import fusing
from dualadam.tf.core.idle_steps import catch_up_function
from dualadam.tf.core.tables import Table
from dualadam.tf.core.variables import (
    Variable,
    allow_plain_reads,
    dtype_name,
    look_up,
    read,
    write,
    writes_last,
)

CURRENT = 2**62
_ROWS_AT_ONCE = 16_384  # so that a flush needs no table-sized temporaries


class Copy(NamedTuple):
    """A table with all that catching it up takes: one replica's variables, or distributed ones."""

    buffers: Sequence[Variable]
    last: Variable
    history: Variable
    catch_up_function: Callable[
        [bool, bool], Callable[..., list[tf.Tensor]]
    ]  # see `core.idle_steps`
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

    def flush(self) -> None:
        """Bring every row up to date, unless the table is current already."""
        is_behind = ~self.is_current()
        if tf.executing_eagerly() and not is_behind:
            return
        self.catch_up_if(is_behind)
        self._stamp_all(is_behind, tf.constant(CURRENT, tf.int64))
        allow_plain_reads(self.buffers[0])

    def start_ageing(self, now: tf.Tensor) -> None:
        """Before a lazy step: let the rows of a current table start to age."""
        self._stamp_all(read(self.last, tf.constant(0, tf.int64)) > now, now)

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
            if internals.in_xla():  # which drops rows beyond the table
                visit(start + tf.range(size, dtype=tf.int64))
            else:
                visit(tf.range(start, tf.minimum(start + size, height)))
            return (start + size,)

        tf.while_loop(lambda start: start < stop, chunk, (tf.zeros((), tf.int64),))


@tf.custom_gradient
def _in_place_of(stored: tf.Tensor, current: tf.Tensor) -> tuple[tf.Tensor, Callable[..., object]]:
    """The value of `current`, whose gradient goes to `stored`."""
    return tf.identity(current), lambda grad: (grad, None)


class CatchingUp(Protocol):
    """What a table needs of the `CatchUp` that all the tables of its optimizer have in common."""

    rules: tuple[spec.Rule, spec.Rule]
    idle_steps: list[IdleSteps]
    histories: list[tf.Variable]
    is_training: bool

    def now(self) -> tf.Tensor: ...

    def resume(self) -> None: ...

    def retire_graphs(self) -> None: ...

    def detach(self) -> None: ...


class TrackedTable:
    """The listener of one variable, which it looks up, flushes and releases.

    Most of a model's variables are never looked up, and their reads stay plain. One counts as a
    table from its first lookup on. While a graph that reads it plainly can still run, the table
    gets dense steps, so that the graph never finds it behind.
    """

    def __init__(self, table: Table, last: Variable, catch_up: CatchingUp) -> None:
        self.table = table
        self.last = last
        self.catch_up = catch_up
        self.is_table = table.is_named_a_table
        self._plain_graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        self._was_held = False

    @property
    def copies(self) -> tuple[tf.Variable, ...]:
        return internals.copies_of(unwrap(self.table.variable))

    @property
    def is_listening(self) -> bool:
        return listening.listener_of(self.copies[0]) is self

    def copy(self, plain: tf.Variable | None = None) -> Copy:
        """The variables on the replica of `plain`, or else the distributed ones."""
        catch_up = self.catch_up
        variable = self.table.variable
        decays = self.table.decays
        variables = [*self.table.buffers, self.last, catch_up.histories[decays]]
        if plain is not None:
            index = list(map(id, self.copies)).index(id(plain))
            variables = [internals.copies_of(unwrap(x))[index] for x in variables]
        *buffers, last, history = variables
        plan = catch_up.rules[decays].plan(dtype_name(variable), len(variable.shape))
        function = functools.partial(
            catch_up_function, catch_up.idle_steps[decays], plan, tuple(variable.shape[1:])
        )
        return Copy(buffers, last, history, function, catch_up.now)

    @property
    def has_earlier_reader(self) -> bool:
        """Whether a graph from before it listened may be alive. Ask before tracing another."""
        self._was_held = self._was_held and any(map(listening.is_held, self.copies))
        return self._was_held

    @property
    def has_plain_reader(self) -> bool:
        return self.has_earlier_reader or any(map(graphs.can_run, self._plain_graphs))

    def listen(self) -> None:
        if self.is_listening:
            return
        if earlier := tracking(self.table.variable):
            earlier.catch_up.detach()
        self._was_held = True
        self.table.fused.clear()  # or our own graphs would count as earlier readers
        self._set_listeners(self)
        internals.set_looked_up(self.table.variable, True)

    def release(self) -> None:
        if self.is_listening:
            self.flush()
            self._set_listeners(None)

    def _set_listeners(self, listener: "TrackedTable | None") -> None:
        for number, plain in enumerate(self.copies):
            listening.set_listener(plain, listener)
            for slot in self.table.state:
                own = internals.copies_of(unwrap(slot))[number]
                listening.set_listener(own, _SlotListener(listener, plain) if listener else None)

    def count_as_table(self) -> None:
        if not self.is_table:
            self.mark_current()  # a checkpoint may have left an old step there
            self.is_table = True

    def mark_current(self) -> None:
        with tf.init_scope():
            for last in internals.copies_of(self.last):
                write(last, None, tf.fill(last.shape, tf.constant(CURRENT, tf.int64)))

    def note_plain_graph(self) -> None:
        if not tf.executing_eagerly():
            self._plain_graphs.update(graphs.being_traced())

    def flush(self) -> None:
        """Now, even while a function is being traced."""
        with tf.init_scope(), interrupts.Deferred(), as_plain:
            for plain in self.copies:
                self.copy(plain).flush()

    # What the variable calls.

    def look_up(self, copy: tf.Variable, ids: tf.Tensor, name: str | None) -> tf.Tensor:
        self.count_as_table()
        stored = look_up(copy, ids, name)
        if not tf.executing_eagerly() and self._is_traced_plainly():
            return stored
        return self._current(self.copy(copy), ids, stored)

    def whole(self, copy: tf.Variable) -> tf.Tensor:
        if tf.executing_eagerly():
            self.before_direct_use(copy)
        if tf.executing_eagerly() or self._is_traced_plainly():
            return copy.value()
        stored = copy.value()
        own = self.copy(copy)
        frozen = tf.stop_gradient(stored)
        current = tf.cond(
            own.is_current(), lambda: frozen, lambda: self._caught_up(own, None, frozen)
        )
        return _in_place_of(stored, tf.stop_gradient(current))

    def before_direct_use(self, copy: tf.Variable) -> None:
        if not tf.executing_eagerly():
            if not self._is_traced_plainly():
                self.copy(copy).flush()
        elif self.is_table:
            self.flush()

    def _is_traced_plainly(self) -> bool:
        """Outside training, and in an export, a graph gets none of the optimizer."""
        is_exporting = internals.is_exporting()
        if self.is_table and not is_exporting:
            if not self.catch_up.is_training and internals.under_gradient_tape():
                self.catch_up.resume()
            if self.catch_up.is_training:
                return False
            self.catch_up.retire_graphs()
        if not is_exporting:
            self.note_plain_graph()
        if self.is_table:
            self.flush()
        return True

    def _current(self, own: Copy, ids: tf.Tensor, stored: tf.Tensor) -> tf.Tensor:
        if not fusing.can_fuse(self.table):
            return _in_place_of(stored, self._caught_up(own, ids, tf.stop_gradient(stored)))
        with internals.unrecorded():
            flat = tf.reshape(ids, [-1])
            count = tf.size(ids)
            flat = fusing.padded(flat, count)
            weight = fusing.padded(tf.reshape(stored, [-1, *own.buffers[0].shape[1:]]), count)
            rows = [weight, *(read(slot, flat) for slot in own.buffers[1:])]
            (current,) = own.current(read(own.last, flat), rows, weight_only=True, is_fused=True)
            current = tf.reshape(current[:count], tf.shape(stored))
        current.set_shape(stored.shape)
        return _in_place_of(stored, current)

    @staticmethod
    def _caught_up(own: Copy, ids: tf.Tensor | None, weight: tf.Tensor) -> tf.Tensor:
        slots = [read(slot, ids) for slot in own.buffers[1:]]
        current = own.current(read(own.last, ids), [weight, *slots], weight_only=True)[0]
        current.set_shape(weight.shape)  # the shared function may have been traced for any
        return current


def tracking(variable: Variable) -> TrackedTable | None:
    """What listens to this variable, for whichever optimizer."""
    listener = listening.listener_of(internals.copies_of(unwrap(variable))[0])
    return listener if isinstance(listener, TrackedTable) else None


class _SlotListener(NamedTuple):
    """Any use of the optimizer's state finds its table up to date."""

    tracked: TrackedTable
    table: tf.Variable  # the copy on the same replica

    def look_up(self, copy: tf.Variable, ids: tf.Tensor, name: str | None) -> tf.Tensor:
        self.before_direct_use(copy)
        return copy.sparse_read(ids, name)

    def whole(self, copy: tf.Variable) -> tf.Tensor:
        self.before_direct_use(copy)
        return copy.value()

    def before_direct_use(self, copy: tf.Variable) -> None:
        self.tracked.before_direct_use(self.table)

"""The owner of one variable: it hears of each use, so that rows can fall behind unseen.

In eager mode, a direct use of the table flushes it at once. A graph runs later and many times, so
the table notes how each trace uses it, and acts whenever one is called:

- A trace whose only uses are lookups that catch their rows up, and lazy steps, *expects* rows to be
  behind. It runs as it is.
- Any other trace, such as one from before the optimizer, finds the table flushed.

So no graph is ever traced again or thrown away. A lazy step reads the table's *gate*, a variable
that is set before each call. While that is closed, the step leaves no row behind.
"""

import enum
import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from dualadam import interrupts, spec
from dualadam.decisions import LAZY, Decision, Dense, Lazy, as_stock
from dualadam.ledger import Prices
from dualadam.tf._private import datasets, functions, internals, listening
from dualadam.tf._private.internals import copies_of, unwrap
from dualadam.tf._private.listening import as_plain
from dualadam.tf.core import fusing, variables
from dualadam.tf.core.account import Account
from dualadam.tf.core.accumulation import Accumulator
from dualadam.tf.core.decide import (
    EXPORTED,
    IN_DATASET,
    IN_EARLIER_DATASET,
    ON_ANOTHER_THREAD,
    USED_DIRECTLY,
)
from dualadam.tf.core.history import History
from dualadam.tf.core.idle_steps import catch_up_function
from dualadam.tf.core.report import Tally
from dualadam.tf.core.rows import CURRENT, Rows
from dualadam.tf.core.variables import Variable

# An optimizer of ours has no ledger to step in if a plain inference function alternates with its
# steps. So one that is traced within this many steps catches its rows up.
_FIRST_STEPS = 8
# A step that has not ended after this many seconds is waiting for the thread that waits for it.
_LONGEST_WAIT = 2


class State(enum.Enum):
    PLAIN = enum.auto()  # The table hears nothing, and no row is behind.
    WATCHED = enum.auto()  # It listens for a first lookup in training. No row is behind.
    TRACKED = enum.auto()  # It listens to its slots too, and rows may be behind.


class Tracking(NamedTuple):
    """What a table needs in order to fall behind."""

    history: History
    last: tf.Variable  # see `rows`
    gate: tf.Variable
    account: Account | None  # None for a table that is lazy whatever that costs


class Keeper(Protocol):
    """What a table needs of the takeover of a stock optimizer."""

    def equip_for_lookup(self, table: "Table") -> None:
        """Give the table its slots and allow it to catch up, if its steps may be lazy."""

    def failing_safely(self) -> AbstractContextManager[None]:
        """A scope that swallows a failure of ours."""


class Table:
    """A variable and its state."""

    def __init__(self, variable: Variable, position: int, keeper: Keeper | None = None) -> None:
        """A table of one of our own optimizers has no `keeper`."""
        self.variable = variable
        self.position = position
        self.decays = True
        self.slots: tuple[spec.Slot, ...] = ()
        self.slot_variables: list[Variable] = []
        self.accumulator: Accumulator | None = None
        self.tracking: Tracking | None = None
        self.state = State.PLAIN
        self.has_had_rows = False  # whether any of its gradients has been sparse
        self.was_looked_up = False
        self.lazy_calls = 0  # of a step that has found its gate open
        # For each plan, the compiled function that steps all rows: see `executor`.
        self.fused: dict[spec.Plan, Callable[..., None]] = {}
        name = variables.path(variable)
        is_large = variables.is_large(variable)
        self.tally = Tally(name, tuple(variable.shape), is_large, name.endswith("embeddings"))
        self._keeper = keeper
        self._expects_rows_behind: weakref.WeakKeyDictionary[tf.Graph, bool] = (
            weakref.WeakKeyDictionary()
        )
        self._lasting_exposure: Dense | None = None
        self._may_be_behind = False
        self._is_gate_open = False
        self._is_closed_step_stock = False
        self._has_been_tracked = False
        self._lookups: dict[int, Callable[..., tf.Tensor]] = {}  # traced once for each copy

    @property
    def buffers(self) -> list[Variable]:
        return [self.variable, *self.slot_variables]

    @property
    def copies(self) -> tuple[tf.Variable, ...]:
        return copies_of(unwrap(self.variable))

    @property
    def account(self) -> Account | None:
        return self.tracking.account if self.tracking else None

    def set_slots(self, slots: tuple[spec.Slot, ...], slot_variables: list[Variable]) -> None:
        self.slots = slots
        self.slot_variables = slot_variables

    def set_decays(self, decays: bool) -> None:
        if decays != self.decays:
            self.flush()
            self.decays = decays
            self._lookups.clear()

    def set_accumulator(self, accumulator: Accumulator) -> None:
        self.accumulator = accumulator

    def set_closed_step(self, is_stock: bool) -> None:
        """For the report: which step a graph takes while the gate is closed."""
        self._is_closed_step_stock = is_stock

    def allow_catch_up(self, history: History, prices: Prices | None = None) -> None:
        last = variables.new_variable(np.full(self.variable.shape[0], CURRENT), self.variable)
        gate = variables.new_variable(np.array(False), self.variable)
        account = Account(self.variable, prices) if prices else None
        self.tracking = Tracking(history, last, gate, account)

    def note_gradient(self, has_rows: bool) -> None:
        self.has_had_rows |= has_rows
        self.was_looked_up |= has_rows or (internals.was_looked_up(self.variable))
        self.tally.is_a_table |= self.was_looked_up

    def rows(self, copy: tf.Variable | None = None) -> Rows:
        """Those on the replica of `copy`, or else the distributed ones."""
        assert self.tracking
        history = self.tracking.history
        parts = [*self.buffers, self.tracking.last, history.variables[self.decays]]
        if copy is not None:
            index = list(map(id, self.copies)).index(id(copy))
            parts = [copies_of(unwrap(x))[index] for x in parts]
        *buffers, last, own_history = parts
        shape = tuple(self.variable.shape)
        plan = history.rules[self.decays].plan(variables.dtype_name(self.variable), len(shape))
        idle_steps = history.idle_steps[self.decays]
        function = functools.partial(catch_up_function, idle_steps, plan, shape[1:])
        return Rows(buffers, last, own_history, function, history.now)

    # From state to state.

    def watch(self) -> None:
        """Start to listen, in the place of any other optimizer's table."""
        if self.state is not State.PLAIN:
            return
        if isinstance(other := listening.listener_of(self.copies[0]), Table):
            other.release()
        self._listen_to([self.variable])
        internals.set_looked_up(self.variable, True)
        self.state = State.WATCHED

    def track(self) -> None:
        if self.state is State.TRACKED:
            return
        self.watch()
        self._listen_to(self.slot_variables)
        self.state = State.TRACKED
        if not self._has_been_tracked:
            self._has_been_tracked = True
            self.mark_current()  # A checkpoint may have left an old step in `last`.

    def release(self) -> None:
        """Bring every row up to date, and stop listening."""
        if self.state is State.PLAIN:
            return
        self._close_gate()
        for trace in functions.being_traced():
            self._expects_rows_behind[trace] = False  # It may go on to use the table unheard.
        heard = self.buffers if self.state is State.TRACKED else [self.variable]
        for copy in _copies_of_all(heard):
            listening.set_listener(copy, None)
        self.state = State.PLAIN

    def _listen_to(self, buffers: Sequence[Variable]) -> None:
        copies = _copies_of_all(buffers)
        for trace in functions.having_captured(copies):
            self._expects_rows_behind[trace] = False
        for copy in copies:
            listening.set_listener(copy, self)
        self._lasting_exposure = self._lasting_exposure or _exposure_to_datasets(copies)

    # Bringing rows up to date.

    def flush(self) -> None:
        """Now, even while a function is being traced."""
        if not self._may_be_behind:
            return
        assert self.tracking
        lock = self.tracking.history.stepping
        is_locked = self._wait_for_steps()
        try:
            with tf.init_scope(), interrupts.Deferred(), as_plain, internals.unrecorded():
                if self.account and not self.rows(self.copies[0]).is_current():
                    self.account.book_flush()
                for copy in self.copies:
                    self.rows(copy).flush()
                self._may_be_behind = False
                if self._lasting_exposure:
                    self._set_gate(False)
        finally:
            if is_locked:
                lock.release()

    def _wait_for_steps(self) -> bool:
        """A flush must not meet a lazy step. Returns whether this thread has taken the lock."""
        assert self.tracking
        lock = self.tracking.history.stepping
        if lock.acquire(blocking=False):
            return True
        self._lasting_exposure = ON_ANOTHER_THREAD
        return lock.acquire(timeout=_LONGEST_WAIT)

    def mark_current(self) -> None:
        """For state that was loaded whole, which is up to date at whatever step it has."""
        if self.tracking:
            variables.assign_now(self.tracking.last, CURRENT)

    def _close_gate(self) -> None:
        self.flush()
        self._set_gate(False)

    def _set_gate(self, is_open: bool) -> None:
        if self.tracking and is_open != self._is_gate_open:
            self._is_gate_open = is_open
            variables.assign_now(self.tracking.gate, is_open)

    # Steps and other calls.

    def exposure(self) -> Dense | None:
        """How rows could be read unseen, if the step that is being made left them behind."""
        trace = functions.current()
        if trace and self._is_traced_for_export(is_training=True):
            return EXPORTED
        if lasting := self._lasting_exposure or _exposure_to_datasets(self.copies):
            return lasting
        if self.state is State.PLAIN and trace in functions.having_captured(self.copies):
            return USED_DIRECTLY
        if trace and not self._expects_rows_behind.get(trace, True):
            return USED_DIRECTLY
        return None

    def _is_traced_for_export(self, is_training: bool) -> bool:
        """An export gets nothing of ours. Only our own optimizers are trusted to want otherwise."""
        if internals.is_writing_saved_model():
            return True
        return bool(functions.exporting) and (bool(self._keeper) or not is_training)

    def trace_step(self, trace: tf.Graph, decision: Decision | None) -> None:
        """`trace` holds a step of the optimizer. With no decision, that leaves this table out."""
        if isinstance(decision, Lazy):
            self._expects_rows_behind.setdefault(trace, True)
        else:
            self._expects_rows_behind[trace] = False

    def trace_call(self, outer: tf.Graph, inner: tf.Graph) -> None:
        """`outer` is being traced, and calls `inner`, which involves this table."""
        expects = self._expects_rows_behind
        expects[outer] = expects.get(outer, True) and expects.get(inner, False)

    def before_call(self, trace: tf.Graph) -> None:
        """`trace` is about to run. It uses this table, but holds no step of its optimizer."""
        if self._expects_rows_behind.get(trace):
            self._before_lookup()
        else:
            self.flush()

    def before_step(self, decision: Decision | None, trace: tf.Graph | None) -> Decision | None:
        """Set the gate for a step that is about to run. Returns the kind that the table takes."""
        if not self.tracking:
            return decision
        if isinstance(decision, Lazy):
            decision = self._why_gate_is_closed(trace) or LAZY
            if isinstance(decision, Dense) and self._is_closed_step_stock:
                decision = as_stock(decision)
        if not isinstance(decision, Lazy):
            self._close_gate()
            return decision
        self.track()
        self._set_gate(True)
        self._may_be_behind = True
        self.lazy_calls += 1
        return LAZY

    def _why_gate_is_closed(self, trace: tf.Graph | None) -> Dense | None:
        if trace and not self._expects_rows_behind.get(trace):
            return USED_DIRECTLY
        if self._lasting_exposure:
            return self._lasting_exposure
        if self.account:
            self.account.before_step()
            return self.account.away
        return None

    def _before_lookup(self) -> None:
        """A long run of lookups, as in an evaluation, is cheaper on a table that is current."""
        if self._may_be_behind and self.account and self.account.book_lookup():
            self.flush()

    # What the variables call.

    def before_direct_use(self) -> None:
        if trace := functions.current():
            self._expects_rows_behind[trace] = False
        else:
            self.flush()

    def before_checkpoint(self) -> None:
        self.flush()
        self.before_direct_use()
        self.expect_restore()

    def expect_restore(self) -> None:
        """A checkpoint of release 0.1 holds rows that are behind, along with `last`."""
        self._may_be_behind = self.state is State.TRACKED

    def before_use_in_dataset(self) -> None:
        self._lasting_exposure = IN_DATASET
        self._close_gate()

    def look_up(self, copy: tf.Variable, ids: tf.Tensor, name: str | None) -> tf.Tensor:
        trace = functions.current()
        is_slot = all(copy is not x for x in self.copies)
        self.was_looked_up |= not is_slot
        if is_slot or (trace and not self._catches_up_in(trace)):
            self.before_direct_use()
            return copy.sparse_read(ids, name)
        if trace:
            self._expects_rows_behind.setdefault(trace, True)
        else:
            self._before_lookup()
        stored = variables.look_up(copy, ids, name)
        if not (trace or self._may_be_behind):
            return stored
        with self._keeper.failing_safely() if self._keeper else nullcontext():
            return self._caught_up(copy, ids, stored)
        self.before_direct_use()  # After a failure, the rows are read as they are without us.
        return copy.sparse_read(ids)

    def _caught_up(self, copy: tf.Variable, ids: tf.Tensor, stored: tf.Tensor) -> tf.Tensor:
        with internals.unrecorded():
            current = self._lookup_in(copy)(ids, tf.stop_gradient(stored))
        current.set_shape(stored.shape)  # The function may have been traced for any shape.
        return _in_place_of(stored, current)

    def _catches_up_in(self, trace: tf.Graph) -> bool:
        """Inference is plain as a rule. That costs one flush, and nothing for each call."""
        is_training = internals.under_gradient_tape()
        if self._is_traced_for_export(is_training) or self._lasting_exposure:
            return False
        if not is_training:
            is_early = self.lazy_calls < (1 if self._keeper else _FIRST_STEPS)
            return self.state is State.TRACKED and self._expects_rows_behind.get(trace, is_early)
        if self._keeper and not self.tracking:
            self._keeper.equip_for_lookup(self)
        if self.tracking:
            self.track()
        return self.state is State.TRACKED

    def _lookup_in(self, copy: tf.Variable) -> Callable[..., tf.Tensor]:
        if internals.in_xla():  # A trace that was made outside XLA would not suit it.
            return self.rows(copy).look_up
        if id(copy) not in self._lookups:
            self._lookups[id(copy)] = fusing.shared(self.rows(copy).look_up, is_fused=False)
        return self._lookups[id(copy)]


def _exposure_to_datasets(copies: Sequence[tf.Variable]) -> Dense | None:
    if any(map(datasets.reads, copies)):
        return IN_DATASET
    return IN_EARLIER_DATASET if datasets.has_earlier_reader() else None


def _copies_of_all(buffers: Sequence[Variable]) -> list[tf.Variable]:
    return [copy for buffer in buffers for copy in copies_of(unwrap(buffer))]


@tf.custom_gradient
def _in_place_of(stored: tf.Tensor, current: tf.Tensor) -> tuple[tf.Tensor, Callable[..., object]]:
    """The value of `current`, whose gradient goes to `stored`."""
    return tf.identity(current), lambda grad: (grad, None)


def release_all() -> None:
    for listener in listening.all_listeners():
        if isinstance(listener, Table):
            listener.release()

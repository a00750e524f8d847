"""The owner of one variable: it hears of each use, so that rows can fall behind unseen.

In eager mode, a direct use of the table flushes it at once. A graph runs later and many times, so
the table notes how each trace uses it (see `traces`), and acts whenever one is called. A trace that
expects rows to be behind runs as it is. Any other, such as one from before the optimizer, finds the
table flushed. So no graph has to be thrown away.

A lazy step reads the table's *gate*, a variable that is set before each call. While that is closed,
the step leaves no row behind.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from dualadam import interrupts, spec
from dualadam.decisions import LAZY, Decision, Dense, Lazy, Stock, as_stock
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
from dualadam.tf.core.traces import Traces
from dualadam.tf.core.turns import Turns
from dualadam.tf.core.variables import Variable

# An optimizer of ours has no ledger to step in if a plain inference function alternates with its
# steps. So one that is traced within this many steps catches its rows up.
_FIRST_STEPS = 8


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
        self.is_named_a_table = name.endswith("embeddings")
        is_large = variables.is_large(variable)
        self.tally = Tally(name, variables.known_shape(variable), is_large, self.is_named_a_table)
        self._keeper = keeper
        self.traces = Traces()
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
            self.traces.outdate()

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
        is_known = has_rows or self.tally.name.endswith("/embeddings")  # as an `Embedding` names it
        self.was_looked_up |= is_known or internals.was_looked_up(self.variable)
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
        internals.set_reads_by_row(self.variable, True)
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
            self.traces.note_direct_use(trace)  # It may go on to use the table unheard.
        heard = self.buffers if self.state is State.TRACKED else [self.variable]
        for copy in _copies_of_all(heard):
            listening.set_listener(copy, None)
        self.state = State.PLAIN

    def _listen_to(self, buffers: Sequence[Variable]) -> None:
        copies = _copies_of_all(buffers)
        for trace in functions.having_captured(copies):
            self.traces.note_direct_use(trace)
        for copy in copies:
            listening.set_listener(copy, self)
        self._lasting_exposure = self._lasting_exposure or _exposure_to_datasets(copies)

    # Bringing rows up to date.

    def flush(self) -> None:
        """Now, even while a function is being traced."""
        if not self._may_be_behind:
            return
        assert self.tracking
        history = self.tracking.history
        with history.turns.lock, tf.init_scope(), as_plain, internals.unrecorded():
            if history.turns.running_steps:
                self._lasting_exposure = ON_ANOTHER_THREAD
                if self.rows(self.copies[0]).is_current():
                    return  # The step has yet to begin, and may first have to be compiled.
            history.turns.wait_for_calls(lambda: int(history.now()))
            with interrupts.Deferred():
                if self.account and not self.rows(self.copies[0]).is_current():
                    self.account.book_flush()
                for copy in self.copies:
                    self.rows(copy).flush()
                self._may_be_behind = False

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
        return USED_DIRECTLY if trace and self.traces.has_direct_use(trace) else None

    def _is_traced_for_export(self, is_training: bool) -> bool:
        """`get_concrete_function` gives a plain graph, unless an optimizer of ours trains in it."""
        if internals.is_writing_saved_model():
            return True
        return bool(functions.exporting) and (bool(self._keeper) or not is_training)

    def before_call(self, trace: tf.Graph) -> Turns | None:
        """`trace` will run, with no step on this table. Returns the turns that it must take."""
        if self.traces.expects_rows_behind(trace):
            self._before_lookup()
        else:
            self.flush()
        return self.tracking.history.turns if self.tracking and self._may_be_behind else None

    def before_step(self, decision: Decision | None, trace: tf.Graph | None) -> Decision | None:
        """Set the gate for a step that is about to run. Returns the kind that the table takes.

        With no `decision`, the step leaves this table out.
        """
        if isinstance(decision, Lazy):
            decision = self._try_to_open_gate(trace)
        if not isinstance(decision, Lazy):
            self._close_gate()
        return decision

    def _try_to_open_gate(self, trace: tf.Graph | None) -> Decision:
        assert self.tracking
        if self.tracking.history.turns.running_steps:
            self._lasting_exposure = ON_ANOTHER_THREAD
        if trace and not self.traces.expects_rows_behind(trace):
            return self.closed_step(USED_DIRECTLY)
        if self.account and not self._lasting_exposure:
            self.account.before_step()
            if self.account.away:
                return self.closed_step(self.account.away)
        if not self._lasting_exposure:
            self.track()  # This may find that a dataset has come to read the table meanwhile.
        if self._lasting_exposure:
            return self.closed_step(self._lasting_exposure)
        self._set_gate(True)
        self.note_lazy_step()
        self.lazy_calls += 1
        return LAZY

    def closed_step(self, cause: Dense) -> Dense | Stock:
        """What a lazy step turns into while the gate is closed."""
        return as_stock(cause) if self._is_closed_step_stock else cause

    def note_lazy_step(self) -> None:
        self._may_be_behind = True

    def _before_lookup(self) -> None:
        """A long run of lookups, as in an evaluation, is cheaper on a table that is current."""
        if self._may_be_behind and self.account and self.account.book_lookup():
            self.flush()

    # What the variables call.

    def before_direct_use(self) -> None:
        if trace := functions.current():
            self.traces.note_direct_use(trace)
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
        if all(copy is not x for x in self.copies):  # It is a slot.
            return self._look_up_directly(copy, ids, name)
        self.was_looked_up = True
        if trace := functions.current():
            return self._trace_lookup(trace, copy, ids, name)
        self._before_lookup()
        if not (self.tracking and self._may_be_behind):
            return variables.look_up(copy, ids, name)
        with self.tracking.history.turns.lock:  # Another thread must not flush in between.
            return self._look_up_and_catch_up(copy, ids, name)

    def _trace_lookup(
        self, trace: tf.Graph, copy: tf.Variable, ids: tf.Tensor, name: str | None
    ) -> tf.Tensor:
        is_training = internals.under_gradient_tape()
        if (
            self._is_traced_for_export(is_training)
            or self._lasting_exposure
            or functions.vectorizing
        ):
            return self._look_up_directly(copy, ids, name)
        if is_training and self._keeper and not self.tracking:
            self._keeper.equip_for_lookup(self)
        if is_training and self.tracking:
            self.track()
        # Inference is plain as a rule. That costs one flush, and nothing for each call.
        is_early = self.lazy_calls < (1 if self._keeper else _FIRST_STEPS)
        may_be_in_a_step = is_training or is_early or self.traces.expects_rows_behind(trace)
        if self.state is not State.TRACKED or not may_be_in_a_step:
            return self._look_up_directly(copy, ids, name)
        self.traces.note_catching_up(trace)
        return self._look_up_and_catch_up(copy, ids, name)

    def _look_up_directly(self, copy: tf.Variable, ids: tf.Tensor, name: str | None) -> tf.Tensor:
        self.before_direct_use()
        return copy.sparse_read(ids, name)

    def _look_up_and_catch_up(
        self, copy: tf.Variable, ids: tf.Tensor, name: str | None
    ) -> tf.Tensor:
        stored = variables.look_up(copy, ids, name)
        current = None
        safely = self._keeper.failing_safely() if self._keeper else nullcontext()
        with safely, internals.unrecorded():
            current = self._lookup_in(copy)(ids, tf.stop_gradient(stored))
        if current is None:  # The keeper has swallowed a failure.
            return self._look_up_directly(copy, ids, name=None)
        current.set_shape(stored.shape)  # The function may have been traced for any shape.
        return _in_place_of(stored, current)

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

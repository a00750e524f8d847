"""An optimizer's tables, and the way from their gradients to a step."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from dualadam.decisions import Decision, Lazy, Stock
from dualadam.tf._private import internals, listening
from dualadam.tf._private.internals import Raw
from dualadam.tf.core import calls, catch_up, gradients, penalties
from dualadam.tf.core.bad_ids import IdCheck
from dualadam.tf.core.calls import Decisions
from dualadam.tf.core.decide import Facts, decide
from dualadam.tf.core.fusing import can_fuse
from dualadam.tf.core.history import History
from dualadam.tf.core.penalties import Penalty
from dualadam.tf.core.report import report_of
from dualadam.tf.core.step import StepOptions, Update, take_step
from dualadam.tf.core.table import Table
from dualadam.tf.core.variables import move_to_huge_pages

ENGINE = "_dualadam"  # the attribute of an optimizer that holds its `Engine`


class Engine:
    """The engine behind one of our own optimizers. `Takeover` extends it for a stock one."""

    def __init__(self) -> None:
        self.tables: list[Table] = []
        self.history: History | None = None  # under catch-up
        self.id_check = IdCheck()
        self._recorded: Decisions | None = None  # those that the tallies hold
        self._on_huge_pages: set[Table] = set()

    def __deepcopy__(self, memo: object) -> None:
        return None  # a copy of an optimizer makes its own

    def add(self, table: Table) -> None:
        self.tables.append(table)
        if self.history and catch_up.has_elements(table.variable):
            table.allow_catch_up(self.history)
            table.watch()
            if table.is_named_a_table:
                table.track()
                table.expect_restore()

    def listen(self) -> None:
        """Take the tables up again, after `detach` or after another optimizer has had them."""
        for table in self.tables:
            internals.set_reads_by_row(table.variable, True)
            if table.tracking:
                table.watch()

    def flush(self) -> None:
        for table in self.tables:
            table.flush()

    def mark_current(self) -> None:
        """For state that was loaded whole."""
        for table in self.tables:
            table.mark_current()
        if self.history:
            self.history.forget()

    def detach(self) -> None:
        for table in self.tables:
            table.release()
            if not listening.listener_of(table.copies[0]):  # Another optimizer may have it now.
                internals.set_reads_by_row(table.variable, False)

    def report(self) -> str:
        self.id_check.raise_if_flagged()
        return report_of(table.tally for table in self.tables)

    # Choosing.

    def update_for(
        self, table: Table, grad: Raw, needs_whole_gradient: bool = False, is_averaged: bool = False
    ) -> Update:
        """Check a gradient, and choose its step."""
        rows, penalty = self._split(table, grad, needs_whole_gradient)
        facts = self._facts(table, rows, penalty)._replace(is_averaged=is_averaged)
        if table.tracking and facts.has_rows:
            facts = facts._replace(exposure=table.exposure())
            table.track()
        return self._update(table, decide(facts), rows, penalty)

    def _split(self, table: Table, grad: Raw, needs_whole: bool) -> tuple[Raw, Penalty | None]:
        rows, penalty = penalties.split(grad, table.variable)
        if penalty and penalty.factors and (needs_whole or not can_fuse(table.buffers)):
            return grad, None
        return rows, penalty

    def _facts(self, table: Table, rows: Raw, penalty: Penalty | None) -> Facts:
        has_rows = isinstance(rows, tf.IndexedSlices)
        table.note_gradient(has_rows)
        return Facts(
            has_rows=has_rows,
            was_looked_up=table.was_looked_up,
            is_penalized=bool(penalty and penalty.factors),
            is_constrained=table.variable.constraint is not None,
            is_averaged=False,
            exposure=None,
            stock=None,
        )

    def _update(
        self, table: Table, decision: Decision, rows: Raw, penalty: Penalty | None
    ) -> Update:
        """For a step of ours, whose reads and writes no listener hears."""
        other = listening.listener_of(table.copies[0])
        if other and other is not table:
            other.before_direct_use()
        if table.has_had_rows and table not in self._on_huge_pages:
            self._on_huge_pages.add(table)
            for buffer in table.buffers:
                move_to_huge_pages(buffer)
        return Update(table, decision, gradients.prepare(rows, table.variable), penalty)

    # Stepping.

    def step_on_all_replicas(
        self,
        updates: Sequence[Update],
        read_options: Callable[[], StepOptions],
        finish: Callable[[], object] = lambda: None,
        *,
        is_reduced: bool = False,
    ) -> None:
        """`step`, from one replica. Its gradients are its own, unless `is_reduced`."""
        if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
            return self.step(updates, read_options, finish)
        ours = [update for update in updates if not isinstance(update.decision, Stock)]

        def merged(strategy: tf.distribute.Strategy, *grads: object) -> None:
            for update, grad in zip(ours, grads, strict=True):
                update.grad = strategy.experimental_local_results(grad)[0]  # all are the same
            self.step(updates, read_options, finish)

        grads = [update.grad for update in ours]
        if grads and not is_reduced:
            grads = gradients.all_reduce(grads)
        internals.across_replicas(merged, *grads)

    def step(
        self,
        updates: Sequence[Update],
        read_options: Callable[[], StepOptions],
        finish: Callable[[], object] = lambda: None,
    ) -> None:
        """`finish` is called once the variables have been written, to count the step."""
        options = read_options()
        id_checks = self.id_check((x.table.variable, x.grad) for x in updates)
        options = options._replace(checks=[*options.checks, *id_checks])
        with self._around_step(updates):
            self._note_lazy_steps(updates, options)
            take_step(updates, options, self.history, self.tables, finish)
            # Clipping and accumulation join the tables, so none can branch to a dense step alone.
            for update in updates:
                if update.falls_behind and not tf.executing_eagerly():
                    catch_up.flush_if_gate_is_closed(update.table)

    def _around_step(self, updates: Sequence[Update]) -> contextlib.AbstractContextManager[object]:
        return calls.around_step(self, {update.table: update.decision for update in updates})

    def _note_lazy_steps(self, updates: Sequence[Update], options: StepOptions) -> None:
        if self.history and any(update.falls_behind for update in updates):
            self.history.note_step(options.rule)

    def has_nothing_to_do_for(self, decisions: Decisions) -> bool:
        """Whether there is no gate to set, and the report has these steps already."""
        return self.history is None and decisions is self._recorded

    def running(
        self, decisions: Decisions, trace: tf.Graph | None
    ) -> contextlib.AbstractContextManager[object]:
        """Get ready for an eager step, or the one in `trace`. Returns the scope that it runs in."""
        if decisions is not self._recorded:
            self._recorded = decisions
            for table, decision in decisions.items():
                if not table.tracking:
                    table.tally.record(decision)
        if not self.history:
            return contextlib.nullcontext()
        lazy = []
        with self.history.turns.lock:
            for table in self.tables:
                if table.tracking and (taken := table.before_step(decisions.get(table), trace)):
                    table.tally.record(taken)
                    if isinstance(taken, Lazy):
                        lazy.append(table)
        return _leaving_behind(lazy, self.history) if lazy else contextlib.nullcontext()


@contextlib.contextmanager
def _leaving_behind(tables: Sequence[Table], history: History) -> Iterator[None]:
    with history.turns.running(is_step=True):
        try:
            yield
        finally:
            with history.turns.lock:
                for table in tables:
                    table.note_lazy_step()  # Another thread may have flushed it meanwhile.

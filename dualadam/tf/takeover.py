"""Under `lazify`: stepping the tables of a stock optimizer, and leaving it all else.

The optimizer keeps its state, its config and its step for every other variable. Just before that
step, the tables take ours, on the stock slots. A table whose step we cannot match is brought up to
date and left to the stock step too.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from dualadam import interrupts, lazified_keras, notices, switch
from dualadam.decisions import Decision, Dense, Lazy, Stock
from dualadam.ledger import Prices
from dualadam.tf import matching, self_test, summary, worth
from dualadam.tf._private import functions, internals, models
from dualadam.tf._private.internals import Pair, Raw, Scalar, Variable, unwrap
from dualadam.tf._private.listening import as_plain
from dualadam.tf._private.stock import StockOptimizer
from dualadam.tf._private.strategies import own_strategy
from dualadam.tf.core import bad_ids
from dualadam.tf.core.calls import Decisions
from dualadam.tf.core.decide import StockFacts, decide
from dualadam.tf.core.engine import Engine
from dualadam.tf.core.gated_step import GatedStep
from dualadam.tf.core.history import History
from dualadam.tf.core.prices import prices_of
from dualadam.tf.core.report import report_of
from dualadam.tf.core.step import StepOptions, Update
from dualadam.tf.core.table import State, Table
from dualadam.tf.core.variables import allow_plain_reads, dtype_name, on_each_copy, only_if
from dualadam.tf.matching import Match
from dualadam.tf.methods import LazyMethods

_MOST_BETWEEN_CHECKS = 256  # in calls. The first checks come sooner.
_MOST_EAGER_TRACES = 16  # of our step, which is traced for each set of options and of tables


class Takeover(Engine, LazyMethods):
    """The engine behind a stock optimizer."""

    def __init__(self, stock: StockOptimizer) -> None:
        super().__init__()
        self.stock = stock
        self.has_joined_late = stock.is_built()  # If so, steps may have been traced without it.
        self._by_variable: dict[int, Table] = {}
        self._candidates: set[Table] = set()  # those that are large enough for a closer look
        self._matcher = matching.Matcher(stock)
        self._failure: str | None = None
        self._gated_step = GatedStep()
        self._calls = 0
        self._objection: str | None = None  # to the steps that have been traced
        self.add_variables(stock.built_for())

    # What `LazyMethods` needs.

    def _catches_up(self) -> bool:
        return True

    def _engine(self) -> "Takeover":
        return self

    def _build_for(self, variables: Sequence[Variable]) -> None:
        with own_strategy(self.stock.optimizer):
            self.stock.build(variables)
        self.add_variables([x for x in variables if self.stock.trains(x)])

    def _is_built(self) -> bool:
        return self.stock.is_built()

    def _prepare_for(self, model: internals.Layer) -> None:
        """An optimizer with no slots makes no variables, so even its first trace will run."""
        variables = models.weights_of(model)
        if self.stock.is_built():
            self.add_variables([x for x in variables if self.stock.trains(x)])
        elif isinstance(match := self._match(), Match) and not match.rule.moments():
            self.add_variables([x for x in variables if x.trainable])
        self.listen()

    # Finding the tables.

    def add_variables(self, variables: Sequence[Variable]) -> None:
        """Start to listen to the large ones among those that are new."""
        new = []
        for variable in filter(internals.is_variable, variables):
            if _key(variable) not in self._by_variable:
                table = Table(variable, len(self.tables), keeper=self)
                self._by_variable[_key(variable)] = table
                self.tables.append(table)
                summary.follow(type(self.stock.optimizer).__name__, table.tally)
                new.append(table)
        self._candidates.update(x for x in new if worth.is_candidate(x.variable))
        self._watch(new)

    def listen(self) -> None:
        self._watch(self.tables)

    def _watch(self, tables: Sequence[Table]) -> None:
        tables = [table for table in tables if table in self._candidates]
        if tables and self.can_match():
            for table in tables:
                if not matching.objection_to(table.variable):
                    table.watch()

    def may_take(self, variable: Variable) -> bool:
        return self._by_variable.get(_key(variable)) in self._candidates

    def can_match(self) -> bool:
        return isinstance(self._match(), Match)

    def _match(self) -> Match | str:
        match = self._failure or self._matcher.match()
        if isinstance(match, Match) and self.history and not self.history.suits(match.rule):
            return "its betas or its epsilon have changed"
        if self._gated_step.trace_count >= _MOST_EAGER_TRACES and tf.executing_eagerly():
            return "its options, or the tables that have a gradient, change too often"
        return match

    def start_again(self) -> None:
        """After the optimizer's state, options or exclusions from decay have been replaced.

        The caller changes no option while a traced step is alive, so the history can be replaced.
        """
        for table in self.tables:
            table.set_decays(self.stock.decays(table.variable))
        self.mark_current()
        if self.history and not self.can_match():
            variables = [table.variable for table in self.tables]
            self.detach()
            self.history = None
            self.tables = []
            self._by_variable = {}
            self._candidates = set()
            self.add_variables(variables)

    def equip_for_lookup(self, table: Table) -> None:
        """A lookup is being traced for training, and catches its rows up if that may be needed."""
        match = self._match()
        if not (isinstance(match, Match) and lazified_keras.is_lazified(self.stock.optimizer)):
            return
        has_state = self.stock.trains(table.variable) or not match.rule.moments()
        facts = self._stock_facts(table, match, entries=0)
        if has_state and not (facts.is_small or facts.is_sparse or facts.is_too_dear):
            with self.failing_safely():
                self._equip(table, match, falls_behind=True)

    def _equip(self, table: Table, match: Match, falls_behind: bool) -> None:
        """Get the table ready for our step. Nothing is written until the self-test has passed."""
        variable = table.variable
        self_test.check(self.stock, match, variable)
        if self.stock.trains(variable):
            table.set_decays(self.stock.decays(variable))
            slots = match.rule.plan(dtype_name(variable), len(variable.shape)).slots
            table.set_slots(slots, self.stock.slots(variable))
        if falls_behind and not table.tracking:
            self.history = self.history or History(match.rule, variable)
            table.allow_catch_up(self.history, self._prices(table, match))

    @contextlib.contextmanager
    def failing_safely(self) -> Iterator[None]:
        """After a failure of ours, no step is lazy again."""
        with interrupts.Deferred():  # What a signal's handler raises is no failure of ours.
            try:
                yield
            except tf.errors.OpError:
                raise  # An op has met bad data or run out of memory, as a stock one would.
            except Exception as error:
                self._failure = notices.report_failure(error)

    # Choosing.

    def _prices(self, table: Table, match: Match) -> Prices | None:
        """None for a table that is lazy whatever that costs."""
        if switch.is_always():
            return None
        sizes = {x: math.prod(x.variable.shape) for x in self._candidates}
        return prices_of(table.variable, match.rule, match.cost, sizes[table] / sum(sizes.values()))

    def _stock_facts(self, table: Table, match: Match | str, entries: int) -> StockFacts:
        if table not in self._candidates:
            return StockFacts(is_small=True)
        if isinstance(match, str):
            return StockFacts(objection=match)
        if objection := matching.objection_to(table.variable):
            return StockFacts(objection=objection)
        prices = self._prices(table, match)
        if not prices:
            return StockFacts()
        is_exempt = self.stock.trains(table.variable) and not self.stock.decays(table.variable)
        if not match.cost.in_graph and (is_exempt or not match.rule.weight_decay):
            return StockFacts(is_sparse=True)
        return worth.facts_from(prices, entries)

    def _choose(self, table: Table, grad: Raw, match: Match | str, rate: "Scalar | None") -> Update:
        rows, penalty = self._split(table, grad, needs_whole=False)
        facts = self._facts(table, rows, penalty)
        ids: tf.Tensor = rows.indices if facts.has_rows else None
        entries = ids.shape.num_elements() if tf.is_tensor(ids) else None
        stock = self._stock_facts(table, match, entries or 0)
        facts = facts._replace(stock=stock)
        # The trace that builds the optimizer has looked rows up unheard, and the next one will not.
        # So the table gets ready for the step that it would take if it were not exposed.
        decision = if_unexposed = decide(facts)
        if not isinstance(if_unexposed, Stock):
            decision = decide(facts._replace(exposure=table.exposure()))
            assert isinstance(match, Match)
            self._equip(table, match, falls_behind=isinstance(if_unexposed, Lazy))
        if isinstance(if_unexposed, Lazy):
            table.track()
        else:
            self._stop_listening(table, if_unexposed, stock)

        if isinstance(decision, Stock):
            return Update(table, decision, grad)
        update = self._update(table, decision, rows, penalty)
        if stock.is_cheaper and update.falls_behind and not tf.distribute.has_strategy():
            update.while_closed = functools.partial(
                self.stock.step_alone, grad, table.variable, rate
            )
        table.set_closed_step(is_stock=bool(update.while_closed))
        return update

    def _stop_listening(self, table: Table, decision: Decision, stock: StockFacts) -> None:
        """For a table whose step is not lazy, so that the next trace of it costs nothing."""
        if table.state is State.PLAIN or table.lazy_calls:  # Another of its steps is lazy.
            return
        if tf.executing_eagerly() and not self._calls:
            return  # The first forward pass came before it listened, so its lookups are unknown.
        table.release()
        # Before any step but a dense stock one, a lookup by rows spares the table a copy.
        if isinstance(decision, Stock) and not (stock.is_sparse and table.has_had_rows):
            internals.set_reads_by_row(table.variable, False)

    # Stepping.

    def take(
        self,
        pairs: Sequence[Pair],
        rate: "Scalar | None" = None,
        *,
        is_reduced: bool,
        is_summed: bool = False,
    ) -> list[Pair]:
        """Step the tables, and return the other pairs of a gradient and its variable.

        `is_reduced` says that the gradients have been summed over the replicas. `is_summed` says
        that the stock step would sum a repeated id's vectors, even if it usually does not.
        """
        if not all(internals.is_variable(variable) for _, variable in pairs):
            return list(pairs)  # The stock step has its own way with those, if only an error.
        self.add_variables([variable for _, variable in pairs])
        tables = [self._by_variable[_key(variable)] for _, variable in pairs]
        match = self._match() if self._candidates else "none of its variables is large"
        if len(set(tables)) < len(tables):
            match = "it is listed twice in one step"
        updates = []
        with self.failing_safely():
            for table, (grad, _) in zip(tables, pairs, strict=True):
                updates.append(self._choose(table, grad, match, rate))
        if self._failure:
            updates = self._after_failure(tables)
        options = functools.partial(self._options, match, rate, is_summed)
        self.step_on_all_replicas(updates, options, is_reduced=is_reduced)
        if self._failure:
            return list(pairs)
        return [
            x
            for x, update in zip(pairs, updates, strict=True)
            if isinstance(update.decision, Stock)
        ]

    def _after_failure(self, tables: Sequence[Table]) -> list[Update]:
        decision = Stock(self._failure or "", is_fallback=False)  # It has had its warning.
        return [Update(table, decision, None) for table in tables]

    def _options(self, match: Match | str, rate: "Scalar | None", is_summed: bool) -> StepOptions:
        assert isinstance(match, Match)  # No table takes our step otherwise.
        stock = self.stock
        return StepOptions(
            match.rule,
            stock.rate() if rate is None else rate,
            stock.taken(),
            live=stock.live_options(match.kind),
            repeats=None if is_summed else match.repeats,
        )

    def step(
        self,
        updates: Sequence[Update],
        read_options: Callable[[], StepOptions],
        finish: Callable[[], object] = lambda: None,
    ) -> None:
        """The stock optimizer counts the step, so there is nothing for `finish` to do."""
        ours = [update for update in updates if not isinstance(update.decision, Stock)]
        is_left = []
        with self._around_step(updates):
            for update in updates:
                if isinstance(update.decision, Stock) and update.table in self._candidates:
                    _before_stock_step(update.table.variable)
            if not ours:
                return
            if internals.in_xla():  # There the stock step skips a bad id too. Elsewhere both raise.
                self.id_check.flag([(update.table.variable, update.grad) for update in ours])
            options = read_options()
            self._note_lazy_steps(ours, options)
            with self.failing_safely():
                is_left = self._gated_step(ours, options, self.history)
        if self._failure:
            left = self._after_failure([update.table for update in updates])
            return self.step(left, read_options)
        with as_plain:
            for update, condition in zip(ours, is_left, strict=True):
                if update.while_closed:
                    only_if(condition, update.while_closed)

    def running(
        self, decisions: Decisions, trace: tf.Graph | None
    ) -> contextlib.AbstractContextManager[object]:
        if not lazified_keras.is_lazified(self.stock.optimizer):
            return contextlib.nullcontext()  # `uninstall()` has closed its gates.
        self._calls += 1
        if trace and (self._calls.bit_count() == 1 or self._calls % _MOST_BETWEEN_CHECKS == 0):
            self._check_traced_steps()
        if trace and (cause := self._failure or self._objection):
            dense = Dense(cause, is_avoidable=not self._failure)
            lazy = (table for table, x in decisions.items() if isinstance(x, Lazy))
            decisions = {**decisions, **{table: table.closed_step(dense) for table in lazy}}
        return super().running(decisions, trace)

    def _check_traced_steps(self) -> None:
        """For the report. A traced step is right without this, and it takes a while."""
        self._warn_of_bad_ids()
        if self.history:
            match = self._match()
            self._objection = match if isinstance(match, str) else None

    def _warn_of_bad_ids(self) -> None:
        if self.id_check.was_flagged():
            notices.warn(bad_ids.SKIPPED)

    def report(self) -> str:
        self._warn_of_bad_ids()
        return report_of(table.tally for table in self.tables)


def _key(variable: Variable) -> int:
    return id(unwrap(variable))


def _before_stock_step(variable: Variable) -> None:
    """A lookup by rows has left it in copy-on-read mode, in which a dense step would copy it."""
    is_exporting = functions.exporting or internals.is_writing_saved_model()
    if getattr(variable, "was_looked_up", False) and not is_exporting:
        on_each_copy(variable, functools.partial(allow_plain_reads, variable))

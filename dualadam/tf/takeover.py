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

from dualadam import lazified_keras, notices, switch
from dualadam.decisions import ALREADY_SPARSE, Decision, Lazy, Stock
from dualadam.ledger import Batch, Prices
from dualadam.tf import matching, self_test, summary
from dualadam.tf._private import internals, models
from dualadam.tf._private.internals import Pair, Raw, Scalar, Variable, unwrap
from dualadam.tf._private.listening import as_plain
from dualadam.tf._private.stock import StockOptimizer
from dualadam.tf._private.strategies import own_strategy
from dualadam.tf.core import bad_ids, calls, catch_up
from dualadam.tf.core.calls import Decisions
from dualadam.tf.core.decide import StockFacts, decide
from dualadam.tf.core.engine import Engine
from dualadam.tf.core.gated_step import GatedStep
from dualadam.tf.core.history import History
from dualadam.tf.core.prices import prices_of
from dualadam.tf.core.report import report_of
from dualadam.tf.core.step import Options, Update
from dualadam.tf.core.table import State, Table
from dualadam.tf.core.variables import allow_plain_reads, dtype_name, on_each_copy, only_if
from dualadam.tf.matching import Match
from dualadam.tf.methods import LazyMethods

_FEWEST_ELEMENTS = 2**16  # No smaller table gains, whatever the optimizer and the mode.
# Our steps take a while to compile, and their prices are rough. So the stock step must be dearer
# by this factor, and by this many microseconds.
_MARGIN = 1.25
_LEAST_GAIN = 100
_MOST_BETWEEN_ID_CHECKS = 256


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
        for variable in variables:
            if _key(variable) not in self._by_variable:
                table = Table(variable, len(self.tables), keeper=self)
                self._by_variable[_key(variable)] = table
                self.tables.append(table)
                summary.follow(type(self.stock.optimizer).__name__, table.tally)
                new.append(table)
        self._candidates.update(x for x in new if _is_large_enough(x.variable))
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
        return match

    def start_again(self) -> None:
        """After the optimizer's state, options or exclusions from decay have been replaced."""
        for table in self.tables:
            table.set_decays(self.stock.decays(table.variable))
        self.mark_current()
        if self.history and not self.can_match():  # Then no graph uses the old history.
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
        """After a failure of ours, every later step is left to the stock optimizer."""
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
        facts = StockFacts(table not in self._candidates, None, False, False, False)
        if facts.is_small:
            return facts
        if isinstance(match, str):
            return facts._replace(objection=match)
        facts = facts._replace(objection=matching.objection_to(table.variable))
        prices = None if facts.objection else self._prices(table, match)
        if not prices:
            return facts
        if not match.cost.in_graph and not match.rule.weight_decay:
            return facts._replace(is_sparse=True)
        # Most ids may be repeats, which only the ledger can find out.
        batch = Batch(entries, 0, is_sparse=False)
        at_best = min(prices.lazy_step + prices.lookup, prices.dense_step)
        return facts._replace(
            is_small=prices.stock_step < _LEAST_GAIN + _MARGIN * at_best,
            is_too_dear=prices.gain(batch) <= 0,
            is_cheaper=prices.stock_step < _MARGIN * prices.dense_step,
        )

    def _choose(self, table: Table, grad: Raw, match: Match | str, rate: "Scalar | None") -> Update:
        rows, penalty = self._split(table, grad, needs_whole=False)
        facts = self._facts(table, rows, penalty)
        entries = rows.indices.shape.num_elements() if facts.has_rows else None
        stock = self._stock_facts(table, match, entries or 0)
        exposure = (
            table.exposure() if facts.has_rows and not (stock.is_small or stock.objection) else None
        )
        facts = facts._replace(exposure=exposure, stock=stock)
        decision = decide(facts)
        # The first trace of a step builds the optimizer, and so is exposed. It never runs.
        self._get_ready(table, decide(facts._replace(exposure=None)), match)
        if isinstance(decision, Stock):
            return Update(table, decision, grad)
        update = self._update(table, decision, rows, penalty)
        if stock.is_cheaper and update.falls_behind and not tf.distribute.has_strategy():
            update.stock_step = functools.partial(self.stock.step_alone, grad, table.variable, rate)
        table.set_closed_step(is_stock=bool(update.stock_step))
        return update

    def _get_ready(self, table: Table, decision: Decision, match: Match | str) -> None:
        """Put the table in the state that suits the next trace of such a step."""
        if not isinstance(decision, Stock):
            assert isinstance(match, Match)
            self._equip(table, match, falls_behind=isinstance(decision, Lazy))
        if isinstance(decision, Lazy):
            table.track()
        elif tf.executing_eagerly() and not self._calls:
            return  # The forward pass came before the table listened, so its lookups are unknown.
        elif table.state is not State.PLAIN and not table.lazy_calls:
            table.release()
            if isinstance(decision, Stock) and decision.cause != ALREADY_SPARSE.cause:
                internals.set_looked_up(table.variable, False)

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
        self.add_variables([variable for _, variable in pairs])
        tables = [self._by_variable[_key(variable)] for _, variable in pairs]
        match = self._match() if self._candidates else ""
        if len(set(tables)) < len(tables):
            match = "it is listed twice in one step"
        updates = []
        with self.failing_safely():
            for table, (grad, _) in zip(tables, pairs, strict=True):
                updates.append(self._choose(table, grad, match, rate))
        if self._failure:
            updates = [Update(table, self._after_failure(), None) for table in tables]
        options = functools.partial(self._options, match, rate, is_summed)
        self.step_on_all_replicas(updates, options, is_reduced=is_reduced)
        if self._failure:
            return list(pairs)
        return [
            x
            for x, update in zip(pairs, updates, strict=True)
            if isinstance(update.decision, Stock)
        ]

    def _after_failure(self) -> Stock:
        return Stock(self._failure or "", is_fallback=False)  # It has had its warning.

    def _options(self, match: Match | str, rate: "Scalar | None", is_summed: bool) -> Options:
        assert isinstance(match, Match)  # No table takes our step otherwise.
        stock = self.stock
        return Options(
            match.rule,
            stock.rate() if rate is None else rate,
            stock.taken(),
            live=stock.live_options(match.kind),
            repeats=None if is_summed else match.repeats,
            checks=stock.checks(match.rule),
        )

    def step(
        self,
        updates: Sequence[Update],
        read_options: Callable[[], Options],
        finish: Callable[[], object] = lambda: None,
    ) -> None:
        ours = [update for update in updates if not isinstance(update.decision, Stock)]
        with calls.around_step(self, {update.table: update.decision for update in updates}):
            for update in updates:
                if isinstance(update.decision, Stock) and update.table in self._candidates:
                    _before_stock_step(update.table.variable)
            if not ours:
                return
            if internals.in_xla():  # There the stock step skips a bad id too. Elsewhere both raise.
                self.id_check.flag([(update.table.variable, update.grad) for update in ours])
            options = read_options()
            with self.failing_safely():
                self._gated_step(ours, options, self.history)
        if self._failure:
            left = [Update(update.table, self._after_failure(), None) for update in updates]
            return self.step(left, read_options)
        with as_plain:
            for update in ours:
                if update.stock_step:
                    only_if(~catch_up.is_gate_open(update.table), update.stock_step)

    def running(
        self, decisions: Decisions, trace: tf.Graph | None
    ) -> contextlib.AbstractContextManager[object]:
        if not lazified_keras.is_lazified(self.stock.optimizer):
            return contextlib.nullcontext()  # `uninstall()` has closed its gates.
        self._calls += 1
        if self._calls.bit_count() == 1 or self._calls % _MOST_BETWEEN_ID_CHECKS == 0:
            self._warn_of_bad_ids()
        return super().running(decisions, trace)

    def _warn_of_bad_ids(self) -> None:
        if self.id_check.was_flagged():
            notices.warn(bad_ids.SKIPPED)

    def report(self) -> str:
        self._warn_of_bad_ids()
        return report_of(table.tally for table in self.tables)


def _key(variable: Variable) -> int:
    own = unwrap(variable)
    return id(variable if own is None else own)


def _is_large_enough(variable: Variable) -> bool:
    if not (
        internals.is_variable(variable)
        and variable.shape is not None
        and catch_up.has_rows(variable)
    ):
        return False
    return math.prod(variable.shape) >= _FEWEST_ELEMENTS or switch.is_always()


def _before_stock_step(variable: Variable) -> None:
    """A lookup by rows has left it in copy-on-read mode, in which a dense step would copy it."""
    if getattr(variable, "was_looked_up", False) and not internals.is_writing_saved_model():
        on_each_copy(variable, functools.partial(allow_plain_reads, variable))

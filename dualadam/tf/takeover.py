"""Under `lazify`: stepping the tables of a stock optimizer, and leaving it all else.

The optimizer keeps its state, its config and its step for every other variable. Just before that
step, the tables take ours, on the stock slots. A table whose step we cannot match is brought up to
date and left to the stock step too.
"""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from dualadam import lazified_keras, patching, spec, summary, text_table
from dualadam.patches import for_keras
from dualadam.spec.rules.keras import KerasAdamax
from dualadam.tf._private import graphs, internals, listening
from dualadam.tf._private.internals import Pair, Variable, unwrap
from dualadam.tf._private.strategies import own_strategy
from dualadam.tf.core import penalties
from dualadam.tf.core.gradients import Repeats
from dualadam.tf.core.step import ENGINE, Engine, Options, Update
from dualadam.tf.core.tables import Table, is_large
from dualadam.tf.core.variables import dtype_name, path
from dualadam.tf.methods import LazyMethods
from dualadam.tf.stock_rules import rule_of
from dualadam.tf.tables import fitting
from dualadam.tf.tables.catch_up import CatchUp, detach_all

_SMALL = "it is small, so a dense step is faster"


class Takeover(Engine[CatchUp], LazyMethods):
    """The engine behind a stock optimizer."""

    def __init__(self, stock: internals.Stock) -> None:
        super().__init__()
        self.stock = stock
        self._known: dict[int, Table] = {}

    def _catches_up(self) -> bool:
        return True

    def _engine(self) -> "Takeover":
        return self

    def _find_tables(self, variables: Sequence[Variable], build: bool = False) -> None:
        if not build:
            self.find_tables(variables)
            return
        with own_strategy(self.stock.optimizer):
            self.stock.build(variables)
            self.find_tables(variables)

    def match(self) -> spec.Rule | str:
        """The rule under which catch-up gives the stock result, or else why there is none."""
        for name in ("use_ema", "gradient_accumulation_steps"):
            if self.stock.option(name):
                return f"`{name}` visits it whole"
        if isinstance(self.stock.strategy(), tf.distribute.ParameterServerStrategy):
            return "parameter servers take steps in no one order"
        try:
            rule = rule_of(self.stock)
        except ValueError as error:
            return str(error).rstrip(".")
        if self.catch_up and not self.catch_up.suits(rule):
            return "its betas or its epsilon have changed"
        return rule

    def find_tables(self, variables: Sequence[Variable]) -> None:
        """Take note of those that the optimizer has state for."""
        new = [x for x in variables if id(unwrap(x)) not in self._known and self.stock.trains(x)]
        rule = self.match() if new else ""
        for variable in new:
            table = Table(variable, len(self.tables), self.stock.decays(variable), (), [])
            self.add(self._known.setdefault(id(unwrap(variable)), table))
            if isinstance(rule, str) or _unsuitable(variable):
                continue
            plan = rule.plan(dtype_name(variable), len(variable.shape))
            table.slots = plan.slots
            table.state = self.stock.slots(variable)
            with tf.init_scope(), own_strategy(self.stock.optimizer):
                self.catch_up = self.catch_up or CatchUp(rule)
                self.catch_up.add(table)

    def start_again(self) -> None:
        """After the optimizer's state, options or exclusions from decay have been replaced."""
        for table in self.tables:
            table.decays = self.stock.decays(table.variable)
        catch_up = self.catch_up
        if not catch_up:
            return
        catch_up.mark_current()
        if isinstance(self.match(), str):  # then no graph uses the old histories
            variables = [x.variable for x in self.tables]
            was_training = catch_up.is_training
            catch_up.detach()
            self.catch_up = None
            self.tables = []
            self._known = {}
            self.find_tables(variables)
            if was_training and self.catch_up:
                self.catch_up.attach()

    def take(self, pairs: Sequence[Pair], repeats: bool, is_reduced: bool = False) -> list[Pair]:
        """Step the tables, and return the other pairs of a gradient and its variable.

        `repeats` says that the stock step squares a repeated id's vectors before it sums them.
        `is_reduced` says that the gradients have been summed over the replicas.
        """
        self.find_tables([variable for _, variable in pairs])
        rule = self.match()
        updates = []
        ours = []
        for grad, variable in pairs:
            table = self._known[id(unwrap(variable))]
            cause = _unsuitable(variable) or (rule if isinstance(rule, str) else None)
            if not cause and self.catch_up and table in self.catch_up.tracked:
                updates.append(self.update_for(table, grad))
                continue
            table.step = "dense"
            table.cause = cause or ""
            table.had_sparse_gradient |= isinstance(grad, tf.IndexedSlices)
            if table.had_sparse_gradient and cause is not _SMALL:
                table.warn_not_lazy(cause or "its first step could not be matched")
        if self.catch_up:
            self.catch_up.choose(updates, self.is_waiting)
            ours = [x for x in updates if x.falls_behind or x.is_penalized]
            options = functools.partial(self._options, rule, ours, repeats)
            self.step_on_all_replicas(ours, options, is_reduced=is_reduced)
        _summary().note(self)
        taken = {update.table for update in ours}
        return [pair for pair in pairs if self._known[id(unwrap(pair[1]))] not in taken]

    def _options(self, rule: spec.Rule | str, updates: list[Update], repeats: bool) -> Options:
        """`rule` is what `match` gave, so it is a rule if any table takes our step."""
        assert self.catch_up
        stock = self.stock
        if not updates:
            rule = self.catch_up.rules[1]
        assert isinstance(rule, spec.Rule)
        repeated: Repeats = None
        if repeats and any(not moment.signed for moment in rule.moments()):
            repeated = "magnitudes" if isinstance(rule, KerasAdamax) else "squares"
        checks = stock.checks(rule) if updates else ()
        return Options(rule, stock.rate(), stock.taken(), repeats=repeated, checks=checks)


def _unsuitable(variable: Variable) -> str | None:
    if not (is_large(variable) and len(variable.shape)):
        return _SMALL
    if dtype_name(variable) not in ("float32", "float64"):
        return f"it is {dtype_name(variable)}, and catch-up cannot round as the stock step does"
    if not all(map(listening.can_have_listener, internals.copies_of(unwrap(variable)))):
        return f"its reads cannot be followed through its class, {type(variable).__name__}"
    return None


def takeover_of(optimizer: object) -> Takeover | None:
    takeover = lazified_keras.takeover_of(optimizer)
    return takeover if isinstance(takeover, Takeover) else None


class Backend:
    """What lazy steps need of one version of Keras, under `lazify` and in our own optimizers."""

    def __init__(
        self, package: str, stocks: Sequence[type[internals.Stock]], hook_keras: Callable[[], None]
    ) -> None:
        """`hook_keras` applies the patches that the other version of Keras does not share."""
        self._package = package
        self._stocks = stocks
        self._hook_keras = hook_keras
        self._hooked_at: int | None = None  # the count of uninstalls then

    def hook(self) -> None:
        """Apply the patches, unless they are in place. If one does not fit, none is applied."""
        if self._hooked_at == lazified_keras.uninstalls:
            return
        for patch in for_keras.needed_by(self._package):
            patch.probe()
        patching.before_undoing(_release)
        self._hook_keras()
        for patch in for_keras.of(self._package, for_keras.VARIABLE_KEY):
            patch.apply(listening.as_plain.around)
        lazified_keras.add_methods_to_wrappers(self._package)
        graphs.hook()
        penalties.hook(self._package)
        fitting.hook(self._package)
        self._hooked_at = lazified_keras.uninstalls

    def take_over(self, optimizer: object) -> Takeover:
        takeover: Takeover | None = vars(optimizer).get(ENGINE)
        if not takeover:
            (stock,) = (stock for stock in self._stocks if isinstance(optimizer, stock.base))
            takeover = Takeover(stock(optimizer))
            vars(optimizer)[ENGINE] = takeover
        return takeover

    def summarise_at_exit(self) -> None:
        _summary().is_wanted = True


def _release() -> None:
    """Make every variable and model plain, so that none needs a patch."""
    released = detach_all()
    looked_up = internals.all_looked_up()
    for variable in looked_up:
        internals.set_looked_up(variable, False)
    fitting.release([*released, *looked_up])
    _summary().is_wanted = False


class _Summary:
    """What became of the tables of this process. It outlives the optimizers."""

    def __init__(self) -> None:
        self.is_wanted = False
        self._lines: dict[str, dict[str, tuple[str, ...]]] = {}  # by optimizer class and variable
        summary.of_this_process().add(self._part)

    def note(self, engine: Takeover) -> None:
        if self.is_wanted:
            lines = self._lines.setdefault(type(engine.stock.optimizer).__name__, {})
            tables = (x for x in engine.tables if x.had_sparse_gradient or x.is_named_a_table)
            lines.update((path(table.variable), table.line) for table in tables)

    def _part(self) -> list[str]:
        parts = []
        for kind, lines in self._lines.items():
            if not lines:
                continue
            lazy = sum(line[2] == "lazy" for line in lines.values())
            parts.append(summary.heading(f"{lazy} of {len(lines)} tables of {kind} were lazy."))
            parts.append(text_table.lay_out([Table.HEADING, *lines.values()], "<<<<"))
        if self._lines and not parts:
            return [summary.heading(summary.NO_TABLE)]
        return parts


_summary = functools.cache(_Summary)

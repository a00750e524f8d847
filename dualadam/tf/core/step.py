"""One step on some of an optimizer's variables, which every front end in either Keras takes."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from dualadam import spec
from dualadam.decisions import Decision, Lazy
from dualadam.tf._private import internals
from dualadam.tf._private.internals import Scalar
from dualadam.tf.core import catch_up, fusing, gradients
from dualadam.tf.core.accumulation import Mean
from dualadam.tf.core.executor import Step, uninterrupted
from dualadam.tf.core.gradients import Limits, Raw, Summed
from dualadam.tf.core.history import History
from dualadam.tf.core.penalties import Penalty
from dualadam.tf.core.table import Table
from dualadam.tf.core.variables import on_each_copy, writes_last


@dataclasses.dataclass(eq=False)
class Update:
    """One variable's part in a step."""

    table: Table
    decision: Decision
    grad: Raw
    penalty: Penalty | None = None  # which was split off `grad`
    condition: tf.Tensor | None = None  # if given and false, a lazy step leaves the table out
    # The stock step for this table alone, if that is to take it while its gate is closed.
    while_closed: Callable[[], None] | None = None

    @property
    def is_penalized(self) -> bool:
        return bool(self.penalty and self.penalty.factors)

    @property
    def falls_behind(self) -> bool:
        """Whether catch-up lets the rows outside `grad` fall behind."""
        return isinstance(self.decision, Lazy) and self.table.tracking is not None


class StepOptions(NamedTuple):
    """What a front end has to say of a step."""

    rule: spec.Rule
    rate: Scalar
    taken: Scalar  # the number of steps so far
    live: Mapping[str, tf.Tensor] | None = None  # see `Step`
    clipping: Limits = None, None, None
    accumulation: tuple[int, tf.Variable] | None = None  # the calls in a step, and the calls so far
    repeats: gradients.Repeats = None
    checks: Iterable[tf.Operation] = ()  # which must pass before anything is written


def take_step(
    updates: Sequence[Update],
    options: StepOptions,
    history: History | None,
    all_tables: Collection[Table] = (),
    finish: Callable[[], object] = lambda: None,
) -> None:
    """`finish` is called once the variables have been written, to count the step.

    `all_tables` matter under accumulation, where one with no gradient now may have had one earlier.
    """
    # Our gathers need only the ids, so they could overtake the forward pass. Where that reads
    # a table plainly, it would then have to copy the table.
    checks = [*options.checks]
    checks += [x.grad.values for x in updates if isinstance(x.grad, tf.IndexedSlices)]
    checks += [x.penalty.value for x in updates if x.penalty and x.penalty.factors]
    lazy = [update for update in updates if update.falls_behind]
    history = history if lazy else None
    now = history.now() if history else None
    summed = {update.table: _summed(update, options, now) for update in updates}
    with uninterrupted(), tf.control_dependencies(checks):
        for update in lazy:
            condition = True if update.condition is None else update.condition
            grad = summed[update.table]
            catch_up.start_ageing(update.table, grad, options.rule, options.rate, condition)
        step = _Writing(options, history, {update.table for update in lazy})
        if options.accumulation:
            # Catch-up follows Keras's own optimizers, in which a table with no gradient in this
            # call waits for a later round.
            computed = step.accumulate(summed, summed if options.rule.catch_up else all_tables)
        else:
            computed = step.clip_and_update(summed)
        with tf.control_dependencies(computed):
            finish()
            if history:
                history.count_step()


def _summed(update: Update, options: StepOptions, now: tf.Tensor | None) -> Summed:
    table = update.table
    grad = update.grad
    # With a penalty, the stock gradient is dense, so repeated ids have been summed.
    repeats = None if update.penalty else options.repeats
    if update.penalty and update.is_penalized:
        return gradients.sum_duplicates(grad, table.variable)._replace(
            penalty=update.penalty.factors
        )
    if not isinstance(grad, tf.IndexedSlices):
        return Summed(None, grad)
    if not options.rule.catch_up:
        if fusing.can_fuse(table.buffers) and not options.accumulation:
            return gradients.summed_and_padded(grad)
        return gradients.sum_duplicates(grad, table.variable)
    if not update.falls_behind:
        return gradients.summed_densely(grad, table.variable, repeats)
    swept = catch_up.with_sweep(table, grad, now)
    if update.condition is None:
        return gradients.sum_duplicates(swept, table.variable, repeats)
    swept = gradients.emptied_unless(update.condition, swept, table.variable)
    total = gradients.sum_duplicates(swept, table.variable, repeats)
    if table.account:
        table.account.trace_counting(update.condition, tf.size(grad.indices), tf.size(total.rows))
    return total


class _Writing(NamedTuple):
    """The part of a step that writes the tables. Each method returns what other writes must wait
    for, if a step that fails is to change nothing."""

    options: StepOptions
    history: History | None
    lazy: set[Table]  # those whose rows fall behind

    def accumulate(
        self, summed: Mapping[Table, Summed], tables: Collection[Table]
    ) -> list[tf.Operation]:
        assert self.options.accumulation
        steps, calls = self.options.accumulation
        due = tf.equal((calls + 1) % steps, 0)
        for table, grad in summed.items():
            assert table.accumulator
            on_each_copy(table.variable, functools.partial(table.accumulator.add, grad))
        dense = {table for table, grad in summed.items() if grad.rows is None}
        means = {
            x: Mean(x.accumulator, steps, due, x in dense or not x.variable.shape.rank)
            for x in tables
            if x.accumulator
        }
        computed = self.clip_and_update(means, due)
        with tf.control_dependencies(computed):
            for table, mean in means.items():
                on_each_copy(table.variable, functools.partial(mean.accumulator.clear_if, due))
        return computed

    def clip_and_update(
        self, grads: Mapping[Table, Summed | Mean], due: tf.Tensor | None = None
    ) -> list[tf.Operation]:
        options = self.options
        grads, clippers = _with_clippers(grads, options.clipping)
        rate = tf.convert_to_tensor(options.rate) if tf.is_tensor(options.rate) else options.rate
        step = Step(options.rule, rate, tf.convert_to_tensor(options.taken) + 1, options.live)

        def update(tables: list[Table], *parts: Summed) -> None:
            pairs = zip(tables, parts, strict=True)
            clipped = [x._replace(values=clippers[table](x.values)) for table, x in pairs]
            step.apply(tables, clipped, catch_up.refresh if tables[0] in self.lazy else None)

        with writes_last() as computed:
            for tables in self._alike(grads, step):
                first = grads[tables[0]]
                call = functools.partial(update, tables)
                if isinstance(first, Mean):
                    call = functools.partial(first.visit, call)
                else:
                    call = functools.partial(call, *map(grads.get, tables))
                on_each_copy(tables[0].variable, call)
            if self.history:
                catch_up.advance(self.history, step, self.lazy, due)
        return computed

    def _alike(self, grads: Mapping[Table, Summed | Mean], step: Step) -> list[list[Table]]:
        """Catching up takes many small ops, so like tables share them. XLA fuses them anyway."""
        alike: dict[object, list[Table]] = {}
        for table, grad in grads.items():
            plan = step.plan(table)
            step.coefficients(table.decays, plan)  # This computes them now, outside any loop.
            kind: object = table
            if table in self.lazy and isinstance(grad, Summed) and not internals.in_xla():
                kind = plan, table.decays, tuple(table.variable.shape[1:]), grad.squares is None
            alike.setdefault(kind, []).append(table)
        return list(alike.values())


def _with_clippers(
    grads: Mapping[Table, Summed | Mean], limits: Limits
) -> tuple[Mapping[Table, Summed | Mean], dict[Table, Callable[[tf.Tensor], tf.Tensor]]]:
    """The gradients, and for each the function that clips its values."""
    by_value, *by_norm = limits
    if by_value and any(by_norm):  # Keras 2 allows both, in this order. It has no accumulation.
        (clip,) = gradients.clippers((by_value, None, None), [tf.zeros])
        by_value = None
        summed = ((table, x) for table, x in grads.items() if isinstance(x, Summed))
        grads = {table: x._replace(values=clip(x.values)) for table, x in summed}
    norms = [functools.partial(on_each_copy, t.variable, g.squared_norm) for t, g in grads.items()]
    return grads, dict(zip(grads, gradients.clippers((by_value, *by_norm), norms), strict=True))

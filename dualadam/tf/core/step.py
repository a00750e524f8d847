"""One step on some of an optimizer's variables, which every front end in either Keras takes."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import tensorflow as tf

from dualadam import spec
from dualadam.tf._private import internals
from dualadam.tf._private.internals import Scalar
from dualadam.tf.core import gradients, penalties
from dualadam.tf.core.accumulation import Mean
from dualadam.tf.core.bad_ids import IdCheck
from dualadam.tf.core.executor import Step, uninterrupted
from dualadam.tf.core.fusing import can_fuse
from dualadam.tf.core.gradients import Limits, Raw, Summed
from dualadam.tf.core.penalties import Penalty
from dualadam.tf.core.tables import CONSTRAINED, DENSE, PENALIZED, Table
from dualadam.tf.core.variables import on_each_copy, writes_last

ENGINE = "_dualadam"  # the attribute of an optimizer that holds its `Engine`


@dataclasses.dataclass(eq=False)
class Update:
    """One variable's part in a step."""

    table: Table
    grad: Raw
    penalty: Penalty | None = None  # which was split off `grad`
    falls_behind: bool = False  # whether catch-up lets the rows outside `grad` fall behind

    @property
    def is_penalized(self) -> bool:
        return bool(self.penalty and self.penalty.factors)


class Options(NamedTuple):
    """What a front end has to say of a step."""

    rule: spec.Rule
    rate: Scalar
    taken: Scalar  # the number of steps so far
    live: Mapping[str, tf.Tensor] | None = None  # see `Step`
    clipping: Limits = None, None, None
    accumulation: tuple[int, tf.Variable] | None = None  # the calls in a step, and the calls so far
    repeats: gradients.Repeats = None
    checks: Iterable[tf.Operation] = ()  # which must pass before anything is written


class CatchingUp(Protocol):
    """What a step needs of `tables.catch_up.CatchUp`, which describes these methods."""

    def now(self) -> tf.Tensor: ...

    def flush(self) -> None: ...

    def with_sweep(
        self, table: Table, grad: tf.IndexedSlices, now: tf.Tensor
    ) -> tf.IndexedSlices: ...

    def prepare(self, lazy: dict[Table, Summed], options: Options) -> None: ...

    def refresh(self, tables: Sequence[Table], grads: Sequence[Summed]) -> list[tf.Tensor]: ...

    def advance(self, step: Step, lazy: set[Table], due: tf.Tensor | None) -> None: ...

    def finish(self, lazy: set[Table]) -> None: ...


CatchUpType = TypeVar("CatchUpType", bound=CatchingUp)


class Engine(Generic[CatchUpType]):
    """An optimizer's tables, and their catch-up if it has any."""

    def __init__(self) -> None:
        self.tables: list[Table] = []
        self.catch_up: CatchUpType | None = None
        self.is_waiting = False  # whether catch-up is to begin after this step
        self._check_ids: IdCheck | None = None

    def __deepcopy__(self, memo: object) -> None:
        return None  # a copy of an optimizer makes its own

    def add(self, table: Table) -> None:
        self._check_ids = self._check_ids or IdCheck()
        self.tables.append(table)

    def flush(self) -> None:
        if self.catch_up:
            self.catch_up.flush()

    def raise_if_ids_were_bad(self) -> None:
        if self._check_ids:
            self._check_ids.raise_if_flagged()

    def update_for(self, table: Table, grad: Raw, needs_whole_gradient: bool = False) -> Update:
        """Check a gradient, and note whether its step can be lazy."""
        variable = table.variable
        rows, penalty = penalties.split(grad, variable)
        if penalty and penalty.factors and (needs_whole_gradient or not can_fuse(table)):
            rows = grad
            penalty = None
        update = Update(table, gradients.prepare(rows, variable), penalty)
        is_sparse = isinstance(rows, tf.IndexedSlices)
        table.note_gradient(is_sparse)
        if is_sparse and variable.constraint:
            table.warn_not_lazy(CONSTRAINED)
        elif update.is_penalized:
            table.cause = PENALIZED
        elif not is_sparse and (table.had_sparse_gradient or internals.was_looked_up(variable)):
            table.warn_not_lazy(DENSE)
        return update

    def step_on_all_replicas(
        self,
        updates: list[Update],
        read_options: Callable[[], Options],
        finish: Callable[[], object] = lambda: None,
        *,
        is_reduced: bool = False,
    ) -> None:
        """`step`, from one replica. Its gradients are its own, unless `is_reduced`."""
        if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
            return self.step(updates, read_options, finish)

        def merged(strategy: tf.distribute.Strategy, *grads: object) -> None:
            for update, grad in zip(updates, grads, strict=True):
                update.grad = strategy.experimental_local_results(grad)[0]  # all are the same
            self.step(updates, read_options, finish)

        grads = [update.grad for update in updates]
        if grads and not is_reduced:
            grads = gradients.all_reduce(grads)
        internals.across_replicas(merged, *grads)

    def step(
        self,
        updates: list[Update],
        read_options: Callable[[], Options],
        finish: Callable[[], object] = lambda: None,
    ) -> None:
        """`finish` is called once the variables have been written, to count the step."""
        options = read_options()
        catch_up = self.catch_up
        summed = {}
        assert self._check_ids
        checks = [*options.checks, *self._check_ids((x.table.variable, x.grad) for x in updates)]
        # Our gathers need only the ids, so they could overtake the forward pass. Where that reads
        # a table plainly, it would then have to copy the table.
        checks += [x.grad.values for x in updates if isinstance(x.grad, tf.IndexedSlices)]
        checks += [x.penalty.value for x in updates if x.penalty and x.penalty.factors]
        lazy = {update.table for update in updates if update.falls_behind}
        now = catch_up.now() if catch_up and lazy else None
        for update in updates:
            table = update.table
            penalty = update.penalty
            grad = update.grad
            if catch_up and table in lazy:
                grad = catch_up.with_sweep(table, grad, now)
            # With a penalty, the stock gradient is dense, so repeated ids have been summed.
            total = gradients.sum_duplicates(
                grad, table.variable, None if penalty else options.repeats
            )
            if catch_up and not (table in lazy or update.is_penalized):
                total = gradients.densified(total, table.variable)
            summed[table] = total._replace(penalty=penalty.factors) if penalty else total
        with uninterrupted(), tf.control_dependencies(checks):
            if catch_up:
                catch_up.prepare({table: summed[table] for table in lazy}, options)
            apply = self._accumulate if options.accumulation else self._clip_and_update
            with tf.control_dependencies(apply(summed, lazy, options)):
                finish()
                if catch_up:
                    catch_up.finish(lazy)

    def _accumulate(
        self, summed: dict[Table, Summed], lazy: set[Table], options: Options
    ) -> list[tf.Operation]:
        assert options.accumulation
        steps, calls = options.accumulation
        due = tf.equal((calls + 1) % steps, 0)
        for table, grad in summed.items():
            assert table.accumulator
            on_each_copy(table.variable, functools.partial(table.accumulator.add, grad))
        dense = {table for table, grad in summed.items() if grad.rows is None}
        # A variable that has no gradient now may have had one earlier in this round. Catch-up
        # follows Keras's own optimizers, which leave that for a later round.
        means = {
            x: Mean(x.accumulator, steps, due, x in dense or not x.variable.shape.rank)
            for x in (summed if self.catch_up else self.tables)
            if x.accumulator
        }
        computed = self._clip_and_update(means, lazy, options, due)
        with tf.control_dependencies(computed):
            for table, mean in means.items():
                on_each_copy(table.variable, functools.partial(mean.accumulator.clear_if, due))
        return computed

    def _clip_and_update(
        self,
        grads: dict[Table, Any],
        lazy: set[Table],
        options: Options,
        due: tf.Tensor | None = None,
    ) -> list[tf.Operation]:
        """Returns what other writes must wait for, if a step that fails is to change nothing."""
        by_value, *by_norm = options.clipping
        if by_value and any(by_norm):  # Keras 2 allows both, in this order
            (clip,) = gradients.clippers((by_value, None, None), [tf.zeros])
            by_value = None
            grads = {table: x._replace(values=clip(x.values)) for table, x in grads.items()}
        norms = [
            functools.partial(on_each_copy, t.variable, g.squared_norm) for t, g in grads.items()
        ]
        clippers = dict(zip(grads, gradients.clippers((by_value, *by_norm), norms), strict=True))
        rate = tf.convert_to_tensor(options.rate) if tf.is_tensor(options.rate) else options.rate
        step = Step(options.rule, rate, tf.convert_to_tensor(options.taken) + 1, options.live)
        catch_up = self.catch_up

        def update(tables: list[Table], *parts: Summed) -> None:
            pairs = zip(tables, parts, strict=True)
            clipped = [x._replace(values=clippers[table](x.values)) for table, x in pairs]
            refresh = catch_up.refresh if catch_up and tables[0] in lazy else None
            step.apply(tables, clipped, refresh)

        # Catching up takes many small ops, so like tables share them. XLA fuses them anyway.
        alike: dict[object, list[Table]] = {}
        for table, grad in grads.items():
            plan = step.plan(table)
            step.coefficients(table.decays, plan)  # This computes them now, outside any loop.
            kind: object = table
            if table in lazy and due is None and not internals.in_xla():
                kind = plan, table.decays, tuple(table.variable.shape[1:]), grad.squares is None
            alike.setdefault(kind, []).append(table)
        with writes_last() as computed:
            for tables in alike.values():
                call = functools.partial(update, tables)
                if due is None:
                    call = functools.partial(call, *map(grads.get, tables))
                else:
                    call = functools.partial(grads[tables[0]].visit, call)
                on_each_copy(tables[0].variable, call)
            if catch_up:
                catch_up.advance(step, lazy, due)
        return computed

"""A step under `catch_up=True`: which tables may fall behind, and the histories that they share."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from dualadam import spec
from dualadam.spec.catch_up import IdleSteps, sweep
from dualadam.spec.replay import Replay
from dualadam.tf._private import graphs, internals, listening, models
from dualadam.tf._private.internals import Scalar
from dualadam.tf.core import fusing
from dualadam.tf.core.executor import Step, joined, stored_rows, without_and_with_decay
from dualadam.tf.core.gradients import Summed
from dualadam.tf.core.namespace import Namespace
from dualadam.tf.core.step import Options, Update
from dualadam.tf.core.tables import Table
from dualadam.tf.core.variables import on_each_copy, read, write
from dualadam.tf.tables.table import CURRENT, TrackedTable

_READ_PLAINLY = (
    "a `tf.function` reads it that was traced before the optimizer was attached. Delete that "
    "function, call `optimizer.attach(model)`, and create it again"
)
_RETIRED = (
    "its step was traced before the optimizer was detached, or before a function came to read it "
    "directly. Call `optimizer.attach(model)`, and create the step's `tf.function` again"
)

# A listening table keeps its `CatchUp` alive, even after the optimizer has gone.
_all: "weakref.WeakSet[CatchUp]" = weakref.WeakSet()


def detach_all() -> list[internals.Variable]:
    """Bring every table of the process up to date, and release it. Returns the tables."""
    variables = []
    for catch_up in list(_all):
        catch_up.detach()
        variables += [table.variable for table in catch_up.tracked]
    return variables


def check_can_catch_up(rule: spec.Rule, plans: Sequence[spec.Plan]) -> None:
    if not rule.catch_up:
        return
    if any(plan.rounds for plan in plans):
        problem = "needs variables and state of float32 or float64. Convert them, or drop it."
        raise spec.HyperparameterError("catch_up", problem)
    if isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy):
        raise ValueError("catch_up needs steps in one order, which parameter servers lack.")


class CatchUp:
    """How far behind each row is, and the histories that bring rows up to date.

    A *plain* graph reads a table's memory directly, so it would see rows that are behind. A traced
    step that leaves rows behind is therefore right only while there is no such graph. Each traced
    step holds a number, its *generation*. When a plain graph appears, that generation is *retired*,
    and its steps then bring every row up to date before they return.
    """

    def __init__(self, rule: spec.Rule, now: Callable[[], Scalar] | None = None) -> None:
        """`now` gives the number of steps so far, if the optimizer's own count is to be used."""
        self.rules = without_and_with_decay(rule)
        # These come in pairs: for the tables that are exempt from weight decay, and for the others.
        self.idle_steps = [x.idle_steps() for x in self.rules]
        blanks = (x.new_history(x.unfused_period + 1) for x in self.idle_steps)
        self.histories = [tf.Variable(blank, trainable=False) for blank in blanks]
        self.tracked: dict[Table, TrackedTable] = {}
        self.is_training = False  # Between runs of `fit`, new graphs read tables plainly.
        self.generation = 0
        # For graphs: the generation that is not retired, and whether a retired one has run.
        self._valid = tf.Variable(0, False, dtype=tf.int64)
        self._ran_retired = tf.Variable(0, False, dtype=tf.int64)
        self._count = None if now else tf.Variable(0, False, dtype=tf.int64)
        self._now = now or (lambda: self._count)
        self._has_stepped = self._is_retired = False
        self._history_key: object = None  # of the steps in the histories
        _all.add(self)

    def add(self, table: Table) -> None:
        shape = tuple(table.variable.shape)
        if shape and math.prod(shape):
            last = tf.Variable(np.full(shape[0], CURRENT), trainable=False)
            self.tracked[table] = TrackedTable(table, last, self)

    @property
    def has_tables(self) -> bool:
        return any(x.is_table for x in self.tracked.values())

    def suits(self, rule: spec.Rule) -> bool:
        """Whether the histories can go on with the steps of `rule`."""
        if self._has_stepped and rule.history_key != self._history_key:
            return False
        own = self.rules[1]
        if rule == own:
            return True
        if [x.idle_steps() for x in without_and_with_decay(rule)] != self.idle_steps:
            return False
        # Replay runs the update that the optimizer was built with.
        return not isinstance(self.idle_steps[1], Replay) or rule.formula() is own.formula()

    def refuse_unless_suited(self, rule: spec.Rule) -> None:
        if not self.suits(rule):
            raise ValueError(
                "With catch_up=True, the betas and epsilon cannot change, and neither can the kind "
                "of weight decay. Make a new optimizer."
            )

    def now(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._now())

    # Beginning and ending.

    def attach(self) -> None:
        if not all(x.is_listening for x in self.tracked.values()):
            self.retire_graphs()
            for tracked in self.tracked.values():
                tracked.listen()
        self.resume()

    def resume(self) -> None:
        """Let go of the plain graphs that Keras can trace again."""
        self.is_training = True
        if tracked_tables := self._read_plainly():
            for model in models.using([x.table.variable for x in tracked_tables]):
                models.renew(model, models.INFERENCE)
            graphs.release(copy for x in tracked_tables for copy in x.copies)
        if self._read_plainly() and self._is_retired:
            self.generation += 1
        self._set_valid(self.generation)

    def _read_plainly(self) -> list[TrackedTable]:
        """Those that are tables, or may turn out to be, and that a plain graph reads."""
        return [
            x
            for x in self.tracked.values()
            if x.is_listening and (x.has_earlier_reader or (x.is_table and x.has_plain_reader))
        ]

    def pause(self) -> None:
        """Leave the model plain and current, for all that is traced from now on."""
        self.flush()
        self.is_training = False
        for model in models.using([x.table.variable for x in self.tracked.values() if x.is_table]):
            models.renew(model, ["predict_function"])

    def detach(self) -> None:
        self.pause()
        self.retire_graphs()
        for tracked in self.tracked.values():
            tracked.release()

    def retire_graphs(self) -> None:
        self._set_valid(-1)

    def _set_valid(self, generation: int) -> None:
        self._is_retired = generation < 0
        with tf.init_scope():
            for copy in internals.copies_of(self._valid):
                copy.assign(generation)
            if not self._is_retired:
                for copy in internals.copies_of(self._ran_retired):
                    copy.assign(0)

    def note_retired_steps(self) -> None:
        """For the report: a graph that was lazy when it was traced may be so no longer."""
        if tf.executing_eagerly() and internals.copies_of(self._ran_retired)[0]:
            for table in self.tracked:
                if table.step == "lazy":
                    table.step = "dense"
                    table.cause = _RETIRED

    def flush(self) -> None:
        for tracked in self.tracked.values():
            if tracked.is_table or len(tracked.table.variable.shape) == 2:
                tracked.flush()

    def mark_current(self) -> None:
        """For state that was loaded whole, which is up to date at whatever step it has."""
        for tracked in self.tracked.values():
            tracked.mark_current()
        self._has_stepped = False

    # A step, in order.

    def choose(self, updates: Sequence[Update], is_waiting: bool) -> None:
        """Mark the tables whose rows may fall behind. None may while catch-up `is_waiting`."""
        sparse = (x for x in updates if isinstance(x.grad, tf.IndexedSlices))
        tracked_tables = {x: self.tracked[x.table] for x in sparse if x.table in self.tracked}
        for tracked in tracked_tables.values():
            tracked.count_as_table()
            # If another optimizer listens to this table, it goes on doing so.
            if not (is_waiting or listening.listener_of(tracked.copies[0])):
                self.retire_graphs()
                tracked.listen()
                self.is_training = False
        if tracked_tables and not (is_waiting or self.is_training):
            self.resume()
        for update, tracked in tracked_tables.items():
            if update.is_penalized or update.table.variable.constraint:
                continue
            if is_waiting:
                update.table.step = "dense"
                update.table.cause = "catch-up begins after this step"
            elif not tracked.is_listening:
                update.table.warn_not_lazy("another optimizer follows it. Call its `detach()`")
            elif tracked.has_plain_reader:
                update.table.warn_not_lazy(_READ_PLAINLY)
            else:
                update.falls_behind = True
        for tracked in self.tracked.values():
            if not tracked.is_table:
                tracked.note_plain_graph()  # this step's graph does not expect it to be behind

    def with_sweep(self, table: Table, grad: tf.IndexedSlices, now: tf.Tensor) -> tf.IndexedSlices:
        """Add the rows of the *sweep*, which visits each row before it outlives the history.

        Their gradient is zero, which is just what a dense step gives them.
        """
        height, *rest = table.variable.shape
        period = self.idle_steps[table.decays].unfused_period
        first, count = sweep(now, height, period)
        ids = tf.concat([grad.indices, (first + tf.range(count, dtype=tf.int64)) % height], 0)
        values = tf.pad(grad.values, [[0, count], *[[0, 0]] * len(rest)])
        return tf.IndexedSlices(values, ids, grad.dense_shape)

    def prepare(self, lazy: dict[Table, Summed], options: Options) -> None:
        """Let the rows of the `lazy` tables age, and no others. No read can tell the difference."""
        now = self.now()
        decay = options.rule.weight_decay
        lr = options.rate
        if lazy:
            self._has_stepped = True
            self._history_key = options.rule.history_key
        follows = not decay or self.idle_steps[1].follows(tf.cast(lr, tf.float64) * decay)
        for table, tracked in self.tracked.items():
            if table in lazy and table.decays and follows is not True:
                must = _after(tf.cast(~follows, tf.int64), lazy[table].values) > 0
                on_each_copy(table.variable, functools.partial(tracked.copy().catch_up_if, must))
            if table in lazy:
                start = functools.partial(
                    tracked.copy().start_ageing, _after(now, lazy[table].values)
                )
                on_each_copy(table.variable, start)
            elif tracked.is_table:
                on_each_copy(table.variable, tracked.copy().flush)

    def refresh(self, tables: Sequence[Table], grads: Sequence[Summed]) -> list[tf.Tensor]:
        """The executor's `refresh`. It also notes that this step will leave those rows current."""
        tracked_tables = [self.tracked[x] for x in tables]
        rows = [grad.rows for grad in grads]
        is_fused = all(map(fusing.can_fuse, tables))
        if is_fused:
            count = tf.add_n([tf.size(x) for x in rows])
            rows[-1] = fusing.padded(rows[-1], count)
        last = joined([read(x.last, ids) for x, ids in zip(tracked_tables, rows, strict=True)])
        current = (
            tracked_tables[0].copy().current(last, stored_rows(tables, rows), is_fused=is_fused)
        )
        step = self.now() + 1
        for tracked, grad in zip(tracked_tables, grads, strict=True):
            write(tracked.last, grad.rows, _after(step, *current, grad.values))
        return [x[:count] for x in current] if is_fused else current

    def advance(self, step: Step, lazy: set[Table], due: tf.Tensor | None) -> None:
        """Add the step that was just taken to the histories, if one was `due`."""

        def age(decays: bool, coefficients: spec.Coefficients) -> None:
            idle_steps = self.idle_steps[decays]
            old = read(self.histories[decays])
            scalars = [
                tf.convert_to_tensor(x, tf.float64) for x in idle_steps.step_scalars(coefficients)
            ]
            new = _advancer(idle_steps, internals.in_xla())(old, tf.stack(scalars))
            write(self.histories[decays], None, new if due is None else tf.where(due, new, old))

        for decays in sorted({table.decays for table in lazy}):
            ageing = functools.partial(age, decays, step.exact_coefficients(decays))
            on_each_copy(self.histories[decays], ageing)

    def finish(self, lazy: set[Table]) -> None:
        """Count the step. If its graph has been retired, bring every row up to date."""
        if not lazy:
            return
        count = self._count
        if count is not None:
            on_each_copy(count, lambda: write(count, None, read(count) + 1))
        if tf.executing_eagerly():
            return
        is_retired = read(internals.copies_of(self._valid)[0]) != self.generation

        def flush(condition: tf.Tensor) -> None:
            for table in sorted(lazy, key=lambda table: table.position):
                catch_up = functools.partial(self.tracked[table].copy().catch_up_if, condition)
                on_each_copy(table.variable, catch_up)
            flag = functools.partial(write, self._ran_retired, None, tf.cast(condition, tf.int64))
            on_each_copy(self._ran_retired, flag)

        def flush_and_warn_once() -> None:
            warn = functools.partial(tf.print, f"dualadam now visits a whole table: {_RETIRED}.")
            tf.cond(read(self._ran_retired) == 0, warn, tf.no_op)
            flush(tf.constant(True))

        if internals.in_xla() or tf.distribute.has_strategy():  # a branch would copy, or fail
            flush(is_retired)
        else:
            tf.cond(is_retired, flush_and_warn_once, lambda: None)


@functools.cache
def _advancer(idle_steps: IdleSteps, in_xla: bool) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """A quadrature takes hundreds of small ops on arrays of one shape, so XLA fuses them."""

    def advance(history: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        return idle_steps.advance(Namespace, history, Namespace.unstack(step))

    is_worth_compiling = type(idle_steps).adding is not None and not in_xla
    return (
        tf.function(advance, autograph=False, jit_compile=True) if is_worth_compiling else advance
    )


class Stored(tf.Module):  # type: ignore[misc]
    """What a `tf.train.Checkpoint` holds of catch-up. Saving flushes, but release 0.1 did not."""

    def __init__(self, catch_up: CatchUp) -> None:
        super().__init__()
        self.histories = list(catch_up.histories)
        matrices = (x for x in catch_up.tracked.values() if len(x.table.variable.shape) == 2)
        self.last = {str(x.table.position): x.last for x in matrices}


def _after(step: tf.Tensor, *earlier: tf.Tensor) -> tf.Tensor:
    """`step`, made to depend on `earlier`.

    XLA orders by data alone, and copies a variable whose write might come before a read.
    """
    if not internals.in_xla():
        return step
    any_nan = tf.math.is_nan(tf.add_n([tf.reduce_sum(x) for x in earlier]))
    return tf.maximum(step, tf.cast(any_nan, step.dtype) - 1)

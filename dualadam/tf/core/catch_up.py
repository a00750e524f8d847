"""The parts that catch-up adds to a lazy step, in the order in which the step takes them."""

import functools
import math
from collections.abc import Collection, Sequence

import tensorflow as tf

from dualadam import spec
from dualadam.spec.catch_up import sweep
from dualadam.tf._private import internals
from dualadam.tf._private.internals import Scalar, Variable
from dualadam.tf.core import fusing
from dualadam.tf.core.executor import Step, joined, stored_rows
from dualadam.tf.core.gradients import Summed
from dualadam.tf.core.history import History
from dualadam.tf.core.table import Table, Tracking
from dualadam.tf.core.variables import known_shape, on_each_copy, read, write


def check_can_catch_up(rule: spec.Rule, plans: Sequence[spec.Plan]) -> None:
    if not rule.catch_up:
        return
    if any(plan.rounds for plan in plans):
        problem = "needs variables and state of float32 or float64. Convert them, or drop it."
        raise spec.HyperparameterError("catch_up", problem)
    if isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy):
        raise ValueError("catch_up needs steps in one order, which parameter servers lack.")


def has_elements(variable: Variable) -> bool:
    """Whether it has a known number of rows, which are not empty."""
    shape = known_shape(variable)
    return bool(shape) and math.prod(shape) > 0


def is_gate_open(table: Table) -> tf.Tensor:
    return read(internals.copies_of(_tracking(table).gate)[0])


def _tracking(table: Table) -> Tracking:
    assert table.tracking
    return table.tracking


def with_sweep(table: Table, grad: tf.IndexedSlices, now: tf.Tensor) -> tf.IndexedSlices:
    """Add the rows of the *sweep*, which visits each row before it outlives the history.

    Their gradient is zero, which is just what a dense step gives them.
    """
    height, *rest = table.variable.shape
    period = _tracking(table).history.idle_steps[table.decays].unfused_period
    first, count = sweep(now, height, period)
    ids = tf.concat([grad.indices, (first + tf.range(count, dtype=tf.int64)) % height], 0)
    values = tf.pad(grad.values, [[0, count], *[[0, 0]] * len(rest)])
    return tf.IndexedSlices(values, ids, grad.dense_shape)


def start_ageing(
    table: Table, grad: Summed, rule: spec.Rule, rate: Scalar, condition: tf.Tensor | bool
) -> None:
    """Let the table's rows age from this step on. No read can tell the difference."""
    history = _tracking(table).history
    rows = table.rows()
    if table.decays and rule.weight_decay:
        follows = history.idle_steps[True].follows(tf.cast(rate, tf.float64) * rule.weight_decay)
        if follows is not True:
            must = _holds_after(~follows & condition, grad.values)
            on_each_copy(table.variable, functools.partial(rows.catch_up_if, must))
    now = _after(history.now(), grad.values)
    on_each_copy(table.variable, functools.partial(rows.start_ageing, now, condition))


def refresh(tables: Sequence[Table], grads: Sequence[Summed]) -> list[tf.Tensor]:
    """The executor's `refresh`. It also notes that this step will leave those rows current."""
    lasts = [_tracking(table).last for table in tables]
    rows = [grad.rows for grad in grads]
    is_fused = all(fusing.can_fuse(table.buffers) for table in tables)
    if is_fused:
        count = tf.add_n([tf.size(x) for x in rows])
        (rows[-1],) = fusing.padded(count, rows[-1])
    steps = joined([read(last, ids) for last, ids in zip(lasts, rows, strict=True)])
    current = tables[0].rows().current(steps, stored_rows(tables, rows), is_fused=is_fused)
    step = _tracking(tables[0]).history.now() + 1
    for last, grad in zip(lasts, grads, strict=True):
        write(last, grad.rows, _after(step, *current, grad.values))
    return [x[:count] for x in current] if is_fused else current


def advance(history: History, step: Step, lazy: Collection[Table], due: tf.Tensor | None) -> None:
    for decays in sorted({table.decays for table in lazy}):
        history.advance(decays, step.exact_coefficients(decays), due)


def flush_if_gate_is_closed(table: Table) -> None:
    """For a graph that has no dense step to take in the place of the lazy one."""
    flush = functools.partial(table.rows().flush, ~is_gate_open(table))
    on_each_copy(table.variable, flush)


def flush_before_step_if(condition: tf.Tensor, table: Table, grad: tf.IndexedSlices) -> None:
    must = _holds_after(condition, grad.values)
    on_each_copy(table.variable, functools.partial(table.rows().flush, must))


class Stored(tf.Module):  # type: ignore[misc]
    """What a `tf.train.Checkpoint` holds of catch-up. Saving flushes, but release 0.1 did not."""

    def __init__(self, history: History, tables: Sequence[Table]) -> None:
        super().__init__()
        self.histories = list(history.variables)
        matrices = (x for x in tables if len(x.variable.shape) == 2)
        self.last = {str(x.position): x.tracking.last for x in matrices if x.tracking}


def _holds_after(condition: tf.Tensor, earlier: tf.Tensor) -> tf.Tensor:
    """`_after`, for a boolean."""
    return _after(tf.cast(condition, tf.int64), earlier) > 0


def _after(step: tf.Tensor, *earlier: tf.Tensor) -> tf.Tensor:
    """`step`, made to depend on `earlier`.

    XLA orders by data alone, and copies a variable whose write might come before a read.
    """
    if not internals.in_xla():
        return step
    any_nan = tf.math.is_nan(tf.add_n([tf.reduce_sum(x) for x in earlier]))
    return tf.maximum(step, tf.cast(any_nan, step.dtype) - 1)

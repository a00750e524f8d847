"""Catch-up's part of a step: bringing the batch's rows up to date, the sweep, and the next history.

The *sweep* passes over a table bit by bit, so that no row outlives the history.
"""

from collections.abc import Hashable

from dualadam.kernels.contract.executor import Executor, Lag, NativeCommit, Refresh
from dualadam.kernels.contract.history import History
from dualadam.spec.catch_up import IdleSteps, sweep
from dualadam.torch.core.cohort import Clocks, Cohort, Sweeps, Writes
from dualadam.torch.core.update import TableUpdate


def advance(cohorts: list[Cohort], clocks: Clocks, writes: Writes) -> None:
    """Catch up the rows that the step needs, and add the tables' next histories to `writes`."""
    refreshes: dict[tuple[Executor, IdleSteps], list[Refresh]] = {}
    behind = []
    current = []
    for cohort in cohorts:
        executor = cohort.updates[0].binding.executor
        idle_steps = _idle_steps(cohort)
        history = _history_that_goes_on(cohort, idle_steps)
        if history:
            rows = refreshes.setdefault((executor, history.idle_steps), [])
            _list_rows(cohort, history.idle_steps, clocks, rows)
            behind.append((cohort, idle_steps))
        else:
            for update in cohort.updates:
                executor.compile_flush(idle_steps, update.operand)
            current.append((cohort, idle_steps))
    for (executor, idle_steps), rows in refreshes.items():
        executor.catch_up(idle_steps, rows)

    # Tables that are up to date have no past, so they can join any history that takes their step.
    advanced: dict[Hashable, History] = {}
    for cohort, idle_steps in behind + current:
        if _lag(cohort.updates[0]).on_device:
            _advance_on_device(cohort.updates[0], clocks, writes)
        else:
            _advance_on_host(cohort, _next_history(cohort, idle_steps, advanced), writes)


def _lag(update: TableUpdate) -> Lag:
    assert update.operand.lag
    return update.operand.lag


def _idle_steps(cohort: Cohort) -> IdleSteps:
    """How the rows that this step leaves behind will be caught up."""
    first = cohort.updates[0]
    usual = cohort.settings.idle_steps
    is_penalized = first.operand.plan.penalized
    if usual and not is_penalized and usual.follows(first.coefficients.decay[1]):
        return usual
    return cohort.settings.rule.replay(is_penalized)


def _history_that_goes_on(cohort: Cohort, idle_steps: IdleSteps) -> History | None:
    """The cohort's history. If that cannot take this step, the tables are flushed."""
    lag = _lag(cohort.updates[0])
    history = lag.history
    if not history or lag.on_device:
        return history
    # The sweep relies on steps being counted one by one.
    is_next = lag.next_step == (cohort.number, cohort.settings.rule.history_key)
    if is_next and (history.idle_steps is idle_steps or history.idle_steps.covers(idle_steps)):
        return history
    for update in cohort.updates:
        update.table.forget_last_step()
        update.table.fall_behind(update.operand, update.binding.executor)
    return None


def _list_rows(cohort: Cohort, idle_steps: IdleSteps, clocks: Clocks, rows: list[Refresh]) -> None:
    first = cohort.updates[0]
    if first.operand.clock:  # then it is the only table
        assert first.gradient.ids is not None
        rows.append((first.operand, first.gradient.ids))
        rows.append((first.operand, clocks.swept_rows(first.operand, idle_steps.period)))
        return
    period = first.binding.executor.period(idle_steps)
    if not cohort.sweeps or cohort.sweeps.period != period:
        cohort.sweeps = Sweeps(period, [_sweep_of(update, period) for update in cohort.updates])
    turn, _ = sweep(cohort.number, 1, period)
    for update, (count, offset) in zip(cohort.updates, cohort.sweeps.of_tables, strict=True):
        operand = update.operand
        ids = update.gradient.ids
        # The batch's rows are up to date only if they are those that this rank just looked up.
        if operand.lag and ids is not None and ids is not operand.lag.fresh_ids:
            rows.append((operand, ids))
        start = turn * count - offset
        if -count < start < operand.rows:
            rows.append((operand, range(start, start + count)))


def _sweep_of(update: TableUpdate, period: int) -> tuple[int, int]:
    """The rows that the sweep takes at a time, and the row at which it meets this table."""
    if not update.operand.plan.rounds:
        return sweep(0, update.operand.rows, period)[1], 0
    # Each catch-up rounds a row, so shards take their turns within the sweep of the whole table.
    return sweep(0, len(update.table.whole), period)[1], update.table.first_row


def _next_history(
    cohort: Cohort, idle_steps: IdleSteps, advanced: dict[Hashable, History]
) -> History:
    """`advanced` has those of the earlier cohorts, by what they came from."""
    first = cohort.updates[0]
    executor = first.binding.executor
    old = _lag(first).history
    device = executor.history_device
    origin = old or (idle_steps, device), first.coefficients
    new = advanced.get(origin)
    if new is None:
        new = executor.advance(old or executor.blank_history(idle_steps), first.coefficients)
        advanced[origin] = new
        advanced.setdefault(((new.idle_steps, device), first.coefficients), new)
    return new


def _advance_on_host(cohort: Cohort, history: History, writes: Writes) -> None:
    first = cohort.updates[0]
    lags = [vars(update.operand.lag) for update in cohort.updates]
    change = {
        "history": history,
        "now": _lag(first).now + 1,
        "next_step": (cohort.number + 1, cohort.settings.rule.history_key),
        "fresh_ids": None,
    }
    writes.update_all(lags, change)
    if first.operand.plan.rounds:
        for lag, update in zip(lags, cohort.updates, strict=True):
            writes.update(lag, {"noise_key": update.noise_key})


def _advance_on_device(update: TableUpdate, clocks: Clocks, writes: Writes) -> None:
    """A history on the device changes in place, so that a graph can do the same."""
    lag = _lag(update)
    assert lag.on_device
    history = lag.on_device.history
    writes.commits.append(NativeCommit(history.scalars.copy_, clocks.next_history(update)))
    writes.counts.append(lag.on_device.now)
    writes.update(vars(lag), {"history": history, "fresh_ids": None})

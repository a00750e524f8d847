"""Catch-up's part of a step: bringing the batch's rows up to date, the sweep, and the next history.

The *sweep* passes over a table bit by bit, so that no row outlives the history.
"""

import dataclasses
from typing import Any

from dualadam.kernels.contract.executor import Executor, Refresh
from dualadam.kernels.contract.history import History
from dualadam.spec.catch_up import IdleSteps, sweep
from dualadam.torch.step import capture
from dualadam.torch.step.planning import Move


@dataclasses.dataclass(slots=True, eq=False)
class Cohort:
    """Tables of one executor that have the same history, and take the same step."""

    moves: list[Move]
    history: History | None  # None if they are up to date. After `advance`, it is the next one
    idle_steps: IdleSteps  # for the rows that this step leaves behind
    key: tuple[int, Any]  # the step's number, and the options that all of a history's steps share


def advance(moves: list[Move]) -> list[Cohort]:
    """Catch up the rows that the step needs, and work out the tables' next histories."""
    cohorts, refreshes = _cohorts(moves), {}  # type: ignore[var-annotated]
    for cohort in cohorts:
        if cohort.history:
            key = cohort.moves[0].binding.executor, cohort.history.idle_steps
            _list_rows(cohort, *key, refreshes.setdefault(key, []))
        else:
            for move in cohort.moves:
                move.binding.executor.compile_flush(cohort.idle_steps, move.table)
    for (executor, idle_steps), listed in refreshes.items():
        executor.catch_up(idle_steps, listed)

    # Tables that are up to date have no past, so they can join any history that takes their step.
    advanced: dict[Any, History] = {}
    for cohort in sorted(cohorts, key=lambda cohort: cohort.history is None):
        move, history = cohort.moves[0], cohort.history
        executor, coefficients, lag = move.binding.executor, move.coefficients, move.table.lag
        if lag and lag.on_device:
            scalars = capture.next_history(move.table, move.binding)
            cohort.history = History(lag.on_device.history.idle_steps, scalars)
            continue
        device = executor.history_device
        if not (
            new := advanced.get(past := (history or (cohort.idle_steps, device), coefficients))
        ):
            old = history or executor.blank_history(cohort.idle_steps)
            new = advanced[past] = executor.advance(old, coefficients)
            advanced.setdefault(((new.idle_steps, device), coefficients), new)
        cohort.history = new
    return cohorts


def _cohorts(moves: list[Move]) -> list[Cohort]:
    """This flushes any table whose history cannot go on."""
    cohorts: dict[Any, Cohort] = {}
    for move in moves:
        lag: Any = move.table.lag
        # A history on the device changes in place, so it is not shared.
        key = move.binding.executor, id(move.coefficients), lag.on_device and lag
        cohort = cohorts.get((key, lag.history)) or _new_cohort(move)
        # The sweep relies on steps being counted one by one.
        goes_on = lag.next_step == cohort.key and (cohort.moves or _is_covered(cohort))
        if lag.history and not (goes_on or lag.on_device):
            move.member.tracker.forget_last_step()
            move.member.tracker.fall_behind(move.table, move.binding.executor)
            cohort = cohorts.get((key, None)) or _new_cohort(move)
        cohorts[key, lag.history] = cohort
        cohort.moves.append(move)
    return list(cohorts.values())


def _new_cohort(move: Move) -> Cohort:
    key = move.step, move.binding.settings.rule.history_key
    return Cohort([], move.table.lag.history, _idle_steps(move), key)  # type: ignore[union-attr]


def _is_covered(cohort: Cohort) -> bool:
    return not cohort.history or cohort.history.idle_steps.covers(cohort.idle_steps)


def _list_rows(cohort: Cohort, executor: Executor, kind: IdleSteps, listed: list[Refresh]) -> None:
    """The batch's rows are up to date only if they are those that this rank just looked up."""
    period = executor.period(kind)
    for move in cohort.moves:
        table, member, ids = move.table, move.member, move.gradient.ids
        if table.clock or ids is not member.tracker.fresh_ids:
            listed.append((table, ids))  # type: ignore[arg-type]
        if table.clock:
            listed.append((table, capture.swept_rows(table, kind.period)))
            continue
        offset, height = 0, table.rows
        if (
            table.plan.rounds
        ):  # each catch-up rounds a row, so shards take turns in the whole's sweep
            offset, height = member.first_row, len(member.whole)
        first, count = sweep(move.step, height, period)
        if swept := range(max(first - offset, 0), min(first + count - offset, table.rows)):
            listed.append((table, swept))


def _idle_steps(move: Move) -> IdleSteps:
    settings, penalized = move.binding.settings, move.table.plan.penalized
    if (
        not penalized
        and (usual := settings.idle_steps)
        and usual.follows(move.coefficients.decay[1])
    ):
        return usual
    return settings.rule.replay(penalized)

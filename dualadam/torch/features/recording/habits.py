"""Recording the steps of a table whose optimizer has a rule of ours, for the sake of a *habit*.

That is something which the program does to the whole table at each step, such as a moving average
or a constraint, and which would flush it each time. While the table is recorded, the stock step
takes it, so that the optimizer's own operators are the first part of each record.

Whether that helps shows only by trying. The rule is faster once the habit has gone, so each attempt
ends, and each of the same outcome lasts or waits twice as long as the one before.
"""

import dataclasses
import weakref

from dualadam.torch.core import prices
from dualadam.torch.core.table import Table
from dualadam.torch.features.recording.calls import kind_of
from dualadam.torch.features.recording.recorder import Recorder

_STEPS_OF_A_HABIT = 2  # in a row, each with a flush
_PATIENCE = 4  # steps in a row that visit the whole table, after which an attempt has failed
_FIRST_LENGTH = 1024  # steps
_FIRST_WAIT = 256
_ARRAYS_OF_A_HABIT = 3  # An average reads the weight, and reads and writes itself.


@dataclasses.dataclass
class _Attempts:
    length: int = _FIRST_LENGTH
    wait: int = _FIRST_WAIT
    due: int = 0  # the step at which the one under way ends, or from which the next may start


_attempts: "weakref.WeakKeyDictionary[Table, _Attempts]" = weakref.WeakKeyDictionary()


def start_if_due(table: Table, effort: prices.Effort | None, all_bytes: int) -> bool:
    """After a step. Returns whether recording has started.

    `effort` is that of the table's group, and `all_bytes` counts all the optimizer's parameters.
    """
    operator = table.flushing_operator
    if table.uses.streak < _STEPS_OF_A_HABIT or not (operator and kind_of(operator)):
        return False
    if table.shared.steps - table.realigned_at <= _STEPS_OF_A_HABIT:
        return False  # Not all ranks have the habit, and replicas must take the same steps.
    attempts = _attempts.setdefault(table, _Attempts())
    if table.shared.steps < attempts.due or table.uses.away or table.uses.given_up:
        return False
    stock = effort.stock if effort else None
    recorded = prices.of_table(table.param, _expected_effort(stock), 1, all_bytes)
    if table.ledger.prices and recorded.gain(table.ledger.batch) <= 0:
        return False
    attempts.due = table.shared.steps + attempts.length
    table.record_with(Recorder(table, stock))
    table.start_next_step(streak=0)
    table.ledger.open_anew()
    return True


def _expected_effort(stock: prices.StockEffort | None) -> prices.Effort:
    """That of a usual record, against this stock step with a light habit."""
    usual = prices.RECORDED_EFFORT
    if not (stock and usual.stock):
        return usual
    saved = usual.stock.arrays - (stock.arrays + _ARRAYS_OF_A_HABIT)
    return usual._replace(saved_arrays=max(saved, 0))


def end_if_due(table: Table) -> bool:
    """After a step of a table that is being recorded. Returns whether that has ended."""
    attempts = _attempts[table]
    if table.uses.streak >= _PATIENCE:
        attempts.due = table.shared.steps + attempts.wait
        attempts.wait *= 2
    elif table.shared.steps >= attempts.due:
        attempts.length *= 2
    else:
        return False
    table.stop_recording()
    table.ledger.open_anew()
    return True

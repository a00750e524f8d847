"""The three kinds of step that a table can take, and the causes that both backends have.

A *lazy* step updates the rows of the batch. A *dense* step updates all rows, on our kernel. Under
catch-up both give the same result, so a table takes a dense one whenever that is faster, or
whenever it could be read unseen. Under `lazify` there is also the optimizer's own, *stock* step.

Each backend chooses among them in its `core/decide.py`.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Lazy:
    """The step updates only the rows that the gradient holds."""


@dataclasses.dataclass(frozen=True)
class Dense:
    """The step visits the whole table."""

    cause: str
    is_avoidable: bool = True  # if so, it draws a warning when it recurs


@dataclasses.dataclass(frozen=True)
class Stock:
    """The table is made plain, and the stock optimizer steps it."""

    cause: str
    is_fallback: bool = True  # whether we cannot match the stock step, which draws a warning
    is_avoidable: bool = False  # as for a dense step


Decision = Lazy | Dense | Stock

LAZY = Lazy()
NOT_LOOKED_UP = Dense("no lookup of its rows was seen", is_avoidable=False)
SMALL = Dense("it is too small to gain", is_avoidable=False)
NO_GAIN = Dense("at its size and batch, a lazy step is no faster", is_avoidable=False)
READ_OFTEN = Dense("it is read so often between steps that lazy ones were no faster", False)
ALREADY_SPARSE = Dense("the stock step already keeps to its batch", is_avoidable=False)


def as_stock(step: Dense | Stock) -> Stock:
    """The stock step for the same cause, where it is only the cheaper way."""
    return Stock(step.cause, is_fallback=False, is_avoidable=step.is_avoidable)

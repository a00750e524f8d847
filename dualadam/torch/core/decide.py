"""Which step a table takes. Only this module chooses, and it changes nothing.

A *lazy* step updates the rows of the batch. A *dense* step updates all rows, on our kernel. Under
catch-up both give the same result, so a table takes a dense one whenever that is faster, or
whenever it could be read unseen. Under `lazify` there is also the optimizer's own, *stock* step.
"""

import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Lazy:
    """The step updates only the rows that the gradient holds."""


@dataclasses.dataclass(frozen=True)
class Dense:
    """The step visits the whole table."""

    cause: str
    is_avoidable: bool = True  # if so, it draws a warning when it recurs
    listens: bool = False  # whether the table must hear if the cause comes again


@dataclasses.dataclass(frozen=True)
class Stock:
    """The table is made plain, and the stock optimizer steps it."""

    cause: str | None  # None if the user need not hear of it


Decision = Lazy | Dense | Stock

LAZY = Lazy()
DENSE_GRADIENT = Dense("its gradient is dense", is_avoidable=False)
NOT_LOOKED_UP = Dense("it is not looked up", is_avoidable=False)
SMALL = Dense("it is small, so a dense step is faster", is_avoidable=False)
LARGE_BATCH = Dense("the batch is large for it, so a dense step is faster", is_avoidable=False)
# These hold for as long as the table hears of nothing new.
LASTING = LAZY, DENSE_GRADIENT, NOT_LOOKED_UP, SMALL

UNSEEN = "its gradient is dense, and is an older one, or comes from TorchScript or compiled code"
NOT_WARMED_UP = "a CUDA graph was captured before it had taken a lazy step"


class Uses(NamedTuple):
    """What the program has done with a table. Each text is a cause, with the user's line."""

    looked_up: bool | None = None  # None until a lookup, or a step without one, has shown it
    given_up: str | None = None  # why it is left plain for good
    kept_by_ddp: str | None = None  # why stock DDP all-reduces its whole gradient, if it does
    streak: int = 0  # how many steps in a row have had to visit the whole table
    # The first operation of each kind since the last step.
    flushed_by: str | None = None
    differentiated_by: str | None = None  # it is not a lookup, so its gradient is dense
    is_used_whole: bool = False  # whether that was a use of the table, and not of its gradient
    read_by: str | None = None  # it may be a penalty, and otherwise counts as a flush


class StockFacts(NamedTuple):
    """What matters only while the stock optimizer could still take the table."""

    objection: str | None  # why our step would not give the stock result, if it would not
    in_embedding_layer: bool
    has_other_ranks: bool
    is_first_step_skipped: bool  # by GradScaler, under a fused optimizer


class Facts(NamedTuple):
    """All that a table's step depends on."""

    uses: Uses
    # Its options.
    catch_up: bool
    auto_sparse: bool
    is_small: bool
    ignores_costs: bool
    # Its tensors.
    is_tracked: bool
    exposure: str | None  # how rows that fell behind could be read unseen, if they could
    lacks_warm_up: bool  # whether a CUDA graph is involved that cannot replay a lazy step
    # Its gradient.
    index_dims: int | None  # how many dimensions an id stands for. None if it is dense
    filled_in_by: str | None  # what has made a row gradient dense
    is_penalized: bool  # whether it holds a penalty that a lazy step can apply
    is_large_batch: bool
    stock: StockFacts | None


def decide(facts: Facts) -> Decision:
    stock = _why_stock(facts, facts.stock) if facts.stock else None
    return stock or _why_dense(facts) or LAZY


def why_ruled_out(uses: Uses, is_small: bool) -> str | None:
    """Why no gradient could get the table a lazy step under catch-up, if none could."""
    if uses.given_up:
        return uses.given_up
    if is_small:
        return SMALL.cause
    return NOT_LOOKED_UP.cause if uses.looked_up is False else None


def _why_stock(facts: Facts, stock: StockFacts) -> Stock | None:
    uses = facts.uses
    cause = uses.given_up or stock.objection or uses.kept_by_ddp
    if stock.has_other_ranks and (facts.index_dims is None or facts.filled_in_by):
        # Ranks that looked it up must get the same bits as those that did not.
        cause = cause or uses.differentiated_by or UNSEEN
    if not uses.looked_up:
        return Stock(cause if stock.in_embedding_layer else None)
    # A fused step that GradScaler skips still makes state, which is the stock step's job.
    if cause or stock.is_first_step_skipped:
        return Stock(cause)
    return None


def _why_dense(facts: Facts) -> Dense | None:
    uses = facts.uses
    has_dense_gradient = facts.index_dims is None
    if not (facts.catch_up or facts.auto_sparse or facts.is_tracked):
        return DENSE_GRADIENT if has_dense_gradient else None
    if facts.catch_up and facts.auto_sparse and facts.is_small:
        return SMALL
    if uses.given_up and (facts.catch_up or has_dense_gradient):
        return Dense(uses.given_up)
    if not uses.looked_up:
        return DENSE_GRADIENT if uses.looked_up is None else NOT_LOOKED_UP
    if has_dense_gradient:
        is_avoidable = bool(uses.differentiated_by) or facts.is_tracked
        return Dense(uses.differentiated_by or UNSEEN, is_avoidable)
    if facts.filled_in_by:
        return Dense(facts.filled_in_by)
    return _why_no_row_may_fall_behind(facts) if facts.catch_up else None


def _why_no_row_may_fall_behind(facts: Facts) -> Dense | None:
    uses = facts.uses
    if facts.lacks_warm_up:
        return Dense(NOT_WARMED_UP)
    if facts.index_dims != 1:
        return Dense("its gradient holds single elements")
    if facts.is_large_batch and not facts.is_penalized:
        return LARGE_BATCH
    if facts.exposure:
        return Dense(facts.exposure)
    # If it is flushed at every step, a lazy step and a flush would cost more than a dense step.
    if uses.flushed_by and uses.streak and not facts.ignores_costs:
        return Dense(uses.flushed_by, listens=True)
    return None

"""Which step a table takes, as a pure function of `Facts`.

This is the choice for one step, to which `worth` adds what the prices say. Whether a table is worth
tracking at all is a matter for `leaving`. A table whose self-test fails, or whose state does not
fit, takes the stock step all the same.
"""

from typing import NamedTuple

from dualadam.decisions import LAZY, NOT_LOOKED_UP, SMALL, Decision, Dense, Lazy, Stock, as_stock

DENSE_GRADIENT = Dense("its gradient is dense", is_avoidable=False)
UNSEEN = (
    "its gradient is dense: it is an older one, its first since it was frozen, or comes from "
    "TorchScript or compiled code"
)
_DENSE_ON_A_RANK = "its gradient is dense on some rank"
NOT_WARMED_UP = "a CUDA graph was captured before it had taken a lazy step"


class Uses(NamedTuple):
    """What the program has done with a table. Each text is a cause, with the user's line."""

    looked_up: bool | None = None  # None until a lookup, or a step without one, has shown it
    dense_for_good: str | None = None  # if it is not, the use that it had instead
    given_up: str | None = None  # why it is left plain for good
    away: Dense | Stock | None = None  # while its ledger keeps it plain, the step that it takes
    kept_by_ddp: str | None = None  # why stock DDP all-reduces its whole gradient, if it does
    streak: int = 0  # how many steps in a row have had to visit the whole table
    # The first operation of each kind since the last step.
    flushed_by: str | None = None
    differentiated_by: str | None = None  # it is not a lookup, so its gradient is dense
    is_used_whole: bool = False  # whether that was a use of the table, and not of its gradient
    read_by: str | None = None  # it may be a penalty, and otherwise counts as a flush
    # Why torch has made its gradient since the last step: a very large lookup, or a rest.
    left_to_torch_by: str | None = None

    def for_next_step(self, streak: int) -> "Uses":
        """Without the operations of the step that has ended."""
        lasting = self.looked_up, self.dense_for_good, self.given_up, self.away, self.kept_by_ddp
        return Uses(*lasting, streak)


class StockFacts(NamedTuple):
    """What matters only while the stock optimizer could still take the table."""

    objection: str | None  # why our step would not give the stock result, if it would not
    in_embedding_layer: bool
    is_in_a_job: bool  # whether there is a process group, even one of a single rank
    is_first_step_skipped: bool  # by GradScaler, under a fused optimizer
    is_cheaper: bool  # than a dense step on our kernel


class Facts(NamedTuple):
    """All that a table's step depends on."""

    uses: Uses
    # Its options.
    catch_up: bool
    auto_sparse: bool
    is_small: bool
    # Its tensors.
    is_tracked: bool
    exposure: str | None  # how rows that fell behind could be read unseen, if they could
    lacks_warm_up: bool  # whether a CUDA graph is involved that cannot replay a lazy step
    # Its gradient.
    index_dims: int | None  # how many dimensions an id stands for. None if it is dense
    filled_in_by: str | None  # what has made a row gradient dense
    is_penalized: bool  # whether it holds a penalty that a lazy step can apply
    too_dear: Dense | None  # why a lazy step would be no faster for this batch, if it would not
    stock: StockFacts | None


def decide(facts: Facts) -> Decision:
    stock = _why_stock(facts, facts.stock) if facts.stock else None
    return stock or _why_dense(facts) or LAZY


def lasts(decision: Lazy | Dense, uses: Uses) -> bool:
    """Whether it holds for as long as the table hears of nothing new."""
    is_never_lazy = uses.away or uses.looked_up is False
    return bool(is_never_lazy) or (decision in (LAZY, DENSE_GRADIENT, SMALL) and not uses.streak)


def why_ruled_out(uses: Uses, is_small: bool) -> str | None:
    """Why no gradient could get the table a lazy step under catch-up, if none could."""
    if uses.given_up:
        return uses.given_up
    if is_small:
        return SMALL.cause
    if uses.away:
        return uses.away.cause
    return _not_looked_up(uses).cause if uses.looked_up is False else None


def _not_looked_up(uses: Uses) -> Dense:
    if uses.looked_up is None:
        return DENSE_GRADIENT
    return Dense(uses.dense_for_good, False) if uses.dense_for_good else NOT_LOOKED_UP


def _why_stock(facts: Facts, stock: StockFacts) -> Stock | None:
    uses = facts.uses
    cause = uses.given_up or stock.objection
    if not facts.catch_up and not cause:
        return None  # the stock step is itself lazy, so nothing else matters
    cause = cause or uses.kept_by_ddp
    is_dense = facts.index_dims is None or facts.filled_in_by
    if stock.is_in_a_job and is_dense and uses.looked_up and not cause:
        # Ranks that looked it up must get the same bits as those that did not.
        own_cause = uses.left_to_torch_by or uses.differentiated_by
        return as_stock(Dense(own_cause or _DENSE_ON_A_RANK, not uses.left_to_torch_by))
    if not uses.looked_up and not (cause and stock.in_embedding_layer):
        return Stock(uses.given_up or _not_looked_up(uses).cause, is_fallback=False)
    if cause:
        return Stock(cause)
    # A fused step that GradScaler skips still makes state, which is the stock step's job.
    if stock.is_first_step_skipped:
        return Stock("GradScaler has skipped its first step", is_fallback=False)
    dense = _why_dense(facts) if stock.is_cheaper else None
    return as_stock(dense) if dense else None


def _why_dense(facts: Facts) -> Dense | None:
    uses = facts.uses
    has_dense_gradient = facts.index_dims is None
    if not (facts.catch_up or facts.auto_sparse or facts.is_tracked):
        return DENSE_GRADIENT if has_dense_gradient else None
    if facts.catch_up and facts.auto_sparse and facts.is_small:
        return SMALL
    if uses.given_up and (facts.catch_up or has_dense_gradient):
        return Dense(uses.given_up)
    if uses.away:
        return Dense(uses.away.cause, is_avoidable=False)  # it has had its warning
    if not uses.looked_up:
        return _not_looked_up(uses)
    is_dense = has_dense_gradient or facts.filled_in_by
    if is_dense and uses.left_to_torch_by and not uses.is_used_whole:
        return Dense(uses.left_to_torch_by, is_avoidable=False)
    if has_dense_gradient:
        is_avoidable = bool(uses.differentiated_by) or facts.is_tracked
        return Dense(uses.differentiated_by or UNSEEN, is_avoidable)
    if facts.filled_in_by:
        return Dense(facts.filled_in_by)
    return _why_no_row_may_fall_behind(facts) if facts.catch_up else None


def _why_no_row_may_fall_behind(facts: Facts) -> Dense | None:
    if facts.lacks_warm_up:
        return Dense(NOT_WARMED_UP)
    if facts.index_dims != 1:
        return Dense("its gradient holds single elements")
    if facts.too_dear and not facts.is_penalized:
        return facts.too_dear
    return Dense(facts.exposure) if facts.exposure else None

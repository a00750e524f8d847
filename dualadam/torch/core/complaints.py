"""What a step may tell the user: that a table is always visited whole, or that an id is bad."""

from torch import Tensor

from dualadam import notices
from dualadam.decisions import Decision, Dense, Lazy, Stock
from dualadam.torch._private import internals
from dualadam.torch.core.decide import Uses
from dualadam.torch.core.table import Table

_PATIENCE = 5  # table-sized steps in a row before the warning; saving or evaluating causes one


def warn_if_it_recurs(table: Table, decision: Decision, uses: Uses) -> None:
    """`uses` are those that have led to the step."""
    if uses.streak + 1 < _PATIENCE:
        return
    if not isinstance(decision, Lazy):
        warn_if_avoidable(table, decision)
    elif uses.flushed_by:
        warn_if_avoidable(table, Dense(uses.flushed_by))


def warn_if_avoidable(table: Table, step: Dense | Stock) -> None:
    if step.is_avoidable and table.tally.claim_warning():
        notices.warn(
            f"dualadam visits all of the {table.label} at every step: {step.cause}. The result "
            "is right, but its cost follows the table, not the batch. See `optimizer.report()`."
        )


class BadIdError(IndexError):
    """A gradient that the program has built has an id that its table lacks."""


def id_error(table: Table) -> BadIdError:
    grad = table.gradient
    index = bad_index(grad) if grad.is_sparse else None
    which = f"id {', '.join(map(str, index))}, which" if index else "an id that"
    unchanged = "No table" if table.shared.is_stock else "Nothing"
    return BadIdError(
        f"The gradient of the {table.label} has {which} is out of range. Check the ids against "
        f"the table's size. {unchanged} was updated."
    )


def bad_index(grad: Tensor) -> list[int] | None:
    """The index of the first entry of a sparse gradient that is out of range."""
    indices = internals.indices(grad)
    sizes = indices.new_tensor(grad.shape[: len(indices)])[:, None]
    bad = indices[:, ((indices < 0) | (indices >= sizes)).any(0)]
    return bad[:, 0].tolist() if bad.numel() else None

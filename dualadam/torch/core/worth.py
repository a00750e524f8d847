"""Whether a lazy step is worth its price for the batch at hand, and which other step is cheaper."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dualadam.decisions import ALREADY_SPARSE, NO_GAIN, Dense, Stock
from dualadam.kernels.contract import cuda
from dualadam.ledger import Batch
from dualadam.torch._private import internals
from dualadam.torch.core.table import Table
from dualadam.torch.gradients.row_gradient import RowGradient


def note_batch(table: Table, grad: Tensor) -> Batch:
    """Tell the table's ledger what its gradient holds, and return that."""
    ids: list[Tensor] = []
    if isinstance(grad, RowGradient):
        ids = [part.ids for part in grad.contents.parts if part.ids is not None]
    elif grad.is_sparse:
        ids = list(internals.indices(grad)[:1])
    table.ledger.batch = batch_of(table, ids, grad.is_sparse)
    return table.ledger.batch


def batch_of(table: Table, ids: Sequence[Tensor], is_sparse: bool) -> Batch:
    """The distinct rows are counted only if the choice depends on them, and needs no wait."""
    entries = sum(map(Tensor.numel, ids))
    prices = table.ledger.prices
    if not prices:
        return Batch(entries, entries, is_sparse)
    height = len(table.param)
    at_most = Batch(entries, min(entries, height), is_sparse)
    is_in_doubt = prices.gain(at_most) <= 0 < prices.gain(at_most._replace(rows=0))
    is_on_host = table.param.is_cpu and not cuda.is_gpu(table.param.device)
    if not (is_in_doubt and is_on_host):
        return at_most
    is_touched = torch.zeros(height, dtype=torch.bool, device="cpu")
    for part in ids:
        # The step reports an id that is out of range.
        is_touched.index_fill_(0, part.reshape(-1).clamp(0, height - 1), True)
    return at_most._replace(rows=int(is_touched.count_nonzero()))


def why_too_dear(table: Table, batch: Batch) -> Dense | None:
    prices = table.ledger.prices
    if not prices or prices.gain(batch) + _price_of_change(table) > 0:
        return None
    return ALREADY_SPARSE if batch.is_sparse and is_stock_cheaper(table, batch) else NO_GAIN


def is_stock_cheaper(table: Table, batch: Batch) -> bool:
    """Whether the stock step costs less than a dense step on our kernel."""
    prices = table.ledger.prices
    if table.uses.away:  # That was settled as it left.
        return isinstance(table.uses.away, Stock)
    if not prices:
        return False
    return prices.favours_stock(batch, handicap=_price_of_change(table))


def _price_of_change(table: Table) -> float:
    """What another kind of step adds. Nothing is lost if the table has yet to take one of ours."""
    assert table.ledger.prices
    return 0 if table.may_leave and not table.binding else table.ledger.prices.decision

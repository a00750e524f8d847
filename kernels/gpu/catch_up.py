"""The Triton kernel that brings rows up to date.

It needs no sort. Whichever thread first swaps a stale row's `last` owns that row, and the row's
result does not depend on which thread that is.
"""

import triton
import triton.language as tl

from dualadam.kernels.gpu.rows import open_rows, store_rows
from dualadam.kernels.gpu.tables import (
    AGES,
    COUNT,
    FIRST_ENTRY,
    FIRST_ROW,
    HISTORY,
    IDS,
    LAST,
    NOW,
    ROWS,
    if_given,
    pointer,
    record_of,
)
from dualadam.spec import rounding

CATCH_UP_STREAM = tl.constexpr(rounding.CATCH_UP_STREAM)


@triton.jit
def _row_at(record: tl.tensor, own: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The row of each of a table's own entries: from its ids, or else from its range."""
    ids, in_range = pointer(record + IDS, tl.int64, False), tl.load(record + FIRST_ROW) + own
    return tl.load(ids + own, mask=if_given(record + IDS, live), other=in_range)


@triton.jit
def _claim(record: tl.tensor, start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The age of each row of a tile that this program gets to own, and zero for the others."""
    # Triton copies a smaller block to several threads, which could each see another `last`.
    thread = tl.arange(0, TILE.threads)
    live = (thread < TILE.rows) & (start + thread < tl.load(record + COUNT))
    row, now = _row_at(record, start + thread, live), tl.load(record + NOW).to(tl.int32)
    live &= (row >= 0) & (row < tl.load(record + ROWS))
    last = pointer(record + LAST, tl.int32, False) + row
    # Looking first spares a hot id's entries from queueing for the swap.
    live &= tl.load(last, mask=live, other=now, volatile=True) < now
    age = tl.where(live, now - tl.atomic_xchg(last, now, mask=live, sem="relaxed"), 0)
    return tl.sum(tl.reshape(age, (TILE.threads // TILE.rows, TILE.rows)), 0)[:, None]


@triton.jit
def catch_up_rows(
    records: tl.tensor,
    table_count: tl.tensor,
    COAST: tl.constexpr,
    SCALARS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TILE.rows
    record = record_of(records, table_count, first)
    first_own = first - tl.load(record + FIRST_ENTRY)
    age = _claim(record, first_own, TILE)
    if tl.max(age) > 0:
        stale, ages = age > 0, tl.load(record + AGES).to(tl.int32)
        row = _row_at(record, first_own + tl.arange(0, TILE.rows)[:, None], stale)
        history = pointer(record + HISTORY, tl.float64, False) + tl.minimum(age, ages - 1)
        scalars = ()
        for i in tl.static_range(SCALARS):
            scalar = tl.load(history + i * ages, mask=stale, other=1)
            scalars = scalars + (scalar.to(TILE.compute),)

        # One program takes whole rows, since it alone knows their age.
        start = 0
        while start < TILE.width:
            column = (start + tl.arange(0, TILE.columns)).to(tl.int64)[None, :]
            mask, elements = stale & (column < TILE.width), row * TILE.width + column
            pointers, masks, weight, moments = open_rows(record, row, column, stale, mask, TILE)
            weight, moments = COAST(weight, moments, scalars)
            values = (weight,) + moments
            store_rows(record, pointers, masks, values, elements, CATCH_UP_STREAM, TILE)
            start += TILE.columns

"""The Triton kernel that brings rows up to date."""

import triton
import triton.language as tl

from dualadam.kernels.gpu.rows import open_rows, store_rows
from dualadam.kernels.gpu.tables import (
    AGES,
    COUNT,
    FIRST_ENTRY,
    FIRST_ROW,
    HISTORY,
    LAST,
    NOW,
    key_at,
    pointer,
    record_of,
    row_of,
)
from dualadam.spec import rounding

CATCH_UP_STREAM = tl.constexpr(rounding.CATCH_UP_STREAM)


@triton.jit(do_not_specialize=["table_count", "entries"])
def catch_up_rows(
    records: tl.tensor,
    table_count: tl.tensor,
    keys: tl.tensor,  # sorted; or None, for each table's range of rows
    entries: tl.tensor,
    COAST: tl.constexpr,
    SCALARS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TILE.rows
    record = record_of(records, table_count, first)
    entry = first + tl.arange(0, TILE.rows)[:, None]
    if keys is None:
        own = entry - tl.load(record + FIRST_ENTRY)
        row, live = tl.load(record + FIRST_ROW) + own, own < tl.load(record + COUNT)
    else:
        key = tl.load(keys + entry)
        row, live = row_of(record, key)
        live &= key_at(keys, entry - 1, entries) != key
    last = pointer(record + LAST, tl.int32, False) + row
    now, ages = tl.load(record + NOW).to(tl.int32), tl.load(record + AGES).to(tl.int32)
    age = tl.minimum(now - tl.load(last, mask=live, other=0), ages - 1)
    stale = live & (age > 0)
    history = pointer(record + HISTORY, tl.float64, False) + age
    scalars = ()
    for i in tl.static_range(SCALARS):
        scalars = scalars + (tl.load(history + i * ages, mask=stale, other=1).to(TILE.compute),)

    # One program takes whole rows, since it alone may reset their age.
    start = 0
    while start < TILE.width:
        column = (start + tl.arange(0, TILE.columns)).to(tl.int64)[None, :]
        mask = stale & (column < TILE.width)
        pointers, masks, weight, moments = open_rows(record, row, column, stale, mask, TILE)
        weight, moments = COAST(weight, moments, scalars)
        elements = row * TILE.width + column
        store_rows(record, pointers, masks, (weight,) + moments, elements, CATCH_UP_STREAM, TILE)
        start += TILE.columns
    tl.store(last, now, mask=stale)

"""The Triton kernel that brings rows up to date.

It needs no sort. Whichever thread first swaps a stale row's `last` owns that row, and the row's
result does not depend on which thread that is.
"""

import triton
import triton.language as tl

from dualadam.kernels.gpu import namespace
from dualadam.kernels.gpu.rows import jit, open_rows, store_rows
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
from dualadam.spec import bind, replay, rounding

CATCH_UP_STREAM = tl.constexpr(rounding.CATCH_UP_STREAM)
_motion = bind(replay.motion, namespace, jit)


@triton.jit
def _row_at(record: tl.tensor, own: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The row of each of a table's own entries: from its ids, or else from its range."""
    ids = pointer(record + IDS, tl.int64, False)
    in_range = tl.load(record + FIRST_ROW) + own
    return tl.load(ids + own, mask=if_given(record + IDS, live), other=in_range)


@triton.jit
def _claim(record: tl.tensor, start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The age of each row of a tile that this program gets to own, and zero for the others."""
    # Triton copies a smaller block to several threads, which could each see another `last`.
    thread = tl.arange(0, TILE.threads)
    live = (thread < TILE.rows) & (start + thread < tl.load(record + COUNT))
    row = _row_at(record, start + thread, live)
    now = tl.load(record + NOW).to(tl.int32)
    live &= (row >= 0) & (row < tl.load(record + ROWS))
    last = pointer(record + LAST, tl.int32, False) + row
    # Looking first spares a hot id's entries from queueing for the swap.
    live &= tl.load(last, mask=live, other=now, volatile=True) < now
    age = tl.where(live, now - tl.atomic_xchg(last, now, mask=live, sem="relaxed"), 0)
    return tl.sum(tl.reshape(age, (TILE.threads // TILE.rows, TILE.rows)), 0)[:, None]


@triton.jit
def _scalars(
    record: tl.tensor, age: tl.tensor, SCALARS: tl.constexpr, TILE: tl.constexpr
) -> "tl.tuple":
    history = pointer(record + HISTORY, tl.float64, False) + age
    ages = tl.load(record + AGES)
    scalars = ()
    for i in tl.static_range(SCALARS):
        scalars = scalars + (tl.load(history + i * ages.to(tl.int32)).to(TILE.compute),)
    return scalars


@triton.jit
def _replay(
    record: tl.tensor,
    weight: tl.tensor,
    moments: "tl.tuple",
    age: tl.tensor,
    SCALARS: tl.constexpr,
    STEP: tl.constexpr,
    WATCHED: tl.constexpr,
    TWINS: tl.constexpr,
    NEGLIGIBLE: tl.constexpr,
    TILE: tl.constexpr,
) -> "tl.tuple":
    """Take the missed steps in rows that have not settled. Returns the rows and their ages."""
    left = age
    if NEGLIGIBLE is not None:
        negligible = tl.full((), NEGLIGIBLE, TILE.compute)
        left = tl.where(_motion(weight, moments, WATCHED, TWINS) <= negligible, 0, age)
    step = tl.max(left)
    zero = tl.zeros_like(weight)
    while step > 0:
        scalars = _scalars(record, step, SCALARS, TILE)
        weight, moments = STEP(left >= step, weight, zero, moments, TILE.width, scalars)
        step -= 1
    return weight, moments, age - left


@triton.jit
def catch_up_rows(
    records: tl.tensor,
    table_count: tl.tensor,
    CATCH_UP: tl.constexpr,
    SCALARS: tl.constexpr,
    STEP: tl.constexpr,  # `replay.step_if_due`, or None for a closed form
    WATCHED: tl.constexpr,
    TWINS: tl.constexpr,
    NEGLIGIBLE: tl.constexpr,  # None if rows cannot settle
    TILE: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TILE.rows
    record = record_of(records, table_count, first)
    first_own = first - tl.load(record + FIRST_ENTRY)
    age = _claim(record, first_own, TILE)
    if tl.max(age) > 0:
        stale = age > 0
        age = tl.minimum(age, tl.load(record + AGES).to(tl.int32) - 1)
        row = _row_at(record, first_own + tl.arange(0, TILE.rows)[:, None], stale)

        # One program takes whole rows, since it alone knows their age.
        start = 0
        while start < TILE.width:
            column = (start + tl.arange(0, TILE.columns)).to(tl.int64)[None, :]
            mask = stale & (column < TILE.width)
            elements = row * TILE.width + column
            pointers, masks, weight, moments = open_rows(record, row, column, stale, mask, TILE)
            left = age
            if STEP is not None:
                weight, moments, left = _replay(
                    record, weight, moments, age, SCALARS, STEP, WATCHED, TWINS, NEGLIGIBLE, TILE
                )
            weight, moments = CATCH_UP(weight, moments, _scalars(record, left, SCALARS, TILE))
            values = (weight,) + moments
            store_rows(record, pointers, masks, values, elements, CATCH_UP_STREAM, TILE)
            start += TILE.columns

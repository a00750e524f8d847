"""The Triton kernels that sum a gradient and update rows.

After the sort, a *run* is the entries of one id. Exactly one program owns each run, so nothing
needs atomics, and the order of every sum depends on the table's ids alone.

- A run belongs to the program whose *span* of entries holds its first one.
- That packs its short runs into tiles, side by side, and adds one entry to each per iteration.
- For a run of `LONG` entries or more, it adds a tile of entries per iteration. It takes whole
  `BLOCK`s from `sum_blocks`, so a hot id is summed by the whole GPU.

Skewed ids leave many spans and blocks with nothing to do. So in a large batch each program takes
several, which lie far apart.

`keys` are the sorted keys, and `order` says where each of them was before the sort. Padding is
skipped. Offsets are 64-bit.
"""

import triton
import triton.language as tl

from dualadam.kernels.gpu.launch import INTERPRETED
from dualadam.kernels.gpu.rows import load_as, update_rows
from dualadam.kernels.gpu.tables import (
    BLOCK,
    FIRST_ENTRY,
    LAST,
    NOW,
    SCALE,
    SIZE,
    SOURCE,
    VECTORS,
    if_given,
    key_at,
    pointer,
    record_of,
    row_of,
)

LONG = tl.constexpr(32)


@triton.jit
def _plain_test(condition: tl.tensor, disable_licm: tl.constexpr) -> tl.tensor:
    return condition


# Values that the compiler hoists out of the loop over spans would spill. Triton 3.4 and the
# interpreter cannot be told so.
_loop_test = _plain_test if INTERPRETED else getattr(tl, "condition", _plain_test)


@triton.jit
def _columns(TILE: tl.constexpr) -> tl.tensor:
    return (tl.program_id(1).to(tl.int64) * TILE.columns + tl.arange(0, TILE.columns))[None, :]


@triton.jit
def _vectors(
    record: tl.tensor, order: tl.tensor, entry: tl.tensor, live: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The scaled vector of each sorted entry, and zeros for those that are not `live`."""
    own = tl.load(order + entry, mask=live, other=0) - tl.load(record + FIRST_ENTRY)
    source = own
    if TILE.pooled:
        has_source = if_given(record + SOURCE, live)
        source = tl.load(pointer(record + SOURCE, tl.int64, False) + own, has_source, other=own)
    column = _columns(TILE)
    at = pointer(record + VECTORS, TILE.grad_dtype, TILE.aligned) + source * TILE.width + column
    vectors = load_as(at, live & (column < TILE.width), TILE.compute)
    if TILE.pooled:
        has_scale = if_given(record + SCALE, live)
        vectors *= tl.load(pointer(record + SCALE, TILE.compute, False) + own, has_scale, other=1)
    return vectors


@triton.jit
def _add_entries(
    total: tl.tensor,
    record: tl.tensor,
    order: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    while start < stop:
        entry = start + tl.arange(0, TILE.rows)[:, None]
        total += _vectors(record, order, entry, entry < stop, TILE)
        start += TILE.rows
    return total


@triton.jit
def _add_blocks(
    total: tl.tensor, block_sums: tl.tensor, start: tl.tensor, stop: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    column = _columns(TILE)
    while start < stop:
        block = start + tl.arange(0, TILE.rows)[:, None]
        mask = (block < stop) & (column < TILE.width)
        total += load_as(block_sums + block * TILE.width + column, mask, TILE.compute)
        start += TILE.rows
    return total


@triton.jit
def sum_blocks(
    records: tl.tensor,
    table_count: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    block_sums: tl.tensor,
    entries: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Sum each aligned block of entries that lies within one run."""
    block = tl.program_id(0).to(tl.int64)
    while block * BLOCK < entries:
        start = block * BLOCK
        key = tl.load(keys + start)
        if key == tl.load(keys + start + BLOCK - 1):
            record = record_of(records, table_count, start)
            _, in_table = row_of(record, key)
            if in_table:
                tile = tl.zeros((TILE.rows, TILE.columns), TILE.compute)
                tile = _add_entries(tile, record, order, start, start + BLOCK, TILE)
                column = _columns(TILE)
                at = block_sums + block * TILE.width + column
                tl.store(at, tl.sum(tile, 0, keep_dims=True), mask=column < TILE.width)
        block += tl.num_programs(0)


@triton.jit
def _sum_long_run(
    record: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    block_sums: tl.tensor,
    start: tl.tensor,
    entries: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    key = tl.load(keys + start)
    stop = start + LONG
    beyond = entries.to(tl.int64)
    while stop < beyond:  # bisect for the end of the run
        middle = (stop + beyond) // 2
        inside = tl.load(keys + middle) == key
        stop = tl.where(inside, middle + 1, stop)
        beyond = tl.where(inside, beyond, middle)
    head_stop = tl.minimum(tl.cdiv(start, BLOCK) * BLOCK, stop)
    tail_start = tl.maximum(stop // BLOCK * BLOCK, head_stop)
    tile = tl.zeros((TILE.rows, TILE.columns), TILE.compute)
    tile = _add_entries(tile, record, order, start, head_stop, TILE)
    tile = _add_blocks(tile, block_sums, head_stop // BLOCK, tail_start // BLOCK, TILE)
    tile = _add_entries(tile, record, order, tail_start, stop, TILE)
    return tl.sum(tile, 0, keep_dims=True)


@triton.jit
def _update_touched(
    record: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    grad: tl.tensor,
    STEP_ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    column = _columns(TILE)
    update_rows(record, row, column, live, live & (column < TILE.width), grad, STEP_ROW, TILE)
    if (tl.load(record + LAST) != 0) & (tl.program_id(1) == 0):
        step = tl.load(record + NOW).to(tl.int32) + 1
        tl.store(pointer(record + LAST, tl.int32, False) + row, step, mask=live)


@triton.jit
def _update_short_runs(
    record: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    entry: tl.tensor,  # the first of each run
    live: tl.tensor,
    entries: tl.tensor,
    STEP_ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    key = tl.load(keys + entry, mask=live, other=0)
    going = live
    total = tl.zeros((TILE.rows, TILE.columns), TILE.compute)
    while tl.max(going.to(tl.int32)) > 0:
        total += _vectors(record, order, entry, going, TILE)
        entry += 1
        going &= key_at(keys, entry, entries) == key
    _update_touched(record, row_of(record, key)[0], live, total, STEP_ROW, TILE)


@triton.jit
def _run_starts(
    record: tl.tensor, keys: tl.tensor, span: tl.tensor, entries: tl.tensor
) -> "tl.tuple":
    """Whether each entry of a span starts a short run, and whether it starts a long one."""
    key = tl.load(keys + span)
    starts = (key_at(keys, span - 1, entries) != key) & row_of(record, key)[1]
    is_long = key_at(keys, span + LONG - 1, entries) == key
    return starts & ~is_long, starts & is_long


@triton.jit
def _next_long_run(
    record: tl.tensor,
    keys: tl.tensor,
    first: tl.tensor,
    beyond: tl.tensor,
    entries: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Where in the span the next one starts, after the place `beyond`. If none does, its length."""
    place = tl.arange(0, TILE.span)
    _, is_long = _run_starts(record, keys, first + place, entries)
    return tl.min(tl.where(is_long & (place > beyond), place, TILE.span))


@triton.jit
def _update_span(
    first: tl.tensor,
    records: tl.tensor,
    table_count: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    block_sums: tl.tensor,
    entries: tl.tensor,
    STEP_ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    record = record_of(records, table_count, first)
    place = _next_long_run(record, keys, first, -1, entries, TILE)
    while place < TILE.span:
        total = _sum_long_run(record, keys, order, block_sums, first + place, entries, TILE)
        row = tl.zeros((1, 1), tl.int64) + row_of(record, tl.load(keys + first + place))[0]
        _update_touched(record, row, row >= 0, total, STEP_ROW, TILE)
        place = _next_long_run(record, keys, first, place, entries, TILE)

    # Finding the record again frees its registers in the loop above.
    record = record_of(records, table_count, first)
    lane = tl.arange(0, TILE.rows)[:, None]
    short, _ = _run_starts(record, keys, first + tl.arange(0, TILE.span), entries)
    if TILE.span == TILE.rows:
        entry = first + lane
        live = short[:, None]
        _update_short_runs(record, keys, order, entry, live, entries, STEP_ROW, TILE)
    else:
        started = tl.cumsum(short.to(tl.int32), 0)[None, :]
        done = 0
        count = tl.max(started)
        while done < count:
            # Run number `n` starts after all the entries by which at most `n` have started.
            entry = first + tl.sum((started <= done + lane).to(tl.int32), 1)[:, None]
            live = done + lane < count
            _update_short_runs(record, keys, order, entry, live, entries, STEP_ROW, TILE)
            done += TILE.rows


@triton.jit
def update_sparse(
    records: tl.tensor,
    table_count: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    block_sums: tl.tensor,
    entries: tl.tensor,
    STEP_ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TILE.span
    if TILE.takes_several_spans:
        while _loop_test(first < entries, disable_licm=True):
            _update_span(
                first, records, table_count, keys, order, block_sums, entries, STEP_ROW, TILE
            )
            first += tl.num_programs(0) * TILE.span
    else:
        _update_span(first, records, table_count, keys, order, block_sums, entries, STEP_ROW, TILE)


@triton.jit
def update_dense(
    records: tl.tensor, table_count: tl.tensor, STEP_ROW: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Update every row."""
    first = tl.program_id(0).to(tl.int64) * TILE.rows
    record = record_of(records, table_count, first)
    row = first - tl.load(record + FIRST_ENTRY) + tl.arange(0, TILE.rows)[:, None]
    column = _columns(TILE)
    size = tl.load(record + SIZE)
    element = row * TILE.width + column
    live = row * TILE.width < size
    at = pointer(record + VECTORS, TILE.grad_dtype, TILE.aligned) + element
    # A mask that can end anywhere rules out vector loads, and only a short last row needs one.
    if (size % TILE.width == 0) | (tl.max(row) < size // TILE.width):
        whole = live & (column < TILE.width)
        update_rows(
            record, row, column, live, whole, load_as(at, whole, TILE.compute), STEP_ROW, TILE
        )
    else:
        mask = (column < TILE.width) & (element < size)
        update_rows(
            record, row, column, live, mask, load_as(at, mask, TILE.compute), STEP_ROW, TILE
        )

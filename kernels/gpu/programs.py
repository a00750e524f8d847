"""The Triton kernels.

After a stable sort, a *run* is the entries of one id. Exactly one program owns each run, so
nothing needs atomics, and the order of every sum depends on the ids alone.

- A short run belongs to the program that holds its first entry. Such a program works on several
  runs side by side and adds one entry to each per iteration.
- A run of `LONG` entries or more has a program to itself, which adds a tile of entries per
  iteration. It takes whole `BLOCK`s from `sum_blocks`, so a hot id is summed by the whole GPU.

Ids outside the table are skipped. Offsets are 64-bit.
"""

import triton
import triton.language as tl

from dualadam.kernels.gpu.rows import load_as, update_rows

LONG = tl.constexpr(32)
BLOCK = tl.constexpr(128)


@triton.jit
def _columns(SHAPE: tl.constexpr) -> tl.tensor:
    return (tl.program_id(1).to(tl.int64) * SHAPE.columns + tl.arange(0, SHAPE.columns))[None, :]


@triton.jit
def _add_span(
    tile: tl.tensor,
    vectors: tl.tensor,
    order: tl.tensor,  # where each entry's vector is, or None if they lie in order
    start: tl.tensor,
    stop: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    column = _columns(SHAPE)
    while start < stop:
        entry = start + tl.arange(0, SHAPE.rows)[:, None]
        inside = entry < stop
        if order is not None:
            entry = tl.load(order + entry, mask=inside, other=0)
        at = vectors + entry * SHAPE.width + column
        tile += load_as(at, inside & (column < SHAPE.width), tile.dtype)
        start += SHAPE.rows
    return tile


@triton.jit
def sum_blocks(
    ids: tl.tensor, order: tl.tensor, values: tl.tensor, block_sums: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Sum each aligned block of entries that lies within one run."""
    block = tl.program_id(0).to(tl.int64)
    start = block * BLOCK
    if tl.load(ids + start) == tl.load(ids + start + BLOCK - 1):
        tile = tl.zeros((SHAPE.rows, SHAPE.columns), block_sums.dtype.element_ty)
        total = tl.sum(
            _add_span(tile, values, order, start, start + BLOCK, SHAPE), 0, keep_dims=True
        )
        column = _columns(SHAPE)
        tl.store(block_sums + block * SHAPE.width + column, total, mask=column < SHAPE.width)


@triton.jit
def ids_at(ids: tl.tensor, entry: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The id of each entry; beyond either end, a value that no row has."""
    return tl.load(ids + entry, mask=(entry >= 0) & (entry < count), other=-1)


@triton.jit
def _sum_long_run(
    ids: tl.tensor,
    order: tl.tensor,
    values: tl.tensor,
    block_sums: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    row = tl.load(ids + start)
    stop, beyond = start + LONG, count.to(tl.int64)
    while stop < beyond:  # bisect for the end of the run
        middle = (stop + beyond) // 2
        inside = tl.load(ids + middle) == row
        stop = tl.where(inside, middle + 1, stop)
        beyond = tl.where(inside, beyond, middle)
    head_stop = tl.minimum(tl.cdiv(start, BLOCK) * BLOCK, stop)
    tail_start = tl.maximum(stop // BLOCK * BLOCK, head_stop)
    tile = tl.zeros((SHAPE.rows, SHAPE.columns), block_sums.dtype.element_ty)
    tile = _add_span(tile, values, order, start, head_stop, SHAPE)
    tile = _add_span(tile, block_sums, None, head_stop // BLOCK, tail_start // BLOCK, SHAPE)
    tile = _add_span(tile, values, order, tail_start, stop, SHAPE)
    return tl.sum(tile, 0, keep_dims=True)


@triton.jit
def _sum_short_runs(
    ids: tl.tensor,
    order: tl.tensor,
    values: tl.tensor,
    entry: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    count: tl.tensor,
    COMPUTE: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    column = _columns(SHAPE)
    total = tl.zeros((SHAPE.rows, SHAPE.columns), COMPUTE)
    while tl.max(live.to(tl.int32)) > 0:
        at = values + tl.load(order + entry, mask=live, other=0) * SHAPE.width + column
        total += load_as(at, live & (column < SHAPE.width), COMPUTE)
        entry += 1
        live &= ids_at(ids, entry, count) == row
    return total


@triton.jit(do_not_specialize=["count", "height", "key"])
def update_sparse(
    buffers: "tl.tuple",
    ids: tl.tensor,
    order: tl.tensor,
    values: tl.tensor,
    block_sums: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    decay: "tl.tuple",
    coefficients: "tl.tuple",
    key: tl.tensor,
    DECAY: tl.constexpr,
    UPDATE: tl.constexpr,
    DEBIAS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Sum and update. The first programs look for long runs, so that those start early."""
    program = tl.program_id(0).to(tl.int64)
    scouts = tl.cdiv(count, LONG)
    column = _columns(SHAPE)
    if program < scouts:
        # A long run covers a multiple of LONG. It belongs to the scout at the first one.
        post = program * LONG
        hot = tl.load(ids + post)
        before = tl.sum((ids_at(ids, post - 1 - tl.arange(0, LONG), count) == hot).to(tl.int32))
        start = post - before
        is_long = ids_at(ids, start + LONG - 1, count) == hot
        if (before < LONG) & is_long & (hot >= 0) & (hot < height):
            total = _sum_long_run(ids, order, values, block_sums, start, count, SHAPE)
            hot_row = tl.zeros((1, 1), tl.int64) + hot
            update_rows(
                buffers, hot_row, column, hot_row >= 0, column < SHAPE.width, total,
                decay, coefficients, key, DECAY, UPDATE, DEBIAS, SHAPE,
            )  # fmt: skip
    else:
        entry = (program - scouts) * SHAPE.rows + tl.arange(0, SHAPE.rows)[:, None]
        row = ids_at(ids, entry, count)
        is_first = ids_at(ids, entry - 1, count) != row
        is_short = ids_at(ids, entry + LONG - 1, count) != row
        live = is_first & is_short & (row >= 0) & (row < height)
        totals = _sum_short_runs(
            ids, order, values, entry, row, live, count, block_sums.dtype.element_ty, SHAPE
        )
        update_rows(
            buffers, row.to(tl.int64), column, live, live & (column < SHAPE.width), totals,
            decay, coefficients, key, DECAY, UPDATE, DEBIAS, SHAPE,
        )  # fmt: skip


@triton.jit(do_not_specialize=["key"])
def update_dense(
    buffers: "tl.tuple",
    values: tl.tensor,
    size: tl.tensor,
    decay: "tl.tuple",
    coefficients: "tl.tuple",
    key: tl.tensor,
    DECAY: tl.constexpr,
    UPDATE: tl.constexpr,
    DEBIAS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Update every row."""
    COMPUTE: tl.constexpr = tl.float64 if buffers[0].dtype.element_ty == tl.float64 else tl.float32
    row = tl.program_id(0).to(tl.int64) * SHAPE.rows + tl.arange(0, SHAPE.rows)[:, None]
    column = _columns(SHAPE)
    element = row * SHAPE.width + column
    mask = (column < SHAPE.width) & (element < size)
    update_rows(
        buffers, row, column, row * SHAPE.width < size, mask,
        load_as(values + element, mask, COMPUTE),
        decay, coefficients, key, DECAY, UPDATE, DEBIAS, SHAPE,
    )  # fmt: skip

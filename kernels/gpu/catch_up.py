"""The Triton kernel that brings rows up to date."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from dualadam.kernels.gpu.launch import as_constant, launch_options, on_device, shape_of, sort_ids
from dualadam.kernels.gpu.programs import ids_at
from dualadam.kernels.gpu.rows import jit_formula
from dualadam.kernels.layout import CatchUp, Layout
from dualadam.spec import Plan
from dualadam.spec import catch_up as spec

AGES = tl.constexpr(spec.AGES)


@triton.jit(do_not_specialize=["first_row", "count", "height", "now", "stamp"])
def catch_up_rows(
    buffers: "tl.tuple",
    ids: tl.tensor,  # sorted, or None for the `count` rows from `first_row` on
    last: tl.tensor,
    history: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    now: tl.tensor,
    stamp: tl.tensor,
    COAST: tl.constexpr,
    SCALARS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = buffers[0].dtype.element_ty
    entry = tl.program_id(0).to(tl.int64) * SHAPE.rows + tl.arange(0, SHAPE.rows)[:, None]
    if ids is None:
        row, live = first_row + entry, entry < count
    else:
        row = ids_at(ids, entry, count).to(tl.int64)
        live = (ids_at(ids, entry - 1, count) != row) & (row >= 0) & (row < height)
    age = tl.minimum(now - tl.load(last + row, mask=live, other=0), AGES - 1)
    stale = live & (age > 0)
    scalars = ()
    for i in tl.static_range(SCALARS):
        scalars = scalars + (tl.load(history + i * AGES + age, mask=stale, other=1).to(DTYPE),)

    # One program takes whole rows, since it alone may reset their age.
    start = 0
    while start < SHAPE.width:
        column = (start + tl.arange(0, SHAPE.columns)).to(tl.int64)[None, :]
        mask = stale & (column < SHAPE.width)
        pointers = ()
        slots = ()
        for i in tl.static_range(SHAPE.moments + 1):
            at = buffers[i] + row * SHAPE.row_strides[i] + column * SHAPE.column_strides[i]
            pointers = pointers + (at,)
            if i > 0:
                slots = slots + (tl.load(at, mask=mask, other=0),)
        weight, slots = COAST(tl.load(pointers[0], mask=mask, other=0), slots, scalars)
        tl.debug_barrier()  # as in `update_rows`
        tl.store(pointers[0], weight, mask=mask)
        for i in tl.static_range(SHAPE.moments):
            tl.store(pointers[i + 1], slots[i], mask=mask)
        start += SHAPE.columns
    tl.store(last + row, stamp, mask=live)


def launcher(plan: Plan, layout: Layout, coasting: spec.Coasting) -> CatchUp:
    """The catch-up for tables of `layout`. Triton compiles it at its first call."""
    shape = shape_of(plan, layout)
    constants = jit_formula(coasting.formula), coasting.columns, as_constant(shape)
    options = launch_options(shape)

    def catch_up(
        buffers: Sequence[torch.Tensor],
        ids: torch.Tensor | range,
        last: torch.Tensor,
        history: torch.Tensor,
        now: int,
        stamp: int,
    ) -> None:
        with on_device(last.device):
            if isinstance(ids, range):
                listed, first_row, count = None, ids.start, len(ids)
            else:
                listed, first_row, count = sort_ids(ids, layout.rows)[0], 0, ids.numel()
            numbers = first_row, count, layout.rows, now, stamp
            catch_up_rows[(-(-count // shape.rows),)](
                tuple(buffers), listed, last, history, *numbers, *constants, **options
            )

    return catch_up

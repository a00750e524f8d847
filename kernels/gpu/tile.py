"""How a table is cut up among programs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dualadam.kernels.contract.executor import UnsupportedError, require_strides
from dualadam.kernels.contract.layout import Layout
from dualadam.kernels.gpu.tables import BLOCK
from dualadam.spec import Plan

WARP = 64 if torch.version.hip else 32  # threads
_TILE_ELEMENTS = 1024  # two 128-bit loads per thread and buffer, at four warps
_WIDEST_WHOLE_ROW = 32_768


class Tile(NamedTuple):
    """The part of a table that one program holds, and all else that is fixed at compile time."""

    rows: int
    columns: int
    span: int  # the sorted entries that one program looks through for rows to update
    takes_several_spans: bool
    threads: int
    width: int  # of the table. As a constant, it allows vector loads
    buffers: int
    moments: int
    counts_steps: bool  # whether the last buffer is each row's step count
    coefficients: int
    per_row: tuple[bool, ...]
    row_strides: tuple[int, ...]
    column_strides: tuple[int, ...]
    dtypes: tuple[tl.dtype, ...]
    grad_dtype: tl.dtype
    compute: tl.dtype
    aligned: bool = True  # whether every buffer and gradient starts at a multiple of 16 bytes
    pooled: bool = False  # whether any gradient has a `source` or a `scale`

    def as_constant(self, aligned: bool, pooled: bool) -> "Tile":
        # Triton 3.6 does not make constants of a constant's fields.
        return Tile(*map(tl.constexpr, self._replace(aligned=aligned, pooled=pooled)))


def tile_of(plan: Plan, layout: Layout) -> Tile:
    columns = triton.next_power_of_2(max(layout.width, 1))
    if plan.elementwise:
        columns = min(columns, _TILE_ELEMENTS)
    elif columns > _WIDEST_WHOLE_ROW:
        raise UnsupportedError(
            f"per-row state needs a row to fit one program, and {layout.width} elements are "
            f"more than {_WIDEST_WHOLE_ROW}"
        )
    rows = min(max(_TILE_ELEMENTS // columns, 1), BLOCK.value)
    row_strides, column_strides = zip(*require_strides(layout), strict=True)
    return Tile(
        rows=rows,
        columns=columns,
        # Skewed ids repeat a few times on average, so this many entries about fill a tile. Packing
        # them takes more registers than a tall tile, or one of float64, has to spare.
        span=rows if plan.compute_dtype == "float64" else max(rows, min(4 * rows, 32)),
        takes_several_spans=plan.compute_dtype != "float64",  # the loop takes registers too
        threads=WARP * min(max(columns // 256, 4), 16),
        width=layout.width,
        buffers=len(plan.buffers),
        moments=len(plan.moments),
        counts_steps=plan.debias is not None,
        coefficients=plan.coefficient_count,
        per_row=tuple(buffer.per_row for buffer in plan.buffers),
        row_strides=row_strides,
        column_strides=column_strides,
        dtypes=tuple(getattr(tl, buffer.dtype) for buffer in plan.buffers),
        grad_dtype=getattr(tl, layout.grad_dtype),
        compute=getattr(tl, plan.compute_dtype),
    )

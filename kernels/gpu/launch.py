"""From tensors to launches. Nothing here waits for the device."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from dualadam.kernels.gpu import programs
from dualadam.kernels.gpu.rows import jit_formula
from dualadam.kernels.layout import Apply, Layout, UnsupportedError, arrange
from dualadam.spec import Coefficients, Plan

INTERPRETED = bool(triton.knobs.runtime.interpret)

_TILE = 1024  # elements in a program: two 128-bit loads per thread and buffer at four warps
_MOST_ROWS = 128
_WIDEST_WHOLE_ROW = 32_768


class Shape(NamedTuple):
    """What is fixed at compile time. A constant width is what allows vector loads."""

    width: int
    rows: int  # of a tile
    columns: int
    moments: int
    rowwise: bool
    per_row: tuple[bool, ...]
    row_strides: tuple[int, ...]
    column_strides: tuple[int, ...]


def shape_of(plan: Plan, layout: Layout) -> Shape:
    columns = triton.next_power_of_2(max(layout.width, 1))
    if plan.elementwise:
        columns = min(columns, _TILE)
    elif columns > _WIDEST_WHOLE_ROW:
        raise UnsupportedError(
            f"per-row state needs a row to fit one program, and {layout.width} elements are "
            f"more than {_WIDEST_WHOLE_ROW}"
        )
    row_strides, column_strides = zip(*layout.strides, strict=True)
    return Shape(
        layout.width,
        min(max(_TILE // columns, 1), _MOST_ROWS),
        columns,
        len(plan.moments),
        plan.rowwise,
        tuple(buffer.per_row for buffer in plan.buffers),
        row_strides,
        column_strides,
    )


def as_constant(shape: Shape) -> Shape:
    # Triton 3.6 does not make constants of a constant's fields.
    return Shape(*map(tl.constexpr, shape))


def launch_options(shape: Shape) -> dict[str, Any]:
    # Without fused multiply-adds, results do not depend on how the compiler pairs operations.
    options = {"num_warps": min(max(shape.columns // 256, 4), 16), "enable_fp_fusion": False}
    # Given no register limit, ptxas picks a low one of its own and spills to meet it.
    return options if torch.version.hip else options | {"maxnreg": 128}


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device's current stream, whatever device a tensor is on."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@triton.jit
def _probe(target: tl.tensor) -> None:
    tl.store(target, 1)


@functools.cache
def check_device(device: torch.device) -> None:
    """Raise now, and not in mid-step, if Triton cannot compile or launch for `device`."""
    with on_device(device):
        _probe[(1,)](torch.empty(1, dtype=torch.int32, device=device))


def sort_ids(ids: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    if rows < 2**31:
        # 32-bit keys halve the sort's passes. Clamping keeps a bad id from wrapping into range.
        ids = ids.clamp(-1, rows).int()
    return tuple(ids.sort(stable=True))  # type: ignore[return-value]


def launcher(plan: Plan, layout: Layout) -> Apply:
    """The step for `plan` on tables of `layout`. Triton compiles it at its first call."""
    shape = shape_of(plan, layout)
    compute_dtype = getattr(torch, plan.compute_dtype)
    column_tiles = triton.cdiv(shape.width, shape.columns)
    options = launch_options(shape)
    debias = jit_formula(plan.debias) if plan.debias else None
    fixed = as_constant(shape)
    constants = jit_formula(plan.decay), jit_formula(plan.update), debias, fixed

    def apply(
        buffers: Sequence[torch.Tensor],
        ids: torch.Tensor | None,
        values: torch.Tensor,
        coefficients: Coefficients,
        key: int,
    ) -> None:
        count = layout.rows if ids is None else ids.numel()
        if not count or not layout.size:
            return
        device = values.device
        with on_device(device):
            values = arrange(values, buffers[0], layout.flat)
            scalars = *_arguments(coefficients, compute_dtype, device), key
            tiles = -(-count // shape.rows)
            if ids is None:
                programs.update_dense[tiles, column_tiles](
                    tuple(buffers), values, layout.size, *scalars, *constants, **options
                )
                return
            ids, order = sort_ids(ids, layout.rows)
            blocks = count // programs.BLOCK.value
            block_sums = values.new_empty((max(blocks, 1), shape.width), dtype=compute_dtype)
            entries = ids, order, values, block_sums
            if blocks:
                programs.sum_blocks[blocks, column_tiles](*entries, fixed, **options)
            scouts = -(-count // programs.LONG.value)
            programs.update_sparse[scouts + tiles, column_tiles](
                tuple(buffers), *entries, count, layout.rows, *scalars, *constants, **options
            )

    return apply


def _arguments(
    coefficients: Coefficients, dtype: torch.dtype, device: torch.device
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    if dtype == torch.float32:
        return coefficients
    # See `rows._scalars`. From pinned memory, the copy does not wait.
    decay, update = coefficients
    host = torch.tensor(decay + update, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    pointers = host.to(device, non_blocking=True).unbind()
    return pointers[: len(decay)], pointers[len(decay) :]

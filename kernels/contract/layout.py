"""Seeing a parameter and its state as rows in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dualadam.spec import Plan

FLAT_WIDTH = 1024


class Layout(NamedTuple):
    """What tables must have in common, besides their plan, to share a launch."""

    device: torch.device
    width: int  # elements in a row
    # The (row, column) strides of each buffer. None if some buffer cannot be viewed as a matrix.
    strides: tuple[tuple[int, int], ...] | None
    index_dims: int | None  # how many leading dimensions an id stands for; None for dense gradients
    # A dense, elementwise step ignores the shape. It cuts memory into rows of `FLAT_WIDTH`, of
    # which the last may be short, so that parameters of all shapes share a launch.
    flat: bool
    grad_dtype: str

    @property
    def sparse(self) -> bool:
        return self.index_dims is not None

    @property
    def strided(self) -> bool:
        """Whether any buffer has gaps within a row."""
        return any(column != 1 for _, column in self.strides or ())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(
    plan: Plan,
    buffers: Sequence[torch.Tensor],
    index_dims: int | None,
    grad_dtype: torch.dtype,
) -> tuple[Layout, int]:
    """The layout of `buffers`, and their number of rows."""
    weight = buffers[0]
    strides: tuple[tuple[int, int], ...] | None
    flat = index_dims is None and plan.elementwise and all(_fills_like(x, weight) for x in buffers)
    if flat:
        rows = (weight.numel() + FLAT_WIDTH - 1) // FLAT_WIDTH
        width = FLAT_WIDTH
        strides = ((FLAT_WIDTH, 1),) * len(buffers)
    else:
        split = 1 if index_dims is None else index_dims
        rows = math.prod(weight.shape[:split])
        width = math.prod(weight.shape[split:])
        strides = _matrix_strides(plan, buffers, rows, width)
    dtype = dtype_name(grad_dtype)
    return Layout(weight.device, width, strides, index_dims, flat, dtype), rows


def _matrix_strides(
    plan: Plan, buffers: Sequence[torch.Tensor], rows: int, width: int
) -> tuple[tuple[int, int], ...] | None:
    try:
        views = [
            x.view(rows, 1 if buffer.per_row else width)
            for x, buffer in zip(buffers, plan.buffers, strict=True)
        ]
    except RuntimeError:
        return None
    return tuple((x.stride(0), x.stride(1) if x.size(1) > 1 else 1) for x in views)


def _fills_like(tensor: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether `tensor` fills one block of memory, in the same order as `weight`."""
    order = sorted(range(weight.dim()), key=weight.stride, reverse=True)
    return tensor.permute(order).is_contiguous()

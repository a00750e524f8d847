"""What the kernels need to know about a table's memory, and the entry that they offer."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from dualadam.spec import Coefficients, Plan

FLAT_WIDTH = 1024  # a dense, elementwise step sees memory as rows of this many elements


class UnsupportedError(RuntimeError):
    """A fused kernel cannot serve here. The message says why."""


class Layout(NamedTuple):
    """A table and its state, seen as rows."""

    rows: int
    width: int
    size: int  # elements in all; less than rows * width when a flat layout ends in a short row
    strides: tuple[tuple[int, int], ...]  # (row, column) for each of the plan's buffers
    sparse: bool
    flat: bool  # rows follow memory order, so the gradient must have the table's strides
    grad_dtype: str

    @property
    def strided(self) -> bool:
        """Whether any buffer has gaps within a row."""
        return any(column != 1 for _, column in self.strides)


class Apply(Protocol):
    """One step on one table: the entry of every executor."""

    def __call__(
        self,
        buffers: Sequence[torch.Tensor],
        ids: torch.Tensor | None,
        values: torch.Tensor,
        coefficients: Coefficients,
        key: int,
    ) -> None:
        """Update `buffers` (the table, then its state) in place.

        `ids` are contiguous int64, in any order and with repeats, or None for a dense gradient.
        `key` is the noise key of stochastic rounding.
        """


class CatchUp(Protocol):
    """Bringing rows of one table up to date: every executor's entry for `catch_up=True`."""

    def __call__(
        self,
        buffers: Sequence[torch.Tensor],
        ids: torch.Tensor | range,
        last: torch.Tensor,
        history: torch.Tensor,
        now: int,
        stamp: int,
    ) -> None:
        """Coast each row from step `last[row]` to step `now`, and set `last[row]` to `stamp`."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(
    plan: Plan, buffers: Sequence[torch.Tensor], sparse_dim: int | None, grad_dtype: torch.dtype
) -> Layout:
    """See `buffers` as rows. `sparse_dim` is how many dimensions the ids index; None if dense."""
    table, size = buffers[0], buffers[0].numel()
    sparse = sparse_dim is not None
    if not sparse and plan.elementwise and all(_fills_like(x, table) for x in buffers):
        strides = ((FLAT_WIDTH, 1),) * len(buffers)
        rows = -(-size // FLAT_WIDTH)
        return Layout(rows, FLAT_WIDTH, size, strides, False, True, dtype_name(grad_dtype))

    split = 1 if sparse_dim is None else sparse_dim
    rows, width = math.prod(table.shape[:split]), math.prod(table.shape[split:])
    try:
        views = [
            x.view(rows, 1 if buffer.per_row else width)
            for x, buffer in zip(buffers, plan.buffers, strict=True)
        ]
    except RuntimeError:
        raise UnsupportedError(
            f"a parameter of shape {tuple(table.shape)} and strides {table.stride()} cannot be "
            "viewed as rows; make it contiguous"
        ) from None
    strides = tuple((x.stride(0), x.stride(1) if x.size(1) > 1 else 1) for x in views)
    return Layout(rows, width, size, strides, sparse, False, dtype_name(grad_dtype))


def arrange(values: torch.Tensor, table: torch.Tensor, flat: bool) -> torch.Tensor:
    """`values` in the memory order that a kernel reads. This copies only if it must."""
    if not flat:
        return values.contiguous()
    if values.stride() == table.stride():
        return values
    return torch.empty_like(table, dtype=values.dtype).copy_(values)


def _fills_like(tensor: torch.Tensor, table: torch.Tensor) -> bool:
    """Whether `tensor` fills one block of memory, in the same order as `table`."""
    order = sorted(range(table.dim()), key=table.stride, reverse=True)
    return tensor.permute(order).is_contiguous()

"""The executor on plain torch ops, which serves any device and any strides."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from dualadam import spec
from dualadam.kernels.layout import Apply
from dualadam.torch.sparse import sum_duplicates, unravel


class Namespace:
    """`xp` for torch."""

    abs = torch.abs
    expm1 = torch.expm1
    maximum = torch.maximum
    sqrt = torch.sqrt
    where = torch.where
    static_range = range

    @staticmethod
    def to_bits(x: torch.Tensor) -> torch.Tensor:
        return x.view(torch.int32)

    @staticmethod
    def from_bits(x: torch.Tensor) -> torch.Tensor:
        return x.view(torch.float32)

    @staticmethod
    def shift_right(x: torch.Tensor, bits: int) -> torch.Tensor:
        return (x >> bits) & ((1 << 32 - bits) - 1)

    @staticmethod
    def cast(x: torch.Tensor, dtype: str) -> torch.Tensor:
        return x.to(getattr(torch, dtype))

    @staticmethod
    def row_mean(x: torch.Tensor) -> torch.Tensor:
        return x.mean(dim=1, keepdim=True)


def launcher(plan: spec.Plan, sparse_dim: int | None) -> Apply:
    """The step for `plan`. `sparse_dim` is how many dimensions the ids index; None if dense."""

    @torch.no_grad()
    def apply(
        buffers: Sequence[torch.Tensor],
        ids: torch.Tensor | None,
        values: torch.Tensor,
        coefficients: spec.Coefficients,
        key: int,
    ) -> None:
        if not values.numel():
            return
        table, split = buffers[0], 1 if sparse_dim is None else sparse_dim
        width = math.prod(table.shape[split:])
        index: Any = ...
        if ids is not None:
            ids, values = sum_duplicates(ids, values)
            index = unravel(ids, table.shape[:split])
        grad = Namespace.cast(values, plan.compute_dtype).reshape(-1, width)
        elements = noise_key = None
        if plan.rounds:
            rows = torch.arange(len(grad), device=grad.device) if ids is None else ids
            elements = (rows[:, None] * width + torch.arange(width, device=grad.device)).int()
            noise_key = elements.new_full((1,), key)

        listed = [buffer[index] for buffer in buffers]
        as_rows = [x.reshape(len(grad), -1) for x in listed]
        results = spec.step_rows(Namespace, plan, as_rows, grad, coefficients, elements, noise_key)
        for buffer, old, new in zip(buffers, listed, results, strict=True):
            buffer[index] = new.reshape(old.shape)

    return apply

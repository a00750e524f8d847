"""The formulas' functions, on torch tensors."""

from typing import Any

import torch


class Namespace:
    """`xp` for torch."""

    abs = torch.abs
    expm1 = torch.expm1
    sqrt = torch.sqrt
    where = torch.where
    static_range = range

    @staticmethod
    def maximum(x: Any, y: Any) -> torch.Tensor:
        return x.clamp(min=y) if torch.is_tensor(x) else y.clamp(min=x)  # one may be a number

    @staticmethod
    def minimum(x: Any, y: Any) -> torch.Tensor:
        return x.clamp(max=y) if torch.is_tensor(x) else y.clamp(max=x)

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
    def row_sum(x: torch.Tensor) -> torch.Tensor:
        return x.sum(dim=1, keepdim=True)

    @staticmethod
    def row_total(x: torch.Tensor, width: int) -> torch.Tensor:
        return Namespace.row_sum(x)

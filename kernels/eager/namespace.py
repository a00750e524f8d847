"""The formulas' functions, on torch tensors."""

import torch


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
    def row_sum(x: torch.Tensor) -> torch.Tensor:
        return x.sum(dim=1, keepdim=True)

"""Which rows an operator reads or writes. Tables and row gradients both answer these operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from dualadam.torch._private.types import OpOverload

aten = torch.ops.aten
_BY_LIST = aten.index, aten.index_put_  # these take a list with an index for each dimension
INDEXING = *_BY_LIST, aten.index_select, aten.index_fill_, aten.index_copy_, aten.index_add_
FROM_THE_END = *_BY_LIST, aten.index_fill_  # these take negative ids
SLICING = aten.select, aten.slice


def index_of(func: OpOverload, args: Sequence[Any]) -> Tensor | None:
    """For one of `INDEXING`: the ids, or the mask, with which it picks rows of `args[0]`."""
    by_list = func.overloadpacket in _BY_LIST
    tensor: Tensor = args[0]
    shape = tensor.shape
    if by_list:
        index = args[1][0]
    elif args[1] in (0, -len(shape)):  # The operator works along the first dimension.
        index = args[2]
    else:
        return None
    if type(index) is not Tensor or index.is_nested or not shape:
        return None
    is_mask = by_list and index.dtype is torch.bool and index.shape == shape[:1]
    are_ids = index.dtype in (torch.int64, torch.int32)
    return index.to(tensor.device) if is_mask or are_ids else None


def as_ids(index: Tensor, height: int) -> Tensor:
    if index.dtype is torch.bool:
        return index.nonzero().view(-1)
    return torch.where(index < 0, index + height, index).long()


def with_index(func: OpOverload, args: Sequence[Any], index: Tensor) -> tuple[object, ...]:
    """The arguments after the first, with another index in place of `index_of`."""
    if func.overloadpacket in _BY_LIST:
        return [index, *args[1][1:]], *args[2:]
    return args[1], index, *args[3:]


def range_of(func: OpOverload, tensor: Tensor, dim: int = 0, *bounds: Any) -> range | None:
    """For one of `SLICING`: the consecutive rows that it views."""
    if not tensor.dim() or dim not in (0, -tensor.dim()):
        return None
    rows = range(len(tensor))
    if func.overloadpacket is aten.select:
        return rows[bounds[0] :][:1] if -len(rows) <= bounds[0] < len(rows) else None
    defaults = (None, None, 1)
    start, stop, step = bounds + defaults[len(bounds) :]
    return rows[start:stop] if step == 1 else None

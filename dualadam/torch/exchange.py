"""Averaging sparse gradients over ranks with dense collectives, which NCCL and gloo both have."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from dualadam.kernels.gradient import Gradient
from dualadam.torch import internals, watch
from dualadam.torch.row_gradient import RowGradient
from dualadam.torch.sparse import summed, with_entries

_MISSING, _DENSE = -1, -2  # in place of a gradient's number of sparse dimensions
_ALIGNMENT = 8


@torch.no_grad()
def average_gradients(tables: Sequence[torch.Tensor], group: Any) -> None:
    """Give every rank the mean gradient of each table, in two collectives for all tables.

    The result lists the ranks' summed entries in rank order, so replicas get the same bits.
    """
    world, device = dist.get_world_size(group), tables[0].device
    grads: list[Any] = [_summed(table.grad) for table in tables]
    headers = _all_gather(torch.tensor([_header(grad) for grad in grads], device=device), group)

    outgoing: list[torch.Tensor] = []
    sparse = []
    for table, grad, header in zip(tables, grads, headers.permute(1, 2, 0).tolist(), strict=True):
        kinds, counts = set(header[0]) - {_MISSING}, header[1]
        if len(kinds) > 1 or _DENSE in kinds:  # as with tied weights
            table.grad = (torch.zeros_like(table) if grad is None else grad.to_dense()) / world
            dist.all_reduce(table.grad, group=group)
        elif kinds:
            sparse.append((table, kinds.pop(), counts))
            if grad is not None:
                outgoing += [internals.indices(grad), internals.values(grad).div_(world)]
    if not sparse:
        return

    # Every rank can work out every message's layout from the counts.
    shapes = [
        [
            part
            for table, dims, counts in sparse
            for part in (
                ((dims, counts[rank]), torch.int64),
                ((counts[rank], *table.shape[dims:]), table.dtype),
            )
        ]
        for rank in range(world)
    ]
    longest = max(sum(_padded_size(*part) for part in parts) for parts in shapes)
    message = torch.empty(max(longest, _ALIGNMENT), dtype=torch.uint8, device=device)
    own = (x for x in _views(message, shapes[dist.get_rank(group)]) if x.numel())
    for target, source in zip(own, (x for x in outgoing if x.numel()), strict=True):
        target.copy_(source)
    received = [_views(*pair) for pair in zip(_all_gather(message, group), shapes, strict=True)]
    for index, (table, _, _) in enumerate(sparse):
        indices = torch.cat([parts[2 * index] for parts in received], dim=1)
        values = torch.cat([parts[2 * index + 1] for parts in received])
        if len(indices) == 1 and any(x.wants_row_gradients for x in watch.watchers_of(table)):
            table.grad = RowGradient.of(table.shape, table.stride(), Gradient(indices[0], values))
        else:
            table.grad = with_entries(table, indices, values)


def _summed(grad: torch.Tensor | None) -> torch.Tensor | None:
    """A sparse or row gradient as a sparse tensor without duplicates, and any other as it is."""
    if isinstance(grad, RowGradient):
        ids: Any
        ids, sums, _, _ = grad.rows().summed()
        return with_entries(grad, ids[None], sums.to(grad.dtype))
    return summed(grad) if grad is not None and grad.is_sparse else grad


def _header(grad: torch.Tensor | None) -> tuple[int, int]:
    if grad is None:
        return _MISSING, 0
    return (grad.sparse_dim(), internals.entry_count(grad)) if grad.is_sparse else (_DENSE, 0)


def _all_gather(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    gathered = tensor.new_empty((dist.get_world_size(group), *tensor.shape))
    dist.all_gather(list(gathered), tensor, group=group)
    return gathered


def _padded_size(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _views(
    message: torch.Tensor, parts: Sequence[tuple[tuple[int, ...], torch.dtype]]
) -> list[torch.Tensor]:
    views, start = [], 0
    for shape, dtype in parts:
        views.append(message[start:].view(dtype)[: math.prod(shape)].view(shape))
        start += _padded_size(shape, dtype)
    return views

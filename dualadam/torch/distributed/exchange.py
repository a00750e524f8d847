"""Averaging sparse gradients over ranks with dense collectives, which NCCL and gloo both have."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dualadam.kernels import sums
from dualadam.kernels.contract import card
from dualadam.kernels.contract.gradient import Gradient
from dualadam.torch.gradients import sparse
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.tables.tracker import tracker_of

Tensor = torch.Tensor
_MISSING, _DENSE = -1, -2  # in place of a gradient's number of sparse dimensions
_ALIGNMENT = 8
_all_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class _Offer(NamedTuple):
    """What this rank has for one table."""

    dims: int
    is_rows: bool = False  # whether it is a row gradient
    sums: Any = None


def check_devices(devices: Iterable[torch.device], group: Any) -> None:
    served = {entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")}
    for kind in {device.type for device in devices} - served:
        raise ValueError(
            f"A table is on the {kind}, for which the process group has no backend. Move it, or "
            'call `init_process_group("cpu:gloo,cuda:nccl")`.'
        )


@torch.no_grad()
def average_gradients(tables: Sequence[Tensor], group: Any) -> None:
    """Give every rank the mean gradient of each table, in two collectives for each device.

    The result lists the ranks' summed entries in rank order, so replicas get the same bits.
    """
    for device in dict.fromkeys(table.device for table in tables):
        _average([table for table in tables if table.device == device], group)


def _average(tables: list[Tensor], group: Any) -> None:
    world, rank = dist.get_world_size(group), dist.get_rank(group)
    offers = [_offer(table) for table in tables]
    # The only wait for a card: the host must know how long the messages are.
    headers = _all_gather(_header(offers, tables[0].device), group).permute(2, 1, 0).tolist()

    outgoing: list[Tensor] = []
    listed = []
    for table, offer, (all_dims, are_rows, counts) in zip(tables, offers, headers, strict=True):
        kinds = set(all_dims) - {_MISSING}
        own = offer.sums and [x[: counts[rank]] for x in offer.sums.gradient[:2]]
        if len(kinds) > 1 or _DENSE in kinds:  # as with tied weights
            table.grad = _dense(table, offer.dims, own) / world
            dist.all_reduce(table.grad, group=group)
        elif kinds:
            listed.append((table, kinds.pop(), any(are_rows), counts))
            if own:
                outgoing += own[0], own[1].div_(world)
    if not listed:
        return

    # Every rank can work out every message's layout from the counts.
    shapes = [
        [
            part
            for table, dims, _, counts in listed
            for part in (
                ((counts[sender],), torch.int64),
                ((counts[sender], *table.shape[dims:]), table.dtype),
            )
        ]
        for sender in range(world)
    ]
    longest = max(sum(_padded_size(*part) for part in parts) for parts in shapes)
    message = torch.empty(max(longest, _ALIGNMENT), dtype=torch.uint8, device=tables[0].device)
    targets = (x for x in _views(message, shapes[rank]) if x.numel())
    for target, source in zip(targets, (x for x in outgoing if x.numel()), strict=True):
        target.copy_(source)
    received = [_views(*pair) for pair in zip(_all_gather(message, group), shapes, strict=True)]
    for index, (table, dims, is_rows, _) in enumerate(listed):
        ids, vectors = (torch.cat([parts[2 * index + i] for parts in received]) for i in (0, 1))
        tracker = tracker_of(table)
        if dims == 1 and (is_rows or (tracker and tracker.wants_row_gradients)):
            table.grad = RowGradient.of(table.shape, table.stride(), Gradient(ids, vectors))
        else:
            table.grad = sparse.from_ids(table, dims, ids, vectors)


def _offer(table: Tensor) -> _Offer:
    if isinstance(grad := table.grad, RowGradient):
        return _Offer(1, True, sums.summed(grad.rows(), len(grad)))
    if grad is not None and grad.is_sparse:
        return _Offer(grad.sparse_dim(), False, sparse.sums_of(grad))
    return _Offer(_MISSING if grad is None else _DENSE)


def _header(offers: list[_Offer], device: torch.device) -> Tensor:
    """For each table its sparse dimensions, then whether it has rows, then its distinct ids."""
    known = [(x.dims, x.is_rows, len(x.sums.gradient.ids) if x.sums else 0) for x in offers]
    header = card.upload(torch.tensor(list(zip(*known, strict=True)), device="cpu"), device)
    for number, offer in enumerate(offers):
        if offer.sums and offer.sums.distinct is not None:
            header[2, number] = offer.sums.distinct
    return header


def _dense(table: Any, dims: int, own: list[Tensor] | None) -> Tensor:
    if own:
        return sparse.from_ids(table, dims, *own).to_dense()
    return torch.zeros_like(table) if table.grad is None else table.grad


def _all_gather(tensor: Tensor, group: Any) -> Tensor:
    gathered = tensor.new_empty((dist.get_world_size(group), *tensor.shape))
    _all_gather_into(gathered.view(-1), tensor.view(-1), group=group)
    return gathered


def _padded_size(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _views(message: Tensor, parts: Sequence[tuple[tuple[int, ...], torch.dtype]]) -> list[Tensor]:
    views, start = [], 0
    for shape, dtype in parts:
        views.append(message[start:].view(dtype)[: math.prod(shape)].view(shape))
        start += _padded_size(shape, dtype)
    return views

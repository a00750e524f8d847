"""Averaging sparse gradients over ranks with dense collectives, which NCCL and gloo both have."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dualadam.kernels import sums
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.gradient import Gradient, Sums
from dualadam.torch.core.table import table_of
from dualadam.torch.gradients import sparse
from dualadam.torch.gradients.row_gradient import RowGradient

# These take the place of a gradient's number of sparse dimensions.
_MISSING = -1
_DENSE = -2
_PLAIN = -1  # takes the place of a table's history of reads, which as a hash is never this


class _Offer(NamedTuple):
    """What this rank has for one table."""

    dims: int
    is_rows: bool = False  # whether it is a row gradient
    sums: Sums | None = None  # its entries, unless it is missing or dense


def served_devices(group: dist.ProcessGroup | None) -> set[str]:
    return {entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")}


def check_devices(devices: Iterable[torch.device], group: dist.ProcessGroup | None) -> None:
    for kind in {device.type for device in devices} - served_devices(group):
        raise ValueError(
            f"A table is on the {kind}, for which the process group has no backend. Move it, or "
            'call `init_process_group("cpu:gloo,cuda:nccl")`.'
        )


@torch.no_grad()
def average_gradients(
    tables: Sequence[Tensor], group: dist.ProcessGroup | None, awaits_more: bool
) -> bool:
    """Give every rank the mean gradient of each table, in two collectives for each device.

    The result lists the ranks' summed entries in rank order, so replicas get the same bits.
    `awaits_more` says that this rank expects another backward pass. Returns whether any rank does.
    """
    for owner in filter(None, map(table_of, tables)):
        # The owner must learn of its replicas before any row has fallen behind.
        owner.replicate(dist.get_world_size(group) > 1)
    is_awaited = False
    for device in dict.fromkeys(table.device for table in tables):
        here = [table for table in tables if table.device == device]
        offers = [_offer(table) for table in here]
        # This is the only wait for a GPU: the host must know how long the messages are.
        headers = _all_gather(_header(here, offers, awaits_more), group).permute(2, 1, 0).tolist()
        _average(here, offers, headers, group)
        *_, awaiting_ranks = headers[0]
        is_awaited = any(awaiting_ranks)
    return is_awaited


def _average(
    tables: list[Tensor],
    offers: list[_Offer],
    headers: list[list[list[int]]],
    group: dist.ProcessGroup | None,
) -> None:
    world = dist.get_world_size(group)
    rank = dist.get_rank(group)
    outgoing: list[Tensor] = []
    listed = []
    for table, offer, header in zip(tables, offers, headers, strict=True):
        all_dims, are_rows, counts, reads, _ = header
        owner = table_of(table)
        if owner and len(set(reads)) > 1:
            owner.realign()
        kinds = set(all_dims) - {_MISSING}
        own = None
        if offer.sums:
            ids, vectors, _, _ = offer.sums.gradient
            assert ids is not None
            own = ids[: counts[rank]], vectors[: counts[rank]]
        if len(kinds) > 1 or _DENSE in kinds:  # Tied weights, for one, give a dense gradient.
            # NCCL needs contiguous memory.
            total = _dense(table, offer.dims, own).contiguous() / world
            dist.all_reduce(total, group=group)
            table.grad = total if table.is_contiguous() else torch.empty_like(table).copy_(total)
        elif kinds:
            listed.append((table, kinds.pop(), any(are_rows), counts))
            if own:
                ids, vectors = own
                outgoing += ids, vectors.div_(world).to(table.dtype)
    if not listed:
        return

    # Every rank can work out the bytes of each part of every message from the counts.
    sizes: list[list[int]] = [[] for _ in range(world)]
    for table, dims, _, counts in listed:
        for parts, count in zip(sizes, counts, strict=True):
            bytes_of_ids = 8 * count
            bytes_of_vectors = count * math.prod(table.shape[dims:]) * table.element_size()
            parts += bytes_of_ids, bytes_of_vectors
    spare = max(1, *map(sum, sizes)) - sum(sizes[rank])
    outgoing.append(torch.empty(spare, dtype=torch.uint8, device=tables[0].device))
    message = torch.cat([x.reshape(-1).view(torch.uint8) for x in outgoing])
    messages = zip(_all_gather(message, group), sizes, strict=True)
    parts_by_rank = (received[: sum(lengths)].split(lengths) for received, lengths in messages)
    # This yields the ids of all ranks and then their vectors, for one table after another.
    joined = map(torch.cat, zip(*parts_by_rank, strict=True))
    for table, dims, is_rows, _ in listed:
        ids = next(joined).view(torch.int64)
        vectors = next(joined).view(table.dtype).view(len(ids), *table.shape[dims:])
        owner = table_of(table)
        if dims == 1 and (is_rows or (owner and owner.replaces_sparse_gradients)):
            reference = owner.reference if owner else None
            gradient = Gradient(ids, vectors)
            table.grad = RowGradient.of(table.shape, table.stride(), gradient, owner=reference)
        else:
            table.grad = sparse.from_ids(table, dims, ids, vectors)


def _offer(table: Tensor) -> _Offer:
    grad = table.grad
    if isinstance(grad, RowGradient):
        return _Offer(1, True, sums.summed(grad.rows(), len(grad)))
    if grad is not None and grad.is_sparse:
        return _Offer(grad.sparse_dim(), False, sparse.sums_of(grad))
    return _Offer(_MISSING if grad is None else _DENSE)


def _header(tables: list[Tensor], offers: list[_Offer], awaits_more: bool) -> Tensor:
    """A column for each table, which tells the other ranks what this one has for it."""
    columns = []
    for table, offer in zip(tables, offers, strict=True):
        distinct = 0
        if offer.sums:
            ids = offer.sums.gradient.ids
            assert ids is not None
            distinct = len(ids)
        owner = table_of(table)
        # A table that is plain on this rank alone has been flushed, so the others must be too.
        reads = owner.history_of_reads if owner else _PLAIN
        columns.append((offer.dims, offer.is_rows, distinct, reads, awaits_more))
    on_the_host = torch.tensor(list(zip(*columns, strict=True)), device="cpu")
    header = cuda.upload(on_the_host, tables[0].device)
    for number, offer in enumerate(offers):
        if offer.sums and offer.sums.distinct is not None:
            header[2, number] = offer.sums.distinct
    return header


def _dense(table: Tensor, dims: int, own: tuple[Tensor, Tensor] | None) -> Tensor:
    if own:
        return sparse.from_ids(table, dims, *own).to_dense()
    return torch.zeros_like(table) if table.grad is None else table.grad


def _all_gather(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    gathered = tensor.new_empty((dist.get_world_size(group), *tensor.shape))
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    all_gather(gathered.view(-1), tensor.view(-1), group=group)
    return gathered

"""Making a `Lookup`: catching its rows up, reading them, and giving them a row gradient."""

import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dualadam.kernels import choice
from dualadam.kernels.contract.executor import Pooling
from dualadam.kernels.eager import bags as on_torch_ops
from dualadam.kernels.eager.bags import Bags, bounds_of
from dualadam.kernels.eager.gradients import Entries, entries_of_bags, flat_copy
from dualadam.torch._private import dtensors, internals
from dualadam.torch.core import leaving, request
from dualadam.torch.core.aliases import LINK, plain
from dualadam.torch.core.backward import attach_row_gradient, attach_sparse_gradient, linked
from dualadam.torch.core.request import EMBEDDING, INDEX, ROW_MODES, SELECT, Lookup
from dualadam.torch.core.table import Table, table_of
from dualadam.torch.gradients import row_index

# With more ids, the short path gains little over torch's own lookup with a sparse gradient.
_MOST_SPARSE_IDS = 2048

# The short path.


def on_short_path(lookup: Lookup[Any]) -> Tensor | None:
    """The result in one native call, if the table is steady and the lookup is a common one.

    It has the bits that torch would give. Nothing may be tracing or transforming the call.
    """
    weight = lookup.weight
    ids = lookup.ids
    link = getattr(weight, LINK, None)
    if not link:
        return None
    table: Table = link.owner
    if weight is not table.param or table.trainer_id != threading.get_ident():
        return None
    if type(ids) is not Tensor or not ids.is_cpu or ids.is_nested or ids.is_sparse:
        return None
    if lookup.max_norm is not None or lookup.scale_grad_by_freq:
        return None
    # A layer with `sparse=True` keeps torch's sparse gradient, unless `auto_sparse` replaces that.
    stays_sparse = lookup.sparse and not table.replaces_sparse_gradients
    if stays_sparse:
        if lookup.mode != EMBEDDING or ids.numel() > _MOST_SPARSE_IDS:
            return None
    elif not table.wants_row_gradients:
        return None
    if ids.dtype is torch.int32:
        ids = ids.long()
    elif ids.dtype is not torch.int64:
        return None

    mode = lookup.mode
    padding = lookup.padding_idx
    pooling = None
    if mode == EMBEDDING:
        is_common = weight.dim() == 2 and (padding is None or 0 <= padding < len(weight))
    elif mode in ROW_MODES:
        # Indexing gives its result the order in memory that the ids have.
        is_common = ids.dim() == 1 or (
            mode == INDEX and ids.dim() > 1 and lookup.ids.is_contiguous()
        )
    else:
        pooling = _pooling_of(lookup)
        is_common = pooling is not None
    if not is_common or lookup.columns:
        return None
    trains = torch.is_grad_enabled() and weight.requires_grad
    if trains and pooling is None and ids.numel() >= table.most_vectors:
        return None

    with table.lock:
        gather = table.gather
        memory = weight if link.memory is None else link.memory
        gathered = gather(memory, ids.contiguous(), pooling) if gather else None
    if gathered is None:
        return None  # if an id is bad, torch will say so
    result, rows, source = gathered
    if not trains:
        leaving.book_calls(table, mode)
        return result
    if stays_sparse:
        table.ledger.counts.lookups += 1
        if internals.checkpoint_hooks():
            table.note_checkpoint()
        return attach_sparse_gradient(weight, lookup.ids, (result, padding))
    entries: Entries | Tensor
    if pooling is None:
        entries = rows if padding is None else Entries(rows, padding)
    else:
        _, length, offsets, mean = pooling
        offsets = offsets.clone() if mean and offsets is not None else None
        entries = Entries(rows, None, source, mean, length, offsets)
    result = attach_row_gradient(weight, (result, (weight, entries), table.reference))
    if internals.checkpoint_hooks():
        table.note_checkpoint(result.grad_fn)
    counts = table.ledger.counts
    counts.lookups += 1
    if not counts.lookups % leaving.SAMPLE_EVERY:
        leaving.sample_lookup(table, result)
    return result


def _pooling_of(lookup: Lookup[Tensor]) -> Pooling | None:
    """None for bags that the kernel does not pool as torch does."""
    ids = lookup.ids
    offsets = lookup.offsets
    mean = lookup.mode == "mean"
    # With sample weights, torch fuses each multiplication and addition, so its bits differ.
    if lookup.mode == "max" or lookup.padding_idx is not None or lookup.sample_weights is not None:
        return None
    if lookup.heights or lookup.weight.dim() != 2:
        return None
    if offsets is None:
        if ids.dim() != 2 or not ids.numel():
            return None
        bags, length = ids.shape
        return Pooling(bags, length, None, mean)
    if not (are_ids(offsets) and offsets.is_cpu and offsets.dim() == ids.dim() == 1):
        return None
    bags = len(offsets) - lookup.include_last_offset
    if bags < 1 or has_ids_beyond(lookup):
        return None
    return Pooling(bags, 0, offsets[:bags].long().contiguous(), mean)


# The general way.


def recognize(
    func: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> Lookup[Tensor] | None:
    """The lookup that this call of eager code is, if it is one."""
    lookup = request.read(func, args, kwargs)
    if lookup is None or not isinstance(lookup.weight, Tensor):
        return None
    weight = lookup.weight
    if dtensors.is_dtensor(weight):
        return None  # these ids are not those of the local rows
    if lookup.mode == INDEX:
        lookup.ids = _as_index(lookup.ids, weight)
    if not (are_ids(lookup.ids) and weight.dim() and lookup.ids.device == weight.device):
        return None
    if lookup.padding_idx is not None and not -len(weight) <= lookup.padding_idx < len(weight):
        return None  # torch's own functions differ in what they make of this
    return lookup


def _as_index(index: object, weight: Tensor) -> Tensor | None:
    """The ids that `weight[index]` reads, if it reads whole rows into new memory."""
    device = weight.device
    if isinstance(index, list) and index and set(map(type, index)) in ({int}, {bool}):
        index = torch.tensor(index, device=device)
    elif isinstance(index, np.ndarray) and index.dtype in (np.int64, np.int32, np.bool_):
        index = torch.tensor(index.copy(), device=device)
    # A single id gives a view, which could be written later.
    if type(index) is not Tensor or not index.dim():
        return None
    is_mask = index.dtype is torch.bool and index.layout is torch.strided and not index.is_nested
    if is_mask and index.shape == weight.shape[:1] and not internals.is_tracing():
        index = index.nonzero().view(-1)
    return index.to(device) if are_ids(index) else None


def are_ids(ids: object) -> bool:
    return type(ids) is Tensor and ids.dtype in (torch.int64, torch.int32) and not ids.is_nested


def has_ids_beyond(lookup: Lookup[Tensor]) -> bool:
    """Whether ids follow the last bag, which is torch's to interpret. CUDA adds them to it."""
    offsets = lookup.offsets
    if not lookup.include_last_offset or offsets is None or not offsets.is_cpu or not len(offsets):
        return False
    return int(offsets[-1]) != lookup.ids.numel()


def look_up(lookup: Lookup[Tensor], trains: bool) -> Tensor:
    """Catch the rows up, and read them with a row gradient.

    `trains` says that a backward pass is to follow, even if autograd does not record this call.
    """
    if lookup.heights:
        return _look_up_merged(lookup, trains)
    if lookup.columns and lookup.weight.requires_grad and torch.is_grad_enabled():
        rows = look_up(dataclasses.replace(lookup, columns=()), trains)
        return _columns_of(rows, lookup)
    table = table_of(lookup.weight)
    if not table:
        return _with_row_gradient(lookup)
    table.note_lookup(trains)
    read = functools.partial(_with_row_gradient, lookup)
    with table.lock:
        if table.recorder:
            table.recorder.before_lookup(trains)
        return table.read_rows(_rows_of(lookup), read, trains, lookup.max_norm is not None)


def _columns_of(rows: Tensor, lookup: Lookup[Tensor]) -> Tensor:
    """Like torch's result, this one is no view, and has no gaps in its memory."""
    every_row = (slice(None),) * lookup.ids.dim()
    return rows[(*every_row, *lookup.columns)].clone()


def _rows_of(lookup: Lookup[Tensor]) -> Tensor:
    if lookup.mode == INDEX:
        return row_index.as_ids(lookup.ids, len(lookup.weight))
    return lookup.ids


def _padding_of(lookup: Lookup[Tensor]) -> int | None:
    padding = lookup.padding_idx
    return padding + len(lookup.weight) if padding is not None and padding < 0 else padding


def _with_row_gradient(lookup: Lookup[Tensor]) -> Tensor:
    if lookup.mode == "max" or lookup.scale_grad_by_freq or has_ids_beyond(lookup):
        return _through_distinct_rows(lookup)
    result = on_torch(dataclasses.replace(lookup, weight=_memory_for(lookup)))
    if not torch.is_grad_enabled():
        return result
    return linked(result, lookup.weight, entries_of(lookup, len(result) if result.dim() else 1))


def _memory_for(lookup: Lookup[Tensor]) -> Tensor:
    """Autograd keeps this for the gradient of sample weights, so no write may wait in a record."""
    table = table_of(lookup.weight)
    scale = lookup.sample_weights
    if not (table and table.recorder and scale is not None and scale.requires_grad):
        return plain(lookup.weight)
    table.note_view()
    return plain(lookup.weight).detach()


def on_torch(lookup: Lookup[Tensor]) -> Tensor:
    """The result by torch's own function, with a dense gradient."""
    weight = lookup.weight
    ids = lookup.ids
    if lookup.mode == INDEX:
        return weight[(ids, *lookup.columns)]
    if lookup.mode == SELECT:
        return weight.index_select(0, ids)
    norm = lookup.max_norm, lookup.norm_type
    if lookup.mode == EMBEDDING:
        return functional.embedding(
            ids, weight, lookup.padding_idx, *norm, lookup.scale_grad_by_freq
        )
    return functional.embedding_bag(
        ids,
        weight,
        lookup.offsets,
        *norm,
        lookup.scale_grad_by_freq,
        lookup.mode,
        per_sample_weights=lookup.sample_weights,
        include_last_offset=lookup.include_last_offset,
        padding_idx=lookup.padding_idx,
    )


def entries_of(lookup: Lookup[Tensor], bags: int) -> Entries:
    """What the backward pass needs. `bags` is the length of the result."""
    if lookup.heights:
        weight = plain(lookup.weight)
        batch = bags_of(lookup)
        bounds = bounds_of(tuple(lookup.heights), weight.device)
        return _entries_of_merged(batch, *choice.for_bags(weight).locate(weight, batch, bounds))
    padding = _padding_of(lookup)
    if lookup.mode in ROW_MODES:
        return Entries(flat_copy(_rows_of(lookup), torch.int64), padding)
    mean = lookup.mode == "mean"
    return entries_of_bags(lookup.ids, bags, padding, mean, lookup.offsets, lookup.sample_weights)


def _through_distinct_rows(lookup: Lookup[Tensor]) -> Tensor:
    """Look each distinct row up once, and let torch finish on that small table.

    This serves the forms whose gradient is not one vector for each entry or bag.
    """
    padding = _padding_of(lookup)
    rows, positions = lookup.ids.unique(return_inverse=True)
    norm = lookup.max_norm, lookup.norm_type
    small = _with_row_gradient(Lookup(rows, lookup.weight, padding, *norm))
    if padding is not None:
        found = (rows == padding).nonzero().view(-1).tolist()
        if found:
            padding = found[0]
        else:
            # torch takes another route for a table with a padding row, even if no id names that.
            padding = len(small)
            small = torch.cat([small, small.new_zeros((1, *small.shape[1:]))])
    return on_torch(
        dataclasses.replace(lookup, weight=small, ids=positions, padding_idx=padding, max_norm=None)
    )


# The lookup of an `EmbeddingBags`.


def bags_of(lookup: Lookup[Tensor]) -> Bags:
    ids = lookup.ids
    offsets = lookup.offsets
    number, length = ids.shape if offsets is None else (offsets.shape[0], 0)
    return Bags(ids, number, offsets, length, lookup.sample_weights, lookup.mode == "mean")


def _entries_of_merged(bags: Bags, rows: Tensor, source: Tensor | None) -> Entries:
    offsets = bags.offsets.clone() if bags.mean and bags.offsets is not None else None
    weights = None if bags.scale is None else bags.scale.clone()
    return Entries(rows, None, source, bags.mean, bags.length, offsets, weights)


def _look_up_merged(lookup: Lookup[Tensor], trains: bool) -> Tensor:
    weight = lookup.weight
    bags = bags_of(lookup)
    bounds = bounds_of(tuple(lookup.heights), weight.device)
    learns_scale = bags.scale is not None and bags.scale.requires_grad
    kernels = on_torch_ops if learns_scale else choice.for_bags(weight)

    def read() -> Tensor:
        pooled, found = kernels.look_up(plain(weight), bags, bounds)
        if not torch.is_grad_enabled():
            return cast(Tensor, pooled)
        return linked(pooled, weight, _entries_of_merged(bags, *found))

    table = table_of(weight)
    try:
        if dtensors.is_dtensor(weight):  # its layer's `forward` reroutes torch's lookups
            return on_torch_ops.look_up(weight, bags, bounds)[0]
        if not table:
            return read()
        table.note_lookup(trains)
        with table.lock:
            if table.recorder:
                table.recorder.before_lookup(trains)
            return table.read_rows(kernels.locate(plain(weight), bags, bounds).rows, read, trains)
    except (IndexError, RuntimeError):  # torch's ops raise either
        refusal = on_torch_ops.refusal(weight, bags, bounds) if weight.is_cpu else None
        if refusal:
            raise refusal from None
        raise

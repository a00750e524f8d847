"""Looking up bags of ids in many tables that lie one after another in one weight, on torch ops.

Bags come sample by sample, so bag `b` belongs to table `b % tables`. `cpu.bags` has `locate` and
`look_up` on the CPU kernel.
"""

import functools
import itertools
from typing import NamedTuple

import torch
from torch.nn import functional

Tensor = torch.Tensor
Heights = tuple[int, ...]


class Bags(NamedTuple):
    """A batch. Its tensors are contiguous."""

    ids: Tensor  # int64, read flat
    number: int  # of bags
    offsets: Tensor | None  # int64: where each bag starts. None if all have `length` ids
    length: int
    scale: Tensor | None = None  # a flat factor for each id
    mean: bool = False


class Found(NamedTuple):
    """Where the ids of a batch lead, as the `ids` and `source` of their gradient, in new memory."""

    rows: Tensor
    source: Tensor | None


@functools.cache
def bounds_of(heights: Heights, device: torch.device) -> Tensor:
    """Each table's first row, and then the number of all rows."""
    return torch.tensor([0, *itertools.accumulate(heights)], device=device)


def locate(weight: Tensor, bags: Bags, bounds: Tensor) -> Found:
    """An id beyond its own table gets a row beyond the weight, as all do if the offsets are bad.

    So `look_up` fails on it as torch's own layers do, and nothing waits for the device.
    """
    ids = bags.ids.view(-1)
    tables = len(bounds) - 1
    source = bag_of_each_id(ids, bags.number, bags.offsets, bags.length)
    first = bounds[:-1]
    heights = bounds.diff()
    if source is None or bags.offsets is None:
        ids = ids.view(bags.number // tables, tables, bags.length)
        first = first[:, None]
        heights = heights[:, None]
    else:
        table = source % tables
        first = first[table]
        heights = heights[table]
    inside = (ids >= 0) & (ids < heights)
    if bags.offsets is not None:
        inside &= in_order(bags.offsets, ids.numel())
    return Found(torch.where(inside, ids + first, bounds[-1]).view(-1), source)


def look_up(weight: Tensor, bags: Bags, bounds: Tensor) -> tuple[Tensor, Found]:
    """A vector for each bag, and what `locate` finds."""
    found = locate(weight, bags, bounds)
    _, number, offsets, length, scale, mean = bags
    if found.source is None:
        vectors = functional.embedding(found.rows, weight)
        if scale is not None:
            vectors = vectors * scale[:, None]
        return vectors, found
    if offsets is None:
        offsets = torch.arange(number, device=weight.device) * length
    mode = "mean" if mean else "sum"
    pooled = functional.embedding_bag(
        found.rows, weight, offsets, mode=mode, per_sample_weights=scale
    )
    return pooled, found


def refusal(weight: Tensor, bags: Bags, bounds: Tensor) -> Exception | None:
    """What is wrong with the values of a batch, if anything is."""
    ids = bags.ids.view(-1)
    offsets = bags.offsets
    if offsets is not None and not in_order(offsets, len(ids)):
        return ValueError(
            f"The offsets must start at 0 and rise to at most the number of ids, {len(ids)}. They "
            "are where the bags start, and not the bags' lengths."
        )
    rows, source = locate(weight, bags, bounds)
    for entry in (rows == bounds[-1]).nonzero()[:1, 0].tolist():
        sample, table = divmod(entry if source is None else int(source[entry]), len(bounds) - 1)
        return IndexError(
            f"Sample {sample} has id {int(ids[entry])} for table {table}, which has "
            f"{int(bounds.diff()[table])} rows. Ids count from 0 within each table."
        )
    return None


def bag_of_each_id(ids: Tensor, number: int, offsets: Tensor | None, length: int) -> Tensor | None:
    """None if every bag has one id."""
    if offsets is not None:
        # Not `repeat_interleave`, which writes out of bounds if the offsets are out of order.
        starts = offsets.new_zeros(ids.numel() + 1, dtype=torch.int64)
        starts.index_add_(0, offsets, starts.new_ones(offsets.shape))
        return starts[:-1].cumsum(0).sub_(1)
    if length == 1:
        return None
    each = torch.arange(number, device=ids.device)[:, None].expand(number, length)
    return each.contiguous().view(-1)  # For one bag, `reshape` would keep the stride of zero.


def in_order(offsets: Tensor, count: int) -> Tensor:
    """Whether the offsets start at zero, and rise to at most `count`."""
    return (offsets[:1] == 0).all() & (lengths(offsets, count) >= 0).all()


def lengths(offsets: Tensor, count: int) -> Tensor:
    """The number of ids in each bag, if there are `count` in all."""
    return offsets.diff(append=offsets.new_full((1,), count)).long()

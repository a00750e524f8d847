"""The lookups that a compiled graph may hold, and turning each into our operator."""

import dataclasses

import torch
from torch import Tensor, fx

from dualadam.kernels.eager import bags as on_torch_ops
from dualadam.kernels.eager.bags import bounds_of
from dualadam.torch._private.dynamo import value_of
from dualadam.torch.core import request
from dualadam.torch.core.lookup import bags_of
from dualadam.torch.core.request import EMBEDDING, INDEX, SELECT, Lookup
from dualadam.torch.features import lookup_operator


def read(node: fx.Node, table: fx.Node) -> Lookup[fx.Node] | None:
    """The lookup in `table` that this node makes, if that is its only use of the table."""
    lookup: Lookup[fx.Node] | None
    if node.target is pool_bags:
        lookup = request.of_merged(*node.args)  # type: ignore[arg-type]
    else:
        lookup = request.read(node.target, node.args, node.kwargs)
    if lookup is None or lookup.weight is not table or lookup.columns:
        return None
    if table in (lookup.offsets, lookup.sample_weights):
        return None
    ids = value_of(lookup.ids)
    weight = value_of(table)
    if ids is None or weight is None or not weight.dim() or ids.device != weight.device:
        return None
    if not all(type(size) is int for size in weight.shape):
        return None  # the compiler has been told to treat a parameter's shape as dynamic
    options = lookup.mode, lookup.include_last_offset, lookup.padding_idx, lookup.sparse
    if any(isinstance(option, fx.Node) for option in options):
        return None
    if ids.dtype not in (torch.int64, torch.int32) or not _has_form(lookup, ids.dim()):
        return None
    has_last = lookup.include_last_offset and lookup.offsets is not None
    return dataclasses.replace(lookup, include_last_offset=has_last)


def _has_form(lookup: Lookup[fx.Node], dimensions: int) -> bool:
    """Whether the operator has this form of lookup, for ids with so many dimensions."""
    if lookup.mode == "max" or lookup.max_norm is not None or lookup.scale_grad_by_freq:
        return False
    if lookup.mode == EMBEDDING or lookup.heights:
        return True
    if lookup.mode == INDEX:
        return dimensions > 0
    if lookup.mode == SELECT:
        return dimensions == 1
    sample_weights = value_of(lookup.sample_weights)
    if sample_weights is not None and sample_weights.requires_grad:
        return False
    return dimensions == (2 if lookup.offsets is None else 1)


def replace(node: fx.Node, table: fx.Node, token: fx.Node) -> None:
    """Make a node that `read` accepts call our operator instead."""
    lookup = read(node, table)
    weight = value_of(table)
    assert lookup is not None
    assert weight is not None
    node.op = "call_function"
    node.target = lookup_operator.LOOKUP
    node.kwargs = {}
    node.args = (
        *(token, lookup.ids, lookup.offsets, lookup.sample_weights),
        *(list(weight.shape[1:]), weight.dtype),
        *(lookup.mode, lookup.include_last_offset, lookup.padding_idx),
        *(list(lookup.heights), lookup.sparse),
    )


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def pool_bags(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    scale: Tensor | None,
    mode: str,
    heights: tuple[int, ...],
) -> Tensor:
    """The lookup of an `EmbeddingBags` on torch's ops, which a graph holds as one node."""
    bags = bags_of(request.of_merged(weight, ids, offsets, scale, mode, heights))
    bounds = bounds_of.__wrapped__(heights, ids.device)  # no fake one is cached
    return on_torch_ops.look_up(weight, bags, bounds)[0]


def pools_bags(table: fx.Node) -> bool:
    """Whether this node is the weight of an `EmbeddingBags`."""
    return any(user.target is pool_bags for user in table.users)

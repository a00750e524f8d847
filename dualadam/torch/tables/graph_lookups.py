"""The lookups that a compiled graph may hold, and turning each into our operator."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from dualadam.kernels.eager import bags as on_torch_ops
from dualadam.kernels.eager.bags import Bags, bounds_of
from dualadam.torch._private.dynamo import value_of
from dualadam.torch.tables import operators


class _Lookup(NamedTuple):
    """The arguments of `operators.lookup`, as nodes of a graph and constants."""

    table: object
    ids: object
    mode: str = "rows"
    offsets: object = None
    weights: object = None
    include_last_offset: bool = False
    padding: int | None = None
    heights: Sequence[int] = ()
    sparse: bool = False


def read(node: fx.Node, table: fx.Node) -> _Lookup | None:
    """The lookup in `table` that this node makes, if that is its only use of the table."""
    reader = _READERS.get(node.target)
    try:
        lookup = reader(*node.args, **node.kwargs) if reader else None
    except TypeError:
        return None  # it has arguments that we do not follow
    if lookup is None or lookup.table is not table or table in (lookup.offsets, lookup.weights):
        return None
    ids, rows = value_of(lookup.ids), value_of(table)
    if ids is None or rows is None or not rows.dim() or ids.device != rows.device:
        return None
    if not all(type(size) is int for size in rows.shape):
        return None  # the compiler has been told to treat a parameter's shape as dynamic
    options = lookup.mode, lookup.include_last_offset, lookup.padding, lookup.sparse
    are_constant = not any(isinstance(option, fx.Node) for option in options)
    return lookup if are_constant and ids.dtype in (torch.int64, torch.int32) else None


def replace(node: fx.Node, table: fx.Node, token: fx.Node) -> None:
    """Make a node that `read` accepts call our operator instead."""
    lookup, rows = read(node, table), value_of(table)
    assert lookup is not None
    assert rows is not None
    padding = lookup.padding
    if padding is not None and padding < 0:
        padding += rows.shape[0]
    node.op = "call_function"
    node.target = operators.lookup
    node.kwargs = {}
    node.args = (
        *(token, lookup.ids, lookup.offsets, lookup.weights),
        *(list(rows.shape[1:]), rows.dtype),
        *(lookup.mode, lookup.include_last_offset, padding, list(lookup.heights), lookup.sparse),
    )  # type: ignore[assignment]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def pool_bags(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    scale: Tensor | None,
    mode: str,
    heights: tuple[int, ...],
) -> Tensor:
    """The lookup of an `EmbeddingBags` on torch's ops, which a graph holds as one node.

    Without offsets, `ids` has a row for each bag.
    """
    number, length = ids.shape if offsets is None else (offsets.shape[0], 0)
    bags = Bags(ids, number, offsets, length, scale, mode == "mean")
    bounds = bounds_of.__wrapped__(heights, ids.device)  # no fake one is cached
    return on_torch_ops.look_up(weight, bags, bounds)[0]


def pools_bags(table: fx.Node) -> bool:
    """Whether this node is the weight of an `EmbeddingBags`."""
    return any(user.target is pool_bags for user in table.users)


# Each reader has the signature of its function, and gives None for a form that the operator lacks.


def _embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> _Lookup | None:
    if max_norm is not None or scale_grad_by_freq:
        return None
    return _Lookup(weight, input, padding=padding_idx, sparse=sparse)


def _embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> _Lookup | None:
    if mode == "max" or max_norm is not None or scale_grad_by_freq:
        return None
    if (weights := value_of(per_sample_weights)) is not None and weights.requires_grad:
        return None
    if _dimensions(input) != (2 if offsets is None else 1):
        return None
    has_last = include_last_offset and offsets is not None
    return _Lookup(
        weight, input, mode, offsets, per_sample_weights, has_last, padding_idx, (), sparse
    )


def _pool_bags(weight: Any, ids: Any, offsets: Any, scale: Any, mode: str, heights: Any) -> _Lookup:
    return _Lookup(weight, ids, mode, offsets, scale, heights=heights)


def _index_select(input: Any, dim: int, index: Any) -> _Lookup | None:
    return _Lookup(input, index) if dim == 0 and _dimensions(index) == 1 else None


def _getitem(table: Any, index: Any) -> _Lookup | None:
    ids, *rest = index if isinstance(index, tuple) and index else (index,)
    takes_whole_rows = all(part in (..., slice(None)) for part in rest)
    return _Lookup(table, ids, "index") if takes_whole_rows and _dimensions(ids) else None


def _dimensions(argument: object) -> int | None:
    value = value_of(argument)
    return None if value is None else value.dim()


_READERS: dict[object, Callable[..., _Lookup | None]] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
    pool_bags: _pool_bags,
    torch.index_select: _index_select,
    "index_select": _index_select,  # a graph holds a method by its name
    operator.getitem: _getitem,
}

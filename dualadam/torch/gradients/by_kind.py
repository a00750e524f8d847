"""Three kinds of operation on a row gradient: elementwise ones, reductions, and indexing.

Each runs torch's own operator twice or less: on the rows that are touched, and on one row that
stands for all the others. So `grad.abs().max()` and `grad[ids] = 0` cost what the batch does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dualadam.torch._private import dispatch, internals, unsafe
from dualadam.torch.gradients import row_index
from dualadam.torch.gradients.compact import is_compact, other_row_of, rows_at, store
from dualadam.torch.gradients.contents import Contents
from dualadam.torch.gradients.handlers import implements
from dualadam.torch.gradients.row_gradient import RowGradient, is_rows

if TYPE_CHECKING:
    from dualadam.torch._private.types import OpOverload

aten = torch.ops.aten


def _derived(source: RowGradient, ids: Tensor, vectors: Tensor, other_row: Tensor) -> RowGradient:
    """A tensor of the height of `source`, with these rows."""
    shape = len(source), *vectors.shape[1:]
    strides = (source if shape == source.shape else torch.empty(shape, device="meta")).stride()
    result: RowGradient = unsafe.without_memory(RowGradient, shape, strides, vectors)
    result.contents = Contents([], owner=source.contents.owner)
    return store(result, ids, vectors, other_row)


# Elementwise operations.

# With a zero in one operand, these give zero for all values of the other if they do for the
# `_extremes`. So that other one may differ from row to row, as a mask does.
_MASKING = aten.mul, aten.mul_, aten.div, aten.div_, aten.where, aten.masked_fill, aten.masked_fill_
_UNTAGGED = aten.abs_, aten.masked_fill_, aten.fill_, internals.TO_COPY
_known_extremes = WeakIdKeyDictionary()  # for each mask: its version, and its extremes then


@implements(torch.Tag.pointwise, *_UNTAGGED)
def _elementwise(func: OpOverload, *args: Any, **kwargs: object) -> object:
    tensors = [x for x in (*args, *kwargs.values()) if torch.is_tensor(x)]
    ours = [x for x in tensors if isinstance(x, RowGradient)]
    if not (ours and all(map(is_compact, ours)) and _suits(func, ours[0], args, kwargs)):
        return NotImplemented
    first = ours[0]
    others = [x for x in tensors if not isinstance(x, RowGradient)]
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    if any(x.shape != shape for x in ours) or any(map(dispatch.is_on_dispatcher, others)):
        return NotImplemented
    masks = {id(x) for x in others if x.dim() == len(shape) and len(x) > 1}
    if masks and not (len(masks) == 1 and func.overloadpacket in _MASKING):
        return NotImplemented
    if any(x.is_sparse for x in others):
        return NotImplemented

    def run(
        on_ours: Callable[[RowGradient], Tensor], on_mask: Callable[[Tensor], Tensor]
    ) -> Tensor:
        def part(x: object) -> object:
            if isinstance(x, RowGradient):
                return on_ours(x)
            if isinstance(x, Tensor) and id(x) in masks:
                return on_mask(x)
            return x

        result: Tensor = func(*map(part, args), **{name: part(x) for name, x in kwargs.items()})
        return result

    count = 3 if masks else 1
    other_rows = run(lambda x: torch.cat([other_row_of(x)] * count), _extremes)
    if masks and (other_rows.any() or not all(map(is_rows, ours))):
        return NotImplemented
    ids, *more = (x.distinct()[0] for x in ours)
    if any(x is not ids for x in more):
        ids = torch.cat([ids, *more]).unique()
    vectors = run(lambda x: rows_at(x, ids), lambda mask: mask[ids])
    if dispatch.is_in_place(func):
        return store(args[0], ids, vectors, other_rows[:1])
    return _derived(first, ids, vectors, other_rows[:1])


def _suits(
    func: OpOverload, gradient: RowGradient, args: Sequence[object], kwargs: Mapping[str, object]
) -> bool:
    """Whether the operator gives one tensor like its input, and draws no random numbers."""
    if dispatch.is_in_place(func) and not isinstance(args[0], RowGradient):
        return False
    kept = {
        "device": gradient.device,
        "layout": torch.strided,
        "memory_format": torch.preserve_format,
    }
    converts = any(kwargs.get(name) not in (None, value) for name, value in kept.items())
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return dispatch.gives_one_tensor(func) and not (converts or is_random)


def _extremes(mask: Tensor) -> Tensor:
    """Three rows: its least value, its greatest, and the one between them that is nearest zero."""
    values: Tensor
    version, values = _known_extremes.get(mask, (None, None))
    if mask.dtype is torch.bool:
        values = torch.tensor([False, True, False], device=mask.device)
    elif version != internals.version(mask):  # finding them takes a pass over the mask
        low, high = mask.aminmax()
        values = torch.stack([low, high, torch.zeros_like(low).clamp(low, high)])
        _known_extremes[mask] = internals.version(mask), values
    return values.view(3, *[1] * (mask.dim() - 1))


# Reductions.

# These do not care how often a value occurs.
_PICKING = (
    aten.any,
    aten.all,
    aten.max,
    aten.min,
    aten.amax,
    aten.amin,
    aten.aminmax,
    internals.ANY_TRUE,
    internals.ALL_TRUE,
)
_ADDING = aten.sum, aten.nansum, aten.count_nonzero
_SPREADS = aten.var, aten.std


@implements(*_PICKING, *_ADDING, *_SPREADS, aten.mean, aten.linalg_vector_norm)
def _reduction(func: OpOverload, gradient: RowGradient, *args: object, **kwargs: object) -> object:
    named = dispatch.named_arguments(func, (gradient, *args), kwargs)
    kind = func.overloadpacket
    dim = named.get("dim")
    dims = [dim] if isinstance(dim, int) else dim
    gives_positions = bool(dims) and not dispatch.gives_one_tensor(func)  # as `max(dim)` does
    if not is_compact(gradient) or dims == [] or gives_positions or "other" in named:
        return NotImplemented
    ids, vectors = gradient.distinct()
    other_row = other_row_of(gradient)
    absent = len(gradient) - len(ids)

    def reduce(rows: Tensor) -> Any:
        return func(rows, *args, **kwargs)

    if not absent:
        return reduce(vectors)
    if dims and not {0, -gradient.dim()} & set(dims):  # each row by itself
        reduced = reduce(torch.cat([vectors, other_row]))
        return _derived(gradient, ids, reduced[:-1].clone(), reduced[-1:].clone())
    owner = gradient.contents.table
    if owner and owner.recorder and dims and len(dims) < gradient.dim():
        # A step that goes by columns cannot be recorded, so it may as well add in torch's order.
        return NotImplemented
    if kind in _PICKING or (kind is aten.linalg_vector_norm and is_rows(gradient)):
        return reduce(torch.cat([vectors, other_row]))
    if kind in _ADDING:
        return reduce(vectors) + absent * reduce(other_row)
    if kind is aten.mean and len(ids):
        return (len(ids) * reduce(vectors) + absent * reduce(other_row)) / len(gradient)
    if kind in _SPREADS and not (dims or named.get("keepdim")):
        mean = gradient.mean()
        correction = named.get("correction")
        squares = (vectors - mean).square().sum() + absent * (other_row - mean).square().sum()
        variance = squares / (gradient.numel() - (1 if correction is None else correction))
        return variance.sqrt() if kind is aten.std else variance
    return NotImplemented


# Reading and writing some rows.


@implements(aten.index_put_)
def _put_where(
    func: OpOverload,
    gradient: RowGradient,
    indices: Sequence[Tensor | None],
    value: Tensor,
    accumulate: bool = False,
) -> object:
    """As in `grad[grad.isnan()] = 0`."""
    mask = indices[0]
    if accumulate or mask is None or not is_compact(mask):
        return NotImplemented
    masks_each_element = mask.dtype == torch.bool and mask.shape == gradient.shape
    if not masks_each_element or value.dim():
        return NotImplemented
    return gradient.masked_fill_(mask, value)


@implements(*row_index.INDEXING)
def _some_rows(func: OpOverload, *args: Any, **kwargs: Any) -> object:
    gradient = args[0]
    if not (is_compact(gradient) and is_rows(gradient)):
        return NotImplemented
    index = row_index.index_of(func, args)
    if index is None:
        return NotImplemented
    own, vectors = gradient.distinct()
    height = len(gradient)
    lowest = -height if func.overloadpacket in row_index.FROM_THE_END else 0
    if index.numel() and not lowest <= int(index.min()) <= int(index.max()) < max(height, 2):
        return NotImplemented  # torch will say what is wrong
    if _writes_zeros(func, *args, **kwargs) and index.numel() > len(own):
        # These may be nearly all rows, as when only new tokens are trained.
        if index.dtype is not torch.bool:
            mask = index.new_zeros(height, dtype=torch.bool)
            index = mask.index_fill_(0, index.long().flatten(), 1)
        return store(gradient, own[~index[own]], vectors[~index[own]])
    ids = row_index.as_ids(index, height)
    if ids.numel() > height // 2:
        return NotImplemented
    rows = torch.cat([own, ids.flatten()]).unique()
    small = rows_at(gradient, rows)
    places = torch.searchsorted(rows, ids.contiguous())
    result = func(small, *row_index.with_index(func, args, places), **kwargs)
    return store(gradient, rows, small) if dispatch.is_in_place(func) else result


def _writes_zeros(func: OpOverload, *args: object, **kwargs: object) -> bool:
    named = dispatch.named_arguments(func, args, kwargs)
    if func.overloadpacket is aten.index_put_:
        is_one_number = named["values"].numel() == 1 and not named.get("accumulate")
        return len(named["indices"]) == 1 and is_one_number and not named["values"].any()
    return func.overloadpacket is aten.index_fill_ and bool(named["value"] == 0)

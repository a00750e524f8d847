"""The operators that need no flush, since they touch only some rows of a table that is behind.

A table whose steps are recorded offers each call to its recorder first.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dualadam.kernels.contract import cuda
from dualadam.torch._private import dispatch, internals
from dualadam.torch._private.dispatch import Operator
from dualadam.torch.core.aliases import plain
from dualadam.torch.core.lookup import are_ids
from dualadam.torch.core.table import table_of
from dualadam.torch.gradients import row_index
from dualadam.torch.gradients.compact import is_compact
from dualadam.torch.gradients.row_gradient import is_rows

aten = torch.ops.aten
Args = Sequence[Any]
Kwargs = dict[str, Any]
Handler = Callable[[Operator, Tensor, Args, Kwargs], object]
_HANDLERS: dict[Operator, Handler] = {}


def without_flush(func: Operator, tensor: Tensor, args: Args, kwargs: Kwargs) -> object:
    """The result, or NotImplemented if it needs a flush. `tensor` is the one tracked argument."""
    handler = _HANDLERS.get(func)
    return handler(func, tensor, args, kwargs) if handler else NotImplemented


def _implements(*operators: Operator) -> Callable[[Handler], None]:
    return lambda handler: _HANDLERS.update(dict.fromkeys(operators, handler))


def _on_its_memory(func: Operator, tensor: Tensor, args: Args, kwargs: Kwargs) -> object:
    hidden = plain(tensor)
    result = func(*(hidden if x is tensor else x for x in args), **kwargs)
    return tensor if result is hidden else result


def _on_rows(
    func: Operator, tensor: Tensor, ids: Tensor, args: Args, kwargs: Kwargs, writes: bool = False
) -> object:
    table = table_of(tensor)
    if not (table and are_ids(ids)) or internals.is_tracing():
        return NotImplemented
    ids = ids.to(tensor.device)
    trains = tensor.requires_grad and torch.is_grad_enabled()
    call = functools.partial(_on_its_memory, func, tensor, args, kwargs)
    with table.lock:
        if writes:
            table.before_write()
        return table.read_rows(ids, call, trains, writes)


_LIKE = "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full"
_implements(*(getattr(aten, name).default for name in _LIKE.split()))(_on_its_memory)


@_implements(aten.embedding.default, *internals.BAGS, internals.SAMPLE_WEIGHTS_BACKWARD)
def _embedding(func: Operator, tensor: Tensor, args: Args, kwargs: Kwargs) -> object:
    weight, ids = args[1:3] if func is internals.SAMPLE_WEIGHTS_BACKWARD else args[:2]
    return _on_rows(func, tensor, ids, args, kwargs) if weight is tensor else NotImplemented


@_implements(aten.embedding_renorm_.default)
def _renormalize(func: Operator, tensor: Tensor, args: Args, kwargs: Kwargs) -> object:
    return _on_rows(func, tensor, row_index.as_ids(args[1], len(tensor)), args, kwargs, writes=True)


def _overloads(operators: Sequence[Any]) -> list[Operator]:
    return [getattr(x, name) for x in operators for name in x.overloads() if "out" not in name]


@_implements(*_overloads(row_index.INDEXING))
def _some_rows(func: Operator, tensor: Tensor, args: Args, kwargs: Kwargs) -> object:
    index = row_index.index_of(func, args) if args[0] is tensor else None
    if index is None:
        return NotImplemented
    ids = row_index.as_ids(index, len(tensor))
    if index.dtype is torch.bool and len(ids) > len(tensor) // 2:
        return NotImplemented
    return _on_rows(func, tensor, ids, args, kwargs, writes=dispatch.is_in_place(func))


@_implements(aten.masked_fill_.Scalar)
def _fill_some_rows(func: Operator, tensor: Tensor, args: Args, kwargs: Kwargs) -> object:
    """Since torch 2.16, this is what `weight.data[mask] = 0` calls."""
    target, mask, value = args
    of_whole_rows = *tensor.shape[:1], *[1] * (tensor.dim() - 1)
    if target is not tensor or mask.dtype is not torch.bool or mask.shape != of_whole_rows:
        return NotImplemented
    if cuda.is_gpu(tensor.device) or mask.device != tensor.device:
        return NotImplemented  # Listing the rows would wait for the device, and a flush does not.
    ids = row_index.as_ids(mask.reshape(-1), len(tensor))
    if len(ids) > len(tensor) // 2:
        return NotImplemented
    fill = aten.index_fill_.int_Scalar
    return _on_rows(fill, tensor, ids, (tensor, 0, ids, value), {}, writes=True)


@_implements(aten.select.int, aten.slice.Tensor)
def _view_of_rows(func: Operator, tensor: Tensor, args: Args, kwargs: Kwargs) -> object:
    """As in `weight.data[0] = 0`. The rows stay current until the next step, which looks for it."""
    rows = row_index.range_of(func, *args)
    table = table_of(tensor)
    if not table or rows is None or len(rows) > len(tensor) // 2:
        return NotImplemented
    with table.lock:
        table.note_view()
        ids = torch.arange(rows.start, max(rows.start, rows.stop), device=tensor.device)
        return _on_rows(func, tensor, ids, args, kwargs, writes=True)


@_implements(aten.add_.Tensor, aten.sub_.Tensor)
def _add_row_gradient(func: Operator, tensor: Tensor, args: Args, kwargs: Kwargs) -> object:
    """As SAM and FGM do."""
    rows = args[1]
    if not (args[0] is tensor and is_compact(rows) and is_rows(rows)):
        return NotImplemented
    if (rows.shape, rows.dtype) != (tensor.shape, tensor.dtype):
        return NotImplemented
    return _on_rows(func, tensor, rows.distinct()[0], args, kwargs, writes=True)

"""From a call on the dispatcher to the recorder of each table in it.

A `foreach` operator takes the tensors of many parameters. Here it becomes one call for each table
that is recording, and one for all the rest.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from dualadam.torch._private import dispatch, internals
from dualadam.torch._private.dispatch import Operator
from dualadam.torch.core.aliases import State
from dualadam.torch.core.table import Table, table_of
from dualadam.torch.core.tensor import tensors_among
from dualadam.torch.features.recording import fused
from dualadam.torch.features.recording.calls import Args, Kind, Kwargs, kind_of
from dualadam.torch.gradients.handlers import answer
from dualadam.torch.gradients.row_gradient import RowGradient

aten = torch.ops.aten


def operate(func: Operator, args: Args, kwargs: Kwargs) -> object:
    """The result of a call, or NotImplemented if no part of it can be recorded."""
    with dispatch.no_torch_function():
        if func in fused.STEPS:
            return fused.step_unfused(func, args, kwargs, is_recorded=_is_recorded)
        if func is aten.index_put_.default and _puts_one_number_by_mask(*args):
            target, (mask,), number = cast(tuple[Tensor, list[Tensor], Tensor], args[:3])
            return operate(aten.masked_fill_.Tensor, (target, mask, number), {})
        kind = kind_of(func)
        if not kind:
            return NotImplemented
        if kind.is_foreach:
            return _each(func, kind, args, kwargs)
        tensors = tensors_among((*args, *kwargs.values()))
        if _keeps_to_batch(kind, tensors):
            result = answer(func, args, kwargs)
            if result is not NotImplemented:
                return result
        table = _table_among(tensors)
        result = table.recorder.add(func, args, kwargs) if table and table.recorder else None
        return NotImplemented if result is None else result


def note_call(values: Iterable[object]) -> None:
    """Show each recorder the tensors that its table has met in a call that torch has run."""
    values = list(values)
    lengths = {len(x) for x in values if isinstance(x, list | tuple) and x and _is_tensor(x[0])}
    count = lengths.pop() if len(lengths) == 1 else 1
    with dispatch.no_torch_function():
        for index in range(count):
            tensors = tensors_among(_selected(values, count, [index]))
            table = _table_among(tensors)
            if table and table.recorder:
                table.recorder.meet(tensors)


def _puts_one_number_by_mask(
    target: object, indices: object, value: object, accumulate: object = False
) -> bool:
    """As in `table[table < 0] = 0`."""
    match target, indices, value:
        case Tensor(), [Tensor(dtype=torch.bool) as mask], Tensor(ndim=0):
            return mask.shape == target.shape and not accumulate
    return False


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _keeps_to_batch(kind: Kind, tensors: list[Tensor]) -> bool:
    """Whether the call is on row gradients and numbers alone, as in clipping and backward."""
    with_rows = [x for x in tensors if x.dim()]
    if kind.name == "zero":  # `zero_grad` takes even a gradient that was recorded back to its rows.
        return all(isinstance(x, RowGradient) for x in with_rows)
    if not all(isinstance(x, RowGradient) and x.contents.dense is None for x in with_rows):
        return False
    if len(with_rows) < 2 or not kind.is_in_place or internals.is_in_backward():
        return True
    # A momentum often starts as a copy of the gradient, and would come to hold every row.
    table = _table_among(with_rows)
    grad = internals.get_grad(table.param) if table else None
    target = cast(RowGradient, with_rows[0])
    return isinstance(grad, RowGradient) and target.contents is grad.contents


def _each(func: Operator, kind: Kind, args: Args, kwargs: Kwargs) -> object:
    """Take the elements in order, since one may raise, or write to an argument of the next."""
    count = len(args[0]) if isinstance(args[0], list) else 0
    if not count or kwargs.get("out") or any(map(_holds_several_numbers, args)):
        return NotImplemented
    if any(isinstance(x, list) and len(x) != count for x in args):
        return NotImplemented
    results: list[Tensor] = []
    waiting: list[int] = []  # the latest elements that torch is to take

    def run_waiting() -> None:
        if waiting:
            results.extend(func(*_selected(args, count, waiting), **kwargs) or ())
        waiting.clear()

    for index in range(count):
        own = _selected(args, count, [index])
        table = _table_that_records(func, kind, tensors_among(own))
        result = None
        if table and table.recorder:
            run_waiting()
            result = table.recorder.add(func, own, kwargs)
        if result is not None:
            results.append(result)
            continue
        if table:  # Or else the call for those that wait would come back here.
            with table.lock:
                table.flush(func)
        waiting.append(index)
    if len(waiting) == count:
        return NotImplemented
    run_waiting()
    return None if kind.is_in_place else results


def _table_that_records(func: Operator, kind: Kind, tensors: list[Tensor]) -> Table | None:
    """For one element of a `foreach` call. Row gradients answer clipping, all at once."""
    is_alone = sum(x.dim() > 0 for x in tensors) == 1
    may_be_clipping = is_alone and func.overloadpacket in internals.FOREACH_OF_CLIPPING
    if may_be_clipping and _keeps_to_batch(kind, tensors):
        return None
    table = _table_among(tensors)
    return table if table and table.state is State.BEHIND else None


def _holds_several_numbers(value: object) -> bool:
    """Some `foreach` operators take a tensor with a number for each element of their lists."""
    return isinstance(value, Tensor) and value.dim() > 0


def _selected(values: Sequence[object], count: int, indices: list[int]) -> list[object]:
    """The arguments, with only these elements of each list that has that length."""
    return [
        [x[i] for i in indices] if isinstance(x, list | tuple) and len(x) == count else x
        for x in values
    ]


def _is_recorded(param: Tensor) -> bool:
    return dispatch.is_on_dispatcher(param) and _table_among([param]) is not None


def _table_among(tensors: Iterable[Tensor]) -> Table | None:
    """The first that has a recorder."""
    return next((table for table in _tables_of(tensors) if table.recorder), None)


def _tables_of(tensors: Iterable[Tensor]) -> Iterator[Table]:
    for tensor in tensors:
        table: object = table_of(tensor)
        if isinstance(tensor, RowGradient):
            table = tensor.contents.table
        if isinstance(table, Table):
            yield table

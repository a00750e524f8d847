"""Adding one call of an operator to a table's record, if it treats each row by itself."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualadam.torch._private import dispatch, internals, memory, unsafe
from dualadam.torch._private.dispatch import Operator
from dualadam.torch.core.aliases import plain
from dualadam.torch.core.table import Table
from dualadam.torch.features.recording import formula, operators
from dualadam.torch.features.recording.operators import UnrecordableError
from dualadam.torch.features.recording.record import (
    Buffer,
    Call,
    Cell,
    GradientRows,
    Record,
    Rows,
)
from dualadam.torch.gradients.compact import is_compact, sum_together
from dualadam.torch.gradients.row_gradient import RowGradient

Args = Sequence[object]
Kwargs = Mapping[str, object]
_NOT_A_COMPANION = "it takes a tensor that is new, has another dtype, or shares its memory"
_MOST_CALLS = 128  # in one record, which would otherwise grow for as long as no lookup came


class Kind(NamedTuple):
    name: str  # as `operators` has it
    is_foreach: bool
    is_in_place: bool


@functools.cache
def kind_of(func: Operator) -> Kind | None:
    """None for an operator that can never be recorded."""
    full_name = func.overloadpacket.__name__
    name = full_name.removeprefix(internals.FOREACH_PREFIX).removesuffix("_")
    is_foreach = full_name.startswith(internals.FOREACH_PREFIX)
    is_in_place = full_name.endswith("_")
    if name in operators.VIEWS:
        is_known = not is_in_place
    else:
        is_known = name in operators.ELEMENTWISE or (
            name in operators.WITHIN_ROWS and not is_foreach
        )
    return Kind(name, is_foreach, is_in_place) if is_known and func.namespace == "aten" else None


class RecordBuilder:
    """Adds calls to the record of a table that is behind. One that it refuses adds nothing."""

    def __init__(self, table: Table) -> None:
        self.record = Record()
        self._table = table
        param = table.param
        self._height = len(param)
        self._width = param.numel() // self._height
        self._dtype = param.dtype
        self._device = param.device
        # The cells that are new in the call that is being added.
        self._stored: dict[int, tuple[Buffer, Tensor]] = {}
        self._gradients: dict[int, tuple[Cell, GradientRows]] = {}
        self._operands: list[Rows] = []

    def add(self, func: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        """Returns the result, or the tensor that was written. A list must have one element."""
        kind = kind_of(func)
        assert kind
        self._stored.clear()
        self._gradients.clear()
        self._operands.clear()
        if kind.name in operators.VIEWS:
            return self._view(func, args, kwargs)
        if len(self.record.calls) >= _MOST_CALLS:
            raise UnrecordableError(f"its step has over {_MOST_CALLS} operators")
        if kwargs.get("pin_memory"):
            raise UnrecordableError
        call = Call(func, args, kwargs, None).replacing(Tensor, self._kept)
        if kind.is_in_place or "out" in kwargs:
            return self._write(call, kind, _only(kwargs.get("out", args[0])))
        sample = self._on_one_row(call)
        cell = self._cell_like(sample, kind)
        cell.value = self._translate(call, kind, cell)
        result = self._tensor_for(cell, (self._height, *sample.shape[1:]))
        self._append(call._replace(result=cell), cell)
        return result

    def _write(self, call: Call, kind: Kind, target: object) -> Tensor:
        rows = _only(call.kwargs.get("out", call.args[0]))
        if not isinstance(rows, Rows) or rows.is_expanded or not isinstance(target, Tensor):
            raise UnrecordableError
        is_out = "out" in call.kwargs
        if is_out:  # torch would resize a tensor of another shape, and warn of that.
            shapes = {x.shape for x in self._operands if x is not rows and math.prod(x.shape) > 1}
            if kind.name in operators.WITHIN_ROWS or kind.is_foreach or shapes != {rows.shape}:
                raise UnrecordableError
        self._on_one_row(call)
        if rows.cell.dtype is torch.bool and kind.name not in operators.LOGICAL:
            raise UnrecordableError
        value = self._translate(call, kind, rows.cell)
        if isinstance(target, RowGradient) and target.contents.dense is None:
            target.wrap_around(self._tensor_for(rows.cell, target.shape))
        rows.cell.value = value
        self._append(call, rows.cell)
        return target

    def _view(self, func: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        tensor = args[0]
        if not (isinstance(tensor, Tensor) and self._table.aliases.holds(tensor)):
            raise UnrecordableError
        try:
            view: Tensor = func(plain(tensor), *args[1:], **kwargs)
        except RuntimeError:
            raise UnrecordableError from None
        if view.dtype is not tensor.dtype:
            raise UnrecordableError
        self._width_of(view)
        return self._table.new_behind(view)

    def assign(self, target: Tensor, source: Tensor) -> bool:
        """Do `target.data = source`, if that only makes the target an alias of another cell."""
        aliases = self._table.aliases
        are_ours = aliases.holds(target) and aliases.holds(source)
        if not are_ours or _form_of(target) != _form_of(source):
            return False
        aliases.move_behind(target, plain(source).detach())
        return True

    def _append(self, call: Call, written: Cell) -> None:
        record = self.record
        for key, (buffer, tensor) in self._stored.items():
            record.stored[buffer.target] = buffer
            record.cells[key] = buffer.target, tensor
        record.gradients.update(self._gradients.values())
        cells = {written, *(operand.cell for operand in self._operands)}
        record.arrays += sum(cell.width == self._width for cell in cells)
        if call.result is None:  # It works in place, so it both reads and writes its target.
            record.arrays += 1
        record.calls.append(call)

    # The operands.

    def _kept(self, tensor: Tensor) -> Rows | Tensor:
        """What the record keeps of an argument: a tensor's cell, or a copy of a single number."""
        if isinstance(tensor, RowGradient) and tensor.contents.dense is not None:
            tensor = tensor.contents.dense
        if isinstance(tensor, RowGradient):
            cell = self._cell_of_gradient(tensor)
        elif self._table.aliases.holds(tensor):
            cell = self._cell_of_tracked(plain(tensor))
        elif type(tensor) in (Tensor, torch.nn.Parameter) and _is_one_number(tensor):
            return tensor.clone()
        elif tensor.shape[:1] == (self._height,):
            raise UnrecordableError(_NOT_A_COMPANION)
        else:
            raise UnrecordableError
        self._operands.append(Rows(cell, tuple(tensor.shape[1:])))
        return self._operands[-1]

    def _cell_of_tracked(self, tensor: Tensor) -> Cell:
        width = self._width_of(tensor)
        key = memory.storage_id(tensor)
        if key in self.record.cells:
            cell, _ = self.record.cells[key]
        elif key in self._stored:
            buffer, _ = self._stored[key]
            cell = buffer.target
        else:
            cell = Cell(width, self._dtype, formula.stored(self._is_per_row(width)))
            # Writes through `.data` do not count as versions. Autograd has counted the calls.
            matrix = tensor.data.as_strided((self._height, width), (width, 1))
            self._stored[key] = Buffer(matrix, cell.value, cell, cell), tensor
        if (cell.width, cell.dtype) != (width, tensor.dtype):
            raise UnrecordableError
        return cell

    def _width_of(self, tensor: Tensor) -> int:
        """The width of its cell. Its memory must hold nothing else, in the order of the rows."""
        if not tensor.dim() or len(tensor) != self._height or tensor.device != self._device:
            raise UnrecordableError
        row = tensor.numel() // self._height
        if row not in (1, self._width) or tensor.storage_offset():
            raise UnrecordableError
        if tensor.is_contiguous():
            return row
        steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
        if steps[0] != 1 or any(steps[1:]):  # It is not one number a row, expanded.
            raise UnrecordableError
        return 1

    def _cell_of_gradient(self, gradient: RowGradient) -> Cell:
        key = id(gradient.contents)
        if key in self._gradients:
            return self._gradients[key][0]
        if not is_compact(gradient) or gradient.dtype not in (self._dtype, torch.bool):
            raise UnrecordableError
        width = self._width_of(gradient)
        fill = _fill_of(gradient)
        sum_together([gradient])
        ids, vectors = gradient.distinct()
        cell = Cell(width, gradient.dtype, formula.constant(fill, self._is_per_row(width)))
        self._gradients[key] = cell, GradientRows(ids, vectors.reshape(-1, width).clone(), fill)
        return cell

    def _is_per_row(self, width: int) -> bool:
        return width != self._width

    # The result.

    def _on_one_row(self, call: Call) -> Tensor:
        """Let torch check the arguments, and tell the form of the result."""
        if len({len(operand.shape) for operand in self._operands}) != 1:
            raise UnrecordableError  # Broadcasting would line rows up with columns.
        if len({x.shape for x in self._operands if math.prod(x.shape) > 1}) > 1:
            raise UnrecordableError
        try:
            result = call.run(self._one_row)
        except (RuntimeError, TypeError, ValueError, IndexError):
            raise UnrecordableError from None  # After the flush, torch raises it again.
        return self._one_row(self._operands[0]) if result is None else result

    def _one_row(self, operand: Rows) -> Tensor:
        return torch.empty((1, *operand.shape), dtype=operand.cell.dtype, device=self._device)

    def _cell_like(self, sample: Tensor, kind: Kind) -> Cell:
        is_mask = sample.dtype is torch.bool and kind.name in operators.LOGICAL
        is_ordinary = sample.layout is torch.strided and sample.is_contiguous()
        if not (is_ordinary and sample.device == self._device):
            raise UnrecordableError
        if not (is_mask or sample.dtype is self._dtype):
            raise UnrecordableError
        return Cell(sample.numel(), sample.dtype, formula.ZERO)

    def _translate(self, call: Call, kind: Kind, result: Cell) -> formula.Value:
        args = [_as_operand(_only(x) if kind.is_foreach else x) for x in call.args]
        kwargs = {name: _as_operand(x) for name, x in call.kwargs.items() if name != "out"}
        try:
            if kind.name in operators.ELEMENTWISE:
                value = operators.ELEMENTWISE[kind.name](*args, **kwargs)
            else:
                value = operators.WITHIN_ROWS[kind.name](self._operands[0].shape, *args, **kwargs)
        except (TypeError, ZeroDivisionError):  # It is an overload with other arguments.
            raise UnrecordableError from None
        return operators.as_value(value, self._is_per_row(result.width))

    def _tensor_for(self, cell: Cell, shape: Sequence[int]) -> Tensor:
        """It gets memory only if the program still has it when the record ends."""
        blank = unsafe.blank(shape, cell.dtype, self._device)
        self.record.cells[memory.storage_id(blank)] = cell, blank
        return self._table.new_behind(blank)


def _only(value: object) -> object:
    """An argument of a `foreach` operator, without its list."""
    return value[0] if isinstance(value, list) else value


def _form_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _is_one_number(tensor: Tensor) -> bool:
    is_real = dispatch.has_plain_memory(tensor.data) and not (tensor.is_complex() or tensor.is_meta)
    return tensor.layout is torch.strided and tensor.dim() <= 1 and tensor.numel() == 1 and is_real


def _fill_of(gradient: RowGradient) -> float:
    """The one number that it has in all rows outside the batch."""
    if gradient.contents.fill is None:
        return 0
    values = gradient.contents.fill.unique()
    if len(values) != 1:
        raise UnrecordableError
    return float(values)


def _as_operand(value: object) -> object:
    """An argument as `operators` takes it."""
    if isinstance(value, Rows):
        return value.cell.value
    if isinstance(value, Tensor):
        value = value.item()
    if isinstance(value, complex):
        raise UnrecordableError
    return float(value) if isinstance(value, int | float) else value

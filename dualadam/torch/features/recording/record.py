"""A record: the operators that a program has called on a table since its last lookup.

It keeps torch's own operators, so that it can run them on any rows and get the stock result.

Take `m = 0.9 * m + grad`. That is two `Call`s and four `Cell`s: the old `m`, the gradient, the
product and the sum. Each call has `Rows` in the place of its tensors. Only the old `m` has memory,
which is a `Buffer`. The program drops it and keeps the sum, so that buffer's source is the cell of
the old `m`, and its target is the cell of the sum.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from dualadam.kernels.contract import cuda
from dualadam.torch._private.dispatch import Operator
from dualadam.torch.features.recording.formula import Value
from dualadam.torch.gradients.penalty import in_parts

Found = TypeVar("Found")


@dataclasses.dataclass(slots=True, eq=False)
class Cell:
    """The numbers that a tensor shares with its aliases, as a matrix with the table's height."""

    width: int  # that of the table, or one
    dtype: torch.dtype
    value: Value  # as the calls so far leave a row outside the batch


@dataclasses.dataclass(slots=True)
class Rows:
    """Takes the place of a tensor in a recorded call."""

    cell: Cell
    shape: tuple[int, ...]  # of one row

    @property
    def is_expanded(self) -> bool:
        return math.prod(self.shape) != self.cell.width

    def within(self, matrix: Tensor) -> Tensor:
        """The tensor, given some rows of its cell."""
        if self.shape == (self.cell.width,):
            return matrix
        if self.is_expanded:
            return matrix.view(-1, *[1] * len(self.shape)).expand(-1, *self.shape)
        return matrix.view(-1, *self.shape)


class Call(NamedTuple):
    func: Operator
    args: Sequence[object]
    kwargs: Mapping[str, object]
    result: Cell | None  # None if it works in place

    def replacing(self, kind: type[Found], replace: Callable[[Found], object]) -> "Call":
        """The same call, with each argument of this kind replaced, also within lists."""
        args = _replaced(self.args, kind, replace)
        values = _replaced(self.kwargs.values(), kind, replace)
        return Call(self.func, args, dict(zip(self.kwargs, values, strict=True)), self.result)

    def run(self, tensor_for: Callable[[Rows], Tensor]) -> Tensor | None:
        """Returns its result, if that is new."""
        func, args, kwargs, _ = self.replacing(Rows, tensor_for)
        result = func(*args, **kwargs)
        return result[0] if isinstance(result, list) else result  # type: ignore[no-any-return]


def _replaced(
    values: Iterable[object], kind: type[Found], replace: Callable[[Found], object]
) -> list[object]:
    result: list[object] = []
    for value in values:
        if isinstance(value, kind):
            result.append(replace(value))
        elif isinstance(value, list):
            result.append(_replaced(value, kind, replace))
        else:
            result.append(value)
    return result


class GradientRows(NamedTuple):
    """What a row gradient held when a call read it."""

    ids: Tensor  # distinct, and in order
    vectors: Tensor
    fill: float  # of all other rows

    def among(self, count: int, places: Tensor, vectors: Tensor) -> Tensor:
        """So many rows, of which those at `places` have these of its vectors."""
        matrix = vectors.new_full((count, vectors.size(1)), self.fill)
        return matrix.index_copy_(0, places, vectors)

    def at(self, ids: Tensor) -> Tensor:
        """These rows, which are in order and include its own, in new memory."""
        if len(ids) == len(self.ids):
            return self.vectors.clone()
        return self.among(len(ids), torch.searchsorted(ids, self.ids), self.vectors)


class Buffer(NamedTuple):
    """Memory with the table's height that a record reads or writes."""

    memory: Tensor  # a matrix
    before: Value
    source: Cell | None  # the cell that it holds when the record starts, if any call uses that
    target: Cell  # the cell that it holds when the record ends


class Record:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.stored: dict[Cell, Buffer] = {}  # the cells that have memory
        self.gradients: dict[Cell, GradientRows] = {}
        # By `storage_id`. The tensor keeps that id from being given to another storage.
        self.cells: dict[int, tuple[Cell, Tensor]] = {}
        self.arrays = 0  # how often torch would have read or written a tensor of the table's size
        self._rows_done = 0  # by `run_on_all_rows`

    def batch(self, device: torch.device) -> Tensor:
        """The ids of all rows that have a gradient, in order."""
        if not self.gradients:
            return torch.empty(0, dtype=torch.int64, device=device)
        if cuda.is_gpu(device):
            for gradient in self.gradients.values():
                cuda.record_use((gradient.ids, gradient.vectors))
        first, *others = (each.ids for each in self.gradients.values())
        others = [ids for ids in others if ids is not first]
        return torch.cat([first, *others]).unique() if others else first

    def on_batch(self, buffers: Sequence[Buffer], ids: Tensor) -> list[Tensor]:
        """What the record leaves in the batch's rows of each buffer."""
        rows = {cell: entries.at(ids) for cell, entries in self.gradients.items()}
        rows.update((x.source, x.memory.index_select(0, ids)) for x in buffers if x.source)
        return self._run(buffers, rows)

    def without_gradient(self, buffers: Sequence[Buffer], before: Sequence[Tensor]) -> list[Tensor]:
        """The same for rows outside the batch that have these values in each buffer."""
        shape = len(before[0]), 1
        rows = {
            cell: entries.vectors.new_full(shape, entries.fill).repeat(1, cell.width)
            for cell, entries in self.gradients.items()
        }
        pairs = zip(buffers, before, strict=True)
        rows.update((buffer.source, x.clone()) for buffer, x in pairs if buffer.source)
        return self._run(buffers, rows)

    def run_on_all_rows(self, buffers: Sequence[Buffer], table: Tensor) -> None:
        """Take a dense step, in parts whose temporaries stay in the cache.

        Each part works on a copy. So if memory runs out, calling this again takes up the rest.
        """
        size = len(in_parts(table)[0])
        bounds = torch.arange(0, len(table) + size, size, device=table.device)
        firsts = {x: torch.searchsorted(y.ids, bounds).tolist() for x, y in self.gradients.items()}
        for start in range(self._rows_done, len(table), size):
            stop = min(start + size, len(table))
            rows = {x.source: x.memory[start:stop].clone() for x in buffers if x.source}
            for cell, gradient in self.gradients.items():
                own = slice(firsts[cell][start // size], firsts[cell][start // size + 1])
                rows[cell] = gradient.among(
                    stop - start, gradient.ids[own] - start, gradient.vectors[own]
                )
            for buffer, values in zip(buffers, self._run(buffers, rows), strict=True):
                buffer.memory[start:stop] = values
            self._rows_done = stop

    def _run(self, buffers: Sequence[Buffer], rows: dict[Cell, Tensor]) -> list[Tensor]:
        """`rows` has some rows of each cell that is no result. The calls may write to them."""

        def tensor_for(operand: Rows) -> Tensor:
            return operand.within(rows[operand.cell])

        for call in self.calls:
            result = call.run(tensor_for)
            if call.result:
                assert result is not None
                rows[call.result] = result.view(-1, call.result.width)
        return [rows[buffer.target] for buffer in buffers]

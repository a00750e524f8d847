"""`Recorder`, which leads one table through its recorded steps.

A training lookup puts the table and its companions on the dispatcher. From then on, each call on
them is added to the record. The next read ends the record, with a lazy step or a dense one.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dualadam import interrupts
from dualadam.decisions import LAZY, Dense, Stock
from dualadam.kernels.contract import cuda
from dualadam.patches import for_torch
from dualadam.torch._private import dispatch, internals
from dualadam.torch._private.dispatch import Operator
from dualadam.torch.core.aliases import State, plain
from dualadam.torch.core.complaints import warn_if_it_recurs
from dualadam.torch.core.prices import RECORDED_EFFORT, StockEffort
from dualadam.torch.core.table import Table
from dualadam.torch.core.tensor import BehindTensor, TableTensor
from dualadam.torch.features.recording import dispatching, formula, replay
from dualadam.torch.features.recording.calls import Args, Kind, Kwargs, Reader
from dualadam.torch.features.recording.columns import Homes, outcome_of
from dualadam.torch.features.recording.companions import Companions
from dualadam.torch.features.recording.operators import UnrecordableError
from dualadam.torch.features.recording.record import Column, Record

# Compiling takes longer than most dense steps, so it waits until a formula has come twice in a row.
_IS_NEW = Dense("the operators of its step were not those of the last one", is_avoidable=False)
_KEEPS_A_MASK = Dense("the program keeps a mask that it has computed from the table")
_CHANGES = "the operators of its step, or their tensors, differ from one step to the next"
_NOT_LOOKED_UP = "its step came with no training lookup that gives a row gradient"


class _Formula(NamedTuple):
    shape: replay.Shape
    coefficients: tuple[float, ...]


_Way = _Formula | Dense  # in which a record is taken


class Recorder:
    """Callers hold the table's lock, within `dispatch.no_torch_function`."""

    def __init__(self, table: Table) -> None:
        classes = TableTensor, BehindTensor
        for_torch.OPTIMIZER_FOREACH_TYPES.apply(partial(dispatch.register_classes, classes))
        self.effort = RECORDED_EFFORT
        self.failure: Exception | None = None  # After one, the table is to be given up.
        self._table = table
        self._companions = Companions(table)
        self._reader: Reader | None = None  # while a record is open
        self._homes: Homes = {}
        self._last_shape: replay.Shape | None = None
        # The process may have compiled others, but a run's bits must not depend on earlier runs.
        self._kernels: dict[replay.Shape, replay.Kernel] = {}
        self._was_cut_short = False  # whether a flush has ended the last record
        self._exposure: str | None = None  # why the last training lookup could not start a record
        self._has_stepped = False  # whether a record has read a gradient since `after_step`

    # Recording.

    def before_training_lookup(self) -> None:
        table = self._table
        if table.state is not State.CURRENT or self.failure or not _may_record():
            return
        if not table.param.is_contiguous():
            self._exposure = "its rows are not contiguous in memory"
            return
        self._exposure = self._companions.track(may_collect=not table.uses.streak)
        if not self._exposure:
            table.go_on_dispatcher()

    def operate(self, func: Operator, args: Args, kwargs: Kwargs) -> object:
        return dispatching.operate(func, args, kwargs)

    def note_call(self, values: Iterable[object]) -> None:
        dispatching.note_call(values)

    def meet(self, tensors: Sequence[Tensor]) -> None:
        self._companions.meet(tensors)

    def add(self, func: Operator, kind: Kind, args: Args, kwargs: Kwargs) -> Tensor:
        """Record a call, or raise `UnrecordableError`."""
        reader = self._open_reader()
        had_gradient = bool(reader.record.gradients)
        result = internals.call_plainly(reader.add, func, kind, args, kwargs)
        if reader.record.gradients and not had_gradient:
            self._table.tally.lazy_steps += 1  # If it turns out dense, `close` corrects this.
            self._has_stepped = True
        return result

    def assign(self, target: Tensor, source: Tensor) -> bool:
        try:
            self._open_reader().assign(target, source)
        except UnrecordableError:
            return False
        return True

    def _open_reader(self) -> Reader:
        table = self._table
        table.flush_if_viewed()
        table.take_turn()
        if table.state is not State.BEHIND or not _may_record():
            raise UnrecordableError
        if not self._reader:
            self._reader = Reader(table, Record())
        return self._reader

    # The end of a record.

    def close(self, is_flush: bool) -> None:
        """Take the open record as a step. `is_flush` says that all rows are about to be read."""
        if not self._reader:
            return
        record = self._reader.record
        if not record.calls:
            self._reader = None
            return
        table = self._table
        table.take_turn()
        with internals.unrecorded(), torch.no_grad():
            spare = table.last_step.tensors if table.last_step else ()
            columns, homes, moves = outcome_of(record, table, spare, self._homes)
            way = self._choose(record, columns, is_flush)
            with interrupts.Deferred():
                self._take_step(way, record, columns)
                for tensor, new_memory in moves:
                    table.move_behind(tensor, new_memory)
                self._reader = None
            self._homes = homes
            self._was_cut_short = is_flush
            if record.gradients:
                self._book(way if isinstance(way, Dense) else None, record, is_flush)
                if not is_flush:
                    self._companions.let_go([column.memory for column in columns])

    def _choose(self, record: Record, columns: Sequence[Column], is_flush: bool) -> _Way:
        """Get the table ready for a lazy step or a dense one. No value changes."""
        table = self._table
        memories = [column.memory for column in columns]
        found = _formula_of(columns, table.param)
        if isinstance(found, _Formula) and self._goes_on(found.shape, memories):
            return found
        if table.end_history() and not is_flush:
            table.note(flushed_by=table.uses.flushed_by or _CHANGES)
        if isinstance(found, _Formula) and found.shape.step.changes_nothing:
            return found
        if is_flush:
            # A pass over all rows is due anyway, and the record may be only the start of a step.
            # A flush that comes once, as for saving, is not what keeps the table from being lazy.
            cause = table.uses.flushed_by if self._was_cut_short else None
            return Dense(cause or (found if isinstance(found, Dense) else _IS_NEW).cause)
        if isinstance(found, Dense):
            return found
        is_repeated = found.shape == self._last_shape
        self._last_shape = found.shape
        if self.failure or not (is_repeated or found.shape in self._kernels):
            return _IS_NEW
        try:
            kernel = replay.kernel_for(found.shape, found.coefficients, record, columns)
            table.start_history(kernel.start(memories))
        except Exception as error:
            self.failure = error
            return _IS_NEW
        self._kernels[found.shape] = kernel
        return found

    def _goes_on(self, shape: replay.Shape, memories: Sequence[Tensor]) -> bool:
        """Whether the rows that are behind can stay so through this step."""
        last_step = self._table.last_step
        if not last_step or shape != self._last_shape:
            return False
        return list(map(Tensor.data_ptr, last_step.tensors)) == list(map(Tensor.data_ptr, memories))

    def _take_step(self, way: _Way, record: Record, columns: Sequence[Column]) -> None:
        table = self._table
        if isinstance(way, Dense):
            record.run_on_all_rows(columns, plain(table.param))
        elif table.last_step:
            kernel = self._kernels[way.shape]
            replay.step_lazily(kernel, table.last_step, way.coefficients, record, columns)
        else:  # Rows without a gradient stay as they are, as under plain SGD.
            replay.step_batch(record, columns, record.batch(table.param.device))

    def _book(self, dense: Dense | None, record: Record, is_flush: bool) -> None:
        table = self._table
        if dense:
            table.tally.lazy_steps -= 1
            table.tally.count_dense_step(dense.cause)
            table.book_recorded_step(dense, rows=0)
            return
        stock = StockEffort(record.arrays, len(record.calls), sparse_operators=None)
        self.effort = RECORDED_EFFORT._replace(stock=stock, replays=table.last_step is not None)
        if table.uses.flushed_by and not is_flush:
            table.tally.explain(table.uses.flushed_by)
        table.book_recorded_step(LAZY, rows=max(len(x.ids) for x in record.gradients.values()))

    # What the optimizer tells it.

    def after_step(self) -> None:
        """Count a step that torch has taken by itself, if this was one."""
        table = self._table
        uses = table.uses
        is_recorded = self._has_stepped or (table.state is State.BEHIND and not uses.flushed_by)
        self._has_stepped = False
        if is_recorded or internals.get_grad(table.param) is None:
            if table.state is not State.BEHIND and table.setback:
                warn_if_it_recurs(table, table.setback, uses)
            return
        cause = uses.left_to_torch_by or uses.flushed_by or self._exposure or uses.differentiated_by
        is_avoidable = bool(cause) and not uses.left_to_torch_by
        step = Stock(uses.kept_by_ddp or cause or _NOT_LOOKED_UP, False, is_avoidable)
        table.tally.count_stock_step()
        table.tally.explain(step.cause)
        table.book_recorded_step(step, rows=0)
        warn_if_it_recurs(table, step, uses)


def _may_record() -> bool:
    return not (internals.is_tracing() or internals.is_recording() or cuda.is_capturing())


def _formula_of(columns: Sequence[Column], param: Tensor) -> _Formula | Dense:
    if not columns or columns[0].memory.numel() != param.numel():
        return _IS_NEW  # It has only touched tensors with one number a row.
    if any(column.memory.dtype is not param.dtype for column in columns):
        return _KEEPS_A_MASK
    step, coefficients = formula.step_of([x.before for x in columns], list(map(_after, columns)))
    widths = tuple(column.target.width for column in columns)
    shape = replay.Shape(step, widths, param.dtype, param.device)
    return Dense(shape.obstacle) if shape.obstacle else _Formula(shape, coefficients)


def _after(column: Column) -> formula.Value:
    value = column.target.value
    return value if column.before.is_per_row else formula.spread(value)

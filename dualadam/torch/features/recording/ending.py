"""The end of a record: choosing between a lazy step and a dense one, and taking that."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualadam.decisions import Dense
from dualadam.kernels.contract.layout import dtype_name
from dualadam.torch.core.aliases import plain
from dualadam.torch.core.table import Table
from dualadam.torch.features.recording import formula, replay, settling
from dualadam.torch.features.recording.outcome import Homes, Outcome, outcome_of
from dualadam.torch.features.recording.record import Buffer, Record

# Compiling takes longer than most dense steps, so it waits until a formula has come twice in a row.
_IS_NEW = Dense("the operators of its step were not those of the last one", is_avoidable=False)
_HAS_FAILED = Dense("the kernel for its step has failed", is_avoidable=False)
_ONLY_PER_ROW = Dense("its step has changed only tensors with one number a row", is_avoidable=False)
_KEEPS_A_MASK = Dense("the program keeps a mask that it has computed from the table")
_CHANGES = "the operators of its step, or their tensors, differ from one step to the next"


class _LazyWay(NamedTuple):
    key: replay.KernelKey
    coefficients: tuple[float, ...]


class Ending(NamedTuple):
    """A record that takes no more calls, and how it is to be taken."""

    record: Record
    outcome: Outcome
    way: _LazyWay | Dense
    is_flush: bool


class Ender:
    """Ends the records of one table, and remembers what the earlier ones were like."""

    def __init__(self, table: Table) -> None:
        self.failure: Exception | None = None  # of compiling, or of a kernel's test
        self._table = table
        self._homes: Homes = {}
        self._last_key: replay.KernelKey | None = None
        self._was_flush = False  # whether a flush has ended the last record
        # The process may have compiled others, but a run's bits must not depend on earlier runs.
        self._kernels: dict[replay.KernelKey, replay.Kernel] = {}

    def prepare(self, record: Record, is_flush: bool) -> Ending:
        """This may allocate, compile and catch rows up, but changes no value."""
        table = self._table
        spare = table.last_step.tensors if table.last_step else ()
        outcome = outcome_of(record, table, spare, self._homes)
        way = _way_for(outcome.buffers, table.param, self._last_key)
        if not self._goes_on(way, outcome.buffers):
            way = self._change_course(way, record, outcome.buffers, is_flush)
        self._homes = outcome.homes
        self._was_flush = is_flush
        return Ending(record, outcome, way, is_flush)

    def take(self, ending: Ending) -> None:
        """If this fails, no row is left half done, and calling it again does the rest."""
        table = self._table
        record, (buffers, _, moves), way, _ = ending
        if isinstance(way, Dense):
            record.run_on_all_rows(buffers, plain(table.param))
        elif table.last_step:
            kernel = self._kernels[way.key]
            replay.step_lazily(kernel, table.last_step, way.coefficients, record, buffers)
        else:  # Rows without a gradient stay as they are, as under plain SGD.
            replay.step_batch(record, buffers, record.batch(table.param.device))
        for tensor, memory in moves:
            table.aliases.move_behind(tensor, memory)

    def _goes_on(self, way: _LazyWay | Dense, buffers: Sequence[Buffer]) -> bool:
        """Whether the rows that are behind can stay so through this step."""
        last_step = self._table.last_step
        if not last_step or isinstance(way, Dense) or way.key != self._last_key:
            return False
        return [x.data_ptr() for x in last_step.tensors] == [x.memory.data_ptr() for x in buffers]

    def _change_course(
        self, way: _LazyWay | Dense, record: Record, buffers: Sequence[Buffer], is_flush: bool
    ) -> _LazyWay | Dense:
        """Catch all rows up under the old formula, and choose how to take the new one."""
        table = self._table
        had_rows_behind = table.end_history()
        if had_rows_behind and not is_flush:
            table.note(flushed_by=table.uses.flushed_by or _CHANGES)
        if isinstance(way, _LazyWay) and way.key.formula.changes_nothing:
            return way
        return self._on_flush(way) if is_flush else self._start(way, record, buffers)

    def _on_flush(self, way: _LazyWay | Dense) -> Dense:
        """A pass over all rows is due anyway, and the record may be only the start of a step."""
        flushed_by = self._table.uses.flushed_by
        # A flush that comes once, as for saving, is not what keeps the table from being lazy.
        if flushed_by and self._was_flush:
            return Dense(flushed_by)
        return way if isinstance(way, Dense) else Dense(_IS_NEW.cause)

    def _start(
        self, way: _LazyWay | Dense, record: Record, buffers: Sequence[Buffer]
    ) -> _LazyWay | Dense:
        """Start a history with this formula, if that is worth it and can be done."""
        if isinstance(way, Dense):
            return way
        if self.failure:
            return _HAS_FAILED
        is_familiar = way.key == self._last_key or way.key in self._kernels
        self._last_key = way.key
        if not is_familiar:
            return _IS_NEW
        try:
            kernel = replay.kernel_for(way.key, way.coefficients, record, buffers)
            self._table.start_history(kernel.start([buffer.memory for buffer in buffers]))
        except Exception as error:
            self.failure = error
            return _HAS_FAILED
        self._kernels[way.key] = kernel
        return way


def _way_for(
    buffers: Sequence[Buffer], param: Tensor, last_key: replay.KernelKey | None
) -> _LazyWay | Dense:
    if not buffers or buffers[0].memory.numel() != param.numel():
        return _ONLY_PER_ROW
    if any(buffer.memory.dtype is not param.dtype for buffer in buffers):
        return _KEEPS_A_MASK
    before = [buffer.before for buffer in buffers]
    found, coefficients = formula.formula_of(before, list(map(_value_after, buffers)))
    widths = tuple(buffer.target.width for buffer in buffers)
    dtype = dtype_name(param.dtype)
    if last_key and (found, widths) == (last_key.formula, last_key.widths):
        # Another kernel costs a flush. So once the numbers of a step have moved the settled rows,
        # this formula goes on without any.
        settled = last_key.settled
        if settled and not settling.holds(settled, found, coefficients, dtype):
            settled = None
    else:
        settled = settling.find(found, coefficients, widths, dtype)
    # A comparison can tell a denormal number from zero, and so can a division by such an epsilon.
    smallest_normal = torch.finfo(param.dtype).smallest_normal
    keeps_denormals = found.compares or any(0 < abs(x) < smallest_normal for x in coefficients)
    key = replay.KernelKey(found, widths, param.dtype, param.device, settled, keeps_denormals)
    return Dense(key.obstacle) if key.obstacle else _LazyWay(key, coefficients)


def _value_after(buffer: Buffer) -> formula.Value:
    value = buffer.target.value
    return value if buffer.before.is_per_row else formula.spread(value)

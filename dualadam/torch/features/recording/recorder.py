"""`Recorder`, which leads one table through its recorded steps, and counts them.

A training lookup puts the table and its companions on the dispatcher. From then on, each call on
them is added to the record. The next read ends the record, with a lazy step or a dense one.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from dualadam import interrupts
from dualadam.decisions import LAZY, Dense, Stock
from dualadam.kernels.contract import cuda
from dualadam.patches import for_torch
from dualadam.torch._private import dispatch, internals
from dualadam.torch._private.dispatch import Operator
from dualadam.torch.core.aliases import State
from dualadam.torch.core.complaints import warn_if_it_recurs
from dualadam.torch.core.prices import RECORDED_EFFORT, StockEffort, arrays_saved_in_place
from dualadam.torch.core.table import Table
from dualadam.torch.core.tensor import BehindTensor, TableTensor
from dualadam.torch.features.recording import dispatching
from dualadam.torch.features.recording.calls import Args, Kwargs, RecordBuilder
from dualadam.torch.features.recording.companions import Companions
from dualadam.torch.features.recording.ending import Ender, Ending
from dualadam.torch.features.recording.operators import UnrecordableError
from dualadam.torch.gradients.row_gradient import RowGradient

_NOT_LOOKED_UP = "its step came with no training lookup that gives a row gradient"
_NOT_STEPPED = "it gets gradients, but nothing steps it"
# With no optimizer, each backward pass counts as a step, though the script may be accumulating.
_MOST_STEPS_WITHOUT_UPDATE = 128


class Recorder:
    """Its methods need `dispatch.no_torch_function`. Those that a table calls need its lock too."""

    # One call may have the tensors of many tables, so these two find each one's recorder.
    operate = staticmethod(dispatching.operate)
    note_call = staticmethod(dispatching.note_call)

    def __init__(self, table: Table, stock: StockEffort | None = None) -> None:
        """`stock` is what the optimizer does when it is not recorded, if that is known."""
        classes = TableTensor, BehindTensor
        for_torch.OPTIMIZER_FOREACH_TYPES.apply(partial(dispatch.register_classes, classes))
        self.effort = RECORDED_EFFORT
        self._stock = stock
        self._saved_by_fusing = 0
        self._table = table
        self._companions = Companions(table)
        self._ender = Ender(table)
        self._builder: RecordBuilder | None = None  # while a record is open
        self._ending: Ending | None = None  # while one is being taken, or if that has failed
        # For the report.
        self._exposure: str | None = None  # why the last training lookup could not start a record
        self._refusal = ""  # why the latest call was not recorded, if its operator is not the cause
        self._has_stepped = False  # whether a record has read a gradient since `after_step`
        self._is_counted = False  # whether the open record has been counted as a lazy step
        self._steps_without_update = 0

    @property
    def failure(self) -> Exception | None:
        return self._ender.failure

    # Recording.

    def before_lookup(self, trains: bool) -> None:
        """End the record, and get ready for the next one if a step is to follow."""
        self.close(is_flush=False)
        table = self._table
        if not trains or table.state is not State.CURRENT or self.failure or not _may_record():
            return
        if not table.param.is_contiguous():
            self._exposure = "its rows are not contiguous in memory"
            return
        self._exposure = self._companions.track(may_collect=not self._exposure)
        if not self._exposure:
            table.go_on_dispatcher()

    def meet(self, tensors: Sequence[Tensor]) -> None:
        with self._table.lock:
            self._companions.meet(tensors)

    def release(self) -> None:
        with self._table.lock, dispatch.no_torch_function():
            self._companions.release()

    def add(self, func: Operator, args: Args, kwargs: Kwargs) -> Tensor | None:
        with self._table.lock:
            builder = self._open_record()
            if not builder:
                return None
            try:
                result = internals.call_plainly(builder.add, func, args, kwargs)
            except UnrecordableError as error:
                self._refusal = str(error)
                return None
            if isinstance(result, RowGradient):
                self._companions.note_write(result)
            if builder.record.gradients:
                self._count_lazy_step()
            return result

    def assign(self, target: Tensor, source: Tensor) -> bool:
        with self._table.lock:
            builder = self._open_record()
            return builder is not None and builder.assign(target, source)

    def _open_record(self) -> RecordBuilder | None:
        table = self._table
        if self._ending:
            self.close(is_flush=False)
        table.flush_if_viewed()
        table.take_turn()
        if table.state is not State.BEHIND or not _may_record():
            return None
        if not self._builder:
            self._builder = RecordBuilder(table)
        return self._builder

    def close(self, is_flush: bool) -> None:
        if self._builder and not self._builder.record.calls:
            self._builder = None
        if not (self._builder or self._ending):
            return
        self._table.take_turn()
        with internals.past_interceptors(), torch.no_grad():
            if self._builder:
                self._ending = self._ender.prepare(self._builder.record, is_flush)
                self._builder = None
            ending = self._ending
            assert ending
            with interrupts.Deferred():
                self._ender.take(ending)
                self._ending = None
            is_a_step = bool(ending.record.gradients)
            if is_a_step:
                self._book(ending)
            memories = [buffer.memory for buffer in ending.outcome.buffers]
            self._companions.let_go_of_unused(memories, is_a_step and not is_flush)

    # Counting.

    def _count_lazy_step(self) -> None:
        """`report()` may come before the record ends. If that ends dense, `_book` corrects this."""
        if not (self._has_stepped or self._is_counted):
            self._table.tally.lazy_steps += 1
            self._is_counted = True
        self._has_stepped = True

    def _book(self, ending: Ending) -> None:
        table = self._table
        record = ending.record
        was_counted = self._is_counted
        self._is_counted = False
        if isinstance(ending.way, Dense):
            step = Dense(self._explained(ending.way.cause), ending.way.is_avoidable)
            if was_counted:
                table.tally.lazy_steps -= 1
                table.tally.count_dense_step(step.cause)
            table.book_recorded_step(step, rows=0)
            return
        stock = StockEffort(record.arrays, len(record.calls), sparse_operators=None)
        in_place = sum(call.result is None for call in record.calls)
        saved_in_place = arrays_saved_in_place(in_place, stock.operators - in_place)
        saved = max(self._saved_by_fusing, saved_in_place)
        self.effort = RECORDED_EFFORT._replace(
            stock=stock, replays=table.last_step is not None, saved_arrays=saved
        )
        if table.uses.flushed_by and not ending.is_flush:
            table.tally.explain(table.uses.flushed_by)
        table.book_recorded_step(LAZY, rows=max(len(x.ids) for x in record.gradients.values()))

    def _explained(self, cause: str) -> str:
        """With the reason for the flush, if that is the cause and its operator does not tell it."""
        refusal = self._refusal if cause == self._table.uses.flushed_by else ""
        self._refusal = ""
        return f"{cause}, since {refusal}" if refusal else cause

    def after_step(self) -> None:
        """Count a step that torch has taken by itself, if this was one."""
        table = self._table
        uses = table.uses
        if self._stock and self._builder:  # A fused step is recorded as its many operators.
            self._saved_by_fusing = max(self._builder.record.arrays - self._stock.arrays, 0)
        has_stepped = self._has_stepped
        self._has_stepped = False
        if has_stepped or internals.get_grad(table.param) is None:
            self._steps_without_update = 0
            if table.state is not State.BEHIND and table.setback:
                warn_if_it_recurs(table, table.setback, uses)
            return
        if table.state is State.BEHIND and not uses.flushed_by:
            self._steps_without_update += 1
            if self._steps_without_update <= _MOST_STEPS_WITHOUT_UPDATE:
                return
            step = Stock(_NOT_STEPPED, is_fallback=False)
        else:
            step = self._stock_step()
        table.tally.count_stock_step()
        table.tally.explain(step.cause)
        table.book_recorded_step(step, rows=0)
        warn_if_it_recurs(table, step, uses)

    def _stock_step(self) -> Stock:
        uses = self._table.uses
        expected = uses.kept_by_ddp or uses.left_to_torch_by
        if expected:
            return Stock(expected, is_fallback=False)
        cause = uses.flushed_by or self._exposure or uses.differentiated_by
        return Stock(self._explained(cause or _NOT_LOOKED_UP), False, is_avoidable=bool(cause))


def _may_record() -> bool:
    return not (internals.is_tracing() or internals.is_intercepted() or cuda.is_capturing())

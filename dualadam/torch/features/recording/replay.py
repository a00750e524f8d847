"""Taking a record as a lazy step: on the batch's rows now, and on the others by replay."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualadam import spec
from dualadam.kernels import choice
from dualadam.kernels.contract.executor import Executor, Lag, Operand
from dualadam.kernels.contract.history import History
from dualadam.kernels.contract.layout import Layout, dtype_name
from dualadam.spec import stages
from dualadam.spec.catch_up import sweep
from dualadam.spec.plan import MOST_BUFFERS, make_plan
from dualadam.spec.replay import Replay
from dualadam.torch.core.comparing import require_close
from dualadam.torch.core.last_step import LastStep
from dualadam.torch.features.recording.formula import Formula
from dualadam.torch.features.recording.record import Buffer, Record
from dualadam.torch.features.recording.settling import Settled

_MOST_LINES = 160  # The CPU's compiler goes one level deeper into Python's stack for each.
_TESTED_ROWS = 8
_NO_DECAY = 1.0, 0.0  # Any weight decay is among the recorded operators.


class KernelKey(NamedTuple):
    """All that the kernel for a record depends on."""

    formula: Formula
    widths: tuple[int, ...]  # of the buffers. The first is the widest
    dtype: torch.dtype
    device: torch.device
    settled: Settled | None  # the rows that the step leaves as they are, if any
    keeps_denormals: bool  # Otherwise replay takes them for zero, since they are slow.

    @property
    def obstacle(self) -> str | None:
        if len(self.widths) > MOST_BUFFERS:
            return (
                f"its step uses over {MOST_BUFFERS} tensors of its height, more than a kernel has"
            )
        if len(self.formula.lines) > _MOST_LINES:
            return f"its step has over {_MOST_LINES} operations, more than a kernel has"
        return None


class _RecordedReplay(Replay):
    """A row has settled only if the step leaves it exactly as it is, so nothing in it fades."""

    def fading(self, update: tuple[float, ...]) -> Sequence[float]:
        return (1.0,) * (self.buffer_count - 1)

    def negligible(self, dtype: str) -> float:
        return 0.0


class Kernel(NamedTuple):
    executor: Executor
    replay: Replay

    def start(self, memories: Sequence[Tensor]) -> LastStep:
        """For buffers whose rows are all up to date."""
        executor = self.executor
        height = len(memories[0])
        last = torch.zeros(height, dtype=torch.int32, device=executor.layout.device)
        operand = Operand(memories, executor.plan, executor.layout, height, Lag(last))
        executor.compile_flush(self.replay, operand)
        return LastStep(operand, executor, memories)

    def history_after(self, last_step: LastStep, coefficients: tuple[float, ...]) -> History:
        history = last_step.lag.history or self.executor.blank_history(self.replay)
        return self.executor.advance(history, spec.Coefficients(_NO_DECAY, coefficients))


def _leave_behind(last_step: LastStep, history: History) -> None:
    """Count a step that every row has yet to take."""
    last_step.lag.history = history
    last_step.lag.now += 1


_kernels: dict[KernelKey, Kernel] = {}


def kernel_for(
    key: KernelKey, coefficients: tuple[float, ...], record: Record, buffers: Sequence[Buffer]
) -> Kernel:
    """A new one is first tested against torch, on a copy of a few rows, which must be current."""
    if key not in _kernels:
        kernel = _compile(key)
        _test(kernel, coefficients, record, buffers)
        _kernels[key] = kernel
    return _kernels[key]


def _compile(key: KernelKey) -> Kernel:
    formula = key.formula
    dtype = dtype_name(key.dtype)
    width, *others = key.widths
    moments = tuple(spec.Slot(str(i), dtype, per_row=x < width) for i, x in enumerate(others))
    count = formula.coefficient_count
    plan = make_plan(
        stages.no_decay,
        formula.function(),
        None,
        dtype,
        moments,
        count,
        sums_rows=formula.sums_rows,
        is_short=formula.is_short,
    )
    strides = tuple((x, 1) for x in key.widths)
    layout = Layout(key.device, width, strides, index_dims=1, flat=False, grad_dtype=dtype)
    settled = key.settled
    replay = _RecordedReplay(
        stages.no_decay,
        buffer_count=len(key.widths),
        coefficient_count=count + len(_NO_DECAY),
        watched=tuple(i not in settled for i in range(len(key.widths))) if settled else (),
        exact=key.keeps_denormals,
        twins=settled,
    )
    return Kernel(choice.choose("auto", plan, layout), replay)


def _test(
    kernel: Kernel, coefficients: tuple[float, ...], record: Record, buffers: Sequence[Buffer]
) -> None:
    before = _rows_to_test(record, buffers)
    expected = record.without_gradient(buffers, before)
    actual = [x.clone() for x in before]
    sample = kernel.start(actual)
    _leave_behind(sample, kernel.history_after(sample, coefficients))
    sample.catch_up_all()
    # A difference of two buffers is only as exact as the larger of them.
    largest = max(float(x.nan_to_num(0, 0, 0).abs().max()) for x in (*before, *expected))
    for tensors in zip(actual, expected, before, strict=True):
        ours, theirs, initial = (x.nan_to_num(0, 0, 0) for x in tensors)
        require_close("a recorded step", ours, theirs, initial, largest)


def _rows_to_test(record: Record, buffers: Sequence[Buffer]) -> list[Tensor]:
    """Copies of a few of the batch's rows in each buffer, from before this step and after it."""
    batch = record.batch(buffers[0].memory.device)
    # With row 0, an empty batch tests a row too.
    ids = torch.cat([batch[:_TESTED_ROWS], batch.new_zeros(1)])
    before = [x.memory[ids] if x.source else torch.zeros_like(x.memory[ids]) for x in buffers]
    if not len(batch):
        return before
    # Before their first gradient they may all have settled, and the kernel would skip them.
    after = record.on_batch(buffers, batch)
    return [torch.cat([x, y[:_TESTED_ROWS]]) for x, y in zip(before, after, strict=True)]


def step_batch(record: Record, buffers: Sequence[Buffer], ids: Tensor) -> None:
    """Run the record on the batch's rows, which must be up to date."""
    for buffer, values in zip(buffers, record.on_batch(buffers, ids), strict=True):
        buffer.memory.index_copy_(0, ids, values)


def step_lazily(
    kernel: Kernel,
    last_step: LastStep,
    coefficients: tuple[float, ...],
    record: Record,
    buffers: Sequence[Buffer],
) -> None:
    lag = last_step.lag
    ids = record.batch(lag.last.device)
    # The sweep passes over the table bit by bit, so that no row outlives the history.
    start, count = sweep(lag.now, last_step.operand.rows, kernel.executor.period(kernel.replay))
    last_step.catch_up(range(start, start + count))
    last_step.catch_up(ids)
    # All that can fail precedes the writes.
    history = kernel.history_after(last_step, coefficients)
    step_batch(record, buffers, ids)
    _leave_behind(last_step, history)
    lag.last.index_fill_(0, ids, lag.now)

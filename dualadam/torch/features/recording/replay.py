"""Taking a record as a lazy step: on the batch's rows now, and on the others by replay."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualadam import spec
from dualadam.kernels import choice
from dualadam.kernels.contract.executor import Executor, Lag, Operand
from dualadam.kernels.contract.layout import Layout, dtype_name
from dualadam.spec import stages
from dualadam.spec.catch_up import sweep
from dualadam.spec.plan import MOST_BUFFERS, make_plan
from dualadam.spec.replay import Replay
from dualadam.torch.core.comparing import require_close
from dualadam.torch.core.last_step import LastStep
from dualadam.torch.features.recording import formula
from dualadam.torch.features.recording.record import Column, Record

_MOST_LINES = 160  # The CPU's compiler goes one level deeper into Python's stack for each.
_TESTED_ROWS = 8
_NO_DECAY = 1.0, 0.0  # Any weight decay is among the recorded operators.


class Shape(NamedTuple):
    """All that the kernel for a record depends on."""

    step: formula.Step
    widths: tuple[int, ...]  # of the columns. The first is the widest
    dtype: torch.dtype
    device: torch.device

    @property
    def obstacle(self) -> str | None:
        if len(self.widths) > MOST_BUFFERS:
            return (
                f"its step uses over {MOST_BUFFERS} tensors of its height, more than a kernel has"
            )
        if len(self.step.lines) > _MOST_LINES:
            return f"its step has over {_MOST_LINES} operations, more than a kernel has"
        return None


class Kernel(NamedTuple):
    executor: Executor
    replay: Replay

    def start(self, memories: Sequence[Tensor]) -> LastStep:
        """For columns whose rows are all up to date."""
        executor = self.executor
        height = len(memories[0])
        last = torch.zeros(height, dtype=torch.int32, device=executor.layout.device)
        operand = Operand(memories, executor.plan, executor.layout, height, Lag(last))
        executor.compile_flush(self.replay, operand)
        return LastStep(operand, executor, memories)

    def leave_behind(self, last_step: LastStep, coefficients: tuple[float, ...]) -> None:
        """Add a step that every row has yet to take."""
        lag = last_step.lag
        history = lag.history or self.executor.blank_history(self.replay)
        lag.history = self.executor.advance(history, spec.Coefficients(_NO_DECAY, coefficients))
        lag.now += 1


_kernels: dict[Shape, Kernel] = {}


def kernel_for(
    shape: Shape, coefficients: tuple[float, ...], record: Record, columns: Sequence[Column]
) -> Kernel:
    """A new one is first tested against torch, on a copy of a few rows, which must be current."""
    if shape not in _kernels:
        kernel = _compile(shape)
        _test(kernel, coefficients, record, columns)
        _kernels[shape] = kernel
    return _kernels[shape]


def _compile(shape: Shape) -> Kernel:
    step = shape.step
    dtype = dtype_name(shape.dtype)
    width, *others = shape.widths
    moments = tuple(spec.Slot(str(i), dtype, per_row=x < width) for i, x in enumerate(others))
    count = step.coefficient_count
    plan = make_plan(
        stages.no_decay, step.function(), None, dtype, moments, count, sums_rows=step.sums_rows
    )
    strides = tuple((x, 1) for x in shape.widths)
    layout = Layout(shape.device, width, strides, index_dims=1, flat=False, grad_dtype=dtype)
    # Replay flushes denormal numbers to zero, unless a comparison could tell them from zero.
    buffers = len(shape.widths)
    replay = Replay(stages.no_decay, buffers, count + len(_NO_DECAY), (), exact=step.compares)
    return Kernel(choice.choose("auto", plan, layout), replay)


def _test(
    kernel: Kernel, coefficients: tuple[float, ...], record: Record, columns: Sequence[Column]
) -> None:
    ids = record.batch(columns[0].memory.device)[:_TESTED_ROWS]
    ids = torch.cat([ids, ids.new_zeros(1)])
    before = [x.memory[ids] if x.source else torch.zeros_like(x.memory[ids]) for x in columns]
    expected = record.without_gradient(columns, before)
    actual = [x.clone() for x in before]
    trial = kernel.start(actual)
    kernel.leave_behind(trial, coefficients)
    trial.catch_up_all()
    # A difference of two columns is only as exact as the larger of them.
    largest = max(float(x.nan_to_num(0, 0, 0).abs().max()) for x in (*before, *expected))
    for tensors in zip(actual, expected, before, strict=True):
        ours, theirs, initial = (x.nan_to_num(0, 0, 0) for x in tensors)
        require_close("a recorded step", ours, theirs, initial, largest)


def step_batch(record: Record, columns: Sequence[Column], ids: Tensor) -> None:
    """Run the record on the batch's rows, which must be up to date."""
    for column, values in zip(columns, record.on_batch(columns, ids), strict=True):
        column.memory.index_copy_(0, ids, values)


def step_lazily(
    kernel: Kernel,
    last_step: LastStep,
    coefficients: tuple[float, ...],
    record: Record,
    columns: Sequence[Column],
) -> None:
    lag = last_step.lag
    ids = record.batch(lag.last.device)
    # The sweep passes over the table bit by bit, so that no row outlives the history.
    start, count = sweep(lag.now, last_step.operand.rows, kernel.executor.period(kernel.replay))
    last_step.catch_up(range(start, start + count))
    last_step.catch_up(ids)
    step_batch(record, columns, ids)
    kernel.leave_behind(last_step, coefficients)
    lag.last.index_fill_(0, ids, lag.now)

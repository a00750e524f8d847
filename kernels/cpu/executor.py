"""From tensors to jobs. Small steps are dominated by this code, so it does little per call."""

import functools
import math
from array import array
from collections.abc import Sequence

import torch

from dualadam.kernels.contract import records
from dualadam.kernels.contract.executor import (
    Commit,
    Executor,
    Gather,
    IdError,
    Launch,
    Operand,
    Refresh,
    UnsupportedError,
    require_strides,
)
from dualadam.kernels.contract.layout import Layout
from dualadam.kernels.cpu import replay, update
from dualadam.kernels.cpu.catch_up import catch_up_rows
from dualadam.kernels.cpu.gather import CpuGather
from dualadam.kernels.cpu.history import ageing_worker
from dualadam.kernels.cpu.job import Job, assign, worker
from dualadam.kernels.cpu.rows import Variant, fixed_width
from dualadam.kernels.cpu.sorter import Sorter
from dualadam.kernels.cpu.threads import Worker, fewest_for_threads, on_threads
from dualadam.spec import Plan
from dualadam.spec.catch_up import IdleSteps
from dualadam.spec.replay import Replay

_TYPICAL_REPLAY = 4  # steps that count for sharing out. More would give tasks too few rows to pack
# A lazy step is short work on rows that are often still in one core's cache. So it takes threads
# only for this many times the entries that other jobs need.
_STEP_THRESHOLD = 4
_ELEMENTS_PER_SUM = 2**16  # a task has this many at any number of threads, so sums have one order


def executor_for(device: torch.device) -> type[Executor]:
    if device.type != "cpu":
        raise UnsupportedError(f"it serves CPU tensors, and this one is on {device}")
    return CpuExecutor


class CpuExecutor(Executor):
    """One job for all the tables: a launch that sorts, one that sums hot ids, one that updates."""

    name = "numba"

    def __init__(self, plan: Plan, layout: Layout) -> None:
        super().__init__(plan, layout)
        strides = tuple(stride for pair in require_strides(layout) for stride in pair)
        width = fixed_width(layout.width) if layout.sparse else 0
        self._variant = Variant(plan, layout.strided, width)
        self._summing = plan.compute_dtype, layout.grad_dtype, width
        self._is_sparse = layout.sparse
        self._sorter = Sorter(layout.width, plan.compute_dtype, strides)
        self._blank_job = Job.from_buffer_copy(self._sorter.job)
        # Most steps have batches of the last step's sizes, and so divide the work in the same way.
        self._sizes: tuple[list[int], int, int] | None = None
        self._team = self._task_size = 0

    @functools.cached_property
    def _update(self) -> Worker:
        """A table whose steps are recorded only catches rows up, and never needs this."""
        task = update.update_sparse if self._is_sparse else update.update_dense
        return worker(task, self._variant, self.layout.grad_dtype)

    def prepare(self, launch: Launch) -> Commit:
        described = records.of_launch(launch)
        job = self._sorter.job
        sizes = described.counts, described.most_vectors, torch.get_num_threads()
        if sizes != self._sizes:
            self._sizes = None
            self._team, self._task_size = assign(job, described)
            if self._is_sparse:
                if described.entries < _STEP_THRESHOLD * fewest_for_threads(job.width):
                    self._team = 1
                    self._task_size = max(described.entries, 1)
                self._sorter.expect(described, self._team)
            self._sizes = sizes
        job.records = described.memory.buffer_info()[0]
        if self._is_sparse and described.entries:
            refused = self._sorter.sort(described)
            if refused is not None:
                raise _refusal(job, launch.updates[refused].operand)
            if job.has_blocks:
                summing = worker(update.sum_blocks, *self._summing)
                on_threads(summing, job, self._task_size, self._team)()
        commit = on_threads(self._update, job, self._task_size, self._team)
        commit.inputs = described
        return commit

    def catch_up(self, idle_steps: IdleSteps, refreshes: Sequence[Refresh]) -> None:
        described = records.of_refreshes(refreshes)
        if not described.entries:
            return
        job = Job.from_buffer_copy(self._blank_job)
        if isinstance(idle_steps, Replay):
            run = worker(replay.replay_rows, self._variant, idle_steps)
            oldest = max(_steps_behind(operand) for operand, _ in refreshes)
            team, task_size = assign(job, described, min(oldest, _TYPICAL_REPLAY))
            job.row_sum_bytes = replay.scratch_bytes(self.plan, self.layout.width)
            scratch = torch.zeros(team * job.row_sum_bytes, dtype=torch.uint8, device="cpu")
            job.row_sums = scratch.data_ptr()
        else:
            run = self.closed_form_worker(idle_steps)
            team, task_size = assign(job, described)
        on_threads(run, job, task_size, team)()

    def closed_form_worker(self, idle_steps: IdleSteps) -> Worker:
        formula = type(idle_steps).formula
        return worker(catch_up_rows, self._variant, formula, idle_steps.scalar_count)

    def prepare_gather(self, operand: Operand) -> Gather | None:
        weight = operand.buffers[0]
        fits = self.layout.index_dims == 1 and self.plan.dtype == self.plan.compute_dtype
        if not (fits and weight.numel() and weight.is_contiguous()):
            return None
        return CpuGather(self, operand, Job.from_buffer_copy(self._blank_job))

    def measure(self, operand: Operand) -> dict[float, float]:
        history = operand.lag.history if operand.lag else None
        if not (history and history.steps == 1 and self._measures_as_it_steps):
            return super().measure(operand)
        described = records.of_refreshes([(operand, range(operand.rows))])
        job = Job.from_buffer_copy(self._blank_job)
        team, _ = assign(job, described)
        task_size = -(-_ELEMENTS_PER_SUM // self.layout.width)
        totals = array("d", bytes(24 * -(-operand.rows // task_size)))
        job.totals = totals.buffer_info()[0]
        on_threads(self._measuring_worker(history.idle_steps), job, task_size, team)()
        return {0: sum(totals[::3]), 1: sum(totals[1::3]), 2: math.sqrt(sum(totals[2::3]))}

    @property
    def _measures_as_it_steps(self) -> bool:
        plan = self.plan
        is_contiguous = set(self.layout.strides or ()) == {(self.layout.width, 1)}
        return plan.penalized and plan.elementwise and is_contiguous and not plan.rounds

    def _measuring_worker(self, idle_steps: IdleSteps) -> Worker:
        return worker(replay.step_and_measure, Variant(self.plan, False, 0), idle_steps)

    def _rehearse_flush(self, operand: Operand, idle_steps: IdleSteps) -> None:
        super()._rehearse_flush(operand, idle_steps)
        if self._measures_as_it_steps:
            self._measuring_worker(idle_steps)

    def age(
        self, idle_steps: IdleSteps, scalars: torch.Tensor, step: Sequence[float]
    ) -> torch.Tensor:
        kind = type(idle_steps)
        aged = torch.empty_like(scalars)
        count, ages = scalars.shape
        words = array("q", (scalars.data_ptr(), aged.data_ptr(), ages, idle_steps.young))
        words.frombytes(array("d", step).tobytes())
        ageing_worker(kind.ageing, kind.adding, count, len(step))(words.buffer_info()[0])
        return aged


def _steps_behind(operand: Operand) -> int:
    return operand.lag.history.steps if operand.lag and operand.lag.history else 0


def _refusal(job: Job, operand: Operand) -> Exception:
    """Why the sort has refused this table."""
    if job.shift + (operand.rows - 1).bit_length() > 63:
        return OverflowError(
            f"Too many ids to sort in a table of {operand.rows} rows; split the batch."
        )
    return IdError(operand)

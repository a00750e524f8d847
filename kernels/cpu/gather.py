"""A lookup in one table as one native call, which catches the rows up and gathers them."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from dualadam.kernels.contract import records
from dualadam.kernels.contract.executor import Gathered, Operand, Pooling, Refresh
from dualadam.kernels.cpu import bags
from dualadam.kernels.cpu.job import Job
from dualadam.kernels.cpu.threads import Worker, fewest_for_threads
from dualadam.spec.catch_up import IdleSteps
from dualadam.spec.replay import Replay


class _Executor(Protocol):
    def catch_up(self, idle_steps: IdleSteps, refreshes: Sequence[Refresh]) -> None: ...

    def closed_form_worker(self, idle_steps: IdleSteps) -> Worker: ...


class CpuGather:
    """A `Gather` for a contiguous weight. It reuses its jobs, so callers must take turns."""

    def __init__(self, executor: _Executor, operand: Operand, catch_up_job: Job) -> None:
        weight = operand.buffers[0]
        self._executor = executor
        self._operand = operand
        self._form = weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
        self._row_shape = tuple(weight.shape[1:])
        self._width = operand.layout.width
        self._pitch = self._width * weight.itemsize
        # On threads, a lookup takes two calls and more Python, so it needs twice the usual work.
        self._fewest_for_threads = 2 * fewest_for_threads(self._width)
        self._worker, _, self._ahead = bags.kernel_for(weight.dtype, self._width)
        self._bounds = array("q", (0, operand.rows))
        self._bounds_address = self._bounds.buffer_info()[0]
        self._job = bags.LookupJob()
        self._job_address = ctypes.addressof(self._job)

        self._record = records.blank([operand])
        self._catch_up_job = catch_up_job  # Native code has only its address.
        self._catch_up_job_address = ctypes.addressof(catch_up_job)
        catch_up_job.records = self._record.buffer_info()[0]
        catch_up_job.table_count = 1
        catch_up_job.task_size = self._fewest_for_threads
        self._idle_steps: IdleSteps | None = None
        self._catch_up_worker = 0  # the address of the one for those idle steps, or else zero

    def __call__(self, weight: Tensor, ids: Tensor, pooling: Pooling | None, /) -> Gathered | None:
        lag = self._operand.lag
        # A table under catch-up drops this object if its memory changes. Any other may not know.
        if (
            not lag
            and (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype) != self._form
        ):
            return None
        count = ids.numel()
        address = ids.data_ptr()
        rows = ids.new_empty(count)
        source = offsets = None
        if pooling:
            number, length, offsets, mean = pooling
            vectors = weight.new_empty(number, self._width)
            if offsets is not None or length != 1:
                source = ids.new_empty(count)
        else:
            number = count
            length = 1
            mean = False
            vectors = weight.new_empty(*ids.shape, *self._row_shape)

        # Several threads must finish catching up before any of them reads, which takes two calls.
        is_one_call = count < self._fewest_for_threads
        catch_up = 0
        if lag and lag.history:
            history = lag.history
            if history.idle_steps is not self._idle_steps:
                self._find_catch_up_worker(history.idle_steps)
            if is_one_call and self._catch_up_worker:
                records.write_work(
                    self._record, 0,
                    0, count, 0, 0, lag.noise_key,  # from `first_entry` to `noise_key`
                    address, 0, 0, 0,  # a gradient with only its ids
                    lag.last.data_ptr(), lag.now, history.address, history.ages,
                )  # fmt: skip
                catch_up = self._catch_up_worker
            else:
                self._executor.catch_up(history.idle_steps, [(self._operand, ids)])
        bags.write_job(
            self._job, 0,
            0, 0, number, 0,  # from `next_task` to `refused`: one task has all the bags
            address, count, number, 0 if offsets is None else offsets.data_ptr(), length,
            self._bounds_address, 1,  # there is one table
            rows.data_ptr(), 0 if source is None else source.data_ptr(),
            vectors.data_ptr(), self._form[0], self._pitch, self._width, 0, mean, self._ahead,
            catch_up, self._catch_up_job_address,
        )  # fmt: skip
        if is_one_call:
            self._worker(self._job_address)
        else:
            bags.run(self._worker, self._job, self._width)
        if self._job.refused:
            return None
        if lag:
            lag.fresh_ids = rows
        return vectors, rows, source

    def _find_catch_up_worker(self, idle_steps: IdleSteps) -> None:
        address = None
        if not isinstance(idle_steps, Replay):  # replay needs scratch memory
            worker = self._executor.closed_form_worker(idle_steps)
            address = ctypes.cast(worker, ctypes.c_void_p).value  # type: ignore[arg-type]
        self._catch_up_worker = address or 0
        self._idle_steps = idle_steps

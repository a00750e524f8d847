"""From tensors to jobs. Small steps are dominated by this code, so it does little per call."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from dualadam.kernels import records
from dualadam.kernels.contract import (
    Commit,
    Executor,
    IdError,
    Refresh,
    UnsupportedError,
    Update,
    require_strides,
)
from dualadam.kernels.cpu import sort, threads
from dualadam.kernels.cpu.catch_up import catch_up_worker
from dualadam.kernels.cpu.job import Job, compile_worker
from dualadam.kernels.cpu.lanes import ITEM_SIZE
from dualadam.kernels.cpu.update import BLOCK, block_worker, update_worker
from dualadam.kernels.layout import Layout
from dualadam.spec import Plan
from dualadam.spec.catch_up import Coasting

_ELEMENTS_PER_THREAD = 8192  # with fewer, waking a thread costs more than it saves
_IDS_PER_SORTING_THREAD = 2048
_TASKS_PER_THREAD = 16
_SORT_TASKS_PER_THREAD = 4
_CACHE_LINE = 64

_sort_worker = functools.cache(compile_worker)


def executor_for(device: torch.device) -> type[Executor]:
    if device.type != "cpu":
        raise UnsupportedError(f"it serves CPU tensors, and this one is on {device}")
    return NumbaExecutor


class NumbaExecutor(Executor):
    """One job for all the tables: a launch that sorts, one that sums hot ids, one that updates."""

    name = "numba"

    def __init__(self, plan: Plan, layout: Layout) -> None:
        super().__init__(plan, layout)
        strides = tuple(stride for pair in require_strides(layout) for stride in pair)
        self._update = update_worker(plan, layout.grad_dtype, layout.sparse, layout.strided)
        if layout.sparse:
            self._sum_blocks = block_worker(plan.compute_dtype, layout.grad_dtype)
        self._sum_bytes = layout.width * ITEM_SIZE[plan.compute_dtype]
        # Threads that shared a cache line would slow each other down.
        row_sum_bytes = self._sum_bytes + -self._sum_bytes % _CACHE_LINE + _CACHE_LINE
        self._blank_job = Job(width=layout.width, row_sum_bytes=row_sum_bytes, strides=strides)
        self._scratch: torch.Tensor | None = None  # reused by each step; it grows with the batch

    def prepare(self, updates: Sequence[Update]) -> Commit:
        described = records.of_updates(updates)
        if not described.entries:
            return lambda: None
        job = self._job(described)
        team, task_size = self._share_out(described.entries)
        if self.layout.sparse:
            self._reserve(job, team)
            self._sort(job, described)
            if max(described.counts) >= BLOCK:
                _launch(self._sum_blocks, job, task_size, team)
        # `described` rides along because the job points into it.
        return functools.partial(_launch, self._update, job, task_size, team, described)

    def catch_up(self, coasting: Coasting, refreshes: Sequence[Refresh]) -> None:
        described = records.of_refreshes(refreshes)
        if described.entries:
            kind = type(coasting).formula, coasting.scalar_count, self.layout.strided
            team, task_size = self._share_out(described.entries)
            _launch(catch_up_worker(self.plan, *kind), self._job(described), task_size, team)

    def _job(self, described: records.Records) -> Job:
        job = Job.from_buffer_copy(self._blank_job)
        job.records = ctypes.addressof(ctypes.c_char.from_buffer(described.memory))
        job.table_count, job.entries = len(described.tables), described.entries
        return job

    def _share_out(self, entries: int) -> tuple[int, int]:
        """How many threads should work on so many entries, and how many entries make a task."""
        width = self.layout.width
        worthwhile = entries * max(width, 16) // _ELEMENTS_PER_THREAD
        team = min(worthwhile, torch.get_num_threads()) if worthwhile > 1 else 1
        if team == 1:
            return 1, entries
        fewest = _ELEMENTS_PER_THREAD // max(width, 1)
        return team, max(entries // (team * _TASKS_PER_THREAD), fewest, 1)

    def _reserve(self, job: Job, team: int) -> None:
        """Point the job at scratch memory."""
        counters = 8 * sort.BUCKETS * team
        sizes = (
            team * job.row_sum_bytes,
            counters,
            counters * _SORT_TASKS_PER_THREAD,
            16 * job.entries,
            job.entries // BLOCK * self._sum_bytes,
        )
        if self._scratch is None or self._scratch.numel() < sum(sizes):
            self._scratch = None  # so that the old memory and the new are not needed at once
            self._scratch = torch.empty(sum(sizes) * 5 // 4, dtype=torch.uint8, device="cpu")
        job.row_sums = self._scratch.data_ptr()
        job.thread_counters = job.row_sums + sizes[0]
        job.bucket_sizes = job.thread_counters + sizes[1]
        job.keys = job.bucket_sizes + sizes[2]
        job.block_sums = job.keys + sizes[3]

    def _sort(self, job: Job, described: records.Records) -> None:
        most, tallest = max(described.counts), max(table.rows for table in described.tables)
        job.shift = most.bit_length()
        if job.shift + (tallest - 1).bit_length() > 63:
            raise OverflowError(f"{most} ids in {tallest} rows are too many to sort; split them.")
        team = min(self._share_out(job.entries)[0], max(job.entries // _IDS_PER_SORTING_THREAD, 1))
        if min(described.counts) < sort.FEWEST_FOR_BUCKETS:
            _launch(_sort_worker(sort.sort_table), job, most, min(team, job.table_count))
            _check(job, described)
        if most < sort.FEWEST_FOR_BUCKETS:
            return
        for number, count in enumerate(described.counts):
            if count >= sort.FEWEST_FOR_BUCKETS:
                alone = Job.from_buffer_copy(job)
                alone.records, alone.table_count = job.records + number * records.RECORD.itemsize, 1
                task_size = -(-count // (team * _SORT_TASKS_PER_THREAD))
                for phase in (sort.count_buckets, sort.deal, sort.sort_buckets):
                    _launch(_sort_worker(phase), alone, task_size, team)
                    _check(alone, described)


def _launch(worker: Any, job: Job, task_size: int, team: int, *_: Any) -> None:
    job.next_task, job.next_thread, job.task_size = 0, 0, task_size
    threads.run(worker, ctypes.addressof(job), team)


def _check(job: Job, described: records.Records) -> None:
    if job.bad_entry:
        number = described.view()["first_entry"].searchsorted(job.bad_entry - 1)
        raise IdError(described.tables[number])

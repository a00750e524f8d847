"""From tensors to jobs. Small steps are dominated by this code, so it does little per call."""

import math
from array import array
from collections.abc import Sequence

import torch

from dualadam.kernels.contract import records
from dualadam.kernels.contract.executor import (
    Commit,
    Executor,
    IdError,
    Refresh,
    Table,
    UnsupportedError,
    Update,
    require_strides,
)
from dualadam.kernels.contract.layout import Layout
from dualadam.kernels.cpu import replay, sort, update
from dualadam.kernels.cpu.catch_up import catch_up_rows
from dualadam.kernels.cpu.history import ageing_worker
from dualadam.kernels.cpu.job import BLOCK, Job, worker
from dualadam.kernels.cpu.lanes import ITEM_SIZE, LANES
from dualadam.kernels.cpu.rows import Variant, entries_ahead, fixed_width
from dualadam.kernels.cpu.threads import launch, share_out
from dualadam.spec import Plan
from dualadam.spec.catch_up import IdleSteps
from dualadam.spec.replay import Replay

_IDS_PER_SORTING_THREAD = 2048
_SORT_TASKS_PER_THREAD = 4
_FEWEST_DEALT, _MOST_UNDEALT = 2**14, 2**16  # ids of one table
_TYPICAL_REPLAY = 4  # steps that count for sharing out. More would give tasks too few rows to pack
_ELEMENTS_PER_SUM = 2**16  # a task has this many at any number of threads, so sums have one order
_CACHE_LINE, _SIMD_BYTES = 64, 8 * LANES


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
        task = update.update_sparse if layout.sparse else update.update_dense
        self._update = worker(task, self._variant, layout.grad_dtype)
        self._summing = plan.compute_dtype, layout.grad_dtype, width
        self._sum_bytes = layout.width * ITEM_SIZE[plan.compute_dtype]
        # Threads that shared a cache line would slow each other down.
        row_sum_bytes = self._sum_bytes + -self._sum_bytes % _SIMD_BYTES + _CACHE_LINE
        self._blank_job = Job(
            width=layout.width,
            row_sum_bytes=row_sum_bytes,
            strides=strides,
            rows_ahead=(ahead := entries_ahead(self._sum_bytes)),
            vectors_ahead=ahead // 2,  # a gradient is new, and so mostly in some cache
        )
        # Each step reuses the job and its scratch memory, which grows with the batch.
        self._job = Job.from_buffer_copy(self._blank_job)
        self._scratch: torch.Tensor | None = None
        self._room = self._team_room = 0  # the entries and the threads that the scratch serves

    def prepare(self, updates: Sequence[Update]) -> Commit:
        described, job = records.of_updates(updates), self._job
        team, task_size = self._share_out(job, described)
        if self.layout.sparse and described.entries:
            if described.entries > self._room or team > self._team_room:
                self._reserve(described.entries, team)
            self._sort(described, team)
            if job.has_blocks:
                launch(worker(update.sum_blocks, *self._summing), job, task_size, team)()
        commit = launch(self._update, job, task_size, team)
        commit.inputs = updates, described
        return commit  # type: ignore[no-any-return]

    def catch_up(self, idle_steps: IdleSteps, refreshes: Sequence[Refresh]) -> None:
        described, job = records.of_refreshes(refreshes), Job.from_buffer_copy(self._blank_job)
        if not described.entries:
            return
        if isinstance(idle_steps, Replay):
            run = worker(replay.replay_rows, self._variant, idle_steps)
            oldest = max(x.lag.history.steps for x in described.tables)  # type: ignore[union-attr]
            team, task_size = self._share_out(job, described, min(oldest, _TYPICAL_REPLAY))
            job.row_sum_bytes = replay.scratch_bytes(self.plan, self.layout.width)
            scratch = torch.zeros(team * job.row_sum_bytes, dtype=torch.uint8, device="cpu")
            job.row_sums = scratch.data_ptr()
        else:
            kind = type(idle_steps).formula, idle_steps.scalar_count
            run = worker(catch_up_rows, self._variant, *kind)
            team, task_size = self._share_out(job, described)
        launch(run, job, task_size, team)()

    def measure(self, table: Table) -> dict[float, float]:
        history, width = table.lag and table.lag.history, self.layout.width
        if not (history and history.steps == 1 and self._measures_as_it_steps):
            return super().measure(table)
        described = records.of_refreshes([(table, range(table.rows))])
        job, task_size = Job.from_buffer_copy(self._blank_job), -(-_ELEMENTS_PER_SUM // width)
        team, _ = self._share_out(job, described)
        totals = array("d", bytes(24 * -(-table.rows // task_size)))
        job.totals = totals.buffer_info()[0]
        launch(self._measuring_worker(history.idle_steps), job, task_size, team)()
        return {0: sum(totals[::3]), 1: sum(totals[1::3]), 2: math.sqrt(sum(totals[2::3]))}

    @property
    def _measures_as_it_steps(self) -> bool:
        plan = self.plan
        is_contiguous = set(self.layout.strides or ()) == {(self.layout.width, 1)}
        return plan.penalized and plan.elementwise and is_contiguous and not plan.rounds

    def _measuring_worker(self, idle_steps: IdleSteps) -> object:
        return worker(replay.step_and_measure, Variant(self.plan, False, 0), idle_steps)

    def _rehearse_flush(self, table: Table, idle_steps: IdleSteps) -> None:
        super()._rehearse_flush(table, idle_steps)
        if self._measures_as_it_steps:
            self._measuring_worker(idle_steps)

    def age(
        self, idle_steps: IdleSteps, scalars: torch.Tensor, step: Sequence[float]
    ) -> torch.Tensor:
        kind, aged = type(idle_steps), torch.empty_like(scalars)
        count, ages = scalars.shape
        words = array("q", (scalars.data_ptr(), aged.data_ptr(), ages, idle_steps.young))
        words.frombytes(array("d", step).tobytes())
        ageing_worker(kind.ageing, kind.adding, count, len(step))(words.buffer_info()[0])
        return aged

    def _share_out(self, job: Job, described: records.Records, steps: int = 1) -> tuple[int, int]:
        """Point the job at the records. Returns the threads to use, and the entries in a task.

        Each row is expected to take so many `steps`.
        """
        job.records, job.table_count = described.memory.buffer_info()[0], len(described.tables)
        job.entries = described.entries
        return share_out(described.entries, self.layout.width * steps)

    def _reserve(self, entries: int, team: int) -> None:
        job, room, team = self._job, max(entries * 5 // 4, self._room), max(team, self._team_room)
        sizes = {
            "row_sums": team * job.row_sum_bytes,
            "thread_counters": team * 8 * sort.BUCKETS,
            "bucket_sizes": team * _SORT_TASKS_PER_THREAD * 8 * sort.BUCKETS,
            "keys": 2 * 8 * room,
            "block_sums": room // BLOCK * self._sum_bytes,
        }
        self._scratch, self._room = None, 0  # so that the old and the new are not needed at once
        self._scratch = torch.empty(sum(sizes.values()), dtype=torch.uint8, device="cpu")
        address = self._scratch.data_ptr()
        for field, size in sizes.items():
            setattr(job, field, address)
            address += size
        self._room, self._team_room = room, team

    def _sort(self, described: records.Records, team: int) -> None:
        job, counts, entries = self._job, described.counts, described.entries
        # Where there are enough tables for the threads, each sorts whole ones that fit its cache.
        most, dealt = max(counts), min(max(entries // (2 * team), _FEWEST_DEALT), _MOST_UNDEALT)
        job.fewest_dealt = dealt
        job.shift = max(most, described.most_vectors).bit_length()
        job.refused, job.has_blocks = 0, most >= dealt
        if min(counts) < dealt:
            small_team = min(team, len(counts), entries // _IDS_PER_SORTING_THREAD)
            launch(worker(sort.sort_table), job, most, small_team)()
            if job.refused:
                raise _refusal(job, described)
        for number, count in enumerate(counts) if most >= dealt else ():
            if count >= dealt:
                self._deal_and_sort(described, number, team)

    def _deal_and_sort(self, described: records.Records, number: int, team: int) -> None:
        job = Job.from_buffer_copy(self._job)
        job.records, job.table_count = job.records + number * records.RECORD.itemsize, 1
        task_size = -(-described.counts[number] // (team * _SORT_TASKS_PER_THREAD))
        for phase in (sort.count_buckets, sort.deal, sort.sort_buckets):
            launch(worker(phase), job, task_size, team)()
            if job.refused:
                raise _refusal(job, described)


def _refusal(job: Job, described: records.Records) -> Exception:
    table = described.tables[described.view()["first_entry"].searchsorted(job.refused - 1)]
    if job.shift + (table.rows - 1).bit_length() > 63:
        return OverflowError(
            f"Too many ids to sort in a table of {table.rows} rows; split the batch."
        )
    return IdError(table)

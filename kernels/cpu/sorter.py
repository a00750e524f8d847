"""The host's side of `sort`: its scratch memory, and its launches."""

import torch

from dualadam.kernels.contract.records import RECORD, Records
from dualadam.kernels.cpu import sort
from dualadam.kernels.cpu.job import BLOCK, Job, worker
from dualadam.kernels.cpu.lanes import ITEM_SIZE, LANES
from dualadam.kernels.cpu.rows import entries_ahead
from dualadam.kernels.cpu.threads import Worker, on_threads

_IDS_PER_THREAD = 2048
_TASKS_PER_THREAD = 4
# A table is dealt into buckets first if it has more ids than some limit, which lies between these.
_FEWEST_DEALT = 2**14
_MOST_UNDEALT = 2**16
_CACHE_LINE = 64
_SIMD_BYTES = 8 * LANES


class Sorter:
    """A job that is used again and again, with scratch memory that grows with the batch."""

    def __init__(self, width: int, sum_dtype: str, strides: tuple[int, ...] = ()) -> None:
        self._sum_bytes = width * ITEM_SIZE[sum_dtype]
        ahead = entries_ahead(self._sum_bytes)
        self.job = Job(
            width=width,
            # Threads that shared a cache line would slow each other down.
            row_sum_bytes=self._sum_bytes + -self._sum_bytes % _SIMD_BYTES + _CACHE_LINE,
            strides=strides,
            rows_ahead=ahead,
            vectors_ahead=ahead // 2,  # a gradient is new, and so mostly in some cache
        )
        self._scratch: torch.Tensor | None = None
        self._room = 0  # the entries that the scratch memory serves
        self._threads = 0  # and the threads
        # What `expect` has worked out.
        self._team = 1
        self._dealt: list[int] = []  # the tables that several threads sort, one after another
        self._of_undealt: tuple[Worker, int, int] | None = None  # the launch for all others

    def expect(self, described: Records, team: int) -> None:
        """Get ready to sort records with these numbers of entries, on so many threads."""
        counts = described.counts
        entries = described.entries
        if entries > self._room or team > self._threads:
            self._reserve(entries, team)
        # Where there are enough tables for the threads, each sorts whole ones that fit its cache.
        fewest_dealt = min(max(entries // (2 * team), _FEWEST_DEALT), _MOST_UNDEALT)
        self.job.fewest_dealt = fewest_dealt
        self.job.shift = max(*counts, described.most_vectors).bit_length()
        self._team = team
        self._dealt = [number for number, count in enumerate(counts) if count >= fewest_dealt]
        self._of_undealt = None
        if len(self._dealt) < len(counts):
            small_team = min(team, len(counts), entries // _IDS_PER_THREAD)
            self._of_undealt = worker(sort.sort_table), max(counts), small_team

    def sort(self, described: Records) -> int | None:
        """Sort the entries of the job's records. Returns the number of one that it refuses."""
        job = self.job
        job.refused = 0
        job.has_blocks = bool(self._dealt)
        if self._of_undealt:
            sort_table, task_size, team = self._of_undealt
            on_threads(sort_table, job, task_size, team)()
            if job.refused:
                return described.number_at(job.refused - 1)
        for number in self._dealt:
            if not self._deal_and_sort(number, described.counts[number], self._team):
                return number
        return None

    def _deal_and_sort(self, number: int, count: int, team: int) -> bool:
        """Sort one table on all threads. False if it is refused."""
        job = Job.from_buffer_copy(self.job)
        job.records += number * RECORD.itemsize
        job.table_count = 1
        task_size = -(-count // (team * _TASKS_PER_THREAD))
        for phase in (sort.count_buckets, sort.deal, sort.sort_buckets):
            on_threads(worker(phase), job, task_size, team)()
            if job.refused:
                return False
        return True

    def _reserve(self, entries: int, team: int) -> None:
        room = max(entries * 5 // 4, self._room)
        threads = max(team, self._threads)
        sizes = {
            "row_sums": threads * self.job.row_sum_bytes,
            "thread_counters": threads * 8 * sort.BUCKETS,
            "bucket_sizes": threads * _TASKS_PER_THREAD * 8 * sort.BUCKETS,
            "keys": 2 * 8 * room,
            "block_sums": room // BLOCK * self._sum_bytes,
        }
        # The old memory goes first, so that it is not needed together with the new.
        self._room = 0
        self._scratch = None
        self._scratch = torch.empty(sum(sizes.values()), dtype=torch.uint8, device="cpu")
        address = self._scratch.data_ptr()
        for field, size in sizes.items():
            setattr(self.job, field, address)
            address += size
        self._room = room
        self._threads = threads

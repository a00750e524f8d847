"""What the threads of one launch share, and how they divide the work.

A *task* is up to `task_size` consecutive entries of one table. A *worker* is a compiled function
that takes a job's address, and claims tasks until none is left.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dualadam.kernels.contract.records import RECORD, Records
from dualadam.kernels.cpu.compiler import compile_function
from dualadam.kernels.cpu.scalars import Int, Record, ceil_div, least
from dualadam.kernels.cpu.threads import Worker, share_out
from dualadam.kernels.cpu.translation import translated
from dualadam.spec.plan import MOST_BUFFERS

_INTEGERS = (
    *("next_task", "next_thread"),  # counters, which start each launch at zero
    *("records", "table_count"),
    *("entries", "task_size", "width"),
    *("vectors_ahead", "rows_ahead"),  # how many entries early each is prefetched
    "shift",  # a sort key is `id << shift | payload`
    "fewest_dealt",  # the entries from which several threads sort one table
    # What the sort finds.
    "refused",  # 1 + the first entry of a table that it cannot sort
    "has_blocks",  # whether there may be a block of entries that all have one id
    # Scratch memory.
    "keys",  # one for each entry, and then as many spare ones
    "thread_counters",  # for each thread, one for each of the sort's buckets
    "bucket_sizes",  # the same for each task
    "block_sums",  # a vector for each block of entries
    *("row_sums", "row_sum_bytes"),  # a vector for each thread, or its rows under replay
    *("distinct_ids", "distinct_sums"),  # the results of `sums`
    "totals",  # for each task, the float64 sums of the powers 0, 1 and 2 of the weights
)


class Job(ctypes.Structure):
    """Python fills this in, and the workers read the same memory as a `Record`."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _INTEGERS),
        ("strides", ctypes.c_int64 * (2 * MOST_BUFFERS)),
    )


BLOCK = 128  # entries


def assign(job: Job, described: Records, steps: int = 1) -> tuple[int, int]:
    """Point the job at the records. Returns the threads to use, and the entries in a task.

    Each row is expected to take so many `steps`.
    """
    job.records = described.memory.buffer_info()[0]
    job.table_count = len(described.counts)
    job.entries = described.entries
    return share_out(described.entries, job.width * steps)


class Task(NamedTuple):
    job: Record
    table: Record  # its record
    start: Int
    stop: Int
    thread: Int


@translated
def _work(address: Int, do_task: Callable[..., None], *constants: object) -> None:
    job = Record(address, np.dtype(Job))
    thread = job.array("next_thread").atomically("add", 0, 1)
    size = job.task_size
    number = first_task = 0
    while True:
        claimed = job.array("next_task").atomically("add", 0, 1)
        while True:  # a thread's claims only rise, so it passes each table once
            if number == job.table_count:
                return
            table = Record(job.records + number * RECORD.itemsize, RECORD)
            start = (claimed - first_task) * size
            if start < table.count:
                break
            first_task += ceil_div(table.count, size)
            number += 1
        do_task(Task(job, table, start, least(start + size, table.count), thread), *constants)


@functools.cache
def worker(do_task: Callable[..., None], *constants: object) -> Worker:
    """The worker that runs `do_task(task, *constants)`."""
    return compile_function(_work, do_task, *constants)

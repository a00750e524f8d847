"""A stable radix sort of all the tables' ids, which also checks them.

It yields *sort keys*, `id << shift | payload`, in which equal ids stay in the order of the batch.
The *payload* is the number of the entry's vector, or of the entry itself if that has a scale.

The table is the leading digit, and the entries are in that order already. So a table with few ids
is one task. One with many is first dealt into buckets by the leading bits of its ids, so that
threads can then sort a bucket at a time, within the L1 cache.
"""

from typing import Any

import numba
import numpy as np

from dualadam.kernels.cpu.compiler import OPTIONS, int64s
from dualadam.kernels.cpu.job import BLOCK

DIGIT_BITS = 8
BUCKETS = 1 << DIGIT_BITS
FEWEST_FOR_BUCKETS = 16_384
at = np.uint64  # an unsigned index spares numba its test for negative ones


@numba.njit(**OPTIONS)
def _sort(source: np.ndarray, spare: np.ndarray, low: int, bits: int, starts: np.ndarray) -> None:
    """Sort `source` by `bits` bits from `low` upward, into `spare` if `_passes(bits)` is odd."""
    passes = _passes(bits)
    width = -(-bits // max(passes, 1))
    mask = (1 << width) - 1
    for _ in range(passes):
        for digit in range(mask + 1):
            starts[at(digit)] = 0
        for i in range(len(source)):
            starts[at(source[at(i)] >> low & mask)] += 1
        total = 0
        for digit in range(mask + 1):
            starts[at(digit)], total = total, total + starts[at(digit)]
        for i in range(len(source)):
            key = source[at(i)]
            target = starts[at(key >> low & mask)]
            starts[at(key >> low & mask)] = target + 1
            spare[at(target)] = key
        source, spare, low = spare, source, low + width


@numba.njit(**OPTIONS)
def _passes(bits: int) -> int:
    return -(-bits // DIGIT_BITS)


@numba.njit(**OPTIONS)
def _id_bits(table: Any) -> int:
    bits = 0
    while 1 << bits < table.rows:
        bits += 1
    return bits


@numba.njit(**OPTIONS)
def sorted_keys(job: Any, table: Any) -> np.ndarray:
    return int64s(job.keys + 8 * table.first_entry, table.count)  # type: ignore[no-any-return]


@numba.njit(**OPTIONS)
def _halves(job: Any, table: Any, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Where keys must start, and the spare room, for `_sort` to end in `sorted_keys`."""
    front = sorted_keys(job, table)
    back = int64s(job.keys + 8 * (job.entries + table.first_entry), table.count)
    return (back, front) if _passes(bits) % 2 else (front, back)


@numba.njit(**OPTIONS)
def _can_sort(job: Any, table: Any, start: int, stop: int) -> bool:
    ids, greatest = int64s(table.ids, table.count), at(0)
    for i in range(start, stop):
        greatest = max(greatest, at(ids[at(i)]))  # as unsigned, a negative id is huge
    if greatest < at(table.rows) and job.shift + _id_bits(table) <= 63:
        return True
    job.refused = 1 + table.first_entry
    return False


@numba.njit(**OPTIONS)
def _thread_counters(job: Any, thread: int) -> np.ndarray:
    return int64s(job.thread_counters + 8 * BUCKETS * thread, BUCKETS)  # type: ignore[no-any-return]


@numba.njit(**OPTIONS)
def _source(table: Any) -> np.ndarray:
    """Each entry's payload. It is empty if that is the entry's own number."""
    return int64s(table.source, table.count if table.source and not table.scale else 0)  # type: ignore[no-any-return]


def sort_table(job: Any, table: Any, start: int, stop: int, thread: int) -> None:
    """The whole sort, for a table with few ids."""
    if table.count >= FEWEST_FOR_BUCKETS or not _can_sort(job, table, start, stop):
        return
    ids, bits, shift = int64s(table.ids, table.count), _id_bits(table), job.shift
    keys, spare = _halves(job, table, bits)
    source = _source(table)
    for i in range(stop):
        keys[at(i)] = ids[at(i)] << shift | (source[at(i)] if len(source) else i)
    _sort(keys, spare, shift, bits, _thread_counters(job, thread))
    keys = sorted_keys(job, table)
    for first in range(0, stop - BLOCK + 1, BLOCK):
        if keys[first] >> shift == keys[first + BLOCK - 1] >> shift:
            job.has_blocks = 1


def count_buckets(job: Any, table: Any, start: int, stop: int, thread: int) -> None:
    """The first of three launches for one table with many ids."""
    if not _can_sort(job, table, start, stop):
        return
    ids, low = int64s(table.ids, table.count), max(_id_bits(table) - DIGIT_BITS, 0)
    sizes = int64s(job.bucket_sizes + 8 * BUCKETS * (start // job.task_size), BUCKETS)
    for bucket in range(BUCKETS):
        sizes[at(bucket)] = 0
    for i in range(start, stop):
        sizes[at(ids[at(i)] >> low)] += 1


def deal(job: Any, table: Any, start: int, stop: int, thread: int) -> None:
    """The second. Within a bucket, each task's keys follow those of the tasks before it."""
    tasks, own = -(-table.count // job.task_size), start // job.task_size
    sizes, starts = int64s(job.bucket_sizes, tasks * BUCKETS), _thread_counters(job, thread)
    total = 0
    for bucket in range(BUCKETS):
        for task in range(tasks):
            if task == own:
                starts[at(bucket)] = total
            total += sizes[at(task * BUCKETS + bucket)]
    ids, low, shift = (
        int64s(table.ids, table.count),
        max(_id_bits(table) - DIGIT_BITS, 0),
        job.shift,
    )
    keys, source = _halves(job, table, low)[0], _source(table)
    for i in range(start, stop):
        row = ids[at(i)]
        target = starts[at(row >> low)]
        starts[at(row >> low)] = target + 1
        keys[at(target)] = row << shift | (source[at(i)] if len(source) else i)


def sort_buckets(job: Any, table: Any, start: int, stop: int, thread: int) -> None:
    """The third. A task sorts the buckets that begin within its entries."""
    tasks, low = -(-table.count // job.task_size), max(_id_bits(table) - DIGIT_BITS, 0)
    sizes, starts = int64s(job.bucket_sizes, tasks * BUCKETS), _thread_counters(job, thread)
    keys, spare = _halves(job, table, low)
    end = 0
    for bucket in range(BUCKETS):
        begin = end
        for task in range(tasks):
            end += sizes[at(task * BUCKETS + bucket)]
        if start <= begin < stop and begin < end:
            _sort(keys[begin:end], spare[begin:end], job.shift, low, starts)

"""A stable radix sort of all the tables' ids, which also checks them.

It yields *sort keys*, `id << shift | payload`, in which equal ids stay in the order of the batch.
The *payload* is the number of the entry's vector, or of the entry itself if that has a scale.

The table is the leading digit, and the entries are in that order already. So a table with few ids
is one task. One with many is first dealt into buckets by the leading bits of its ids, so that
threads can then sort a bucket at a time, within the L1 cache.
"""

from typing import Any

from dualadam.kernels.cpu.job import BLOCK, Task
from dualadam.kernels.cpu.scalars import Array, Int, ceil_div, greatest, is_index, where
from dualadam.kernels.cpu.translation import translated

DIGIT_BITS = 8
BUCKETS = 1 << DIGIT_BITS


@translated
def _sort(source: Int, spare: Int, count: Int, low: Int, bits: Int, starts: Array) -> None:
    """Sort the keys at `source` by `bits` bits from `low` upward. Each pass moves them."""
    passes = ceil_div(bits, DIGIT_BITS)
    width = ceil_div(bits, greatest(passes, 1))
    mask = (1 << width) - 1
    for _ in range(passes):
        keys, total = Array(source), 0
        for digit in range(mask + 1):
            starts[digit] = 0
        for i in range(count):
            starts[keys[i] >> low & mask] += 1
        for digit in range(mask + 1):
            starts[digit], total = total, total + starts[digit]
        for i in range(count):
            key = keys[i]
            target = starts[key >> low & mask]
            starts[key >> low & mask], Array(spare)[target] = target + 1, key
        source, spare, low = spare, source, low + width


@translated
def _id_bits(table: Any) -> Int:
    bits = 0
    while 1 << bits < table.rows:
        bits += 1
    return bits


def _bits_in_a_bucket(table: Any) -> Int:
    return greatest(_id_bits(table) - DIGIT_BITS, 0)


def sorted_keys(job: Any, table: Any) -> Array:
    return Array(job.keys + 8 * table.first_entry)


def _halves(job: Any, table: Any, bits: Int) -> tuple[Int, Int]:
    """Where keys must start, and the spare room, for `_sort` to end in `sorted_keys`."""
    front, is_odd = sorted_keys(job, table).address, ceil_div(bits, DIGIT_BITS) % 2
    back = front + 8 * job.entries
    return where(is_odd, back, front), where(is_odd, front, back)


@translated
def _can_sort(task: Task) -> Int:
    job, table, start, stop, _ = task
    ids, rows, is_good = Array(table.ids), table.rows, job.shift + _id_bits(table) <= 63
    for i in range(start, stop):
        is_good &= is_index(ids[i], rows)
    if is_good == 0:
        job.refused = 1 + table.first_entry
    return is_good


def _thread_counters(task: Task) -> Array:
    return Array(task.job.thread_counters + 8 * BUCKETS * task.thread)


def _sources(table: Any) -> Array:
    """Each entry's payload. Its address is zero if that is the entry's own number."""
    return Array(where(table.scale, 0, table.source))


@translated
def _key(row: Int, shift: Int, sources: Array, entry: Int) -> Int:
    if sources.address:
        return row << shift | sources[entry]
    return row << shift | entry


@translated
def sort_table(task: Task) -> None:
    """The whole sort, for a table with few ids."""
    job, table, count = task.job, task.table, task.stop
    if table.count >= job.fewest_dealt:
        return
    if _can_sort(task) == 0:
        return
    ids, bits, shift, sources = Array(table.ids), _id_bits(table), job.shift, _sources(table)
    unsorted, spare = _halves(job, table, bits)
    for i in range(count):
        Array(unsorted)[i] = _key(ids[i], shift, sources, i)
    _sort(unsorted, spare, count, shift, bits, _thread_counters(task))
    keys = sorted_keys(job, table)
    for first in range(0, count - BLOCK + 1, BLOCK):
        if keys[first] >> shift == keys[first + BLOCK - 1] >> shift:
            job.has_blocks = 1


@translated
def count_buckets(task: Task) -> None:
    """The first of three launches for one table with many ids."""
    job, table, start, stop, _ = task
    if _can_sort(task):
        ids, low = Array(table.ids), _bits_in_a_bucket(table)
        sizes = Array(job.bucket_sizes + 8 * BUCKETS * (start // job.task_size))
        for bucket in range(BUCKETS):
            sizes[bucket] = 0
        for i in range(start, stop):
            sizes[ids[i] >> low] += 1


@translated
def deal(task: Task) -> None:
    """The second. Within a bucket, each task's keys follow those of the tasks before it."""
    job, table, start, stop, _ = task
    tasks, own = ceil_div(table.count, job.task_size), start // job.task_size
    sizes, starts, total = Array(job.bucket_sizes), _thread_counters(task), 0
    for bucket in range(BUCKETS):
        for other in range(tasks):
            if other == own:
                starts[bucket] = total
            total += sizes[other * BUCKETS + bucket]
    ids, low, shift = Array(table.ids), _bits_in_a_bucket(table), job.shift
    keys, sources = Array(_halves(job, table, low)[0]), _sources(table)
    for i in range(start, stop):
        row = ids[i]
        target = starts[row >> low]
        starts[row >> low], keys[target] = target + 1, _key(row, shift, sources, i)


@translated
def sort_buckets(task: Task) -> None:
    """The third. A task sorts the buckets that begin within its entries."""
    job, table, start, stop, _ = task
    tasks, low = ceil_div(table.count, job.task_size), _bits_in_a_bucket(table)
    sizes, starts, end = Array(job.bucket_sizes), _thread_counters(task), 0
    keys, spare = _halves(job, table, low)
    for bucket in range(BUCKETS):
        begin = end
        for other in range(tasks):
            end += sizes[other * BUCKETS + bucket]
        if (start <= begin) & (begin < stop) & (begin < end):
            _sort(keys + 8 * begin, spare + 8 * begin, end - begin, job.shift, low, starts)

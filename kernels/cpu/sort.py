"""A stable radix sort of all the tables' ids, which also checks them.

It yields *sort keys*, `id << shift | payload`, in which equal ids stay in the order of the batch.
The *payload* is the number of the entry's vector, or of the entry itself if that has a scale.

The table is the leading digit, and the entries are in that order already. So a table with few ids
is one task. One with many is first dealt into buckets by the leading bits of its ids, so that
threads can then sort a bucket at a time, within the L1 cache.
"""

from dualadam.kernels.cpu.job import BLOCK, Task
from dualadam.kernels.cpu.scalars import Array, Int, Record, ceil_div, greatest, is_index, where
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
        keys = Array(source)
        total = 0
        for digit in range(mask + 1):
            starts[digit] = 0
        for i in range(count):
            starts[keys[i] >> low & mask] += 1
        for digit in range(mask + 1):
            keys_with_digit = starts[digit]
            starts[digit] = total
            total += keys_with_digit
        for i in range(count):
            key = keys[i]
            target = starts[key >> low & mask]
            starts[key >> low & mask] = target + 1
            Array(spare)[target] = key
        source, spare = spare, source
        low += width


@translated
def _id_bits(table: Record) -> Int:
    bits = 0
    while 1 << bits < table.rows:
        bits += 1
    return bits


def _bits_in_a_bucket(table: Record) -> Int:
    return greatest(_id_bits(table) - DIGIT_BITS, 0)


def sorted_keys(job: Record, table: Record) -> Array:
    return Array(job.keys + 8 * table.first_entry)


def _halves(job: Record, table: Record, bits: Int) -> tuple[Int, Int]:
    """Where keys must start, and the spare room, for `_sort` to end in `sorted_keys`."""
    front = sorted_keys(job, table).address
    is_odd = ceil_div(bits, DIGIT_BITS) % 2
    back = front + 8 * job.entries
    return where(is_odd, back, front), where(is_odd, front, back)


@translated
def _can_sort(task: Task) -> Int:
    job, table, start, stop, _ = task
    ids = Array(table.ids)
    rows = table.rows
    is_good = job.shift + _id_bits(table) <= 63
    for i in range(start, stop):
        is_good &= is_index(ids[i], rows)
    if is_good == 0:
        job.refused = 1 + table.first_entry
    return is_good


def _thread_counters(task: Task) -> Array:
    return Array(task.job.thread_counters + 8 * BUCKETS * task.thread)


def _sources(table: Record) -> Array:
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
    job = task.job
    table = task.table
    count = task.stop
    if table.count >= job.fewest_dealt:
        return
    if _can_sort(task) == 0:
        return
    ids = Array(table.ids)
    bits = _id_bits(table)
    shift = job.shift
    sources = _sources(table)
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
        ids = Array(table.ids)
        low = _bits_in_a_bucket(table)
        sizes = Array(job.bucket_sizes + 8 * BUCKETS * (start // job.task_size))
        for bucket in range(BUCKETS):
            sizes[bucket] = 0
        for i in range(start, stop):
            sizes[ids[i] >> low] += 1


@translated
def deal(task: Task) -> None:
    """The second launch. Within a bucket, each task's keys follow those of the tasks before it."""
    job, table, start, stop, _ = task
    tasks = ceil_div(table.count, job.task_size)
    own = start // job.task_size
    sizes = Array(job.bucket_sizes)
    starts = _thread_counters(task)
    total = 0
    for bucket in range(BUCKETS):
        for other in range(tasks):
            if other == own:
                starts[bucket] = total
            total += sizes[other * BUCKETS + bucket]
    ids = Array(table.ids)
    low = _bits_in_a_bucket(table)
    shift = job.shift
    keys = Array(_halves(job, table, low)[0])
    sources = _sources(table)
    for i in range(start, stop):
        row = ids[i]
        target = starts[row >> low]
        key = _key(row, shift, sources, i)
        starts[row >> low] = target + 1
        keys[target] = key


@translated
def sort_buckets(task: Task) -> None:
    """The third launch. A task sorts the buckets that begin within its entries."""
    job, table, start, stop, _ = task
    tasks = ceil_div(table.count, job.task_size)
    low = _bits_in_a_bucket(table)
    sizes = Array(job.bucket_sizes)
    starts = _thread_counters(task)
    end = 0
    keys, spare = _halves(job, table, low)
    for bucket in range(BUCKETS):
        begin = end
        for other in range(tasks):
            end += sizes[other * BUCKETS + bucket]
        if (start <= begin) & (begin < stop) & (begin < end):
            _sort(keys + 8 * begin, spare + 8 * begin, end - begin, job.shift, low, starts)

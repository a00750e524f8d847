"""A stable radix sort of the ids.

It yields *keys*, `id << shift | position`, so that one array carries both and equal ids stay in
the order of the batch. A small batch is sorted in one go. A large one is first dealt into buckets
by its leading bits, so that threads can then sort a bucket at a time, within the L1 cache.

A job is the int64 fields of `FIELDS`. Its scratch holds the keys, as many spare ones, and a row
of `BUCKETS` counters for each chunk of the batch.
"""

import numba
import numpy as np

from dualadam.kernels.cpu.compiler import OPTIONS, claim, int64s

FIELDS = ("to_count", "to_deal", "to_sort", "ids", "count", "bits", "shift", "scratch", "chunks")
DIGIT_BITS = 8
BUCKETS = 1 << DIGIT_BITS
_SIZE = len(FIELDS)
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
            place = starts[at(key >> low & mask)]
            starts[at(key >> low & mask)] = place + 1
            spare[at(place)] = key
        source, spare, low = spare, source, low + width


@numba.njit(**OPTIONS)
def _passes(bits: int) -> int:
    return -(-bits // DIGIT_BITS)


@numba.njit(**OPTIONS)
def _halves(scratch: int, count: int, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Where keys must start, and the spare room, for `_sort` to end at the front of the scratch."""
    front, back = int64s(scratch, count), int64s(scratch + 8 * count, count)
    return (back, front) if _passes(bits) % 2 else (front, back)


def find_range(ids_at: int, count: int, result_at: int) -> None:
    ids, result = int64s(ids_at, count), int64s(result_at, 2)
    low = high = ids[0]
    for i in range(count):
        low, high = min(low, ids[at(i)]), max(high, ids[at(i)])
    result[0], result[1] = low, high


def sort_small(ids_at: int, count: int, bits: int, shift: int, scratch: int) -> None:
    ids = int64s(ids_at, count)
    keys, spare = _halves(scratch, count, bits)
    for i in range(count):
        keys[at(i)] = ids[at(i)] << shift | i
    _sort(keys, spare, shift, bits, int64s(scratch + 16 * count, BUCKETS))


def count_buckets(job: int) -> None:
    _, _, _, ids_at, count, bits, _, scratch, chunks = int64s(job, _SIZE)
    ids, low = int64s(ids_at, count), max(bits - DIGIT_BITS, 0)
    while True:
        chunk = claim(job)
        if chunk >= chunks:
            break
        sizes = int64s(scratch + 8 * (2 * count + chunk * BUCKETS), BUCKETS)
        for bucket in range(BUCKETS):
            sizes[at(bucket)] = 0
        for i in range(count * chunk // chunks, count * (chunk + 1) // chunks):
            sizes[at(ids[at(i)] >> low)] += 1


@numba.njit(**OPTIONS)
def _bucket_starts(scratch: int, count: int, chunks: int, chunk: int) -> np.ndarray:
    """Where `chunk` puts its first key of each bucket; and last, the number of keys."""
    sizes, starts = int64s(scratch + 16 * count, chunks * BUCKETS), np.empty(BUCKETS + 1, np.int64)
    total = 0
    for bucket in range(BUCKETS):
        for other in range(chunks):
            if other == chunk:
                starts[bucket] = total
            total += sizes[at(other * BUCKETS + bucket)]
    starts[BUCKETS] = total
    return starts


def deal(job: int) -> None:
    _, _, _, ids_at, count, bits, shift, scratch, chunks = int64s(job, _SIZE)
    ids, low = int64s(ids_at, count), max(bits - DIGIT_BITS, 0)
    keys, _ = _halves(scratch, count, low)
    while True:
        chunk = claim(job + 8)
        if chunk >= chunks:
            break
        starts = _bucket_starts(scratch, count, chunks, chunk)
        for i in range(count * chunk // chunks, count * (chunk + 1) // chunks):
            row = ids[at(i)]
            place = starts[at(row >> low)]
            starts[at(row >> low)] = place + 1
            keys[at(place)] = row << shift | i


def sort_buckets(job: int) -> None:
    _, _, _, _, count, bits, shift, scratch, chunks = int64s(job, _SIZE)
    low, per_task = max(bits - DIGIT_BITS, 0), 8
    keys, spare = _halves(scratch, count, low)
    bounds, starts = _bucket_starts(scratch, count, chunks, 0), np.empty(BUCKETS, np.int64)
    while True:
        first = claim(job + 16) * per_task
        if first >= BUCKETS:
            break
        for bucket in range(first, first + per_task):
            start, stop = bounds[bucket], bounds[bucket + 1]
            _sort(keys[start:stop], spare[start:stop], shift, low, starts)

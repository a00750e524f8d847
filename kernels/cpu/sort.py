"""A stable radix sort of the ids.

It yields *keys*, `id << shift | position`, so that one array carries both and equal ids stay in
the order of the batch.
"""

import numpy as np
from numba import carray

from dualadam.kernels.cpu.compiler import inline, pointer

MOST_DIGIT_BITS = 12
COUNTERS = 8 << MOST_DIGIT_BITS  # enough for every pass over a 63-bit id


@inline
def int64s(address: int, count: int) -> np.ndarray:
    return carray(pointer(address), count, np.int64)  # type: ignore[no-any-return]


def find_range(ids_at: int, count: int, result_at: int) -> None:
    ids, result = int64s(ids_at, count), int64s(result_at, 2)
    low = high = ids[0]
    for i in range(count):
        low, high = min(low, ids[np.uint64(i)]), max(high, ids[np.uint64(i)])
    result[0], result[1] = low, high


def sort_keys(ids_at: int, count: int, id_bits: int, shift: int, scratch_at: int) -> None:
    """Leave the sorted keys at the start of a scratch of `2 * count + COUNTERS` int64."""
    ids, scratch = int64s(ids_at, count), int64s(scratch_at, 2 * count + COUNTERS)
    # A digit has no more values than there are ids, or clearing counters would dominate.
    most_bits = min(max(shift - 1, 8), MOST_DIGIT_BITS)
    passes = max(-(-id_bits // most_bits), 1)
    bits = -(-id_bits // passes)
    mask = (1 << bits) - 1
    source, target = scratch[:count], scratch[count : 2 * count]
    if passes % 2:
        source, target = target, source
    starts = scratch[2 * count : 2 * count + mask + 1]
    following = scratch[2 * count + mask + 1 : 2 * count + 2 * mask + 2]

    for digit in range(mask + 1):
        following[digit] = 0
    for i in range(count):
        row = ids[np.uint64(i)]
        source[np.uint64(i)] = row << shift | i
        following[np.uint64(row & mask)] += 1
    for done in range(passes):
        total = 0
        for digit in range(mask + 1):
            starts[digit] = total
            total += following[digit]
            following[digit] = 0
        low, last = shift + done * bits, done == passes - 1
        for i in range(count):
            key = source[np.uint64(i)]
            bucket = np.uint64(key >> low & mask)
            target[np.uint64(starts[bucket])] = key
            starts[bucket] += 1
            if not last:
                following[np.uint64(key >> (low + bits) & mask)] += 1
        source, target = target, source

"""The tasks that sum a gradient and update rows.

A *run* is the sorted entries of one id. It is summed in the order of the batch, except that every
aligned `BLOCK` of entries that lies within one run is summed beforehand, in parallel, so that a hot
id does not fall to one thread. That order depends on a table's ids alone, never on the threads.
"""

import functools
from typing import Any, cast

import numba
import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from dualadam.kernels.cpu import rows
from dualadam.kernels.cpu.compiler import OPTIONS, int32s, int64s, pointer
from dualadam.kernels.cpu.job import BLOCK, compile_worker
from dualadam.kernels.cpu.lanes import ITEM_SIZE
from dualadam.kernels.cpu.sort import at, sorted_keys
from dualadam.spec import Plan

_AHEAD_BYTES = 2048  # how much of each buffer is being prefetched at a time

# What differs between variants. `compile_worker` supplies these as globals.
BUFFERS = STRIDES = COEFFICIENTS = GRAD_ITEM = SUM_ITEM = 0
SumType = cast(Any, None)
put_vector = add_vector = add_sum = prefetch_vector = prefetch_row = update_row = cast(Any, None)


@numba.njit(inline="always", **OPTIONS)
def _vector(vectors: int, pitch: int, source: int, entry: int) -> int:
    """The address of an entry's vector."""
    return vectors + pitch * (int(int64s(source, entry + 1)[at(entry)]) if source else entry)


@numba.njit(inline="always", **OPTIONS)
def _scale(scales: int, entry: int, dtype: Any) -> Any:
    return numba.carray(pointer(scales), entry + 1, dtype)[at(entry)] if scales else dtype(1)


def sum_blocks(job: Any, table: Any, start: int, stop: int, thread: int) -> None:
    """Sum the blocks that begin within this task, and lie within one run."""
    keys, count, shift, width = sorted_keys(job, table), table.count, job.shift, job.width
    vectors, source, scales, entry_bits = table.vectors, table.source, table.scale, (1 << shift) - 1
    pitch = width * GRAD_ITEM
    ahead = min(max(_AHEAD_BYTES // pitch, 2), 32)
    for block in range(-(-start // BLOCK), min(-(-stop // BLOCK), count // BLOCK)):
        first = block * BLOCK
        if keys[first] >> shift != keys[first + BLOCK - 1] >> shift:
            continue
        total = job.block_sums + (table.first_entry // BLOCK + block) * width * SUM_ITEM
        for i in range(first, first + BLOCK):
            entry, coming = keys[i] & entry_bits, keys[min(i + ahead, count - 1)] & entry_bits
            prefetch_vector((_vector(vectors, pitch, source, coming), width))
            vector, scale = _vector(vectors, pitch, source, entry), _scale(scales, entry, SumType)
            if i == first:
                put_vector((total, vector, scale, width))
            else:
                add_vector((total, vector, scale, width))


def update_sparse(job: Any, table: Any, start: int, stop: int, thread: int) -> None:
    """Sum and apply the runs that begin within this task."""
    keys, count, shift, width = sorted_keys(job, table), table.count, job.shift, job.width
    vectors, source, scales, entry_bits = table.vectors, table.source, table.scale, (1 << shift) - 1
    buffers = to_fixed_tuple(table.buffers[:BUFFERS], BUFFERS)
    strides = to_fixed_tuple(job.strides[:STRIDES], STRIDES)
    coefficients = to_fixed_tuple(table.coefficients[:COEFFICIENTS], COEFFICIENTS)
    pitch, sum_pitch, noise_key = width * GRAD_ITEM, width * SUM_ITEM, table.noise_key
    ahead = min(max(_AHEAD_BYTES // pitch, 2), 32)
    block_sums = job.block_sums + table.first_entry // BLOCK * sum_pitch
    total = job.row_sums + thread * job.row_sum_bytes

    i = start
    if i:
        previous = keys[i - 1] >> shift
        if keys[stop - 1] >> shift == previous:
            return
        while keys[i] >> shift == previous:
            i += 1
    fetched, fetched_row = i, -1
    while i < stop:
        row, first = keys[at(i)] >> shift, True
        while i < count and keys[at(i)] >> shift == row:
            if i & (BLOCK - 1) == 0 and i + BLOCK <= count and keys[i + BLOCK - 1] >> shift == row:
                if first:
                    numba.carray(pointer(total), width, SumType)[:] = 0
                add_sum((total, block_sums + i // BLOCK * sum_pitch, SumType(1), width))
                i += BLOCK
                fetched, first = max(fetched, i), False
                continue
            while fetched < min(i + ahead, count):
                coming = keys[at(fetched)]
                prefetch_vector((_vector(vectors, pitch, source, coming & entry_bits), width))
                if coming >> shift != fetched_row and fetched < stop:
                    fetched_row = coming >> shift
                    prefetch_row((buffers, strides, fetched_row, width))
                fetched += 1
            entry = keys[at(i)] & entry_bits
            vector, scale = _vector(vectors, pitch, source, entry), _scale(scales, entry, SumType)
            if first:
                put_vector((total, vector, scale, width))
            else:
                add_vector((total, vector, scale, width))
            i, first = i + 1, False
        update_row((buffers, strides, row, width, total, coefficients, row * width, noise_key))
        if table.last:
            int32s(table.last, table.rows)[at(row)] = table.now + 1


def update_dense(job: Any, table: Any, start: int, stop: int, thread: int) -> None:
    buffers = to_fixed_tuple(table.buffers[:BUFFERS], BUFFERS)
    strides = to_fixed_tuple(job.strides[:STRIDES], STRIDES)
    coefficients = to_fixed_tuple(table.coefficients[:COEFFICIENTS], COEFFICIENTS)
    width, size, vectors, noise_key = job.width, table.size, table.vectors, table.noise_key
    for row in range(start, stop):
        first = row * width
        grad, length = vectors + first * GRAD_ITEM, min(width, size - first)
        update_row((buffers, strides, row, length, grad, coefficients, first, noise_key))


def _summing(compute: str, grad_dtype: str) -> dict[str, Any]:
    return {
        "GRAD_ITEM": ITEM_SIZE[grad_dtype],
        "SUM_ITEM": ITEM_SIZE[compute],
        "SumType": getattr(np, compute),
        "put_vector": rows.vector_summer(compute, grad_dtype, add=False),
        "add_vector": rows.vector_summer(compute, grad_dtype, add=True),
        "add_sum": rows.vector_summer(compute, compute, add=True),
        "prefetch_vector": rows.vector_prefetcher(grad_dtype),
    }


@functools.cache
def block_worker(compute: str, grad_dtype: str) -> Any:
    return compile_worker(sum_blocks, compute, grad_dtype, **_summing(compute, grad_dtype))


@functools.cache
def update_worker(plan: Plan, grad_dtype: str, sparse: bool, strided: bool) -> Any:
    return compile_worker(
        update_sparse if sparse else update_dense,
        *(plan, grad_dtype, strided),
        BUFFERS=len(plan.buffers),
        STRIDES=2 * len(plan.buffers),
        COEFFICIENTS=2 + plan.coefficient_count,
        prefetch_row=rows.row_prefetcher(plan),
        update_row=rows.row_updater(plan, plan.compute_dtype if sparse else grad_dtype, strided),
        **_summing(plan.compute_dtype, grad_dtype),
    )

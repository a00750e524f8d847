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
from dualadam.kernels.cpu.compiler import OPTIONS, int32s, int64s, on_the_stack, pointer
from dualadam.kernels.cpu.job import BLOCK, compile_worker
from dualadam.kernels.cpu.lanes import ITEM_SIZE
from dualadam.kernels.cpu.sort import at, sorted_keys
from dualadam.spec import Plan

# What differs between variants. `compile_worker` supplies these as globals.
BUFFERS = STRIDES = COEFFICIENTS = GRAD_ITEM = SUM_ITEM = 0
WIDTH = SUM_BYTES = 0  # zero, unless the variant serves one width alone
SumType = cast(Any, None)
put_vector = add_vector = put_sum = add_sum = save_sum = cast(Any, None)
prefetch_vector = prefetch_row = prefetch_last = update_row = cast(Any, None)


@numba.njit(inline="always", **OPTIONS)
def _vector(vectors: int, pitch: int, source: int, payload: int) -> int:
    """The address of an entry's vector. `source` is zero unless the payload needs it."""
    return vectors + pitch * (int(int64s(source, payload + 1)[at(payload)]) if source else payload)


@numba.njit(inline="always", **OPTIONS)
def _scale(scales: int, entry: int, dtype: Any) -> Any:
    return numba.carray(pointer(scales), entry + 1, dtype)[at(entry)] if scales else dtype(1)


def sum_blocks(job: Any, table: Any, start: int, stop: int, thread: int) -> None:
    """Sum the blocks that begin within this task, and lie within one run."""
    keys, count, shift, width = sorted_keys(job, table), table.count, job.shift, WIDTH or job.width
    vectors, scales, low_bits = table.vectors, table.scale, (1 << shift) - 1
    source, pitch, ahead = table.source if scales else 0, width * GRAD_ITEM, job.vectors_ahead
    total = on_the_stack(SUM_BYTES) if WIDTH else job.row_sums + thread * job.row_sum_bytes
    for block in range(-(-start // BLOCK), min(-(-stop // BLOCK), count // BLOCK)):
        first = block * BLOCK
        if keys[first] >> shift != keys[first + BLOCK - 1] >> shift:
            continue
        entry = keys[first] & low_bits
        vector, scale = _vector(vectors, pitch, source, entry), _scale(scales, entry, SumType)
        put_vector((total, vector, scale, width))
        for i in range(first + 1, first + BLOCK):
            entry, coming = keys[at(i)] & low_bits, keys[at(min(i + ahead, count - 1))] & low_bits
            prefetch_vector((_vector(vectors, pitch, source, coming), width))
            vector, scale = _vector(vectors, pitch, source, entry), _scale(scales, entry, SumType)
            add_vector((total, vector, scale, width))
        target = job.block_sums + (table.first_entry // BLOCK + block) * width * SUM_ITEM
        save_sum((target, total, SumType(1), width))


def update_sparse(job: Any, table: Any, start: int, stop: int, thread: int) -> None:
    """Sum and apply the runs that begin within this task."""
    keys, count, shift, width = sorted_keys(job, table), table.count, job.shift, WIDTH or job.width
    vectors, scales, low_bits = table.vectors, table.scale, (1 << shift) - 1
    source, pitch = table.source if scales else 0, width * GRAD_ITEM
    buffers = to_fixed_tuple(table.buffers[:BUFFERS], BUFFERS)
    strides = to_fixed_tuple(job.strides[:STRIDES], STRIDES)
    coefficients = to_fixed_tuple(table.coefficients[:COEFFICIENTS], COEFFICIENTS)
    sum_pitch, noise_key, last, now = width * SUM_ITEM, table.noise_key, table.last, table.now
    block_sums = job.block_sums + table.first_entry // BLOCK * sum_pitch
    total = on_the_stack(SUM_BYTES) if WIDTH else job.row_sums + thread * job.row_sum_bytes
    vectors_ahead, rows_ahead = job.vectors_ahead, job.rows_ahead

    i = start
    if i:
        previous = keys[i - 1] >> shift
        if keys[stop - 1] >> shift == previous:
            return
        while keys[i] >> shift == previous:
            i += 1
    for early in range(i, min(i + rows_ahead, stop)):
        prefetch_row((buffers, strides, keys[at(early)] >> shift, width))
    while i < stop:
        row, first = keys[at(i)] >> shift, True
        while first or (i < count and keys[at(i)] >> shift == row):
            if i & (BLOCK - 1) == 0 and i + BLOCK <= count and keys[i + BLOCK - 1] >> shift == row:
                block_sum = block_sums + i // BLOCK * sum_pitch
                if first:
                    put_sum((total, block_sum, SumType(1), width))
                else:
                    add_sum((total, block_sum, SumType(1), width))
                i, first = i + BLOCK, False
                continue
            # Fetching a row again costs less than the branch that would tell.
            coming = keys[at(min(i + rows_ahead, stop - 1))]
            prefetch_row((buffers, strides, coming >> shift, width))
            if last:
                prefetch_last((last + 4 * (coming >> shift), 1))
            coming = keys[at(min(i + vectors_ahead, count - 1))]
            prefetch_vector((_vector(vectors, pitch, source, coming & low_bits), width))
            entry = keys[at(i)] & low_bits
            vector, scale = _vector(vectors, pitch, source, entry), _scale(scales, entry, SumType)
            if first:
                put_vector((total, vector, scale, width))
            else:
                add_vector((total, vector, scale, width))
            i, first = i + 1, False
        update_row((buffers, strides, row, width, total, coefficients, row * width, noise_key))
        if last:
            int32s(last, row + 1)[at(row)] = now + 1


def update_dense(job: Any, table: Any, start: int, stop: int, thread: int) -> None:
    buffers = to_fixed_tuple(table.buffers[:BUFFERS], BUFFERS)
    strides = to_fixed_tuple(job.strides[:STRIDES], STRIDES)
    coefficients = to_fixed_tuple(table.coefficients[:COEFFICIENTS], COEFFICIENTS)
    width, size, vectors, noise_key = job.width, table.size, table.vectors, table.noise_key
    for row in range(start, stop):
        first = row * width
        grad, length = vectors + first * GRAD_ITEM, min(width, size - first)
        update_row((buffers, strides, row, length, grad, coefficients, first, noise_key))


def _summing(compute: str, grad_dtype: str, width: int) -> dict[str, Any]:
    return {
        "GRAD_ITEM": ITEM_SIZE[grad_dtype],
        "SUM_ITEM": ITEM_SIZE[compute],
        "WIDTH": width,
        "SUM_BYTES": width * ITEM_SIZE[compute],
        "SumType": getattr(np, compute),
        "put_vector": rows.vector_summer(compute, grad_dtype, add=False, padded=True),
        "add_vector": rows.vector_summer(compute, grad_dtype, add=True, padded=True),
        "put_sum": rows.vector_summer(compute, compute, add=False, padded=True),
        "add_sum": rows.vector_summer(compute, compute, add=True, padded=True),
        "save_sum": rows.vector_summer(compute, compute, add=False),
        "prefetch_vector": rows.vector_prefetcher(grad_dtype),
    }


@functools.cache
def block_worker(compute: str, grad_dtype: str, width: int) -> Any:
    variant = compute, grad_dtype, width
    return compile_worker(sum_blocks, *variant, **_summing(*variant))


@functools.cache
def update_worker(plan: Plan, grad_dtype: str, sparse: bool, strided: bool, width: int) -> Any:
    """`width` is that of `rows.fixed_width`."""
    return compile_worker(
        update_sparse if sparse else update_dense,
        *(plan, grad_dtype, strided, width),
        BUFFERS=len(plan.buffers),
        STRIDES=2 * len(plan.buffers),
        COEFFICIENTS=2 + plan.coefficient_count,
        prefetch_row=rows.row_prefetcher(plan),
        prefetch_last=rows.vector_prefetcher("int32"),
        update_row=rows.row_updater(plan, plan.compute_dtype if sparse else grad_dtype, strided),
        **_summing(plan.compute_dtype, grad_dtype, width),
    )

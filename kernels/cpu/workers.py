"""The loops that threads run. Each takes a job's address and claims tasks until none is left.

A *run* is the sorted keys of one id. It is summed in the order of the batch, except that every
aligned `BLOCK` of keys that lies within one run is summed beforehand, in parallel, so that a hot
id does not fall to one thread. That order depends on the ids alone, never on the threads.
"""

import functools
import struct
from typing import Any, cast

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from dualadam.kernels.cpu import rows
from dualadam.kernels.cpu.compiler import claim, compile_function, float64s, int64s
from dualadam.kernels.cpu.lanes import ITEM_SIZE
from dualadam.spec import Plan

BLOCK = 128
_AHEAD_BYTES = 2048  # how much of each buffer is being prefetched at a time

# A job is these int64 fields, then the buffers' places (see `rows`), then float64 coefficients.
FIELDS = ("next_task", "next_block", "task_size", "count", "width", "values", "key")
SPARSE_FIELDS = (*FIELDS, "keys", "shift", "block_sums")
DENSE_FIELDS = (*FIELDS, "size")
_SPARSE, _DENSE = len(SPARSE_FIELDS), len(DENSE_FIELDS)

# What differs between variants. `compile_function` supplies these as globals.
PLACES = SCALARS = GRAD_ITEM = SUM_ITEM = 0
copy_vector = add_vector = add_sum = prefetch_vector = prefetch_row = update_row = cast(Any, None)


def job_format(sparse: bool, plan: Plan, scalars: int) -> struct.Struct:
    return struct.Struct(f"{(_SPARSE if sparse else _DENSE) + 3 * len(plan.buffers)}q{scalars}d")


def sum_blocks(job: int) -> None:
    _, _, task_size, count, width, values, _, keys_at, shift, block_sums = int64s(job, _SPARSE)
    keys, positions = int64s(keys_at, count), (1 << shift) - 1
    pitch = width * GRAD_ITEM
    ahead = min(max(_AHEAD_BYTES // pitch, 2), 32)
    blocks, per_task = count // BLOCK, max(task_size // BLOCK, 1)
    while True:
        first = claim(job + 8) * per_task
        if first >= blocks:
            break
        for block in range(first, min(first + per_task, blocks)):
            start = block * BLOCK
            if keys[start] >> shift != keys[start + BLOCK - 1] >> shift:
                continue
            total = block_sums + block * width * SUM_ITEM
            copy_vector((total, values + (keys[start] & positions) * pitch, width))
            for i in range(start + 1, start + BLOCK):
                coming = keys[min(i + ahead, count - 1)] & positions
                prefetch_vector((values + coming * pitch, width))
                add_vector((total, values + (keys[i] & positions) * pitch, width))


def update_sparse(job: int) -> None:
    fields = int64s(job, _SPARSE)
    _, _, task_size, count, width, values, key, keys_at, shift, block_sums = fields
    places = to_fixed_tuple(int64s(job + 8 * _SPARSE, PLACES), PLACES)
    scalars = to_fixed_tuple(float64s(job + 8 * (_SPARSE + PLACES), SCALARS), SCALARS)
    keys, positions = int64s(keys_at, count), (1 << shift) - 1
    pitch = width * GRAD_ITEM
    ahead = min(max(_AHEAD_BYTES // pitch, 2), 32)
    scratch = np.empty(width * SUM_ITEM + 128, np.uint8)
    total = (np.int64(scratch.ctypes.data) + 63) & -64

    # A task owns the runs that start in its share of the keys.
    while True:
        i = claim(job) * task_size
        if i >= count:
            break
        stop = min(i + task_size, count)
        if i:
            previous = keys[i - 1] >> shift
            if keys[stop - 1] >> shift == previous:
                continue
            while keys[i] >> shift == previous:
                i += 1
        fetched, fetched_row = i, -1
        while i < stop:
            row, first = keys[np.uint64(i)] >> shift, True
            while i < count and keys[np.uint64(i)] >> shift == row:
                if (
                    i & (BLOCK - 1) == 0
                    and i + BLOCK <= count
                    and keys[i + BLOCK - 1] >> shift == row
                ):
                    if first:
                        scratch[:] = 0
                    add_sum((total, block_sums + i // BLOCK * width * SUM_ITEM, width))
                    i += BLOCK
                    fetched, first = max(fetched, i), False
                    continue
                while fetched < min(i + ahead, count):
                    coming = keys[np.uint64(fetched)]
                    prefetch_vector((values + (coming & positions) * pitch, width))
                    if coming >> shift != fetched_row and fetched < stop:
                        fetched_row = coming >> shift
                        prefetch_row((places, fetched_row, width))
                    fetched += 1
                source = values + (keys[np.uint64(i)] & positions) * pitch
                if first:
                    copy_vector((total, source, width))
                else:
                    add_vector((total, source, width))
                i, first = i + 1, False
            update_row((places, row, total, width, row * width, scalars, key))
    scratch[0] = 0  # numba frees an array after its last use, and `total` points into this one


def update_dense(job: int) -> None:
    _, _, task_size, count, width, values, key, size = int64s(job, _DENSE)
    places = to_fixed_tuple(int64s(job + 8 * _DENSE, PLACES), PLACES)
    scalars = to_fixed_tuple(float64s(job + 8 * (_DENSE + PLACES), SCALARS), SCALARS)
    while True:
        first = claim(job) * task_size
        if first >= count:
            break
        for row in range(first, min(first + task_size, count)):
            start = row * width
            grad = values + start * GRAD_ITEM
            update_row((places, row, grad, min(width, size - start), start, scalars, key))


def _summing(compute: str, grad_dtype: str) -> dict[str, Any]:
    return {
        "GRAD_ITEM": ITEM_SIZE[grad_dtype],
        "SUM_ITEM": ITEM_SIZE[compute],
        "copy_vector": rows.row_summer(compute, grad_dtype, add=False),
        "add_vector": rows.row_summer(compute, grad_dtype, add=True),
        "add_sum": rows.row_summer(compute, compute, add=True),
        "prefetch_vector": rows.vector_prefetcher(grad_dtype),
    }


@functools.cache
def block_worker(compute: str, grad_dtype: str) -> Any:
    return compile_function(sum_blocks, compute, grad_dtype, **_summing(compute, grad_dtype))


@functools.cache
def update_worker(plan: Plan, scalars: int, grad_dtype: str, sparse: bool, strided: bool) -> Any:
    return compile_function(
        update_sparse if sparse else update_dense,
        *(plan, scalars, grad_dtype, strided),
        PLACES=3 * len(plan.buffers),
        SCALARS=scalars,
        prefetch_row=rows.row_prefetcher(plan),
        update_row=rows.row_updater(plan, plan.compute_dtype if sparse else grad_dtype, strided),
        **_summing(plan.compute_dtype, grad_dtype),
    )

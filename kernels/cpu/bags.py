"""`kernels.bags` on numba. It checks, copies and pools ids in one pass, and prefetches."""

import ctypes
import functools
import struct
from typing import Any, cast

import numba
import numpy as np
import torch
from torch import Tensor

from dualadam.kernels.contract.layout import dtype_name
from dualadam.kernels.cpu import rows
from dualadam.kernels.cpu.compiler import (
    OPTIONS,
    claim,
    compile_function,
    int64s,
    on_the_stack,
    pointer,
    variant_of,
)
from dualadam.kernels.cpu.lanes import ITEM_SIZE
from dualadam.kernels.cpu.sort import at
from dualadam.kernels.cpu.threads import launch, share_out
from dualadam.kernels.eager.bags import Bags, Found
from dualadam.spec.plan import compute_dtype

_INTEGERS = (
    *("next_task", "next_thread", "task_size", "refused"),  # as in `job.Job`. A task is some bags
    *("ids", "count", "number", "offsets", "length"),  # a `Bags`, with the number of its ids
    *("bounds", "tables"),
    *("rows", "source"),  # a `Found`
    *("vectors", "weight", "pitch", "width", "scale", "mean", "ahead"),  # all zero for `locate`
)


class _Job(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in _INTEGERS)


_JOB = np.dtype(_Job)
_unpack_job, _pack_job = _Job.from_buffer_copy, struct.Struct(f"{len(_INTEGERS)}q").pack

# What differs between variants. `_worker` supplies these as globals.
WIDTH = SUM_BYTES = SUM_ITEM = 0
SumType = put_row = add_row = save_sum = prefetch = cast(Any, None)


@numba.njit(inline="always", **OPTIONS)
def _start(offsets: np.ndarray, length: int, count: int, bag: int) -> int:
    if not len(offsets):
        return bag * length
    return offsets[at(bag)] if bag < len(offsets) else count


@numba.njit(**OPTIONS)
def _locate(job: Any, first: int, end: int) -> Any:
    """Fill in the rows of some bags. False if an id or an offset is bad."""
    count, length, tables = job.count, job.length, job.tables
    ids, found, source = int64s(job.ids, count), int64s(job.rows, count), int64s(job.source, count)
    offsets = int64s(job.offsets, job.number if job.offsets else 0)
    bounds, table = int64s(job.bounds, tables + 1), first % tables
    single, good = length == 1 and not len(offsets), _start(offsets, length, count, 0) == 0
    for bag in range(first, end):
        low, height = bounds[at(table)], bounds[at(table + 1)] - bounds[at(table)]
        table = table + 1 if table + 1 < tables else 0
        if single:
            good &= at(ids[at(bag)]) < at(height)  # as unsigned, a negative id is huge
            found[at(bag)] = ids[at(bag)] + low
            continue
        start, stop = _start(offsets, length, count, bag), _start(offsets, length, count, bag + 1)
        if not 0 <= start <= stop <= count:
            return False
        for i in range(start, stop):
            good &= at(ids[at(i)]) < at(height)
            found[at(i)], source[at(i)] = ids[at(i)] + low, bag
    return good


def _look_up(address: int) -> None:
    job = numba.carray(pointer(address), 1, _JOB)[0]
    count, number, length, width = job.count, job.number, job.length, WIDTH or job.width
    weight, pitch, ahead, vectors, mean = job.weight, job.pitch, job.ahead, job.vectors, job.mean
    found, offsets = int64s(job.rows, count), int64s(job.offsets, number if job.offsets else 0)
    scales = numba.carray(pointer(job.scale), count if job.scale else 0, SumType)
    for _ in range(number):
        first = claim(address) * job.task_size
        end = min(first + job.task_size, number)
        if first >= number:
            return
        if not _locate(job, first, end):
            job.refused = 1
            return
        if not vectors:
            continue
        begin, last = _start(offsets, length, count, first), _start(offsets, length, count, end) - 1
        for early in range(begin, min(begin + ahead, last + 1)):
            prefetch((weight + pitch * found[at(early)], width))
        for bag in range(first, end):
            start = _start(offsets, length, count, bag)
            stop = _start(offsets, length, count, bag + 1)
            target = vectors + bag * width * SUM_ITEM
            if start == stop:
                numba.carray(pointer(target), width, SumType)[:] = 0
                continue
            total = on_the_stack(SUM_BYTES) if WIDTH else target
            for i in range(start, stop):
                prefetch((weight + pitch * found[at(min(i + ahead, last))], width))
                row = weight + pitch * found[at(i)]
                scale = scales[at(i)] if len(scales) else SumType(1)
                if i == start:
                    put_row((total, row, scale, width))
                else:
                    add_row((total, row, scale, width))
            if WIDTH:
                save_sum((target, total, SumType(1), width))
            if mean:
                vector = numba.carray(pointer(target), width, SumType)
                for column in range(width):
                    vector[at(column)] /= SumType(stop - start)


@functools.cache
def _worker(stored: torch.dtype, any_width: int) -> tuple[Any, torch.dtype, int]:
    """The worker, the dtype of its sums, and how many ids ahead it should prefetch."""
    dtype, width = dtype_name(stored), rows.fixed_width(any_width)
    compute = compute_dtype(dtype)
    helpers = {
        "WIDTH": width,
        "SUM_ITEM": ITEM_SIZE[compute],
        "SUM_BYTES": width * ITEM_SIZE[compute],
        "SumType": getattr(np, compute),
        "put_row": rows.vector_summer(compute, dtype, add=False),
        "add_row": rows.vector_summer(compute, dtype, add=True),
        "save_sum": rows.vector_summer(compute, compute, add=False),
        "prefetch": rows.vector_prefetcher(dtype),
    }
    worker = compile_function(variant_of(_look_up, "look_up", dtype, width, **helpers))
    return worker, getattr(torch, compute), rows.entries_ahead(any_width * stored.itemsize // 2)


def _run(worker: Any, bags: Bags, bounds: Tensor, width: int, *pooling: int) -> Found:
    ids, number, offsets, length, _, _ = bags
    count, single = ids.numel(), offsets is None and length == 1
    found = ids.new_empty(count)
    source = None if single else ids.new_empty(count)
    fields = _pack_job(
        0, 0, 0, 0,
        ids.data_ptr(), count, number, 0 if offsets is None else offsets.data_ptr(), length,
        bounds.data_ptr(), bounds.numel() - 1,
        found.data_ptr(), 0 if source is None else source.data_ptr(),
        *pooling,
    )  # fmt: skip
    job, work = _unpack_job(fields), max(count, number, 1)
    team, task_size = share_out(work, width)
    launch(worker, job, task_size * number // work or 1, team)()
    if job.refused:
        raise IndexError("An id is beyond its table, or the offsets are out of order.")
    return Found(found, source)


def locate(weight: Tensor, bags: Bags, bounds: Tensor) -> Found:
    """Raises `IndexError` for an id beyond its table, and for offsets out of order."""
    return _run(_worker(weight.dtype, weight.size(1))[0], bags, bounds, 1, *(0,) * 7)


def look_up(weight: Tensor, bags: Bags, bounds: Tensor) -> tuple[Tensor, Found]:
    """Raises as `locate` does. The elements of a row must be contiguous."""
    dtype, width = weight.dtype, weight.size(1)
    worker, sum_dtype, ahead = _worker(dtype, width)
    vectors = bags.ids.new_empty((bags.number, width), dtype=sum_dtype)
    scale = None if bags.scale is None else bags.scale.to(sum_dtype)
    found = _run(
        worker, bags, bounds, width,
        vectors.data_ptr(), weight.data_ptr(), weight.stride(0) * dtype.itemsize, width,
        0 if scale is None else scale.data_ptr(), bags.mean, ahead,
    )  # fmt: skip
    return vectors if dtype is sum_dtype else vectors.to(dtype), found

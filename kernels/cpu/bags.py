"""`kernels.eager.bags` on the CPU kernel. It checks, copies and pools ids in one pass."""

import ctypes
import functools
import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualadam.kernels.contract.layout import dtype_name
from dualadam.kernels.cpu import rows
from dualadam.kernels.cpu.compiler import compile_function
from dualadam.kernels.cpu.lanes import ITEM_SIZE
from dualadam.kernels.cpu.scalars import Array, Int, Record, is_index, least, where
from dualadam.kernels.cpu.threads import launch, share_out
from dualadam.kernels.cpu.translation import translated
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


_unpack_job, _pack_job = _Job.from_buffer_copy, struct.Struct(f"{len(_INTEGERS)}q").pack


class _Batch:
    """A job's bags, with its fields in registers."""

    def __init__(self, job: Any) -> None:
        self.count, self.number, self.length = job.count, job.number, job.length
        self.offsets, self.found = Array(job.offsets), Array(job.rows)

    @translated
    def start(self, bag: Int) -> Int:
        if self.offsets.address == 0:
            return bag * self.length
        if bag < self.number:
            return self.offsets[bag]
        return self.count


@translated
def _locate(job: Any, batch: _Batch, first: Int, end: Int) -> Int:
    """Fill in the rows of some bags. False if an id or an offset is bad."""
    ids, source, bounds, tables = Array(job.ids), Array(job.source), Array(job.bounds), job.tables
    table, is_good = first % tables, batch.start(0) == 0
    for bag in range(first, end):
        low, height = bounds[table], bounds[table + 1] - bounds[table]
        table = where(table + 1 < tables, table + 1, 0)
        if (batch.length == 1) & (batch.offsets.address == 0):
            is_good &= is_index(ids[bag], height)
            batch.found[bag] = ids[bag] + low
            continue
        start, stop = batch.start(bag), batch.start(bag + 1)
        if (start < 0) | (stop < start) | (stop > batch.count):
            return False
        for i in range(start, stop):
            is_good &= is_index(ids[i], height)
            batch.found[i], source[i] = ids[i] + low, bag
    return is_good


@translated
def _pool(job: Any, batch: _Batch, first: Int, end: Int, dtype: str, fixed_width: int) -> None:
    weight, pitch, ahead, vectors, mean = job.weight, job.pitch, job.ahead, job.vectors, job.mean
    width, scales, sum_dtype = fixed_width or job.width, job.scale, compute_dtype(dtype)
    begin, last, found = batch.start(first), batch.start(end) - 1, batch.found
    for early in range(begin, least(begin + ahead, last + 1)):
        rows.prefetch(weight + pitch * found[early], dtype, width)
    for bag in range(first, end):
        start, stop = batch.start(bag), batch.start(bag + 1)
        target = vectors + bag * width * ITEM_SIZE[sum_dtype]
        total = rows.Sum(sum_dtype, width, target, padded=False)
        if start == stop:
            total.clear()
        for i in range(start, stop):
            rows.prefetch(weight + pitch * found[least(i + ahead, last)], dtype, width)
            row = rows.vector_at(weight + pitch * found[i], dtype)
            if i == start:
                total.start(row, rows.scale_of(scales, i, sum_dtype))
            else:
                total.add(row, rows.scale_of(scales, i, sum_dtype))
        if mean & (start < stop):
            total.divide(stop - start)
        if fixed_width:
            total.save(target)


@translated
def _look_up(address: Int, dtype: str, fixed_width: int) -> None:
    job = Record(address, np.dtype(_Job))
    batch = _Batch(job)
    while True:
        first = job.array("next_task").atomically("add", 0, 1) * job.task_size
        end = least(first + job.task_size, batch.number)
        if first >= end:
            return
        if _locate(job, batch, first, end) == 0:
            job.refused = 1
            return
        if job.vectors:
            _pool(job, batch, first, end, dtype, fixed_width)


_compiled = functools.cache(functools.partial(compile_function, _look_up))


@functools.cache
def _worker(stored: torch.dtype, width: int) -> tuple[Any, torch.dtype, int]:
    """The worker, the dtype of its sums, and how many ids ahead it should prefetch."""
    worker = _compiled(dtype := dtype_name(stored), rows.fixed_width(width))
    ahead = rows.entries_ahead(width * stored.itemsize // 2)
    return worker, getattr(torch, compute_dtype(dtype)), ahead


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

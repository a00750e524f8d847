"""`kernels.eager.bags` on the CPU kernel. It checks, copies and pools ids in one pass."""

import ctypes
import functools
import struct
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from dualadam.kernels.contract.layout import dtype_name
from dualadam.kernels.cpu import rows
from dualadam.kernels.cpu.compiler import compile_function
from dualadam.kernels.cpu.job import Job
from dualadam.kernels.cpu.lanes import ITEM_SIZE
from dualadam.kernels.cpu.scalars import (
    BUILDER,
    I64,
    Array,
    Int,
    Record,
    is_index,
    least,
    pointer,
    raw,
    where,
)
from dualadam.kernels.cpu.threads import Worker, on_threads, share_out
from dualadam.kernels.cpu.translation import translated
from dualadam.kernels.eager.bags import Bags, Found
from dualadam.spec.plan import compute_dtype

_INTEGERS = (
    *("next_task", "next_thread", "task_size", "refused"),  # as in `job.Job`. A task is some bags
    *("ids", "count", "number", "offsets", "length"),  # a `Bags`, with the number of its ids
    *("bounds", "tables"),
    *("rows", "source"),  # a `Found`
    *("vectors", "weight", "pitch", "width", "scale", "mean", "ahead"),  # all zero for `locate`
    *("catch_up", "catch_up_job"),  # a worker to run first, and its `job.Job`. For one thread only
)


class LookupJob(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in _INTEGERS)


write_job = struct.Struct(f"{len(_INTEGERS)}q").pack_into


class _Batch:
    """A job's bags, with its fields in registers."""

    def __init__(self, job: Record) -> None:
        self.count = job.count
        self.number = job.number
        self.length = job.length
        self.offsets = Array(job.offsets)
        self.found = Array(job.rows)

    @translated
    def start(self, bag: Int) -> Int:
        if self.offsets.address == 0:
            return bag * self.length
        if bag < self.number:
            return self.offsets[bag]
        return self.count


@translated
def _locate(job: Record, batch: _Batch, first: Int, end: Int) -> Int:
    """Fill in the rows of some bags. False if an id or an offset is bad."""
    ids = Array(job.ids)
    source = Array(job.source)
    bounds = Array(job.bounds)
    tables = job.tables
    table = first % tables
    is_good = batch.start(0) == 0
    for bag in range(first, end):
        low = bounds[table]
        height = bounds[table + 1] - low
        table = where(table + 1 < tables, table + 1, 0)
        if (batch.length == 1) & (batch.offsets.address == 0):
            is_good &= is_index(ids[bag], height)
            batch.found[bag] = ids[bag] + low
            continue
        start = batch.start(bag)
        stop = batch.start(bag + 1)
        if (start < 0) | (stop < start) | (stop > batch.count):
            return False
        for i in range(start, stop):
            is_good &= is_index(ids[i], height)
            batch.found[i] = ids[i] + low
            source[i] = bag
    return is_good


@translated
def _pool(job: Record, batch: _Batch, first: Int, end: Int, dtype: str, fixed_width: int) -> None:
    weight = job.weight
    pitch = job.pitch
    ahead = job.ahead
    vectors = job.vectors
    mean = job.mean
    scales = job.scale
    width = fixed_width or job.width
    sum_dtype = compute_dtype(dtype)
    found = batch.found
    begin = batch.start(first)
    last = batch.start(end) - 1
    for early in range(begin, least(begin + ahead, last + 1)):
        rows.prefetch(weight + pitch * found[early], dtype, width)
    for bag in range(first, end):
        start = batch.start(bag)
        stop = batch.start(bag + 1)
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


def _run_worker(worker: Int, job: Int) -> None:
    BUILDER.get().call(pointer(worker, ir.FunctionType(ir.VoidType(), [I64])), [raw(job)])


@translated
def _look_up(address: Int, dtype: str, fixed_width: int) -> None:
    job = Record(address, np.dtype(LookupJob))
    batch = _Batch(job)
    if job.catch_up:
        Record(job.catch_up_job, np.dtype(Job)).array("next_task")[0] = 0
        _run_worker(job.catch_up, job.catch_up_job)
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


class Kernel(NamedTuple):
    """The lookup for rows of one dtype and width."""

    worker: Worker
    sum_dtype: torch.dtype
    ahead: int  # how many ids early it should prefetch a row


@functools.cache
def kernel_for(stored: torch.dtype, width: int) -> Kernel:
    dtype = dtype_name(stored)
    # A lookup reads no slots, so the cache has room to prefetch about four times as far ahead.
    ahead = rows.entries_ahead(width * stored.itemsize // 4)
    sum_dtype = getattr(torch, compute_dtype(dtype))
    return Kernel(_compiled(dtype, rows.fixed_width(width)), sum_dtype, ahead)


def run(worker: Worker, job: LookupJob, width: int) -> None:
    """Run a job on as many threads as its size is worth."""
    work = max(job.count, job.number, 1)
    team, task_size = share_out(work, width)
    on_threads(worker, job, task_size * job.number // work or 1, team)()


def _run(worker: Worker, bags: Bags, bounds: Tensor, width: int, *pooling: int) -> Found:
    ids, number, offsets, length, _, _ = bags
    count = ids.numel()
    found = ids.new_empty(count)
    source = None if offsets is None and length == 1 else ids.new_empty(count)
    job = LookupJob()
    write_job(
        job, 0,
        0, 0, 0, 0,
        ids.data_ptr(), count, number, 0 if offsets is None else offsets.data_ptr(), length,
        bounds.data_ptr(), bounds.numel() - 1,
        found.data_ptr(), 0 if source is None else source.data_ptr(),
        *pooling,
        0, 0,
    )  # fmt: skip
    run(worker, job, width)
    if job.refused:
        raise IndexError("An id is beyond its table, or the offsets are out of order.")
    return Found(found, source)


def locate(weight: Tensor, bags: Bags, bounds: Tensor) -> Found:
    """Raises `IndexError` for an id beyond its table, and for offsets out of order."""
    return _run(kernel_for(weight.dtype, weight.size(1)).worker, bags, bounds, 1, *(0,) * 7)


def look_up(weight: Tensor, bags: Bags, bounds: Tensor) -> tuple[Tensor, Found]:
    """Raises as `locate` does. The elements of a row must be contiguous."""
    dtype = weight.dtype
    width = weight.size(1)
    worker, sum_dtype, ahead = kernel_for(dtype, width)
    vectors = bags.ids.new_empty(bags.number, width, dtype=sum_dtype)
    scale = None if bags.scale is None else bags.scale.to(sum_dtype)
    found = _run(
        worker, bags, bounds, width,
        vectors.data_ptr(), weight.data_ptr(), weight.stride(0) * dtype.itemsize, width,
        0 if scale is None else scale.data_ptr(), bags.mean, ahead,
    )  # fmt: skip
    return vectors if dtype is sum_dtype else vectors.to(dtype), found

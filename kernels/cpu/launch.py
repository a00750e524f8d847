"""From tensors to jobs. Small steps are dominated by this code, so it does little per call."""

import ctypes
import functools
import threading
from array import array
from collections.abc import Sequence
from typing import Any

import torch

from dualadam.kernels.cpu import sort, threads, workers
from dualadam.kernels.cpu.compiler import compile_function
from dualadam.kernels.cpu.lanes import ITEM_SIZE
from dualadam.kernels.layout import Apply, Layout, arrange
from dualadam.spec import Coefficients, Plan

_ELEMENTS_PER_THREAD = 8192  # with fewer, waking a thread costs more than it saves
_TASKS_PER_THREAD = 16
_FEWEST_FOR_BUCKETS = 16_384


class _Scratch(threading.local):
    """Memory that one thread reuses from step to step. It grows with the batch."""

    size = 0
    address = 0

    def __init__(self) -> None:
        self.pair = (ctypes.c_int64 * 2)()

    def reserve(self, size: int) -> int:
        if size > self.size:
            self.size = size + size // 4
            self.memory = torch.empty(self.size, dtype=torch.uint8, device="cpu")
            self.address = self.memory.data_ptr()
        return self.address


_scratch = _Scratch()
_compiled = functools.cache(compile_function)


def id_range(ids: torch.Tensor) -> Sequence[int]:
    """The least and the greatest of some contiguous int64 ids."""
    pair = _scratch.pair
    _compiled(sort.find_range)(ids.data_ptr(), ids.numel(), ctypes.addressof(pair))
    return pair[:]


def sort_ids(ids: torch.Tensor, rows: int, extra_bytes: int = 0) -> tuple[int, int, int]:
    """Sort into this thread's scratch. Returns the keys' address, their shift, and spare room."""
    count = ids.numel()
    shift, id_bits = count.bit_length(), (rows - 1).bit_length()
    if shift + id_bits > 63:
        raise OverflowError(f"{count} ids in {rows} rows are too many to sort; split the batch.")
    chunks = 1 if count < _FEWEST_FOR_BUCKETS else min(count // 4096, torch.get_num_threads())
    sort_bytes = (8 * (2 * count + chunks * sort.BUCKETS) + 63) & -64
    keys = _scratch.reserve(sort_bytes + extra_bytes)
    fields = ids.data_ptr(), count, id_bits, shift, keys
    if count < _FEWEST_FOR_BUCKETS:
        _compiled(sort.sort_small)(*fields)
    else:
        job = array("q", (0, 0, 0, *fields, chunks))
        for phase in (sort.count_buckets, sort.deal, sort.sort_buckets):
            threads.run(_compiled(phase), job.buffer_info()[0], chunks)
    return keys, shift, keys + sort_bytes


def share_out(count: int, width: int) -> tuple[int, int]:
    """How many threads should work on `count` vectors, and how many vectors make a task."""
    worthwhile = count * max(width, 16) // _ELEMENTS_PER_THREAD
    team = min(worthwhile, torch.get_num_threads()) if worthwhile > 1 else 1
    if team == 1:
        return 1, count
    return team, max(count // (team * _TASKS_PER_THREAD), _ELEMENTS_PER_THREAD // width, 1)


def launcher(plan: Plan, layout: Layout, scalars: int) -> Apply:
    """Compile `plan` for `layout` and for `scalars` coefficients, or load it from the cache."""
    rows, width, size, strides, sparse, flat, grad_dtype = layout
    update = workers.update_worker(plan, scalars, grad_dtype, sparse, layout.strided)
    sum_blocks = workers.block_worker(plan.compute_dtype, grad_dtype) if sparse else None
    pack = workers.job_format(sparse, plan, scalars).pack
    blank_places = [value for pair in strides for value in (0, *pair)]
    sum_bytes = width * ITEM_SIZE[plan.compute_dtype]

    def apply(
        buffers: Sequence[torch.Tensor],
        ids: torch.Tensor | None,
        values: torch.Tensor,
        coefficients: Coefficients,
        key: int,
    ) -> None:
        count = rows if ids is None else ids.numel()
        if not count or not size:
            return
        values = arrange(values, buffers[0], flat)
        places = blank_places.copy()
        places[::3] = [buffer.data_ptr() for buffer in buffers]
        team, task_size = share_out(count, width)
        own_fields: Any = (
            (size,) if ids is None else sort_ids(ids, rows, count // workers.BLOCK * sum_bytes)
        )
        decay, rest = coefficients
        fields = 0, 0, task_size, count, width, values.data_ptr(), key
        job = array("B", pack(*fields, *own_fields, *places, *decay, *rest))
        address = job.buffer_info()[0]
        if sum_blocks and count >= workers.BLOCK:
            threads.run(sum_blocks, address, team)
        threads.run(update, address, team)

    return apply

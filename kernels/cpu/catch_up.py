"""The CPU kernel that brings rows up to date."""

import functools
from array import array
from collections.abc import Sequence
from typing import Any, cast

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.np.unsafe.ndarray import to_fixed_tuple

from dualadam.kernels.cpu import rows, threads
from dualadam.kernels.cpu.compiler import claim, compile_function, int64s, pointer
from dualadam.kernels.cpu.lanes import F64, I64, STORED, Lanes, Mask, Namespace, for_each_vector
from dualadam.kernels.cpu.launch import share_out, sort_ids
from dualadam.kernels.layout import CatchUp, Layout
from dualadam.spec import Plan, bind
from dualadam.spec.catch_up import AGES, Coasting

# A job is these int64 fields, then the buffers' places (see `rows`).
FIELDS = ("next_task", "task_size", "count", "width", "keys", "shift", "first_row")
_SIZE = len(FIELDS) + len(("last", "history", "now", "stamp"))
_AHEAD = 8

# What differs between variants. `compile_function` supplies these as globals.
PLACES = 0
prefetch_row = prefetch_last = coast_row = cast(Any, None)


def catch_up_rows(job: int) -> None:
    fields = int64s(job, _SIZE)
    _, task_size, count, width, keys_at, shift, first_row, last_at, history, now, stamp = fields
    places = to_fixed_tuple(int64s(job + 8 * _SIZE, PLACES), PLACES)
    keys = int64s(keys_at, count)
    while True:
        start = claim(job) * task_size
        if start >= count:
            break
        for i in range(start, min(start + task_size, count)):
            row = first_row + i
            if keys_at:
                row, coming = keys[i] >> shift, keys[min(i + _AHEAD, count - 1)] >> shift
                # Rows that are current need no memory traffic, so their age is fetched first.
                prefetch_last((last_at + 4 * (keys[min(i + 3 * _AHEAD, count - 1)] >> shift), 1))
                if numba.carray(pointer(last_at + 4 * coming), 1, np.int32)[0] < now:
                    prefetch_row((places, coming, width))
                if i and keys[i - 1] >> shift == row:
                    continue
            last = numba.carray(pointer(last_at + 4 * row), 1, np.int32)
            if last[0] < now:
                coast_row((places, row, width, history + 8 * min(now - last[0], AGES - 1)))
            last[0] = stamp


def _row_coaster(plan: Plan, coasting: Coasting, strided: bool) -> Any:
    element = STORED[plan.dtype]

    def emit(
        builder: ir.IRBuilder, places: list[ir.Value], row: ir.Value, width: ir.Value, at: ir.Value
    ) -> None:
        opened = rows.open_rows(builder, plan, places, row, strided)
        first = builder.inttoptr(at, F64.as_pointer())
        exact = (builder.load(builder.gep(first, [I64(i * AGES)])) for i in range(coasting.columns))
        scalars = [Lanes.splat(builder, builder.fptrunc(x, element)) for x in exact]

        def body(column: ir.Value, mask: Mask | None) -> None:
            weight, *slots = (x.load(column, mask, element) for x in opened)
            weight, slots = bind(coasting.formula, Namespace)(weight, slots, scalars)
            for target, lanes in zip(opened, (weight, *slots), strict=True):
                target.store(column, mask, lanes)

        for_each_vector(builder, width, body)

    return rows.emitter(emit)


@functools.cache
def _worker(plan: Plan, formula: Any, nodes: int, strided: bool) -> Any:
    return compile_function(
        catch_up_rows,
        *(plan, formula, nodes, strided),
        PLACES=3 * len(plan.buffers),
        prefetch_row=rows.row_prefetcher(plan),
        prefetch_last=rows.vector_prefetcher("int32"),
        coast_row=_row_coaster(plan, Coasting(formula, nodes), strided),
    )


def launcher(plan: Plan, layout: Layout, coasting: Coasting) -> CatchUp:
    """Compile `coasting` for `layout`, or load it from the cache."""
    worker = _worker(plan, coasting.formula, coasting.nodes, layout.strided)

    def catch_up(
        buffers: Sequence[torch.Tensor],
        ids: torch.Tensor | range,
        last: torch.Tensor,
        history: torch.Tensor,
        now: int,
        stamp: int,
    ) -> None:
        if isinstance(ids, range):
            count, which = len(ids), (0, 0, ids.start)
        else:
            count, which = ids.numel(), (*sort_ids(ids, layout.rows)[:2], 0)
        team, task_size = share_out(count, max(layout.width, 1))
        job = array("q", (0, task_size, count, layout.width, *which))
        job.extend((last.data_ptr(), history.data_ptr(), now, stamp))
        for buffer, strides in zip(buffers, layout.strides, strict=True):
            job.extend((buffer.data_ptr(), *strides))
        threads.run(worker, job.buffer_info()[0], team)

    return catch_up

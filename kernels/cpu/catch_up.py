"""The task that brings rows up to date.

It needs no sort. Whichever thread first swaps a stale row's `last` owns that row, and the row's
result does not depend on which thread that is.
"""

import functools
from typing import Any, cast

from numba.np.unsafe.ndarray import to_fixed_tuple

from dualadam.kernels.cpu import rows
from dualadam.kernels.cpu.compiler import exchange, int32s, int64s
from dualadam.kernels.cpu.job import compile_worker
from dualadam.kernels.cpu.sort import at
from dualadam.spec import Plan
from dualadam.spec.namespace import Formula

_AHEAD = 8  # entries

# What differs between variants. `compile_worker` supplies these as globals.
BUFFERS = STRIDES = 0
prefetch_row = prefetch_last = coast_row = cast(Any, None)


def catch_up_rows(job: Any, table: Any, start: int, stop: int, thread: int) -> None:
    buffers = to_fixed_tuple(table.buffers[:BUFFERS], BUFFERS)
    strides = to_fixed_tuple(job.strides[:STRIDES], STRIDES)
    ids, last = int64s(table.ids, table.count), int32s(table.last, table.rows)
    width, height, now, ages, noise_key = (
        job.width,
        table.rows,
        table.now,
        table.ages,
        table.noise_key,
    )
    for i in range(start, stop):
        row = table.first_row + i
        if table.ids:
            # Rows that are current need no memory traffic, so their age is fetched first.
            prefetch_last((table.last + 4 * ids[at(min(i + 3 * _AHEAD, stop - 1))], 1))
            row, coming = ids[at(i)], ids[at(min(i + _AHEAD, stop - 1))]
            if at(coming) < at(height) and last[at(coming)] < now:
                prefetch_row((buffers, strides, coming, width))
        if at(row) < at(height) and last[at(row)] < now:
            age = now - exchange(table.last + 4 * row, now)
            if age > 0:
                scalars = table.history + 8 * min(age, ages - 1)
                coast_row((buffers, strides, row, width, scalars, ages, row * width, noise_key))


@functools.cache
def catch_up_worker(plan: Plan, formula: Formula, scalar_count: int, strided: bool) -> Any:
    return compile_worker(
        catch_up_rows,
        *(plan, formula, scalar_count, strided),
        BUFFERS=len(plan.buffers),
        STRIDES=2 * len(plan.buffers),
        prefetch_row=rows.row_prefetcher(plan),
        prefetch_last=rows.vector_prefetcher("int32"),
        coast_row=rows.row_coaster(plan, formula, scalar_count, strided),
    )

"""The task that brings rows up to date.

It needs no sort. Whichever thread first swaps a stale row's `last` owns that row, and the row's
result does not depend on which thread that is.
"""

import functools
from typing import Any, cast

from numba.np.unsafe.ndarray import to_fixed_tuple

from dualadam.kernels.cpu import rows
from dualadam.kernels.cpu.compiler import exchange, int32s, int64s, on_the_stack
from dualadam.kernels.cpu.job import compile_worker
from dualadam.kernels.cpu.sort import at
from dualadam.spec import Plan
from dualadam.spec.namespace import Formula

_BATCH, _AGES_AHEAD = 512, 32  # entries
_BYTES = 8 * _BATCH

# What differs between variants. `compile_worker` supplies these as globals.
BUFFERS = STRIDES = WIDTH = 0
prefetch_row = prefetch_last = coast_row = cast(Any, None)


def catch_up_rows(job: Any, table: Any, start: int, stop: int, thread: int) -> None:
    buffers = to_fixed_tuple(table.buffers[:BUFFERS], BUFFERS)
    strides = to_fixed_tuple(job.strides[:STRIDES], STRIDES)
    ids, last = int64s(table.ids, table.count), int32s(table.last, table.rows)
    width, height, ahead = WIDTH or job.width, table.rows, job.vectors_ahead
    now, ages, history, noise_key = table.now, table.ages, table.history, table.noise_key
    owned, scalars = int64s(on_the_stack(_BYTES), _BATCH), int64s(on_the_stack(_BYTES), _BATCH)
    # An atomic swap waits for all earlier stores. So a batch of rows is claimed, and then coasted.
    for first in range(start, stop, _BATCH):
        count = 0
        for i in range(first, min(first + _BATCH, stop)):
            row = table.first_row + i
            if table.ids:
                prefetch_last((table.last + 4 * ids[at(min(i + _AGES_AHEAD, stop - 1))], 1))
                row = ids[at(i)]
            if at(row) < at(height) and last[at(row)] < now:
                age = now - exchange(table.last + 4 * row, now)
                owned[at(count)], scalars[at(count)] = row, history + 8 * min(age, ages - 1)
                count += age > 0
        for i in range(min(ahead, count)):
            prefetch_row((buffers, strides, owned[at(i)], width))
        for i in range(count):
            row = owned[at(i)]
            prefetch_row((buffers, strides, owned[at(min(i + ahead, count - 1))], width))
            coast_row((buffers, strides, row, width, scalars[at(i)], ages, row * width, noise_key))


@functools.cache
def catch_up_worker(
    plan: Plan, formula: Formula, scalar_count: int, strided: bool, width: int
) -> Any:
    return compile_worker(
        catch_up_rows,
        *(plan, formula, scalar_count, strided, width),
        WIDTH=width,
        BUFFERS=len(plan.buffers),
        STRIDES=2 * len(plan.buffers),
        prefetch_row=rows.row_prefetcher(plan),
        prefetch_last=rows.vector_prefetcher("int32"),
        coast_row=rows.row_coaster(plan, formula, scalar_count, strided, width),
    )

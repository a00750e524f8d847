"""The task that brings rows up to date.

It needs no sort. Whichever thread first swaps a stale row's `last` owns that row, and the row's
result does not depend on which thread that is.
"""

from dualadam.kernels.cpu.job import Task
from dualadam.kernels.cpu.rows import Variant, prefetch, scalars_of_age
from dualadam.kernels.cpu.scalars import I32, Array, Int, Record, is_index, least, on_the_stack
from dualadam.kernels.cpu.translation import translated
from dualadam.spec.namespace import Formula

BATCH = 512  # entries
_AGES_AHEAD = 32  # entries


def batch_array() -> Array:
    return Array(on_the_stack(8 * BATCH))


@translated
def claim_rows(table: Record, first: Int, stop: Int, owned: Array, ages: Array) -> Int:
    """Claim the stale rows among a batch of entries. Lists them with their ages, and counts them.

    An atomic swap waits for all earlier stores, so a whole batch is claimed before any is written.
    """
    ids = Array(table.ids)
    last = Array(table.last, I32)
    now = table.now
    rows = table.rows
    count = 0
    for i in range(first, least(first + BATCH, stop)):
        row = table.first_row + i
        if ids.address:
            prefetch(last.address + 4 * ids[least(i + _AGES_AHEAD, stop - 1)], "int32", 1)
            row = ids[i]
        if is_index(row, rows):  # noqa: SIM102
            if last[row] < now:
                age = now - last.atomically("xchg", row, now)
                owned[count] = row
                ages[count] = least(age, table.ages - 1)
                count += age > 0
    return count


@translated
def catch_up_rows(task: Task, variant: Variant, formula: Formula, scalar_count: int) -> None:
    job, table, start, stop, _ = task
    rows = variant.rows(job, table)
    ahead = job.vectors_ahead
    owned = batch_array()
    ages = batch_array()
    history = table.history
    length = table.ages
    noise_key = table.noise_key
    if table.ids:
        # A small batch is mostly the wait for memory. Most rows are stale, and a lookup is about to
        # read the others, so the first ones are fetched together with their ages.
        for early in range(start, least(start + job.rows_ahead, stop)):
            prefetch(table.last + 4 * Array(table.ids)[early], "int32", 1)
            rows.prefetch(Array(table.ids)[early])
    for first in range(start, stop, BATCH):
        count = claim_rows(table, first, stop, owned, ages)
        for early in range(least(ahead, count)):
            rows.prefetch(owned[early])
        for i in range(count):
            # The branch also keeps LLVM from moving the prefetches behind the divisions.
            if i + ahead < count:
                rows.prefetch(owned[i + ahead])
            scalars = scalars_of_age(history, length, ages[i], scalar_count)
            rows.catch_up(owned[i], formula, scalars, noise_key)

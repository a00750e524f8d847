"""Summing the gradients of many tables in one job, as clipping needs. See `kernels.sums`."""

import math
from collections.abc import Sequence

import torch

from dualadam.kernels.contract import records
from dualadam.kernels.contract.gradient import Gradient
from dualadam.kernels.contract.layout import dtype_name
from dualadam.kernels.cpu.job import Task, assign, worker
from dualadam.kernels.cpu.rows import fixed_width
from dualadam.kernels.cpu.scalars import Array, least
from dualadam.kernels.cpu.sort import sorted_keys
from dualadam.kernels.cpu.sorter import Sorter
from dualadam.kernels.cpu.threads import on_threads
from dualadam.kernels.cpu.translation import translated
from dualadam.kernels.cpu.update import Entries


def summed(gradients: Sequence[Gradient], heights: Sequence[int]) -> list[Gradient]:
    """Each gradient with its distinct ids in order, and a vector for each.

    Their vectors have one dtype and one shape. The results are slices of two new tensors.
    """
    first = gradients[0]
    row_shape = first.vectors.shape[1:]
    width = math.prod(row_shape)
    sum_dtype = dtype_name(first.sum_dtype)
    described = records.of_gradients(gradients, heights)
    sorter = Sorter(width, sum_dtype)
    job = sorter.job
    team, _ = assign(job, described)
    sorter.expect(described, team)
    if described.entries and sorter.sort(described) is not None:
        raise IndexError("A gradient has an id that is out of range, or too many ids to sort.")

    # A task is a whole table. Its `size` becomes its number of distinct ids.
    task_size = max(*described.counts, 1)
    team = min(team, len(gradients))
    on_threads(worker(_count_runs), job, task_size, team)()
    fields = described.view()
    sizes = fields["size"].tolist()
    fields["first_row"] = fields["size"].cumsum() - fields["size"]  # where its results begin
    ids = torch.empty(sum(sizes), dtype=torch.int64, device="cpu")
    sums = torch.empty((len(ids), *row_shape), dtype=first.sum_dtype, device="cpu")
    job.distinct_ids = ids.data_ptr()
    job.distinct_sums = sums.data_ptr()
    summing = sum_dtype, dtype_name(first.vectors.dtype), fixed_width(width)
    on_threads(worker(_sum_runs, *summing), job, task_size, team)()
    return list(map(Gradient, ids.split_with_sizes(sizes), sums.split_with_sizes(sizes)))


@translated
def _count_runs(task: Task) -> None:
    table = task.table
    keys = sorted_keys(task.job, table)
    shift = task.job.shift
    runs = 1
    for i in range(1, task.stop):
        runs += keys[i] >> shift != keys[i - 1] >> shift
    table.size = runs


@translated
def _sum_runs(task: Task, sum_dtype: str, grad_dtype: str, width: int) -> None:
    job = task.job
    entries = Entries(task, sum_dtype, grad_dtype, width)
    ids = Array(job.distinct_ids)
    place = task.table.first_row
    i = 0
    while i < entries.count:
        row = entries.row(i)
        entries.total.start(*entries.term(i))
        i += 1
        while (i < entries.count) & (entries.row(least(i, entries.count - 1)) == row):
            entries.total.add(*entries.term(i))
            i += 1
        ids[place] = row
        entries.total.save(job.distinct_sums + place * entries.sum_pitch)
        place += 1

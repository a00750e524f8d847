"""When a record ends: finding memory for those of its results that the program has kept.

A program such as `state = 0.9 * state + grad` makes a new tensor at every step, and drops the old
one. Each result then takes the memory that the same call's last result had, so that every step
reads and writes the same buffers, and rows can stay behind.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualadam.torch._private import memory
from dualadam.torch.core.table import Table
from dualadam.torch.features.recording import formula
from dualadam.torch.features.recording.companions import grouped_by_storage
from dualadam.torch.features.recording.record import Buffer, Cell, Record

# By a result's place among the cells of its record: the `storage_id` of the memory that it got.
Homes = dict[int, int]


class Outcome(NamedTuple):
    buffers: list[Buffer]  # the widest first
    homes: Homes
    moves: list[tuple[Tensor, Tensor]]  # each result that is kept, and its memory


def outcome_of(record: Record, table: Table, spare: Sequence[Tensor], homes: Homes) -> Outcome:
    """`spare` are the last record's buffers, and `homes` are those of its results."""
    by_storage = grouped_by_storage(table.aliases.tracked())
    buffers = {memory.storage_id(x.memory): x for x in record.stored.values()}
    matrices = (*spare, *(x.memory for x in buffers.values()))
    free = {memory.storage_id(x): x for x in matrices if memory.storage_id(x) not in by_storage}

    new_homes = {}
    moves = []
    results = ((x, cell) for x, (cell, _) in record.cells.items() if cell not in record.stored)
    for place, (blank_id, cell) in enumerate(results):
        kept = by_storage.get(blank_id)
        if not kept:
            continue
        last_home = free.pop(homes[place], None) if place in homes else None
        matrix = _matrix_for(cell, last_home, table.param)
        memory_id = memory.storage_id(matrix)
        new_homes[place] = memory_id
        if memory_id in buffers:
            buffers[memory_id] = buffers[memory_id]._replace(target=cell)
        else:
            is_per_row = matrix.numel() < table.param.numel()
            buffers[memory_id] = Buffer(matrix, formula.stored(is_per_row), None, cell)
        moves += [(x, matrix.data.as_strided(x.shape, x.stride())) for x in kept]
    widest_first = sorted(buffers.values(), key=lambda buffer: -buffer.target.width)
    return Outcome(widest_first, new_homes, moves)


def _matrix_for(cell: Cell, last_home: Tensor | None, param: Tensor) -> Tensor:
    if last_home is not None and (last_home.size(1), last_home.dtype) == (cell.width, cell.dtype):
        return last_home
    return torch.empty((len(param), cell.width), dtype=cell.dtype, device=param.device)

"""How the host describes a group of tables to a fused kernel: one record for each.

The entries of all the tables are numbered in one sequence, table after table.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dualadam.kernels.contract import Refresh, Table, Update
from dualadam.spec import Coefficients

MOST_BUFFERS, MOST_COEFFICIENTS = 6, 12

# An address of zero stands for None.
_OF_THE_LAUNCH = (
    "first_entry",
    "count",  # of entries: ids, or rows where there are no ids
    "rows_before",  # the rows of the earlier tables, and one more for each
    "first_row",  # of a range that is caught up
    "noise_key",
    *("ids", "vectors", "source", "scale"),  # the addresses of a `Gradient`
    *("last", "now", "history", "ages"),  # a `Lag`, and the length of its history
)
RECORD = np.dtype(
    [
        *((name, np.int64) for name in _OF_THE_LAUNCH),
        ("rows", np.int64),
        ("size", np.int64),  # elements in all; a flat layout's last row may be short
        ("buffers", np.int64, (MOST_BUFFERS,)),  # addresses
        ("coefficients", np.float64, (MOST_COEFFICIENTS,)),  # decay's two, then the update's
    ]
)
_pack_launch = struct.Struct(f"{len(_OF_THE_LAUNCH)}q").pack
_NO_COEFFICIENTS = bytes(8 * MOST_COEFFICIENTS)


class Records(NamedTuple):
    """The records of those tables that have anything to do."""

    memory: bytearray
    tables: list[Table]
    counts: list[int]
    entries: int  # in all, with padding
    tensors: list[Any]  # those that the addresses point into, which must outlive the launch

    def view(self) -> Any:
        return np.frombuffer(self.memory, RECORD)


def of_updates(updates: Sequence[Update], multiple: int = 1) -> Records:
    """Describe a step. Each table's entries are padded to a multiple of `multiple`."""
    builder, shared, packed = _Builder(multiple), None, b""
    for table, (ids, vectors, source, scale), coefficients, noise_key in updates:
        count = table.rows if ids is None else ids.numel()
        if not count or not table.layout.width:
            continue
        if coefficients is not shared:
            shared, packed = coefficients, _pack_coefficients(coefficients)
        vectors = _like_weight(vectors, table) if table.layout.flat else vectors.contiguous()
        builder.tensors.append((ids, vectors, source, scale))
        gradient = (
            0 if ids is None else ids.data_ptr(),
            vectors.data_ptr(),
            0 if source is None else source.data_ptr(),
            0 if scale is None else scale.data_ptr(),
        )
        lag = (table.lag.last.data_ptr(), table.lag.now, 0, 0) if table.lag else (0, 0, 0, 0)
        builder.add(table, count, 0, noise_key, gradient, lag, packed)
    return builder.finish()


def of_refreshes(refreshes: Sequence[Refresh], multiple: int = 1) -> Records:
    """Describe a catch-up. Each table's entries are padded to a multiple of `multiple`."""
    builder = _Builder(multiple)
    for table, rows in refreshes:
        if isinstance(rows, range):
            count, first_row, ids = len(rows), rows.start, 0
        else:
            count, first_row, ids = rows.numel(), 0, rows.data_ptr()
        if not count:
            continue
        assert table.lag
        assert table.lag.history
        history = table.lag.history.on(table.layout.device)
        builder.tensors.append((rows, history))
        lag = table.lag.last.data_ptr(), table.lag.now, history.data_ptr(), table.lag.history.ages
        builder.add(table, count, first_row, table.lag.noise_key, (ids, 0, 0, 0), lag)
    return builder.finish()


class _Builder:
    def __init__(self, multiple: int) -> None:
        self.multiple, self.entries, self.rows = multiple, 0, 0
        self.parts: list[bytes] = []
        self.tables: list[Table] = []
        self.counts: list[int] = []
        self.tensors: list[Any] = []

    def add(
        self,
        table: Table,
        count: int,
        first_row: int,
        noise_key: int,
        gradient: tuple[int, int, int, int],
        lag: tuple[int, int, int, int],
        coefficients: bytes = _NO_COEFFICIENTS,
    ) -> None:
        launch = _pack_launch(self.entries, count, self.rows, first_row, noise_key, *gradient, *lag)
        self.parts += launch, table.record or _pack_table(table), coefficients
        self.tables.append(table)
        self.counts.append(count)
        self.entries += count + -count % self.multiple
        self.rows += table.rows + 1

    def finish(self) -> Records:
        memory = bytearray().join(self.parts)
        return Records(memory, self.tables, self.counts, self.entries, self.tensors)


def _pack_table(table: Table) -> bytes:
    addresses = [buffer.data_ptr() for buffer in table.buffers]
    addresses += [0] * (MOST_BUFFERS - len(addresses))
    fields = table.rows, table.buffers[0].numel(), *addresses
    table.record = struct.pack(f"{2 + MOST_BUFFERS}q", *fields)
    return table.record


def _pack_coefficients(coefficients: Coefficients) -> bytes:
    numbers = coefficients.decay + coefficients.update
    padding = (0.0,) * (MOST_COEFFICIENTS - len(numbers))
    return struct.pack(f"{MOST_COEFFICIENTS}d", *numbers, *padding)


def _like_weight(vectors: torch.Tensor, table: Table) -> torch.Tensor:
    """A dense gradient in the weight's memory order. This copies only if it must."""
    weight = table.buffers[0]
    if vectors.stride() == weight.stride():
        return vectors
    return torch.empty_like(weight, dtype=vectors.dtype).copy_(vectors)

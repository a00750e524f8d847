"""How the host describes a group of tables to a fused kernel: one record for each.

The entries of all the tables are numbered in one sequence, table after table.
"""

import dataclasses
import struct
from array import array
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt
import torch

from dualadam.kernels.contract.executor import Launch, Operand, Refresh
from dualadam.kernels.contract.gradient import Gradient
from dualadam.spec.plan import MOST_BUFFERS, MOST_COEFFICIENTS

# An address of zero stands for None.
_OF_THE_WORK = (
    "first_entry",
    "count",  # of entries: ids, or rows where there are no ids
    "rows_before",  # the rows of the earlier tables, and one more for each
    "first_row",  # of a range that is caught up, or of a table's results in `cpu.sums`
    "noise_key",
    *("ids", "vectors", "source", "scale"),  # the addresses of a `Gradient`
    *("last", "now", "history", "ages"),  # a `Lag`, and the length of its history
)
RECORD = np.dtype(
    [
        *((name, np.int64) for name in _OF_THE_WORK),
        ("rows", np.int64),
        ("size", np.int64),  # elements in all; a flat layout's last row may be short
        ("buffers", np.int64, (MOST_BUFFERS,)),  # addresses
        ("coefficients", np.float64, (MOST_COEFFICIENTS,)),  # decay's two, then the update's
    ]
)
_OF_A_STEP = _OF_THE_WORK[: _OF_THE_WORK.index("history")]
_SIZE = RECORD.itemsize
_COEFFICIENTS_AT = _SIZE - 8 * MOST_COEFFICIENTS
_NO_WORK = bytes(8 * len(_OF_THE_WORK))
_NO_COEFFICIENTS = bytes(8 * MOST_COEFFICIENTS)
_ZEROS = (0.0,) * MOST_COEFFICIENTS

_pack_work = struct.Struct(f"{len(_OF_THE_WORK)}q").pack
_pack_coefficients = struct.Struct(f"{MOST_COEFFICIENTS}d").pack
write_work = struct.Struct(f"{len(_OF_THE_WORK)}q").pack_into
_write_step = struct.Struct(f"{len(_OF_A_STEP)}q").pack_into
_write_coefficients = struct.Struct(f"{len(_NO_COEFFICIENTS)}s").pack_into


@dataclasses.dataclass(slots=True)
class Records:
    """The records of one launch."""

    memory: "array[int]"
    counts: list[int]  # each record's number of entries
    entries: int  # in all, with padding
    tensors: list[torch.Tensor]  # what the records point to, which must live until they are read
    most_vectors: int = 0  # in any gradient that has a `source`

    def view(self) -> npt.NDArray[np.void]:
        return np.frombuffer(self.memory, RECORD)

    def number_at(self, entry: int) -> int:
        """Which record the entry belongs to."""
        return int(self.view()["first_entry"].searchsorted(entry, side="right")) - 1


def blank(operands: Iterable[Operand]) -> "array[int]":
    """Records that describe the tables, and no work on them."""
    parts = (_NO_WORK + _own_part(operand) + _NO_COEFFICIENTS for operand in operands)
    return array("q", b"".join(parts))


def of_launch(launch: Launch, multiple: int = 1) -> Records:
    """Refill the records of a step. Each table's entries are padded to a multiple of `multiple`."""
    memory = launch.records
    if memory is None:
        memory = launch.records = blank(update.operand for update in launch.updates)
    layout = launch.updates[0].operand.layout  # all of them have the same
    counts = []
    tensors = []
    first_entry = rows_before = most_vectors = place = 0
    packed_for = None
    packed = b""
    for update in launch.updates:
        operand = update.operand
        lag = operand.lag
        ids, vectors, source, scale = update.gradient
        count = operand.rows if ids is None else ids.numel()
        if not layout.width:
            count = 0
        if not layout.flat:
            vectors = vectors.contiguous()
        elif vectors.stride() != operand.buffers[0].stride():
            vectors = torch.empty_like(operand.buffers[0], dtype=vectors.dtype).copy_(vectors)
        if source is not None:
            most_vectors = max(most_vectors, vectors.size(0))
        if update.coefficients is not packed_for:  # most tables have those of the one before
            packed_for = update.coefficients
            scalars = packed_for.decay + packed_for.update
            packed = _pack_coefficients(*scalars, *_ZEROS[len(scalars) :])
        _write_step(
            memory, place,
            first_entry, count, rows_before, 0, update.noise_key,
            0 if ids is None else ids.data_ptr(),
            vectors.data_ptr(),
            0 if source is None else source.data_ptr(),
            0 if scale is None else scale.data_ptr(),
            lag.last.data_ptr() if lag else 0,
            lag.now if lag else 0,
        )  # fmt: skip
        _write_coefficients(memory, place + _COEFFICIENTS_AT, packed)
        counts.append(count)
        tensors.append(vectors)
        place += _SIZE
        first_entry += count + -count % multiple
        rows_before += operand.rows + 1
    return Records(memory, counts, first_entry, tensors, most_vectors)


def of_gradients(gradients: Sequence[Gradient], heights: Sequence[int]) -> Records:
    """Describe sparse gradients alone, for tables of these heights."""
    memory = array("q", bytes(_SIZE * len(gradients)))
    counts = []
    tensors = []
    first_entry = most_vectors = 0
    for number, (ids, vectors, source, scale) in enumerate(gradients):
        assert ids is not None
        count = ids.numel()
        vectors = vectors.contiguous()
        if source is not None:
            most_vectors = max(most_vectors, vectors.size(0))
        _write_step(
            memory, number * _SIZE,
            first_entry, count, 0, 0, 0,
            ids.data_ptr(),
            vectors.data_ptr(),
            0 if source is None else source.data_ptr(),
            0 if scale is None else scale.data_ptr(),
            0, 0,
        )  # fmt: skip
        counts.append(count)
        tensors.append(vectors)
        first_entry += count
    described = Records(memory, counts, first_entry, tensors, most_vectors)
    described.view()["rows"] = heights
    return described


def of_refreshes(refreshes: Sequence[Refresh], multiple: int = 1) -> Records:
    """Describe a catch-up. Each table's entries are padded to a multiple of `multiple`."""
    parts: list[bytes] = []
    counts = []
    first_entry = 0
    for operand, rows in refreshes:
        lag = operand.lag
        assert lag
        history = lag.history
        assert history
        if isinstance(rows, range):
            count = len(rows)
            first_row = rows.start
            ids = 0
        else:
            count = rows.numel()
            first_row = 0
            ids = rows.data_ptr()
        work = _pack_work(
            first_entry, count, 0, first_row, lag.noise_key,
            ids, 0, 0, 0,
            lag.last.data_ptr(), lag.now, history.address, history.ages,
        )  # fmt: skip
        parts += work, operand.record or _own_part(operand), _NO_COEFFICIENTS
        counts.append(count)
        first_entry += count + -count % multiple
    return Records(array("q", b"".join(parts)), counts, first_entry, [])


def pack_table(buffers: Sequence[torch.Tensor], rows: int) -> bytes:
    """The part of a record that stays the same from launch to launch."""
    addresses = [buffer.data_ptr() for buffer in buffers] + [0] * (MOST_BUFFERS - len(buffers))
    return struct.pack(f"{2 + MOST_BUFFERS}q", rows, buffers[0].numel(), *addresses)


def _own_part(operand: Operand) -> bytes:
    return operand.record or pack_table(operand.buffers, operand.rows)

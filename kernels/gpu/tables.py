"""Reading the tables' records on the device, and making the keys that the sort takes.

Each table's entries are padded to whole tiles, so a program serves one table. An entry's *sort key*
is its id plus the table's `rows_before`. Padding counts as the row after the table's last. So does
an id out of range, which also fails an assertion, as in torch's own kernels.
One stable sort therefore orders every table's entries, each within its own span.
"""

import triton
import triton.language as tl

from dualadam.kernels.contract import gradient
from dualadam.kernels.contract.records import RECORD


def _offset(field: str) -> tl.constexpr:
    return tl.constexpr(RECORD.fields[field][1] // 8)  # type: ignore[index]


RECORD_WORDS = tl.constexpr(RECORD.itemsize // 8)
FIRST_ENTRY = _offset("first_entry")
COUNT = _offset("count")
FIRST_ROW = _offset("first_row")
ROWS_BEFORE = _offset("rows_before")
ROWS = _offset("rows")
SIZE = _offset("size")
IDS = _offset("ids")
VECTORS = _offset("vectors")
SOURCE = _offset("source")
SCALE = _offset("scale")
LAST = _offset("last")
NOW = _offset("now")
HISTORY = _offset("history")
AGES = _offset("ages")
BUFFERS = _offset("buffers")
COEFFICIENTS = _offset("coefficients")
NOISE_KEY = _offset("noise_key")
NO_ROW = tl.constexpr(gradient.NO_ROW)

# The entries of a sparse gradient are padded to a multiple of this, and no tile has more rows.
BLOCK = tl.constexpr(128)


@triton.jit
def record_of(records: tl.tensor, table_count: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """The record of the table that `entry` belongs to, by bisection."""
    low = table_count * 0
    high = table_count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(records + middle * RECORD_WORDS + FIRST_ENTRY) <= entry
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return records + low * RECORD_WORDS


@triton.jit
def pointer(field: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """The address in a record's `field`. Without the hint of `ALIGNED`, loads are not vectors."""
    address = tl.load(field).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        address = tl.multiple_of(address, 16)
    return address


@triton.jit
def if_given(field: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`mask` if the record's `field` holds an address, and all false if it does not."""
    return tl.where(mask, tl.load(field), 0) != 0


@triton.jit
def key_at(keys: tl.tensor, entry: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """The sort key of each entry; beyond either end, a value that no entry has."""
    return tl.load(keys + entry, mask=(entry >= 0) & (entry < entries), other=-1)


@triton.jit
def row_of(record: tl.tensor, key: tl.tensor) -> "tl.tuple":
    """The row that a sort key stands for, and whether the table has such a row."""
    row = key.to(tl.int64) - tl.load(record + ROWS_BEFORE)
    return row, row < tl.load(record + ROWS)


@triton.jit
def make_keys(
    records: tl.tensor, table_count: tl.tensor, keys: tl.tensor, KEY_BYTES: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    record = record_of(records, table_count, start)
    entry = start + tl.arange(0, BLOCK)
    own = entry - tl.load(record + FIRST_ENTRY)
    rows = tl.load(record + ROWS)
    touched = own < tl.load(record + COUNT)
    ids = tl.load(pointer(record + IDS, tl.int64, False) + own, mask=touched, other=NO_ROW)
    inside = (ids >= 0) & (ids < rows)
    tl.device_assert(
        inside | (ids == NO_ROW),
        "dualadam: a gradient has an id out of range. Check the ids against the table's size.",
    )
    ids = tl.where(inside, ids, rows)
    tl.store(keys + entry, (ids + tl.load(record + ROWS_BEFORE)).to(keys.dtype.element_ty))

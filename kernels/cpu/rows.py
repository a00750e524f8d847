"""Code for one row of a table, and for one vector of a gradient, generated from a plan."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from dualadam import spec
from dualadam.kernels.cpu.elements import Elements, Namespace, Span, store
from dualadam.kernels.cpu.lanes import ITEM_SIZE, LANES, STORED, Lanes
from dualadam.kernels.cpu.memory import PaddedRow, Row
from dualadam.kernels.cpu.scalars import (
    BUILDER,
    F64,
    I32,
    Array,
    Int,
    Record,
    is_true,
    on_the_stack,
    raw,
    variable,
)
from dualadam.spec.namespace import Formula


def fixed_width(width: int) -> int:
    """`width` if it is small enough to get code of its own, and otherwise zero.

    With a constant width, loops unroll and a row's sum stays in registers. The bits are the same.
    """
    return width if width <= 256 else 0


def entries_ahead(row_bytes: int) -> int:
    """How early to prefetch rows of this size, to keep memory busy and still fit the L1 cache."""
    return min(max(4096 // max(row_bytes, 1), 4), 64)


class Variant(NamedTuple):
    """What the code for a table's rows depends on."""

    plan: spec.Plan
    strided: bool
    width: int  # that of `fixed_width`

    def rows(self, job: Record, table: Record) -> "Rows":
        count = len(self.plan.buffers)
        memory = table.buffers.first(count), job.strides.first(2 * count)
        return Rows(self.plan, *memory, self.width or job.width, self.strided)


class Rows(NamedTuple):
    """The buffers of a plan. `strides` has a row stride and a column stride for each."""

    plan: spec.Plan
    addresses: Sequence[Int]
    strides: Sequence[Int]
    width: Int
    strided: bool = False

    def prefetch(self, number: Int) -> None:
        for buffer, memory in zip(self.plan.buffers, TableRow(self, number).memory, strict=True):
            memory.prefetch(raw(1 if buffer.per_row else self.width))

    def catch_up(
        self, number: Int, formula: Formula, scalars: Sequence[ir.Value], noise_key: Int
    ) -> None:
        # Catch-up is one long chain of divisions. A wider vector compiles to several, side by side.
        lanes = LANES
        if isinstance(self.width, int) and not self.strided and self.width % LANES == 0:
            lanes = math.gcd(self.width, 4 * LANES)
        row = TableRow(self, number, lanes=lanes)
        old = row.load()
        rest = row.scalars(scalars), *row.noise_inputs(noise_key)
        row.store(old, spec.catch_up_rows(Namespace, self.plan, formula, old, *rest))


def scalars_of_age(history: Int, ages: Int, age: Int, count: int) -> list[ir.Value]:
    """`history` is the address of one that has room for so many `ages`."""
    return [Array(history, F64)[age + ages * i] for i in range(count)]


class TableRow:
    """One row of each buffer. A `length` other than the width may reach into the next rows."""

    def __init__(self, rows: Rows, number: Int, length: Int = None, lanes: int = LANES) -> None:
        builder = BUILDER.get()
        self.plan = rows.plan
        self.first_element = number * rows.width
        length = rows.width if length is None else length
        self.span = Span(builder, raw(length), STORED[rows.plan.compute_dtype], lanes)
        self.memory = []
        for i, buffer in enumerate(rows.plan.buffers):
            address = rows.addresses[i] + number * rows.strides[2 * i] * ITEM_SIZE[buffer.dtype]
            stride = raw(rows.strides[2 * i + 1]) if rows.strided else None
            self.memory.append(Row(builder, raw(address), buffer.dtype, stride, lanes))

    def scalars(self, exact: Sequence[ir.Value]) -> tuple[Lanes, ...]:
        """Each float64 in the compute dtype, in every lane."""
        builder, _, element, lanes = self.span
        return tuple(Lanes.splat(builder, builder.fptrunc(x, element), lanes) for x in exact)

    def load(self) -> list[Any]:
        builder = self.span.builder
        return [
            Lanes.splat(builder, builder.load(row.pointer), self.span.lanes)
            if buffer.per_row
            else Elements.load(self.span, row)
            for buffer, row in zip(self.plan.buffers, self.memory, strict=True)
        ]

    def noise_inputs(self, noise_key: Int) -> tuple[Elements, Lanes]:
        builder = self.span.builder
        key = Lanes.splat(builder, builder.trunc(raw(noise_key), I32), self.span.lanes)
        return Elements.counting_from(self.span, raw(self.first_element)), key

    def store(
        self, old: Sequence[Elements | Lanes | None], new: Sequence[Elements | Lanes]
    ) -> None:
        rows = []
        values = []
        for row, before, after in zip(self.memory, old, new, strict=True):
            if isinstance(after, Lanes):
                self.span.builder.store(after.first(), row.pointer)
            elif after is not before:
                rows.append(row)
                values.append(after)
        store(self.span, rows, values)

    def step(self, grad: Row | None, coefficients: Sequence[ir.Value], noise_key: Int = 0) -> None:
        """Take one step. No `grad` stands for zeros."""
        builder, length, element, lanes = span = self.span
        scalars = self.scalars(coefficients)
        old = self.load()
        new = spec.step_rows(
            Namespace,
            self.plan,
            old,
            Elements.load(span, grad) if grad else Elements.zeros(span),
            Lanes.splat(builder, builder.sitofp(length, element), lanes),
            spec.Coefficients(scalars[:2], scalars[2:]),
            *self.noise_inputs(noise_key),
        )
        self.store(old, new)


def vector_at(address: Int, dtype: str) -> Row:
    return Row(BUILDER.get(), raw(address), dtype)


def prefetch(address: Int, dtype: str, width: Int) -> None:
    vector_at(address, dtype).prefetch(raw(width))


def scale_of(scales: Int, entry: Int, dtype: str) -> Lanes:
    """An entry's factor, from an array whose address may be zero, which stands for ones."""
    builder = BUILDER.get()
    element = STORED[dtype]
    one = variable(element)
    builder.store(element(1), one)
    own = vector_at(scales + entry * ITEM_SIZE[dtype], dtype).pointer
    return Lanes.splat(builder, builder.load(builder.select(is_true(scales), own, one)))


class Sum:
    """A sum of vectors: in registers if the width is fixed, and otherwise at `address`.

    `padded` says that there is room for whole SIMD vectors at that address.
    """

    def __init__(self, dtype: str, width: Int, address: Int, padded: bool) -> None:
        if isinstance(width, int):
            address = on_the_stack((width + -width % LANES) * ITEM_SIZE[dtype])
            padded = True
        self.dtype = dtype
        self._span = Span(BUILDER.get(), raw(width), STORED[dtype])
        self.memory = (PaddedRow if padded else Row)(BUILDER.get(), raw(address), dtype)

    def _load(self, vector: Row, scale: Lanes | None = None) -> Elements:
        values = Elements.load(self._span, vector)
        return values if scale is None else values * scale

    def clear(self) -> None:
        store(self._span, [self.memory], [Elements.zeros(self._span)])

    def start(self, vector: Row, scale: Lanes | None = None) -> None:
        store(self._span, [self.memory], [self._load(vector, scale)])

    def add(self, vector: Row, scale: Lanes | None = None) -> None:
        store(self._span, [self.memory], [self._load(self.memory) + self._load(vector, scale)])

    def divide(self, count: Int) -> None:
        builder, _, element, _ = self._span
        divisor = Lanes.splat(builder, builder.sitofp(raw(count), element))
        store(self._span, [self.memory], [self._load(self.memory) / divisor])

    def save(self, address: Int) -> None:
        store(self._span, [vector_at(address, self.dtype)], [self._load(self.memory)])

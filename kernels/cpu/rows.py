"""Code for one row, generated from a plan and offered to numba as intrinsics.

`places` is a flat tuple with three integers for each of the plan's buffers: its address, and
its row and column strides in elements.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dualadam.kernels.cpu.lanes import (
    I32,
    I64,
    ITEM_SIZE,
    STORED,
    Lanes,
    Mask,
    Namespace,
    Row,
    call,
    for_each_vector,
)
from dualadam.spec import Plan, bind
from dualadam.spec.rounding import ROUNDERS, noise

_CACHE_LINE = 64
_MOST_PREFETCHED = 1024  # bytes of a row; the hardware follows a longer one by itself


def emitter(emit: Callable[..., None]) -> Any:
    """Make `emit(builder, *arguments)` callable from numba. Tuples arrive as lists of values."""

    @intrinsic
    def function(typing_context: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
            values = cgutils.unpack_tuple(builder, args[0])
            unpacked = [
                cgutils.unpack_tuple(builder, value) if isinstance(kind, types.BaseTuple) else value
                for value, kind in zip(values, arguments, strict=True)
            ]
            emit(builder, *unpacked)
            return context.get_dummy_value()

        return types.void(arguments), generate

    return function


def open_rows(
    builder: ir.IRBuilder, plan: Plan, places: Sequence[ir.Value], row: ir.Value, strided: bool
) -> list[Row]:
    """Row number `row` of each of the plan's buffers."""
    rows = []
    for index, buffer in enumerate(plan.buffers):
        base, row_stride, column_stride = places[3 * index : 3 * index + 3]
        offset = builder.mul(builder.mul(row, row_stride), I64(ITEM_SIZE[buffer.dtype]))
        address = builder.add(base, offset)
        rows.append(Row(builder, address, buffer.dtype, column_stride if strided else None))
    return rows


def _prefetch(builder: ir.IRBuilder, row: Row, width: ir.Value) -> None:
    start = builder.ptrtoint(row.pointer, I64)
    size = builder.mul(width, I64(ITEM_SIZE[row.dtype]))
    stop = builder.add(start, call(builder, "llvm.smin.i64", I64, size, I64(_MOST_PREFETCHED)))
    first_line = builder.and_(start, I64(-_CACHE_LINE))
    with cgutils.for_range_slice(builder, first_line, stop, I64(_CACHE_LINE)) as (line, _):
        pointer = builder.inttoptr(line, cgutils.voidptr_t)
        # Into L2, which can have many more misses in flight than L1.
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def vector_prefetcher(dtype: str) -> Any:
    """`prefetch((address, width))` for one contiguous vector."""
    return emitter(lambda builder, at, width: _prefetch(builder, Row(builder, at, dtype), width))


def row_prefetcher(plan: Plan) -> Any:
    """`prefetch((places, row, width))` for a row's weights and state."""

    def emit(builder: ir.IRBuilder, places: list[ir.Value], row: ir.Value, width: ir.Value) -> None:
        rows = open_rows(builder, plan, places, row, strided=False)
        for buffer, opened in zip(plan.buffers, rows, strict=True):
            _prefetch(builder, opened, I64(1) if buffer.per_row else width)

    return emitter(emit)


def row_summer(total_dtype: str, dtype: str, *, add: bool) -> Any:
    """`sum((total, source, width))`: add the vector at `source` to `total`, or copy it there."""
    element = STORED[total_dtype]

    def emit(builder: ir.IRBuilder, total_at: ir.Value, at: ir.Value, width: ir.Value) -> None:
        total, source = Row(builder, total_at, total_dtype), Row(builder, at, dtype)

        def body(column: ir.Value, mask: Mask | None) -> None:
            lanes = source.load(column, mask, element)
            total.store(column, mask, total.load(column, mask, element) + lanes if add else lanes)

        for_each_vector(builder, width, body)

    return emitter(emit)


def row_updater(plan: Plan, grad_dtype: str, strided: bool) -> Any:
    """`update((places, row, grad, width, first_element, coefficients, key))` for one row."""
    return emitter(lambda builder, *args: _emit_update(builder, plan, grad_dtype, strided, *args))


def _emit_update(
    builder: ir.IRBuilder,
    plan: Plan,
    grad_dtype: str,
    strided: bool,
    places: list[ir.Value],
    row: ir.Value,
    grad_address: ir.Value,
    width: ir.Value,
    first_element: ir.Value,
    coefficients: list[ir.Value],
    key: ir.Value,
) -> None:
    element = STORED[plan.compute_dtype]
    rows = open_rows(builder, plan, places, row, strided)
    grad_row = Row(builder, grad_address, grad_dtype)
    decay, update = bind(plan.decay, Namespace), bind(plan.update, Namespace)

    def splat(scalar: ir.Value) -> Lanes:
        return Lanes.splat(builder, scalar)

    scalars = [splat(builder.fptrunc(c, element)) for c in coefficients]
    decay_scalars, scalars = scalars[:2], scalars[2:]
    if plan.debias:
        count = builder.add(builder.load(rows[-1].pointer), I32(1))
        builder.store(count, rows[-1].pointer)
        scalars = bind(plan.debias, Namespace)(splat(builder.sitofp(count, element)), scalars)

    def decayed(column: ir.Value, mask: Mask | None) -> tuple[Lanes, Lanes]:
        weight, grad = (x.load(column, mask, element) for x in (rows[0], grad_row))
        return decay(weight, grad, decay_scalars)  # type: ignore[no-any-return]

    moment_rows = list(enumerate(rows[1 : 1 + len(plan.moments)]))
    per_row = {
        i: splat(builder.load(opened.pointer))
        for i, opened in moment_rows
        if plan.moments[i].per_row
    }
    if plan.rowwise:
        zero = splat(element(0))
        squares = cgutils.alloca_once(builder, zero.value.type)
        builder.store(zero.value, squares)

        def add_squares(column: ir.Value, mask: Mask | None) -> None:
            _, grad = decayed(column, mask)
            builder.store((zero.new(builder.load(squares)) + grad * grad).value, squares)

        for_each_vector(builder, width, add_squares)
        mean_square = zero.new(builder.load(squares)).total() / splat(
            builder.sitofp(width, element)
        )
        # A row's own moments depend on no element, so zeros stand in for those. LLVM drops the
        # unused arithmetic here, and hoists the row's arithmetic out of the loop below.
        stand_ins = [per_row.get(i, zero) for i, _ in moment_rows]
        _, moments = update(zero, zero, mean_square, stand_ins, scalars)
        for i in per_row:
            builder.store(moments[i].first(), rows[1 + i].pointer)

    def body(column: ir.Value, mask: Mask | None) -> None:
        weight, grad = decayed(column, mask)
        moments = [
            per_row[i] if i in per_row else opened.load(column, mask, element)
            for i, opened in moment_rows
        ]
        square = mean_square if plan.rowwise else grad * grad
        weight, moments = update(weight, grad, square, moments, scalars)
        for stream, lanes in enumerate((weight, *moments)):
            buffer = plan.buffers[stream]
            if rounder := ROUNDERS.get(buffer.dtype):
                first = splat(builder.trunc(builder.add(first_element, column), I32))
                counters = first + Lanes.indices(builder, I32)
                bits = bind(noise, Namespace)(
                    counters, splat(I32(stream)), splat(builder.trunc(key, I32))
                )
                lanes = bind(rounder, Namespace)(lanes, bits)
            if not buffer.per_row:
                rows[stream].store(column, mask, lanes)

    for_each_vector(builder, width, body)

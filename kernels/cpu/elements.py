"""Whole rows as values, so that the CPU kernel runs the same `spec.step_rows` as NumPy does.

A row is longer than a SIMD vector, so arithmetic on it cannot be emitted at once. `Elements`
records it, and a sum or a store then emits one loop that computes all that it needs. A value that
is the same along the row, such as a coefficient, is plain `Lanes`, and is computed before the loop.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir

from dualadam.kernels.cpu.lanes import LANES, STORED, Lanes, call, vector
from dualadam.kernels.cpu.memory import Mask, Row, for_each_vector
from dualadam.kernels.cpu.scalars import F32, I32, variable

Other = TypeVar("Other", bound=Lanes | float)  # a value that is the same along the row


class Span(NamedTuple):
    """The row that code is being generated for."""

    builder: ir.IRBuilder
    width: ir.Value
    element: ir.Type  # of its arithmetic
    lanes: int = LANES


class Piece:
    """One SIMD vector's worth of a row, with the values that have been computed for it."""

    def __init__(self, column: ir.Value, mask: Mask | None) -> None:
        self.column = column
        self.mask = mask
        self._known: dict[int, Lanes] = {}

    def of(self, value: "Elements | Other") -> "Lanes | Other":
        if not isinstance(value, Elements):
            return value
        if id(value) not in self._known:
            self._known[id(value)] = value.emit(self)
        return self._known[id(value)]


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of `Lanes`, extended to `Elements`."""

    def extended(*args: "Elements | Lanes | float") -> object:
        for arg in args:
            if isinstance(arg, Elements):
                return Elements(arg.span, lambda at: function(*map(at.of, args)))
        return function(*args)

    return extended


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _elementwise(function), _elementwise(lambda right, left: function(left, right))


class Elements:
    """A value for each element of a row. `emit` computes it for one piece."""

    def __init__(self, span: Span, emit: Callable[[Piece], Lanes]) -> None:
        self.span = span
        self.emit = emit

    @classmethod
    def load(cls, span: Span, row: Row) -> "Elements":
        return cls(span, lambda at: row.load(at.column, at.mask, span.element))

    @classmethod
    def zeros(cls, span: Span) -> "Elements":
        return cls(span, lambda at: Lanes(span.builder, vector(span.element, span.lanes)(None)))

    @classmethod
    def counting_from(cls, span: Span, first: ir.Value) -> "Elements":
        """`first`, `first + 1` and so on, as int32."""
        builder = span.builder

        def emit(at: Piece) -> Lanes:
            start = builder.trunc(builder.add(first, at.column), I32)
            return Lanes.splat(builder, start, span.lanes) + Lanes.indices(builder, I32, span.lanes)

        return cls(span, emit)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__ = _elementwise(operator.xor)
    __neg__ = _elementwise(operator.neg)
    __eq__ = _elementwise(operator.eq)
    __ne__ = _elementwise(operator.ne)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)


def store(span: Span, rows: Sequence[Row], values: Sequence[Elements]) -> None:
    """Emit one loop that computes `values` and stores each in its row."""

    def body(column: ir.Value, mask: Mask | None) -> None:
        piece = Piece(column, mask)
        computed = [piece.of(value) for value in values]  # every load comes before any store
        for row, lanes in zip(rows, computed, strict=True):
            row.store(column, mask, lanes)

    for_each_vector(span.builder, span.width, body, span.lanes)


class Namespace:
    """`xp` for `Elements` and `Lanes`."""

    static_range = range
    sqrt = _elementwise(lambda x: x.intrinsic("sqrt"))
    abs = _elementwise(lambda x: x.intrinsic("fabs"))
    maximum = _elementwise(lambda x, y: Lanes.intrinsic(x, "maximum", y))  # propagates NaN
    minimum = _elementwise(lambda x, y: Lanes.intrinsic(x, "minimum", y))
    where = _elementwise(Lanes.select)
    to_bits = _elementwise(lambda x: x.convert("bitcast", I32))
    from_bits = _elementwise(lambda x: x.convert("bitcast", F32))
    shift_right = _elementwise(Lanes.shift_right)

    @staticmethod
    def expm1(x: Lanes) -> Lanes:
        """Only for a row's scalars, which are equal in all lanes."""
        name = "expm1f" if x.element == F32 else "expm1"
        return Lanes.splat(x.builder, call(x.builder, name, x.element, x.first()))

    @staticmethod
    def cast(x: Elements | Lanes, dtype: str) -> Elements | Lanes:
        """Only a row's step count needs this, since `Row` converts as it loads and stores."""
        if isinstance(x, Lanes) and x.element == I32:
            return x.convert("sitofp", STORED[dtype])
        return x

    @staticmethod
    def row_sum(x: Elements) -> Lanes:
        """The sum of a value that is zero beyond the end of the row, where loads give zeros."""
        builder, width, element, _ = x.span
        total = variable(vector(element))
        builder.store(vector(element)(None), total)

        def add(column: ir.Value, mask: Mask | None) -> None:
            so_far = Lanes(builder, builder.load(total))
            builder.store((so_far + Piece(column, mask).of(x)).value, total)

        for_each_vector(builder, width, add)
        return Lanes(builder, builder.load(total)).total()

    @staticmethod
    def row_total(x: Elements, width: int) -> Lanes:
        def within_row(at: Piece) -> Lanes:
            return at.of(x) if at.mask is None else at.mask.select(at.of(x), 0)

        return Namespace.row_sum(Elements(x.span, within_row))

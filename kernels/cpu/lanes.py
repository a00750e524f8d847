"""SIMD values that emit LLVM instructions when the spec's formulas compute with them.

Explicit vectors make the row width a run-time value at no cost in speed. The auto-vectoriser
would check every row for aliasing and leave narrow rows scalar. No fast-math flag is set, so
every operation rounds as it does in NumPy.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

LANES = 16
I1, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
STORED = {"float64": F64, "float32": F32, "float16": I16, "bfloat16": I16, "int32": I32}
ITEM_SIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int32": 4}


def vector(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, LANES)


def _mangle(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_mangle(kind.element)}"
    return str(kind.intrinsic_name)


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _operator(on_floats: str | None, on_ints: str | None) -> Callable[["Lanes", Any], "Lanes"]:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        name = on_ints if isinstance(self.element, ir.IntType) else on_floats
        assert name is not None
        return self.new(getattr(self.builder, name)(self.value, self.operand(other)))

    return apply


class Lanes:
    """One LLVM vector."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value
        self.element = value.type.element

    @classmethod
    def splat(cls, builder: ir.IRBuilder, scalar: ir.Value) -> "Lanes":
        first = builder.insert_element(vector(scalar.type)(ir.Undefined), scalar, I32(0))
        return cls(builder, builder.shuffle_vector(first, first, vector(I32)(None)))

    @classmethod
    def indices(cls, builder: ir.IRBuilder, element: ir.Type) -> "Lanes":
        return cls(builder, vector(element)(list(range(LANES))))

    def new(self, value: ir.Value) -> "Lanes":
        return Lanes(self.builder, value)

    def operand(self, other: Any) -> ir.Value:
        return other.value if isinstance(other, Lanes) else self.value.type([other] * LANES)

    __add__ = _operator("fadd", "add")
    __sub__ = _operator("fsub", "sub")
    __mul__ = _operator("fmul", "mul")
    __truediv__ = _operator("fdiv", None)
    __and__ = _operator(None, "and_")
    __or__ = _operator(None, "or_")
    __xor__ = _operator(None, "xor")

    def __neg__(self) -> "Lanes":
        return self.new(self.builder.fneg(self.value))

    def __eq__(self, other: Any) -> "Lanes":  # type: ignore[override]
        return self.new(self.builder.fcmp_ordered("==", self.value, self.operand(other)))

    def __lt__(self, other: Any) -> "Lanes":
        return self.new(self.builder.icmp_signed("<", self.value, self.operand(other)))

    def convert(self, instruction: str, element: ir.Type) -> "Lanes":
        return self.new(getattr(self.builder, instruction)(self.value, vector(element)))

    def intrinsic(self, name: str, *others: "Lanes") -> "Lanes":
        kind = self.value.type
        operands = [x.value for x in (self, *others)]
        return self.new(call(self.builder, f"llvm.{name}.{_mangle(kind)}", kind, *operands))

    def first(self) -> ir.Value:
        return self.builder.extract_element(self.value, I32(0))

    def total(self) -> "Lanes":
        """The sum of all lanes, in every lane, added in a fixed order."""
        result, distance = self, LANES // 2
        while distance:
            partners = vector(I32)([lane ^ distance for lane in range(LANES)])
            result += self.new(self.builder.shuffle_vector(result.value, result.value, partners))
            distance //= 2
        return result


class Namespace:
    """`xp` for `Lanes`."""

    static_range = range

    @staticmethod
    def sqrt(x: Lanes) -> Lanes:
        return x.intrinsic("sqrt")

    @staticmethod
    def abs(x: Lanes) -> Lanes:
        return x.intrinsic("fabs")

    @staticmethod
    def maximum(x: Lanes, y: Lanes) -> Lanes:
        return x.intrinsic("maximum", y)  # propagates NaN

    @staticmethod
    def expm1(x: Lanes) -> Lanes:
        """Only for a row's scalars, which are equal in all lanes."""
        name = "expm1f" if x.element == F32 else "expm1"
        return Lanes.splat(x.builder, call(x.builder, name, x.element, x.first()))

    @staticmethod
    def where(condition: Lanes, x: Lanes, y: Lanes) -> Lanes:
        return x.new(x.builder.select(condition.value, x.value, y.value))

    @staticmethod
    def to_bits(x: Lanes) -> Lanes:
        return x.convert("bitcast", I32)

    @staticmethod
    def from_bits(x: Lanes) -> Lanes:
        return x.convert("bitcast", F32)

    @staticmethod
    def shift_right(x: Lanes, bits: int) -> Lanes:
        return x.new(x.builder.lshr(x.value, x.operand(bits)))


class Mask(Lanes):
    """The first `count` lanes, of which there are fewer than `LANES`."""

    def __init__(self, builder: ir.IRBuilder, count: ir.Value) -> None:
        limit = Lanes.splat(builder, builder.trunc(count, I32))
        super().__init__(builder, (Lanes.indices(builder, I32) < limit).value)
        self.count = count


def for_each_vector(
    builder: ir.IRBuilder, width: ir.Value, body: Callable[[ir.Value, Mask | None], None]
) -> None:
    """Emit `body(column, mask)` across a row. Only a last, partial vector has a mask."""
    whole = builder.and_(width, I64(-LANES))
    with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (column, _):
        body(column, None)
    with builder.if_then(builder.icmp_signed("<", whole, width)):
        body(whole, Mask(builder, builder.sub(width, whole)))


class Row:
    """One row in memory. `stride` is its column stride in elements, or None if contiguous."""

    def __init__(
        self, builder: ir.IRBuilder, address: ir.Value, dtype: str, stride: ir.Value | None = None
    ) -> None:
        self.builder, self.dtype, self.stride = builder, dtype, stride
        self.pointer = builder.inttoptr(address, STORED[dtype].as_pointer())
        self._kind = vector(STORED[dtype])
        self._align = ITEM_SIZE[dtype]

    def load(self, column: ir.Value, mask: Mask | None, element: ir.Type) -> Lanes:
        """The vector at `column` as floats of type `element`, with zeros outside `mask`."""
        builder, kind = self.builder, self._kind
        if mask is None and self.stride is None:
            raw = builder.load(self._at(column), align=self._align)
        else:
            contiguous = f"llvm.masked.load.{_mangle(kind)}.p0"
            name = contiguous if self.stride is None else self._strided("gather")
            args = self._at(column), I32(self._align), self._mask(mask), kind(None)
            raw = call(builder, name, kind, *args)
        lanes = Lanes(builder, raw)
        if self.dtype == "bfloat16":
            lanes = (lanes.convert("zext", I32) * 0x10000).convert("bitcast", F32)
        elif self.dtype == "float16":
            lanes = lanes.convert("bitcast", ir.HalfType()).convert("fpext", F32)
        if lanes.element == element:
            return lanes
        return lanes.convert("fpext" if element == F64 else "fptrunc", element)

    def store(self, column: ir.Value, mask: Mask | None, lanes: Lanes) -> None:
        """Store floats that this row's dtype holds exactly."""
        if self.dtype == "bfloat16":
            lanes = Namespace.shift_right(Namespace.to_bits(lanes), 16).convert("trunc", I16)
        elif self.dtype == "float16":
            lanes = lanes.convert("fptrunc", ir.HalfType()).convert("bitcast", I16)
        if self.stride is not None:
            args = lanes.value, self._at(column), I32(self._align), self._mask(mask)
            call(self.builder, self._strided("scatter"), ir.VoidType(), *args)
        elif mask is None:
            self.builder.store(lanes.value, self._at(column), align=self._align)
        else:
            self._store_in_pieces(column, mask.count, lanes.value)

    def _store_in_pieces(self, column: ir.Value, count: ir.Value, value: ir.Value) -> None:
        """One store for each set bit of `count`. A masked store is very slow on AMD's AVX2."""
        builder, size = self.builder, LANES
        while size := size // 2:
            low, high = (
                builder.shuffle_vector(value, value, ir.VectorType(I32, size)([*part]))
                for part in (range(size), range(size, 2 * size))
            )
            piece = builder.and_(count, I64(size))
            wanted = builder.icmp_signed("!=", piece, I64(0))
            with builder.if_then(wanted):
                at = builder.bitcast(builder.gep(self.pointer, [column]), low.type.as_pointer())
                builder.store(low, at, align=self._align)
            value, column = builder.select(wanted, high, low), builder.add(column, piece)

    def _at(self, column: ir.Value) -> ir.Value:
        builder = self.builder
        if self.stride is None:
            return builder.bitcast(builder.gep(self.pointer, [column]), self._kind.as_pointer())
        columns = Lanes.splat(builder, column) + Lanes.indices(builder, I64)
        offsets = columns * Lanes.splat(builder, self.stride) * self._align
        addresses = offsets + Lanes.splat(builder, builder.ptrtoint(self.pointer, I64))
        return addresses.convert("inttoptr", self.pointer.type).value

    def _strided(self, operation: str) -> str:
        return f"llvm.masked.{operation}.{_mangle(self._kind)}.v{LANES}p0"

    @staticmethod
    def _mask(mask: Mask | None) -> ir.Value:
        return vector(I1)([1] * LANES) if mask is None else mask.value

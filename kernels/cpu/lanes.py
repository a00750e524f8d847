"""SIMD values that emit LLVM instructions when the spec's formulas compute with them.

A *lane* is one of the numbers in a SIMD vector. Explicit vectors make the row width a run-time
value at no cost in speed. The auto-vectoriser would check every row for aliasing and leave narrow
rows scalar. No fast-math flag is set, so every operation rounds as it does in NumPy.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir

from dualadam.kernels.cpu.scalars import F32, F64, I16, I32

LANES = 16
STORED = {"float64": F64, "float32": F32, "float16": I16, "bfloat16": I16, "int32": I32}
ITEM_SIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int32": 4}


Operand: TypeAlias = "Lanes | float"
_Method = Callable[["Lanes", Operand], "Lanes"]


def vector(element: ir.Type, lanes: int = LANES) -> ir.VectorType:
    return ir.VectorType(element, lanes)


def mangle(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangle(kind.element)}"
    return str(kind.intrinsic_name)


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, args)


def _operator(on_floats: str | None, on_ints: str | None) -> _Method:
    def apply(self: "Lanes", other: object) -> Any:
        if not isinstance(other, Lanes | int | float):
            return NotImplemented
        name = on_ints if isinstance(self.element, ir.IntType) else on_floats
        assert name is not None
        return self.new(getattr(self.builder, name)(self.value, self.operand(other)))

    return apply


def _reflected(name: str) -> _Method:
    return lambda self, other: getattr(self.new(self.operand(other)), name)(self)


def _comparison(symbol: str) -> _Method:
    def apply(self: "Lanes", other: object) -> Any:
        if not isinstance(other, Lanes | int | float):
            return NotImplemented
        if isinstance(self.element, ir.IntType):
            compare = self.builder.icmp_signed
        elif symbol == "!=":  # Only this comparison is true of NaN.
            compare = self.builder.fcmp_unordered
        else:
            compare = self.builder.fcmp_ordered
        return self.new(compare(symbol, self.value, self.operand(other)))

    return apply


class Lanes:
    """One LLVM vector."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value
        self.element = value.type.element
        self.lanes = value.type.count

    @classmethod
    def splat(cls, builder: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> "Lanes":
        first = builder.insert_element(vector(scalar.type)(ir.Undefined), scalar, I32(0))
        return cls(builder, builder.shuffle_vector(first, first, vector(I32, lanes)(None)))

    @classmethod
    def indices(cls, builder: ir.IRBuilder, element: ir.Type, lanes: int = LANES) -> "Lanes":
        return cls(builder, vector(element, lanes)(list(range(lanes))))

    def new(self, value: ir.Value) -> "Lanes":
        return Lanes(self.builder, value)

    def operand(self, other: Operand) -> ir.Value:
        return other.value if isinstance(other, Lanes) else self.value.type([other] * self.lanes)

    __add__ = _operator("fadd", "add")
    __sub__ = _operator("fsub", "sub")
    __mul__ = _operator("fmul", "mul")
    __truediv__ = _operator("fdiv", None)
    __and__ = _operator(None, "and_")
    __or__ = _operator(None, "or_")
    __xor__ = _operator(None, "xor")
    __radd__ = _reflected("__add__")
    __rsub__ = _reflected("__sub__")
    __rmul__ = _reflected("__mul__")
    __rtruediv__ = _reflected("__truediv__")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(  # type: ignore[assignment]
        _comparison, ("==", "!=", "<", "<=", ">", ">=")
    )

    def __neg__(self) -> "Lanes":
        return self.new(self.builder.fneg(self.value))

    def convert(self, instruction: str, element: ir.Type) -> "Lanes":
        return self.new(getattr(self.builder, instruction)(self.value, vector(element, self.lanes)))

    def intrinsic(self: Any, name: str, *others: Operand) -> "Lanes":
        """`self` may be a plain number, if one of the others is not."""
        like = next(x for x in (self, *others) if isinstance(x, Lanes))
        kind = like.value.type
        operands = map(like.operand, (self, *others))
        return like.new(call(like.builder, f"llvm.{name}.{mangle(kind)}", kind, *operands))

    def select(self, if_true: Operand, if_false: Operand) -> "Lanes":
        like = if_true if isinstance(if_true, Lanes) else if_false
        assert isinstance(like, Lanes)
        return self.new(self.builder.select(self.value, *map(like.operand, (if_true, if_false))))

    def shift_right(self, bits: int) -> "Lanes":
        return self.new(self.builder.lshr(self.value, self.operand(bits)))

    def first(self) -> ir.Value:
        return self.builder.extract_element(self.value, I32(0))

    def total(self) -> "Lanes":
        """The sum of all lanes, in every lane, added in a fixed order."""
        result = self
        distance = LANES // 2
        while distance:
            partners = vector(I32)([lane ^ distance for lane in range(LANES)])
            result += self.new(self.builder.shuffle_vector(result.value, result.value, partners))
            distance //= 2
        return result

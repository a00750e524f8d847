"""Integers, arrays and records that exist only when a kernel runs. Using one emits LLVM code."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir

I1 = ir.IntType(1)
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
F64 = ir.DoubleType()
Int = Any  # a `Scalar`, or a Python int where the value is known while compiling

_Method = Callable[[Int, Int], Int]

BUILDER: contextvars.ContextVar[ir.IRBuilder] = contextvars.ContextVar("builder")


def raw(number: Int) -> ir.Value:
    if isinstance(number, Scalar):
        return number.value
    if not isinstance(number, int | np.integer) or not -(2**63) <= number < 2**63:
        raise TypeError(f"The kernel's scalars are 64-bit integers, and {number!r} is not one.")
    return I64(int(number))


def _arithmetic(instruction: str) -> tuple[_Method, _Method]:
    def apply(left: Int, right: Int) -> "Scalar":
        return Scalar(getattr(BUILDER.get(), instruction)(raw(left), raw(right)))

    return apply, lambda right, left: apply(left, right)


def _division(part: int) -> tuple[_Method, _Method]:
    """`//` or `%`, which is that part of what `_divmod` gives."""
    return (lambda x, y: _divmod(x, y)[part]), (lambda y, x: _divmod(x, y)[part])


def _divmod(dividend: Int, divisor: Int) -> tuple[Int, Int]:
    """The processor rounds a quotient towards zero, and Python rounds it down."""
    builder = BUILDER.get()
    operands = (raw(dividend), raw(divisor))
    if not isinstance(divisor, Scalar):
        if not divisor:
            raise ZeroDivisionError("The kernel divides by zero.")
        if divisor > 0 and int(divisor).bit_count() == 1:
            return dividend >> (int(divisor).bit_length() - 1), dividend & (divisor - 1)
    quotient = Scalar(builder.sdiv(*operands))
    remainder = Scalar(builder.srem(*operands))
    was_rounded_up = (remainder != 0) & ((remainder < 0) != (divisor < 0))
    return quotient - was_rounded_up, remainder + where(was_rounded_up, divisor, 0)


def _shift(instruction: str) -> tuple[_Method, _Method]:
    shift, _ = _arithmetic(instruction)

    def apply(value: Int, bits: Int) -> Int:
        if not isinstance(bits, Scalar) and not 0 <= bits < 64:
            raise TypeError(f"A 64-bit integer cannot be shifted by {bits} bits.")
        return shift(value, bits)

    return apply, lambda bits, value: apply(value, bits)


def _comparison(symbol: str, kind: str = "icmp_signed") -> _Method:
    def apply(left: Int, right: Int) -> Int:
        builder = BUILDER.get()
        return Scalar(builder.zext(getattr(builder, kind)(symbol, raw(left), raw(right)), I64))

    return apply


class Scalar:
    """An int64, whose operators are Python's. Comparisons give zero or one."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __floordiv__, __rfloordiv__ = _division(0)
    __mod__, __rmod__ = _division(1)
    __and__, __rand__ = _arithmetic("and_")
    __or__, __ror__ = _arithmetic("or_")
    __lshift__, __rlshift__ = _shift("shl")
    __rshift__, __rrshift__ = _shift("ashr")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, ("==", "!=", "<", "<=", ">", ">=")
    )

    def __bool__(self) -> bool:
        raise TypeError(
            "This is known only at run time. Use an `if` statement, `&`, `|` or `where`."
        )


is_index = _comparison("<", "icmp_unsigned")  # `0 <= index < size` in one test


def is_true(condition: Int) -> ir.Value:
    return BUILDER.get().icmp_signed("!=", raw(condition), I64(0))


def where(condition: Int, if_true: Int, if_false: Int) -> Int:
    return Scalar(BUILDER.get().select(is_true(condition), raw(if_true), raw(if_false)))


def least(one: Int, other: Int) -> Int:
    return where(one < other, one, other)


def greatest(one: Int, other: Int) -> Int:
    return where(one > other, one, other)


def ceil_div(dividend: Int, divisor: Int) -> Int:
    return (dividend + divisor - 1) // divisor


def pointer(address: Int, kind: ir.Type) -> ir.Value:
    return BUILDER.get().inttoptr(raw(address), kind.as_pointer())


def variable(kind: ir.Type) -> ir.Value:
    """A pointer to room on the stack, which LLVM keeps in registers if it can."""
    entry = ir.IRBuilder(BUILDER.get().function.entry_basic_block)
    entry.position_before(entry.block.terminator)
    return entry.alloca(kind)


def on_the_stack(size: int) -> Int:
    """The address of so many bytes."""
    memory = variable(ir.ArrayType(I8, size))
    memory.align = 64
    return Scalar(BUILDER.get().ptrtoint(memory, I64))


def repeat_from(test: ir.Block) -> None:
    """Jump back to the test of a loop, and let LLVM unroll it only if its length is a constant.

    Unrolling the others makes no kernel faster, and can take a third of the time of compiling.
    """
    builder = BUILDER.get()
    module = builder.module
    hint = module.add_metadata(["llvm.loop.unroll.runtime.disable"])
    loop = ir.MDValue(module, (), name=str(len(module.metadata)))
    loop.operands = loop, hint  # LLVM wants the description of a loop to begin with itself
    builder.branch(test).set_metadata("llvm.loop", loop)


@contextlib.contextmanager
def counting(start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
    """The code that is emitted within this runs for each index of that range."""
    builder = BUILDER.get()
    counter = variable(I64)
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.store(start, counter)
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.load(counter)
    builder.cbranch(builder.icmp_signed("<", index, stop), body, end)
    builder.position_at_end(body)
    yield index
    builder.store(builder.add(index, I64(step)), counter)
    repeat_from(test)
    builder.position_at_end(end)


class Array:
    """Numbers from an address on. Nothing checks an index."""

    def __init__(self, address: Int, element: ir.Type = I64) -> None:
        self.address = address
        self._element = element

    def _at(self, index: Int) -> ir.Value:
        return BUILDER.get().gep(pointer(self.address, self._element), [raw(index)])

    def __getitem__(self, index: Int) -> Any:
        """An integer comes as a `Scalar`, and a float as LLVM's own value."""
        value = BUILDER.get().load(self._at(index))
        is_integer = isinstance(self._element, ir.IntType)
        return Scalar(BUILDER.get().sext(value, I64)) if is_integer else value

    def __setitem__(self, index: Int, number: Int) -> None:
        BUILDER.get().store(BUILDER.get().trunc(raw(number), self._element), self._at(index))

    def first(self, count: int) -> list[Any]:
        return [self[index] for index in range(count)]

    def atomically(self, operation: str, index: Int, number: Int) -> Int:
        """Apply "add" or "xchg" to one element, and return its old value."""
        builder = BUILDER.get()
        operand = builder.trunc(raw(number), self._element)
        old = builder.atomic_rmw(operation, self._at(index), operand, "monotonic")
        return Scalar(builder.sext(old, I64))


class Record:
    """A NumPy record at an address. Its fields are int64, or arrays of int64 or float64."""

    def __init__(self, address: Int, dtype: np.dtype[Any]) -> None:
        vars(self).update(_address=address, _fields=dtype.fields)

    def array(self, name: str) -> Array:
        dtype, offset = self._fields[name]
        return Array(self._address + offset, F64 if dtype.base == np.float64 else I64)

    def __getattr__(self, name: str) -> Any:
        return self.array(name) if self._fields[name][0].shape else self.array(name)[0]

    def __setattr__(self, name: str, number: Int) -> None:
        self.array(name)[0] = number

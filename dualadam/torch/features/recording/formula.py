"""What a record does to a row outside the batch, as arithmetic that an executor can compile.

A `Value` stands for the numbers of one row. Of the plain numbers beside it, a `float` is the
program's, and becomes a coefficient of that step. An `int` is part of the formula.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dualadam.spec import program

_ROW_TOTAL = "xp.row_total"
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_MOST_SHORT_LINES = 4
_NOWHERE = program.Place("", 0)
_serials = itertools.count()


class Value:
    """The result of one operation, or an input if it has no operands."""

    __slots__ = ("is_per_row", "name", "operands", "serial")

    def __init__(self, name: str, operands: tuple["Term", ...], is_per_row: bool) -> None:
        self.name = name
        self.operands = operands
        self.is_per_row = is_per_row  # whether it is one number for the whole row
        self.serial = next(_serials)  # Its operands have lower ones.

    # Outside the batch the gradient is zero, so most terms that have it drop out here.

    def __add__(self, other: "Term") -> "Value":
        if other is ZERO:
            return self
        if self is ZERO and isinstance(other, Value):
            return other
        return apply("+", self, other)

    def __sub__(self, other: "Term") -> "Value":
        return self if other is ZERO else apply("-", self, other)

    def __rsub__(self, other: float) -> "Value":
        return apply("-", other, self)

    def __mul__(self, other: "Term") -> "Value":
        if self is ZERO and (other is ZERO or _is_finite_number(other)):
            return ZERO
        return self if other == 1 else apply("*", self, other)

    def __truediv__(self, other: "Term") -> "Value":
        # Divisions are most of the time of a replay. On a GPU, torch too multiplies instead.
        if not isinstance(other, Value) and 1e-30 < abs(other) < 1e30:
            return self * (1 / other)
        return apply("/", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return apply("/", other, self)

    def __neg__(self) -> "Value":
        return ZERO if self is ZERO else apply("-", self)

    __radd__ = __add__
    __rmul__ = __mul__


Term = Value | float
# Replay gives each row a gradient of zeros, and a formula has no other way to make an array.
ZERO = Value("grad", (), is_per_row=False)


def _is_finite_number(operand: Term) -> bool:
    return not isinstance(operand, Value) and math.isfinite(operand)


def stored(is_per_row: bool) -> Value:
    """What a row has in some memory before the step."""
    return Value("", (), is_per_row)


def apply(name: str, *operands: Term) -> Value:
    """`name` is an operator's symbol, or a function such as "xp.sqrt"."""
    is_per_row = all(x.is_per_row for x in operands if isinstance(x, Value))
    return Value(name, operands, is_per_row)


def constant(number: float, is_per_row: bool) -> Value:
    """A `Value` with this number everywhere. No executor's functions take plain numbers alone."""
    zero = row_total(ZERO, 1) if is_per_row else ZERO  # Only a sum gives one number a row.
    return zero + number if number else zero


def spread(value: Value) -> Value:
    """The same, with a number for each element."""
    return apply("+", ZERO, value) if value.is_per_row else value


def row_total(value: Value, width: int) -> Value:
    return Value(_ROW_TOTAL, (spread(value), width), is_per_row=True)


def where(condition: Value, if_true: Term, if_false: Term) -> Value:
    """`condition` is a comparison."""
    if not isinstance(if_true, Value):
        if_true = constant(if_true, condition.is_per_row)
    if not isinstance(if_false, Value):
        if_false = constant(if_false, condition.is_per_row)
    return apply("xp.where", condition, if_true, if_false)


Line = tuple[str, str, tuple[program.Operand, ...]]  # a result, an operation, and its operands


class Formula(NamedTuple):
    """It is the same for all steps that differ only in their numbers."""

    lines: tuple[Line, ...]
    results: tuple[str, ...]  # for each buffer
    coefficient_count: int

    @property
    def changes_nothing(self) -> bool:
        return self.results == input_names(len(self.results))

    @property
    def sums_rows(self) -> bool:
        return any(name == _ROW_TOTAL for _, name, _ in self.lines)

    @property
    def is_short(self) -> bool:
        """Whether the CPU replays it in registers. A longer chain of operations would wait for its
        own results there, since few rows fit side by side."""
        are_quick = all(name in ("+", "-", "*") for _, name, _ in self.lines)
        return are_quick and len(self.lines) <= _MOST_SHORT_LINES

    @property
    def compares(self) -> bool:
        return any(name in COMPARISONS.values() for _, name, _ in self.lines)

    def function(self) -> Callable[..., object]:
        operations = [program.Operation(*line, _NOWHERE) for line in self.lines]
        moments = len(self.results) - 1
        return program.update_function(moments, self.coefficient_count, operations, self.results)


@functools.cache
def input_names(buffers: int) -> tuple[str, ...]:
    return "weight", *map(program.moment_name, range(buffers - 1))


def formula_of(
    before: Sequence[Value], after: Sequence[Value]
) -> tuple[Formula, tuple[float, ...]]:
    """The formula that takes some buffers from these values to those, and its coefficients."""
    names = dict(zip(before, input_names(len(before)), strict=True))
    names[ZERO] = ZERO.name
    coefficients: list[float] = []

    def written(operand: Term) -> program.Operand:
        if isinstance(operand, Value):
            return names[operand]
        if isinstance(operand, int):
            return operand
        coefficients.append(operand)
        return program.coefficient_name(len(coefficients) - 1)

    lines: list[Line] = []
    for value in _operations_behind(after):
        names[value] = f"value_{len(lines)}"
        lines.append((names[value], value.name, tuple(map(written, value.operands))))
    results = tuple(names[value] for value in after)
    return Formula(tuple(lines), results, len(coefficients)), tuple(coefficients)


def _operations_behind(results: Sequence[Value]) -> list[Value]:
    """Those that the results need, with each after its operands."""
    found: set[Value] = set()
    waiting: list[Term] = list(results)
    while waiting:
        value = waiting.pop()
        if isinstance(value, Value) and value.operands and value not in found:
            found.add(value)
            waiting += value.operands
    return sorted(found, key=lambda value: value.serial)

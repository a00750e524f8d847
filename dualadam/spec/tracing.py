"""Reading a user's formula, by running it once on stand-in values.

The operations that it then performs are its *trace*. That covers its helpers and the values of its
constants, however it reaches them. Executors run the `Program` that is made of the trace, and never
the user's own function, so they cannot disagree on what that means.
"""

import enum
import inspect
import linecache
import math
import numbers
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import NoReturn

import numpy as np

from dualadam.spec import program
from dualadam.spec.namespace import Formula
from dualadam.spec.program import Operand, Operation, Place, Program

_LANGUAGE = (
    "A formula may use + - * /, comparisons joined by & and |, tuples, other formulas, and "
    "xp.sqrt, xp.abs, xp.maximum, xp.minimum and xp.where, after `from dualadam import xp`. "
    "`debias` may also use xp.expm1"
)
# The user's `xp` is NumPy, which hands a call on a stand-in over to that. It does the same with an
# operator whose left side is a NumPy number.
_OF_NUMPY: dict[object, str] = {
    np.sqrt: "xp.sqrt",
    np.abs: "xp.abs",
    np.expm1: "xp.expm1",
    np.maximum: "xp.maximum",
    np.minimum: "xp.minimum",
    np.add: "+",
    np.subtract: "-",
    np.multiply: "*",
    np.divide: "/",
    np.equal: "==",
    np.not_equal: "!=",
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
}
_COMPARISONS = "==", "!=", "<", "<=", ">", ">="
_JOINS = "&", "|"
# The user cannot mend a line in one of these, so a message names the line that called it.
_LIBRARIES = "dualadam", "numpy", "scipy", "torch", "tensorflow", "keras", "tf_keras"


class FormulaError(TypeError):
    """A rule's formula cannot be compiled. The message names the line."""


class Extent(enum.IntEnum):
    """What a value has one number for."""

    STEP = 0
    ROW = 1
    ELEMENT = 2


class _Trace:
    """The operations of one run of a formula."""

    def __init__(self, formula: Formula, is_debias: bool) -> None:
        self.formula = formula
        self.is_debias = is_debias
        self.operations: list[Operation] = []
        function = getattr(formula, "func", formula)  # The formula may be a `functools.partial`.
        code = getattr(function, "__code__", None)
        self.place = (
            Place(code.co_filename, code.co_firstlineno) if code else Place(f"{formula}", 0)
        )

    def coefficients(self, count: int) -> tuple["_Value", ...]:
        return tuple(_Value(self, program.coefficient_name(i), False) for i in range(count))

    def run(self, *arguments: object) -> object:
        try:
            return self.formula(*arguments)
        except FormulaError:
            raise
        except Exception as error:  # an operation that `_Value` lacks can raise anything
            frames = reversed(list(traceback.walk_tb(error.__traceback__)))
            problem = str(error).replace("_Value", "array").rstrip(".")
            refuse(self._users_line(frames), f"{problem}. {_LANGUAGE}")

    def current_line(self) -> Place:
        return self._users_line(traceback.walk_stack(inspect.currentframe()))

    def _users_line(self, innermost_first: Iterable[tuple[FrameType, int]]) -> Place:
        for frame, line in innermost_first:
            if frame.f_code is _Trace.run.__code__:
                break
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                return Place(frame.f_code.co_filename, line)
        return self.place

    def operand(self, value: object, is_mask: bool = False) -> Operand:
        """How a program refers to `value`. `is_mask` says whether it has to be a comparison."""
        if isinstance(value, np.ndarray) and not value.ndim:
            value = value.item()
        if not isinstance(value, _Value | numbers.Real):
            raise TypeError(f"it uses a {type(value).__name__} in the place of a number")
        if (isinstance(value, _Value) and value.is_mask) != is_mask:
            raise TypeError("a comparison serves as the condition of xp.where, and no other way")
        if not isinstance(value, _Value):
            if math.isnan(value):
                raise TypeError("one of its constants is NaN")
            return float(value)
        if value.trace is not self:
            raise TypeError("it uses a value from an earlier call; keep state in a moment")
        if value.overwritten:
            symbol, place = value.overwritten
            refuse(
                place,
                f"the array that `{symbol}=` changes is used again under another name, and arrays "
                f"do not change in place here. Write `x = x {symbol} y`, and return what is new",
            )
        return value.name

    def apply(self, name: str, *values: object) -> "_Value":
        if name == "xp.expm1" and not self.is_debias:
            raise TypeError("only `debias` may call xp.expm1")
        masks = (True, False, False) if name == "xp.where" else [name in _JOINS] * len(values)
        operands = tuple(self.operand(*pair) for pair in zip(values, masks, strict=True))
        result = f"value_{len(self.operations)}"
        self.operations.append(Operation(result, name, operands, self.current_line()))
        is_array = any(isinstance(x, _Value) and x.is_array for x in values)
        return _Value(self, result, is_array, is_mask=name in _COMPARISONS + _JOINS)

    def results(self, values: Iterable[object]) -> tuple[Operand, ...]:
        try:
            return tuple(self.operand(value) for value in values)
        except FormulaError:
            raise
        except TypeError as error:
            refuse(self.place, f"in what it returns, {error}")


_Method = Callable[["_Value", object], "_Value"]


def _operator(symbol: str) -> _Method:
    return lambda left, right: left.trace.apply(symbol, left, right)


def _operators(symbol: str) -> tuple[_Method, _Method, _Method]:
    """The plain method, the reflected one, and the one for an augmented assignment."""

    def reflected(right: "_Value", left: object) -> "_Value":
        return right.trace.apply(symbol, left, right)

    def augmented(left: "_Value", right: object) -> "_Value":
        result = left.trace.apply(symbol, left, right)
        # In NumPy and torch, other names for the array would see the change, and in TensorFlow
        # they would not. The user may mean either, so any later use of the old one is refused.
        if left.is_array:
            left.overwritten = symbol, left.trace.current_line()
        return result

    return _operator(symbol), reflected, augmented


class _Value:
    """Stands for an array or a coefficient, and adds each operation on it to the trace."""

    def __init__(self, trace: _Trace, name: str, is_array: bool, is_mask: bool = False) -> None:
        self.trace = trace
        self.name = name
        self.is_array = is_array
        self.is_mask = is_mask
        self.overwritten: tuple[str, Place] | None = None

    __add__, __radd__, __iadd__ = _operators("+")
    __sub__, __rsub__, __isub__ = _operators("-")
    __mul__, __rmul__, __imul__ = _operators("*")
    __truediv__, __rtruediv__, __itruediv__ = _operators("/")
    __and__, __rand__, __iand__ = _operators("&")
    __or__, __ror__, __ior__ = _operators("|")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_operator, _COMPARISONS)  # type: ignore[assignment]

    def __neg__(self) -> "_Value":
        return self.trace.apply("-", self)

    def __array_ufunc__(
        self, function: object, method: str, *operands: object, **options: object
    ) -> "_Value":
        if function not in _OF_NUMPY or method != "__call__" or options:
            self._refuse_call()
        return self.trace.apply(_OF_NUMPY[function], *operands)

    def __array_function__(
        self, function: object, kinds: object, operands: Sequence[object], options: object
    ) -> object:
        if function is not np.where or len(operands) != 3:
            self._refuse_call()
        condition, if_true, if_false = operands
        if isinstance(condition, bool | np.bool_):  # It compares constants.
            return if_true if condition else if_false
        return self.trace.apply("xp.where", *operands)

    def __bool__(self) -> NoReturn:
        raise TypeError("Python cannot branch on an array; write xp.where(condition, x, y)")

    def __pow__(self, other: object) -> NoReturn:
        if self.trace.is_debias:
            raise TypeError(
                "there is no `**`; for `1 - beta**step`, put `math.log(beta)` among the scalars, "
                "and write `-xp.expm1(step * log_beta)`"
            )
        raise TypeError("there is no `**`; multiply, or take xp.sqrt")

    def _refuse_call(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("it calls a function that the kernels lack")

    __rpow__ = __pow__
    __float__ = __abs__ = __array__ = _refuse_call


def trace_update(update: Formula, moment_count: int, coefficient_count: int) -> Program:
    trace = _Trace(update, is_debias=False)
    weight, grad, square = (_Value(trace, name, True) for name in ("weight", "grad", "square"))
    moments = tuple(_Value(trace, program.moment_name(i), True) for i in range(moment_count))
    match trace.run(weight, grad, square, moments, trace.coefficients(coefficient_count)):
        case (moved, tuple(after)) if len(after) == moment_count:
            results = trace.results((moved, *after))
        case _:
            problem = f"it must return the weight and a tuple of its {moment_count} moments"
            refuse(trace.place, problem)
    function = program.update_function(moment_count, coefficient_count, trace.operations, results)
    return Program(function, tuple(trace.operations), results, trace.place)


def trace_debias(debias: Formula, scalar_count: int) -> Program:
    trace = _Trace(debias, is_debias=True)
    returned = trace.run(_Value(trace, "step", False), trace.coefficients(scalar_count))
    if not isinstance(returned, tuple | list):
        refuse(trace.place, "it must return a tuple of the update's coefficients")
    results = trace.results(returned)
    function = program.debias_function(scalar_count, trace.operations, results)
    return Program(function, tuple(trace.operations), results, trace.place)


def check_extents(update: Program, per_row: Sequence[bool], counts_rows: bool) -> None:
    """Raise unless the update suits state of these shapes. `per_row` has a flag for each moment.

    If rows count their own steps, each row has its own coefficients.
    """
    stored = [Extent.ELEMENT, *(Extent.ROW if x else Extent.ELEMENT for x in per_row)]
    extents = {"weight": Extent.ELEMENT, "grad": Extent.ELEMENT, "square": min(stored)}
    extents |= {program.moment_name(i): extent for i, extent in enumerate(stored[1:])}
    of_coefficient = Extent.ROW if counts_rows else Extent.STEP

    def extent_of(operand: Operand) -> Extent:
        return extents.get(operand, of_coefficient) if isinstance(operand, str) else Extent.STEP

    for result, name, operands, place in update.operations:
        needs_array = name.startswith("xp.") or name in _COMPARISONS
        numeric = operands[1:] if name == "xp.where" else operands
        if needs_array and all(extent_of(x) is Extent.STEP for x in numeric):
            refuse(place, f"`{name}` got only constants and coefficients; do that in `scalars`")
        extents[result] = max(map(extent_of, operands))
    for number, (value, extent) in enumerate(zip(update.results, stored, strict=True)):
        if extent_of(value) is not extent:
            what = f"moment {number - 1}" if number else "the weight"
            problem = f"{what} must get one number for each {extent.name.lower()}"
            if extent is Extent.ROW:
                problem += ", so it may depend on `square`, but not on `grad`"
            refuse(update.place, problem)


def refuse(place: Place, problem: str) -> NoReturn:
    source = linecache.getline(*place).strip()
    where = f"{place.file}:{place.line}"
    if source:
        where += f" (`{source}`)"
    raise FormulaError(f"dualadam cannot compile the formula at {where}: {problem}.") from None

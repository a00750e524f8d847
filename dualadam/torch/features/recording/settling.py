"""Proving that a recorded step leaves alone the rows that have never had a gradient.

The state of such a row is zero, except perhaps for one copy of its weight, as under schedule-free.
In a large table most rows stay so for a long time. If the step does not change them, they count as
settled, and replay skips them.

The proof runs the formula on a weight of which nothing is known but that it is finite. Whatever
it cannot work out is unknown, and an unknown result proves nothing.
"""

import enum
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dualadam.spec import program
from dualadam.torch.features.recording.formula import ZERO, Formula, input_names


class Settled(NamedTuple):
    """The indices of the buffers that hold the weight in a settled row. All others are zero."""

    weight: int
    copy: int  # the same as `weight` if there is none


class _Symbol(enum.Enum):
    WEIGHT = enum.auto()
    UNKNOWN = enum.auto()


_Number = np.floating | np.bool_
_Known = _Number | _Symbol
_ON_NUMBERS: dict[str, Callable[..., _Number]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "xp.abs": np.abs,
    "xp.sqrt": np.sqrt,
    "xp.maximum": np.maximum,
    "xp.minimum": np.minimum,
}


def find(
    formula: Formula, coefficients: Sequence[float], widths: Sequence[int], dtype: str
) -> Settled | None:
    """A kind of row that this step leaves as it is, if there is one.

    A record does not say which of its buffers is the table, so this tries each of the widest.
    """
    widest = range(widths.count(widths[0]))
    for weight, copy in itertools.combinations_with_replacement(widest, 2):
        settled = Settled(weight, copy)
        if holds(settled, formula, coefficients, dtype):
            return settled
    return None


def holds(settled: Settled, formula: Formula, coefficients: Sequence[float], dtype: str) -> bool:
    """Whether the step leaves such a row as it is. That depends on numbers such as epsilon."""
    as_number = np.dtype(dtype).type
    zero = as_number(0)
    inputs = input_names(len(formula.results))
    before = [_Symbol.WEIGHT if i in settled else zero for i in range(len(inputs))]
    known: dict[str, _Known] = dict(zip(inputs, before, strict=True))
    known[ZERO.name] = zero
    with np.errstate(all="ignore"):
        for number, coefficient in enumerate(coefficients):
            known[program.coefficient_name(number)] = as_number(coefficient)
        for result, operation, operands in formula.lines:
            values = [known[x] if isinstance(x, str) else as_number(x) for x in operands]
            known[result] = _result_of(operation, values, zero)
    return [known[name] for name in formula.results] == before


def _result_of(operation: str, operands: Sequence[_Known], zero: _Number) -> _Known:
    match operation, *operands:
        case "xp.where", np.bool_() as condition, _, _:
            return operands[1] if condition else operands[2]
        case ("+" | "-", _Symbol.WEIGHT, 0) | ("+", 0, _Symbol.WEIGHT):
            return _Symbol.WEIGHT
        case ("*", _Symbol.WEIGHT, 1) | ("*", 1, _Symbol.WEIGHT):
            return _Symbol.WEIGHT
        case ("*", _Symbol.WEIGHT, 0) | ("*", 0, _Symbol.WEIGHT):
            return zero
        case ("-", _Symbol.WEIGHT, _Symbol.WEIGHT) | ("xp.row_total", 0, _):
            return zero
        case "-", np.floating() as number:
            return -number
        case "/", _, 0:  # The sign of a zero is not known, and only this result depends on it.
            return _Symbol.UNKNOWN
    if operation in _ON_NUMBERS and all(isinstance(x, np.floating) for x in operands):
        return _ON_NUMBERS[operation](*operands)
    return _Symbol.UNKNOWN

"""The operators of torch that can be recorded, each as a formula.

Each function has the signature of its operator, with a `Value` for each tensor of rows. It serves
the in-place and `foreach` forms too. A bool is a zero or a one.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from dualadam.torch.features.recording import formula
from dualadam.torch.features.recording.formula import ZERO, Term, Value, apply, constant

Translation = Callable[..., Term]


class UnrecordableError(Exception):
    """A call cannot be recorded. The table is then flushed, and torch runs the call.

    It has a message if the operator itself is not the cause.
    """


def _add(x: Term, other: Term, alpha: float = 1) -> Term:
    return x + other * alpha


def _sub(x: Term, other: Term, alpha: float = 1) -> Term:
    return x - other * alpha


def _rsub(x: Term, other: Term, alpha: float = 1) -> Term:
    return _sub(other, x, alpha)


def _div(x: Term, other: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode:
        raise UnrecordableError
    return x / other


def _addcmul(x: Term, first: Term, second: Term, value: float = 1) -> Term:
    return x + first * value * second


def _addcdiv(x: Term, first: Term, second: Term, value: float = 1) -> Term:
    return x + first * value / second


def _lerp(start: Term, end: Term, weight: Term) -> Term:
    """Like torch, this starts from the nearer end, so that a weight of one gives `end` exactly."""
    distance = end - start
    if isinstance(weight, Value):
        is_near_start = apply("<", _abs(weight), 0.5)
        return formula.where(
            is_near_start, start + distance * weight, end - distance * (1 - weight)
        )
    return start + distance * weight if abs(weight) < 0.5 else end - distance * (1 - weight)


def _abs(x: Value) -> Value:
    return ZERO if x is ZERO else apply("xp.abs", x)


def _sqrt(x: Value) -> Value:
    return ZERO if x is ZERO else apply("xp.sqrt", x)


_POWERS: dict[Term, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: _sqrt,
    0.25: lambda x: _sqrt(_sqrt(x)),
    -0.5: lambda x: 1 / _sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _pow(x: Term, exponent: Term) -> Value:
    if not isinstance(x, Value) or exponent not in _POWERS:
        raise UnrecordableError
    return _POWERS[exponent](x)


def _clamp(x: Value, low: Term | None = None, high: Term | None = None) -> Value:
    if low is not None:
        x = apply("xp.maximum", x, low)
    return x if high is None else apply("xp.minimum", x, high)


def _compare(symbol: str, left: Term, right: Term) -> Value:
    return formula.where(apply(symbol, left, right), 1, 0)


def _is_true(x: Term) -> Term:
    return _compare("!=", x, 0) if isinstance(x, Value) else float(bool(x))


def _sign(x: Value) -> Value:
    return ZERO if x is ZERO else _compare(">", x, 0) - _compare("<", x, 0)


def _where(condition: Term, if_true: Term, if_false: Term) -> Term:
    if not isinstance(condition, Value):
        return if_true if condition else if_false
    return formula.where(apply("!=", condition, 0), if_true, if_false)


def _copy(target: Value, source: Term, non_blocking: bool = False) -> Term:
    return source


def _same(x: Value, **form: object) -> Value:
    return x


def _filled(x: Value, number: Term, **form: object) -> Term:
    return number


# These may give bools.
LOGICAL: dict[str, Translation] = {
    **{name: functools.partial(_compare, symbol) for name, symbol in formula.COMPARISONS.items()},
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: _compare("==", x, 0)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda x, y: _is_true(x) * _is_true(y)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda x, y: _is_true(_is_true(x) + _is_true(y))),
    "isnan": lambda x: _compare("!=", x, x),
    "mul": operator.mul,
    "clone": _same,
}
ELEMENTWISE: dict[str, Translation] = {
    **LOGICAL,
    "add": _add,
    "sub": _sub,
    "rsub": _rsub,
    "div": _div,
    "neg": operator.neg,
    "addcmul": _addcmul,
    "addcdiv": _addcdiv,
    "lerp": _lerp,
    "abs": _abs,
    "sqrt": _sqrt,
    "rsqrt": _POWERS[-0.5],
    "reciprocal": _POWERS[-1],
    "pow": _pow,
    "maximum": functools.partial(apply, "xp.maximum"),
    "minimum": functools.partial(apply, "xp.minimum"),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: _clamp(x, 0),
    "sign": _sign,
    "sgn": _sign,
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "copy": _copy,
    "_to_copy": _same,
    "fill": _filled,
    "full_like": _filled,
    "zero": lambda x: 0,
    "zeros_like": lambda x, **form: 0,
    "empty_like": lambda x, **form: 0,
    "ones_like": lambda x, **form: 1,
}

# The functions below reduce within each row. Each first takes the shape of a row.

Dims = Sequence[int] | None


def _sum(
    row: Sequence[int], x: Value, dim: Dims = None, keepdim: bool = False, dtype: object = None
) -> Value:
    reduced = {each % (1 + len(row)) for each in dim or [0]}
    needed = {1 + place for place, size in enumerate(row) if size > 1}
    if 0 in reduced or not needed <= reduced:
        raise UnrecordableError
    return formula.row_total(x, math.prod(row)) if needed else x


def _mean(
    row: Sequence[int], x: Value, dim: Dims = None, keepdim: bool = False, dtype: object = None
) -> Value:
    return _sum(row, x, dim) / math.prod(row)


def _norm(
    row: Sequence[int],
    x: Value,
    order: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: object = None,
) -> Value:
    if order not in (1, 2):
        raise UnrecordableError
    return _sum(row, _abs(x), dim) if order == 1 else _sqrt(_sum(row, x * x, dim))


def _renorm(row: Sequence[int], x: Value, order: float, dim: float, limit: float) -> Value:
    if dim % (1 + len(row)):
        raise UnrecordableError
    norm = _norm(row, x, order, range(1, 1 + len(row)))
    return x * formula.where(apply(">", norm, limit), limit / (norm + 1e-7), 1)  # as torch has it


WITHIN_ROWS: dict[str, Translation] = {
    "sum": _sum,
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "norm": _norm,
    "renorm": _renorm,
}
# These give another shape for the same memory.
VIEWS = {"alias", "detach", "view", "_unsafe_view", "expand", "unsqueeze", "squeeze", "slice"}


def as_value(result: Term, is_per_row: bool) -> Value:
    return result if isinstance(result, Value) else constant(result, is_per_row)

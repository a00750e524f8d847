"""The formula language, and how one formula runs on every executor.

A *formula* is a Python function that Triton can compile and that can be traced into LLVM. So it
keeps to arithmetic, comparisons, `&`, `|`, `^`, the functions of `xp`, tuple unpacking and quoted
annotations. It may call other formulas. Hyperparameters arrive as coefficients, so that a change
to one compiles nothing.

Formulas reach array functions through the module global `xp`. `bind` gives a formula another
`xp`, so the same code object runs on NumPy, torch, TensorFlow, LLVM vectors and Triton blocks.
(Passing `xp` as an argument would be plainer, but Triton 3.6 cannot compile that.)

A user's formula is first rewritten into this language: see `tracing`.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any
Formula = Callable[..., Any]


def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy's dtype of that name. Only bfloat16 needs a package beyond NumPy."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]
    return np.dtype(name)


class NumPy:
    """The functions that formulas may call. Every executor has a namespace like this one."""

    abs = np.abs
    expm1 = np.expm1
    maximum = np.maximum
    minimum = np.minimum
    sqrt = np.sqrt
    where = np.where
    static_range = range
    # Not for formulas, but for `IdleSteps.advance`.
    concatenate = staticmethod(np.concatenate)
    stack = staticmethod(np.stack)
    unstack = tuple

    @staticmethod
    def to_bits(x: Array) -> Array:
        return x.view(np.int32)

    @staticmethod
    def from_bits(x: Array) -> Array:
        return x.view(np.float32)

    @staticmethod
    def shift_right(x: Array, bits: int) -> Array:
        """Shift int32 values right, filling with zeros."""
        return (x.view(np.uint32) >> bits).view(np.int32)

    @staticmethod
    def cast(x: Array, dtype: str) -> Array:
        return x.astype(numpy_dtype(dtype), copy=False)

    @staticmethod
    def row_sum(x: Array) -> Array:
        return x.sum(axis=1, keepdims=True)

    @staticmethod
    def row_total(x: Array, width: int) -> Array:
        """The same for any value. A kernel pads rows, and `row_sum` needs zeros in that padding."""
        return NumPy.row_sum(x)


xp: Any = NumPy


def is_finite(x: "Array") -> "Array":
    return x - x == 0


def share(rate: "Array", x: "Array") -> "Array":
    """`rate * x`, to subtract from `x`. It is finite, so an infinite `x` stays so, as in torch."""
    return rate * xp.where(is_finite(x), x, rate)


def faded(keep: "Array", x: "Array") -> "Array":
    """`keep * x`. An infinite `x` stays so, though `keep` may have underflowed to zero."""
    return xp.where(is_finite(x), keep * x, x)


def sign(x: "Array") -> "Array":
    return xp.where(x > 0, 1, xp.where(x < 0, -1, x))


@functools.cache
def bind(
    formula: Formula,
    namespace: object,
    wrap: Callable[[Formula], Formula] | None = None,
    **helpers: Formula,
) -> Formula:
    """Return `formula`, and the formulas that it calls, with `namespace` as their `xp`.

    `wrap`, such as a compiler's decorator, is applied to each of them. `helpers` supply formulas
    that `formula` calls by name.
    """
    scope = formula.__globals__ | helpers
    for name in formula.__code__.co_names:
        if isinstance(scope.get(name), types.FunctionType):
            helpers[name] = bind(scope[name], namespace, wrap)
    scope |= {**helpers, "xp": namespace}
    bound = types.FunctionType(
        formula.__code__, scope, None, formula.__defaults__, formula.__closure__
    )
    return wrap(bound) if wrap else bound

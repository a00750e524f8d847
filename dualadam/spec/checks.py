"""Validation of single hyperparameters."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

Option = TypeVar("Option")


class HyperparameterError(ValueError):
    """A hyperparameter is invalid. Front ends restate it under their own argument names."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name = name
        self.problem = problem

    def __str__(self) -> str:
        return f"`{self.name}` {self.problem}"

    def renamed(self, names: Mapping[str, str]) -> "HyperparameterError":
        return HyperparameterError(names.get(self.name, self.name), self.problem)


_INTERVALS = {
    "[0, 1)": lambda x: 0 <= x < 1,
    "[0, 1]": lambda x: 0 <= x <= 1,
    "[0, inf)": lambda x: 0 <= x < math.inf,
    "(0, inf)": lambda x: 0 < x < math.inf,
    "(-inf, inf)": math.isfinite,
}


def number(name: str, value: Any, interval: str) -> float:
    """`value` as a float, if it is one number in `interval`. NaN is in none."""
    try:
        result = math.nan if isinstance(value, (str, bytes, bool)) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        result = math.nan
    if not _INTERVALS[interval](result):
        raise HyperparameterError(name, f"must be a number in {interval}, but is {value!r}.")
    return result


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise HyperparameterError(name, f"must be True or False, but is {value!r}.")
    return bool(value)


def choice(name: str, value: Option, options: tuple[object, ...]) -> Option:
    if value not in options:
        listed = ", ".join(map(repr, options))
        raise HyperparameterError(name, f"must be one of {listed}, but is {value!r}.")
    return value


def seed(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 0 <= value < 2**31:
        raise HyperparameterError(name, f"must be an integer in [0, 2**31), but is {value!r}.")
    return int(value)


def check_learning_rate(value: object, name: str = "lr") -> float:
    """Zero is allowed, since schedules start and end there."""
    if type(value) is float and 0 <= value < math.inf:  # the usual case, at every step
        return value
    return number(name, value, "[0, inf)")


def has_momentum(momentum: object, **others: object) -> bool:
    """For `LazySGD`, whose `others` mean nothing without a momentum."""
    is_on = not isinstance(momentum, int | float) or bool(momentum)
    for name, value in others.items():
        if value and not is_on:
            raise HyperparameterError(name, f"is {value!r}, which needs a `momentum`. Pass one.")
    return is_on

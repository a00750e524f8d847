"""What the parity kit and its side of each framework hand to each other."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualadam import spec


class Step(NamedTuple):
    """One gradient: a vector of `values` per id, or per row if `ids` is None.

    `lr_scale` multiplies the learning rate that each optimizer was given.

    >>> Step(np.array([3, 3]), np.ones((2, 8))).lr_scale
    1.0
    """

    ids: NDArray[np.int64] | None
    values: NDArray[np.floating]
    lr_scale: float = 1.0


class Run(NamedTuple):
    """An optimizer at work on one table."""

    step: Callable[[Step], float]  # returns the learning rate that it used
    table: Callable[[], NDArray[np.floating]]  # a copy of the current weights
    options: dict[str, Any]  # as the optimizer declares them, under the spec's names


class TableState(NamedTuple):
    """All that an optimizer knows about one parameter."""

    rule: spec.Rule
    lr: float | None  # None if it followed a schedule whose value is unknown
    step: int
    shape: tuple[int, ...]
    slots: dict[str, NDArray[Any]]


def class_for(rule: spec.Rule, package: ModuleType) -> Any:
    """A public optimizer of `package` that runs `rule`."""
    for public in (getattr(package, name) for name in package.__all__):
        if getattr(public, "rule_type", None) is type(rule):
            return public
    if not hasattr(package, "optimizer_for"):
        raise ValueError(f"{package.__name__} cannot run a rule of your own. Use Keras 3.")
    return package.optimizer_for(type(rule))

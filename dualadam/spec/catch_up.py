"""Catch-up: what a dense optimizer does to a row over the steps that do not list it.

- A row *coasts* through such steps. Its gradient is zero, yet momentum and weight decay move it.
- Its *age* is the number of steps since it was last up to date.
- A *history* holds, for each age, a few scalars that stand for that many of the latest steps. They
  are the same for every row, so coasting costs the same at any age.

Each rule's file says how it coasts. docs/catch-up.md has the derivation.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from dualadam.spec.checks import HyperparameterError
from dualadam.spec.namespace import Array, Formula
from dualadam.spec.plan import Coefficients

AGES = 4096  # the length of a history. `sweep` keeps every row younger than this.
TOO_MUCH_DECAY = (
    "times the learning rate is above 1, so each step would flip the sign of every weight, which "
    "catch-up cannot follow. Lower one of them."
)


@dataclasses.dataclass(frozen=True)
class Coasting:
    """How one rule is caught up. A history is a float64 array of shape `(scalars, ages)`.

    The first scalar of an age is the share of the weight that decay took. A subclass defines the
    others, and a `formula(weight, moments, scalars)` that applies all of them to a row.
    """

    formula: ClassVar[Formula]
    follows_any_decay: ClassVar[bool] = True

    @property
    def at_rest(self) -> Sequence[float]:
        """The scalars after the first, for an age that changes nothing."""
        raise NotImplementedError

    def age(self, arrays: Any, scalars: Array, kept: Array, update: tuple[Any, ...]) -> Array:
        """Those scalars, for each age, after one more step.

        Args:
            arrays: Has NumPy's `concatenate`, `maximum`, `sqrt`, `stack` and `where`.
            scalars: Their values before the step.
            kept: The share of the weight that the step's decay leaves.
            update: The step's coefficients.
        """
        raise NotImplementedError

    @property
    def scalar_count(self) -> int:
        return 1 + len(self.at_rest)

    @property
    def fewest_ages(self) -> int:
        """The length of the shortest history that `advance` takes."""
        return 2

    def covers(self, other: "Coasting") -> bool:
        """Whether a history of this kind is accurate enough where `other` is asked for."""
        return self == other

    def check_decay(self, rate: float) -> None:
        """Raise if this cannot follow a step whose decay takes that share of the weight."""
        if rate > 1 and not self.follows_any_decay:
            raise HyperparameterError(
                "weight_decay", f"{TOO_MUCH_DECAY} Their product is {rate:g}."
            )

    def new_history(self, ages: int = AGES) -> Array:
        """A history in which every age changes nothing."""
        return np.repeat(np.array([0.0, *self.at_rest])[:, None], ages, axis=1)

    def advance(self, arrays: Any, history: Array, coefficients: Coefficients) -> Array:
        """`history` after one more step: what was age `a` is now age `a + 1`."""
        _, rate = coefficients.decay
        lost = history[:1, :-1]
        rest = self.age(arrays, history[1:, :-1], 1 - rate, coefficients.update)
        aged = arrays.concatenate([lost + rate * (1 - lost), rest], 0)
        return arrays.concatenate([history[:, :1], aged], 1)


def sweep(step: Array, rows: int) -> tuple[Array, int]:
    """The first row and the number of rows to bring up to date at `step`, whether listed or not."""
    count = -(-rows // (AGES - 1))
    return step % (AGES - 1) * count, count

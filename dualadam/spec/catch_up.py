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

from dualadam.spec.namespace import Array, Formula, bind, share
from dualadam.spec.plan import Coefficients

AGES = 4096  # the length of a history. `sweep` keeps every row younger than this.


def decayed(lost: "Array", step: "Array") -> "Array":
    """The share of the weight that decay has taken, after it takes `step[0]` of what is left."""
    return lost - step[0] * (lost - 1)


@dataclasses.dataclass(frozen=True)
class Coasting:
    """How one rule is caught up. A history is a float64 array of shape `(scalars, ages)`.

    The first scalar of an age is the share of the weight that decay took. A subclass defines the
    others, and these formulas (see `namespace`), in which `step` is what `step_scalars` returns:

    - `formula(weight, moments, scalars)` applies an age's scalars to a row.
    - `ageing(scalars, step)` gives them after one more step.
    - `adding(scalars, age, step)`, if the rule has it, follows that for the first `young` ages.
    """

    formula: ClassVar[Formula]
    ageing: ClassVar[Formula]
    adding: ClassVar[Formula | None] = None

    @property
    def at_rest(self) -> Sequence[float]:
        """The scalars after the first, for an age that changes nothing."""
        return ()

    @property
    def young(self) -> int:
        return 0

    def step_scalars(self, coefficients: Coefficients) -> tuple[Any, ...]:
        """What the formulas need to know of a step. The first is its rate of decay."""
        return (coefficients.decay[1],)

    @property
    def scalar_count(self) -> int:
        return 1 + len(self.at_rest)

    def covers(self, other: "Coasting") -> bool:
        """Whether a history of this kind is accurate enough where `other` is asked for."""
        return self == other

    def follows(self, rate: Any) -> Any:
        """Whether rows may stay behind through a step whose decay takes that share of the weight.

        If not, they are brought up to date first, and that step starts a new history.
        """
        return True

    def new_history(self, ages: int = AGES) -> Array:
        """A history in which every age changes nothing."""
        return np.repeat(np.array([0.0, *self.at_rest])[:, None], ages, axis=1)

    def advance(self, arrays: Any, history: Array, step: tuple[Any, ...]) -> Array:
        """`history` after one more step: what was age `a` is now age `a + 1`.

        `arrays` is an `xp` that also has `concatenate`, `stack` and `unstack`. The fused kernels
        run the same formulas in loops of their own.
        """
        kind, young = type(self), self.young
        aged = arrays.stack(bind(kind.ageing, arrays)(arrays.unstack(history[:, :-1]), step))
        if kind.adding is None:
            return arrays.concatenate([history[:, :1], aged], 1)
        ages = np.arange(young, dtype=np.float64)
        added = bind(kind.adding, arrays)(arrays.unstack(aged[:, :young]), ages, step)
        return arrays.concatenate([history[:, :1], arrays.stack(added), aged[:, young:]], 1)


def coast_by_decay(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    return weight - share(scalars[0], weight), moments


def age_by_decay(scalars: "Array", step: "Array") -> "Array":
    return (decayed(scalars[0], step),)


class DecayOnly(Coasting):
    """For a rule whose state rests without a gradient, so that only weight decay acts."""

    formula, ageing = coast_by_decay, age_by_decay


def sweep(step: Array, rows: int) -> tuple[Array, int]:
    """The first row and the number of rows to bring up to date at `step`, whether listed or not."""
    count = -(-rows // (AGES - 1))
    return step % (AGES - 1) * count, count

"""Catch-up: what a dense optimizer does to a row during the steps whose batch does not touch it.

- Such a step is an *idle step* of that row. Its gradient is zero, yet momentum and weight decay
  move it.
- A row's *age* is the number of steps since it was last up to date.
- A *history* holds, for each age, a few scalars that stand for that many of the latest steps. They
  are the same for every row.

With a *closed form*, which a rule's own file gives, catch-up costs the same at any age. Where there
is none, rows are caught up by `replay`. docs/catch-up.md has the derivation.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from dualadam.spec.namespace import Array, Formula, bind, share
from dualadam.spec.plan import Coefficients

AGES = 4096  # the length of a closed form's history


def decayed(lost: "Array", step: "Array") -> "Array":
    """The share of the weight that decay has taken, after it takes `step[0]` of what is left."""
    return lost - step[0] * (lost - 1)


@dataclasses.dataclass(frozen=True)
class IdleSteps:
    """How one rule is caught up. A history is a float64 array of shape `(scalars, ages)`.

    A subclass defines the scalars of an age. In a closed form, the first is the share of the weight
    that decay took. It also defines these formulas (see `namespace`), in which `step` is what
    `step_scalars` returns:

    - `formula(weight, moments, scalars)` applies an age's scalars to a row.
    - `ageing(scalars, step)` gives them after one more step.
    - `adding(scalars, age, step)`, if the rule has it, follows that for the first `young` ages.
    """

    formula: ClassVar[Formula]
    ageing: ClassVar[Formula]
    adding: ClassVar[Formula | None] = None
    period: ClassVar[int] = AGES - 1  # the greatest age that a history has room for
    unfused_period: ClassVar[int] = period  # the same, for executors that run one op at a time

    @property
    def blank(self) -> Sequence[float]:
        """The scalars of an age that changes nothing."""
        return (0.0,)

    @property
    def young(self) -> int:
        return 0

    def step_scalars(self, coefficients: Coefficients) -> tuple[float, ...]:
        """What the formulas need to know of a step. The first is its rate of decay."""
        return (coefficients.decay[1],)

    @property
    def scalar_count(self) -> int:
        return len(self.blank)

    def covers(self, other: "IdleSteps") -> bool:
        """Whether a history of this kind is accurate enough where `other` is asked for."""
        return self == other

    def follows(self, rate: float) -> bool:
        """Whether rows may stay behind through a step whose decay takes that share of the weight.

        If not, that step needs replay.
        """
        return True

    def new_history(self, ages: int | None = None) -> Array:
        """A history in which every age changes nothing."""
        return np.repeat(np.array(self.blank)[:, None], ages or self.period + 1, axis=1)

    def advance(self, arrays: Any, history: Array, step: tuple[float, ...]) -> Array:
        """`history` after one more step: what was age `a` is now age `a + 1`.

        `arrays` is an `xp` that also has `concatenate`, `stack` and `unstack`. The fused kernels
        run the same formulas in loops of their own.
        """
        kind = type(self)
        young = self.young
        aged = arrays.stack(bind(kind.ageing, arrays)(arrays.unstack(history[:, :-1]), step))
        if kind.adding is None:
            return arrays.concatenate([history[:, :1], aged], 1)
        ages = np.arange(young, dtype=np.float64)
        added = bind(kind.adding, arrays)(arrays.unstack(aged[:, :young]), ages, step)
        return arrays.concatenate([history[:, :1], arrays.stack(added), aged[:, young:]], 1)


def catch_up_by_decay(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    return weight - share(scalars[0], weight), moments


def age_by_decay(scalars: "Array", step: "Array") -> "Array":
    return (decayed(scalars[0], step),)


class DecayOnly(IdleSteps):
    """For a rule whose state does not change without a gradient, so that only weight decay acts."""

    formula = catch_up_by_decay
    ageing = age_by_decay


def sweep(step: Array, rows: int, period: int) -> tuple[Array, int]:
    """The first row and the number of rows to bring up to date at `step`, touched or not.

    No row then gets older than `period`.
    """
    count = -(-rows // period)
    return step % period * count, count

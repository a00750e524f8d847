"""Replay: catching a row up by taking the steps that it missed, one by one.

A row outside the batch has a gradient that depends on that row alone: zero, or its part of L2
decay or of a penalty. So it can take the rule's ordinary step later, given only the coefficients
of each step. That works for any rule, and costs the dense optimizer's arithmetic without its
traffic to memory.

A row has *settled* once its momentum is negligible, and under L2 decay its weight too. From then on
each step only scales its weight and its state, so it needs no more steps. Under a recorded step, a
row has settled if that step provably leaves it as it is.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

from dualadam.spec.catch_up import IdleSteps
from dualadam.spec.namespace import Array, Formula, bind, faded, xp
from dualadam.spec.plan import Coefficients, Plan
from dualadam.spec.stages import row_formula

# What counts as negligible, for the sum of a row's magnitudes. Where zero is unstable, a row can
# grow back from any size, so float64 follows it until it is close to underflow.
NEGLIGIBLE = {"float32": 1e-20, "float64": 1e-290}
SMALLEST_EPSILON = 1e-12  # below this, a negligible momentum could still move the weight

step_row = cast(Formula, None)  # `step_formula` fills this in from a plan


def scale(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    scaled = ()
    for i in xp.static_range(len(moments)):
        scaled = scaled + (faded(scalars[1 + i], moments[i]),)
    return faded(scalars[0], weight), scaled


def multiply(scalars: "Array", step: "Array") -> "Array":
    result = ()
    for i in xp.static_range(len(scalars)):
        result = result + (scalars[i] * step[i],)
    return result


def record(scalars: "Array", age: "Array", step: "Array") -> "Array":
    return multiply(scalars, step[len(scalars) :])


def motion(weight: "Array", moments: "Array", watched: "Array", twins: "Array") -> "Array":
    """The sum of each row's magnitudes, in the buffers whose flag in `watched` is set.

    If `twins` has the indices of two buffers, the magnitudes of their difference count too. They
    may be the same buffer: its difference from itself is zero only where it is finite.
    """
    buffers = (weight,) + moments
    total = weight - weight
    for i in xp.static_range(len(buffers)):
        if watched[i]:
            total = total + xp.abs(buffers[i])
    if twins is not None:
        total = total + xp.abs(buffers[twins[0]] - buffers[twins[1]])
    return xp.row_sum(total)


def step_if_due(
    due: "Array", weight: "Array", zero: "Array", moments: "Array", width: "Array", scalars: "Array"
) -> "Array":
    """Take the step that an age's `scalars` record, in the rows that are `due`."""
    coefficients = scalars[1 + len(moments) :]
    moved, after = step_row(weight, zero, moments, zero, width, coefficients[:2], coefficients[2:])
    result = ()
    for i in xp.static_range(len(moments)):
        result = result + (xp.where(due, after[i], moments[i]),)
    return xp.where(due, moved, weight), result


def step_formula(
    plan: Plan, namespace: object, wrap: Callable[[Formula], Formula] | None = None
) -> Formula:
    """`step_if_due` for `plan`. The other arguments are those of `bind`."""
    return bind(step_if_due, namespace, wrap, step_row=row_formula(plan, namespace, wrap))


@dataclasses.dataclass(frozen=True)
class Replay(IdleSteps):
    """An age's scalars are a factor for each buffer, and then the coefficients of one step.

    That step is the first one that a row of this age has missed. The factors take a settled row
    through all of them at once, by `formula`. A rule whose rows can settle has a subclass.
    """

    formula = scale
    ageing = multiply
    adding = record
    # A longer period visits memory less often, and lets a lookup or a flush wait longer.
    period = 256
    unfused_period = 32

    decay: Formula  # the steps of one history must share it
    buffer_count: int
    coefficient_count: int
    watched: tuple[bool, ...]  # the buffers that are negligible in a settled row, if any
    exact: bool  # whether a tiny number must never be taken for zero, even a denormal one
    twins: tuple[int, int] | None = None  # two buffers that are finite and equal in a settled row

    def fading(self, update: tuple[float, ...]) -> Sequence[float]:
        """The factor on each moment of a settled row, in a step with these coefficients."""
        raise NotImplementedError

    def negligible(self, dtype: str) -> float:
        return 0.0 if self.exact else NEGLIGIBLE[dtype]

    @property
    def blank(self) -> Sequence[float]:
        return [1.0] * (self.buffer_count + self.coefficient_count)

    @property
    def young(self) -> int:
        return 1

    def step_scalars(self, coefficients: Coefficients) -> tuple[float, ...]:
        """What all ages are multiplied by, and then what the youngest is multiplied by too."""
        decay, update = coefficients
        count = self.buffer_count
        factors = ones = (1.0,) * count
        if self.watched:
            factors = (0.0 if self.watched[0] else 1 - decay[1], *self.fading(update))[:count]
        return *factors, *(1.0,) * self.coefficient_count, *ones, *decay, *update

"""FTRL-Proximal, whose L1 term sets weights to exactly zero.

    z += g + 2 l2_shrinkage w - (sqrt(n + g^2) - sqrt(n)) / lr * w
    n += g^2
    w = 0 if |z| <= l1, and otherwise (sign(z) l1 - z) / ((sqrt(n) + beta) / lr + 2 l2)

That has no value at a rate of zero, where schedules start. There `w` and `z` stay as they are.
"""

from dataclasses import dataclass

from dualadam.spec import checks
from dualadam.spec.namespace import Array, Formula, xp
from dualadam.spec.rules.base import Moment, Rule, option


def ftrl(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    total, linear = moments
    l1, twice_l2, twice_shrinkage, beta, lr = coefficients
    root = xp.sqrt(total + square)
    z = linear + (grad + twice_shrinkage * weight - (root - xp.sqrt(total)) / lr * weight)
    excess = xp.abs(z) - l1
    zero = root - root
    pulled = xp.where(z < 0, excess, -excess) * lr / (root + (beta + twice_l2 * lr))
    moved = xp.where((excess < 0) | (excess == 0), zero, pulled)
    halted = zero + lr == 0
    return xp.where(halted, weight, moved), (total + square, xp.where(halted, linear, z))


def _the_usual_power(name: str, value: object) -> float:
    if value != -0.5:
        problem = (
            f"must be -0.5, since the kernels have a root but no other power. It is {value!r}."
        )
        raise checks.HyperparameterError(name, problem)
    return -0.5


@dataclass(frozen=True, kw_only=True)
class Ftrl(Rule):
    """FTRL-Proximal."""

    name = "ftrl"

    lr_power: float = option(-0.5, _the_usual_power)
    initial_accumulator_value: float = option(0.1, checks.number, "[0, inf)")
    l1: float = option(0.0, checks.number, "[0, inf)")
    l2: float = option(0.0, checks.number, "[0, inf)")
    l2_shrinkage: float = option(0.0, checks.number, "[0, inf)")
    beta: float = option(0.0, checks.number, "[0, inf)")

    def formula(self) -> Formula:
        return ftrl

    def moments(self) -> tuple[Moment, ...]:
        return Moment("sum", signed=False, initial=self.initial_accumulator_value), Moment("linear")

    def scalars(self, lr: float) -> tuple[float, ...]:
        return self.l1, 2 * self.l2, 2 * self.l2_shrinkage, self.beta, lr

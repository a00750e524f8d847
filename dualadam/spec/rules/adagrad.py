"""Adagrad.

s += g^2
w -= lr g / (sqrt(s) + eps)
"""

from dataclasses import dataclass
from typing import Any

from dualadam.spec import checks
from dualadam.spec.catch_up import Coasting, DecayOnly
from dualadam.spec.namespace import Array, Formula, xp
from dualadam.spec.rules.base import Moment, Rule, option


def adagrad(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    (total,) = moments
    eps, lr = coefficients
    total = total + square
    return weight - lr * (grad / (xp.sqrt(total) + eps)), (total,)


@dataclass(frozen=True, kw_only=True)
class Adagrad(Rule):
    """Adagrad."""

    name = "adagrad"

    eps: float = option(1e-10, checks.number, "(0, inf)")
    initial_accumulator_value: float = option(0.0, checks.number, "[0, inf)")
    rowwise: bool = option(False, checks.flag)

    def formula(self) -> Formula:
        return adagrad

    def moments(self) -> tuple[Moment, ...]:
        return (
            Moment(
                "sum", signed=False, can_be_rowwise=True, initial=self.initial_accumulator_value
            ),
        )

    def scalars(self, lr: Any) -> tuple[Any, ...]:
        return self.eps, lr

    def coasting(self) -> Coasting:
        return DecayOnly()

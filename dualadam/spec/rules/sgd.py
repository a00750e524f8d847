"""Plain gradient descent, which keeps no state.

w -= lr g
"""

from dataclasses import dataclass

from dualadam.spec.catch_up import DecayOnly, IdleSteps
from dualadam.spec.namespace import Array, Formula
from dualadam.spec.rules.base import Moment, Rule


def sgd(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    return weight - coefficients[0] * grad, moments


@dataclass(frozen=True, kw_only=True)
class SGD(Rule):
    """Plain gradient descent."""

    name = "sgd"

    def formula(self) -> Formula:
        return sgd

    def moments(self) -> tuple[Moment, ...]:
        return ()

    def scalars(self, lr: float) -> tuple[float, ...]:
        return (lr,)

    def _closed_form(self) -> IdleSteps:
        return DecayOnly()

"""The rules of Keras's own optimizers, where their state or their result differs from ours.

`lazify` runs them on the stock optimizer's slots.
"""

from dataclasses import dataclass

from dualadam.spec import checks
from dualadam.spec.namespace import Array, Formula, xp
from dualadam.spec.rules.adagrad import Adagrad
from dualadam.spec.rules.adam import average
from dualadam.spec.rules.adamax import Adamax
from dualadam.spec.rules.base import option
from dualadam.spec.rules.momentum import VelocityRule, dampened_momentum


def keras_adagrad(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    eps, lr = coefficients
    total = moments[0] + square
    return weight - lr * (grad / xp.sqrt(total + eps)), (total,)


def keras_adamax(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    rate1, beta2, _, eps, step_size = coefficients
    m = average(moments[0], grad, rate1)
    u = xp.maximum(beta2 * moments[1], xp.sqrt(square))
    return weight - step_size * (m / (u + eps)), (m, u)


@dataclass(frozen=True, kw_only=True)
class KerasAdagrad(Adagrad):
    """Epsilon is under the root."""

    def formula(self) -> Formula:
        return keras_adagrad


@dataclass(frozen=True, kw_only=True)
class KerasAdamax(Adamax):
    """The gradient's magnitude comes from `square`, since Keras 3 adds up a repeated id's."""

    def formula(self) -> Formula:
        return keras_adamax


@dataclass(frozen=True, kw_only=True)
class KerasMomentum(VelocityRule):
    """The velocity is the move itself, `a = momentum a - lr g`, so it keeps old learning rates."""

    nesterov: bool = option(False, checks.flag)

    def formula(self) -> Formula:
        return dampened_momentum

    def scalars(self, lr: float) -> tuple[float, ...]:
        mu = self.momentum
        return (mu, lr, -mu, -lr) if self.nesterov else (mu, 0.0, -1.0, -lr)

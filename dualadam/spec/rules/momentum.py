"""Heavy-ball and Nesterov momentum.

a = momentum a + (1 - dampening) g
w -= lr a                    # or, with Nesterov: w -= lr (g + momentum a)

As in torch, the first step has no dampening.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from dualadam.spec import checks
from dualadam.spec.catch_up import IdleSteps, decayed
from dualadam.spec.namespace import Array, Formula, share
from dualadam.spec.plan import Coefficients
from dualadam.spec.rules.base import Moment, Rule, option
from dualadam.spec.rules.sgd import SGD


def momentum(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    (velocity,) = moments
    mu, grad_rate, velocity_rate = coefficients
    velocity = mu * velocity + grad
    return weight - (grad_rate * grad + velocity_rate * velocity), (velocity,)


def dampened_momentum(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    mu, grad_rate, velocity_rate, undampened = coefficients
    moved = weight - grad_rate * grad
    return momentum(moved, undampened * grad, square, moments, (mu, mu - mu, velocity_rate))


def paused_momentum(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    return weight - coefficients[1] * grad, moments


def catch_up_momentum(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    (velocity,) = moments
    lost, keep, _, distance = scalars
    return weight - (share(lost, weight) + distance * velocity), (keep * velocity,)


def age_momentum(scalars: "Array", step: "Array") -> "Array":
    lost, keep, unused, distance = scalars
    _, kept, mu, velocity_rate = step
    return decayed(lost, step), keep * mu, unused, kept * distance + velocity_rate * (keep * mu)


class MomentumIdleSteps(IdleSteps):
    """The move is linear in the velocity, so one number for each age gives it exactly."""

    formula = catch_up_momentum
    ageing = age_momentum

    @property
    def blank(self) -> Sequence[float]:
        return 0.0, 1.0, 1.0, 0.0  # the third is unused, but Keras checkpoints hold it

    def step_scalars(self, coefficients: Coefficients) -> tuple[float, ...]:
        (_, rate), (mu, _, velocity_rate, *_) = coefficients
        return rate, 1 - rate, mu, velocity_rate


@dataclass(frozen=True, kw_only=True)
class VelocityRule(Rule):
    """A rule that moves by a mix of the gradient and the velocity. `scalars` gives the mix."""

    momentum: float = option(0.9, checks.number, "[0, 1)")

    def formula(self) -> Formula:
        return momentum

    def moments(self) -> tuple[Moment, ...]:
        return (Moment("momentum_buffer"),)

    def _closed_form(self) -> IdleSteps:
        return MomentumIdleSteps()


@dataclass(frozen=True, kw_only=True)
class Momentum(VelocityRule):
    """Heavy-ball and Nesterov momentum."""

    name = "momentum"
    makes_slots_late = True  # as torch's SGD does, once its momentum is not zero

    nesterov: bool = option(False, checks.flag)
    dampening: float = option(0.0, checks.number, "[0, 1]")

    @property
    def paused(self) -> bool:
        # Catch-up follows torch's SGD, which leaves the velocity alone while momentum is zero.
        return self.catch_up and not self.momentum

    def without_idle_state(self) -> Rule:
        return SGD(**{x.name: getattr(self, x.name) for x in fields(SGD)}) if self.paused else self

    def at_first_step(self, coefficients: Coefficients) -> Coefficients:
        if not self._is_dampened:
            return coefficients
        return coefficients._replace(update=(*coefficients.update[:-1], 1.0))

    @property
    def _is_dampened(self) -> bool:
        return bool(self.dampening and self.momentum)  # torch ignores it without momentum

    def formula(self) -> Formula:
        if self.paused:
            return paused_momentum
        return dampened_momentum if self._is_dampened else momentum

    def scalars(self, lr: float) -> tuple[float, ...]:
        if self.paused:
            return 1.0, lr, 0.0
        mu = self.momentum
        mix = (mu, lr, lr * mu) if self.nesterov else (mu, 0.0, lr)
        return (*mix, 1 - self.dampening) if self._is_dampened else mix

    def undoing(self, update: tuple[float, ...]) -> tuple[float, ...] | None:
        _, grad_rate, velocity_rate, *rest = update
        return None if grad_rate else (1.0, 0.0, -velocity_rate, *rest)

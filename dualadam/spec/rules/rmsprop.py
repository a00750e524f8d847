"""RMSprop, with centering and momentum. As torch has it:

    v = alpha v + (1 - alpha) g^2
    c = alpha c + (1 - alpha) g          # if centered, and otherwise zero
    a = momentum a + g / (sqrt(v - c^2) + eps)
    w -= lr a

TensorFlow puts `eps` under the root, and `lr` into `a`. `eps_mode` chooses both.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dualadam.spec import checks
from dualadam.spec.catch_up import IdleSteps, decayed
from dualadam.spec.namespace import Array, Formula, faded, is_finite, share, xp
from dualadam.spec.plan import Coefficients
from dualadam.spec.replay import Replay
from dualadam.spec.rules.adam import average, wide_average
from dualadam.spec.rules.base import Moment, Rule, option


def scaled(grad: "Array", variance: "Array", coefficients: "Array") -> "Array":
    _, _, inner_eps, outer_eps, inner_lr, _ = coefficients
    return inner_lr * (grad / (xp.sqrt(variance + inner_eps) + outer_eps))


def plain(grad: "Array", square: "Array", moments: "Array", coefficients: "Array") -> "Array":
    v = wide_average(moments[0], grad, square, coefficients[0])
    return scaled(grad, v, coefficients), (v,)


def by_row(grad: "Array", square: "Array", moments: "Array", coefficients: "Array") -> "Array":
    v = (moments[0] - share(coefficients[0], moments[0])) + coefficients[0] * square
    return scaled(grad, v, coefficients), (v,)


def centered(grad: "Array", square: "Array", moments: "Array", coefficients: "Array") -> "Array":
    v = wide_average(moments[0], grad, square, coefficients[0])
    c = average(moments[1], grad, coefficients[0])
    # Under a steady gradient, rounding can take this difference below zero.
    return scaled(grad, xp.where(is_finite(v), xp.abs(v - c * c), v), coefficients), (v, c)


def descend(weight: "Array", result: "Array", coefficients: "Array") -> "Array":
    step, averages = result
    return weight - coefficients[5] * step, averages


def accelerate(
    weight: "Array", result: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    step, averages = result
    velocity = coefficients[1] * moments[len(moments) - 1] + step
    return descend(weight, (velocity, averages + (velocity,)), coefficients)


def rmsprop(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    return descend(weight, plain(grad, square, moments, coefficients), coefficients)


def rmsprop_with_momentum(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    return accelerate(weight, plain(grad, square, moments, coefficients), moments, coefficients)


def centered_rmsprop(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    return descend(weight, centered(grad, square, moments, coefficients), coefficients)


def centered_rmsprop_with_momentum(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    return accelerate(weight, centered(grad, square, moments, coefficients), moments, coefficients)


def rowwise_rmsprop(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    return descend(weight, by_row(grad, square, moments, coefficients), coefficients)


def rowwise_rmsprop_with_momentum(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    return accelerate(weight, by_row(grad, square, moments, coefficients), moments, coefficients)


def catch_up_rmsprop(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    averages = ()
    for i in xp.static_range(len(moments)):
        averages = averages + (faded(scalars[1], moments[i]),)
    return weight - share(scalars[0], weight), averages


def catch_up_rmsprop_with_momentum(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    weight, averages = catch_up_rmsprop(weight, moments[: len(moments) - 1], scalars)
    velocity = moments[len(moments) - 1]
    return weight - scalars[3] * velocity, averages + (scalars[2] * velocity,)


def age_rmsprop(scalars: "Array", step: "Array") -> "Array":
    lost, keep_averages, keep_velocity, distance = scalars
    _, kept, alpha, mu, outer_lr = step
    moved = kept * distance + outer_lr * (keep_velocity * mu)
    return decayed(lost, step), keep_averages * alpha, keep_velocity * mu, moved


class RMSpropIdleSteps(IdleSteps):
    """The averages fade, and do not move the weight. The velocity moves it as momentum's does."""

    formula = catch_up_rmsprop
    ageing = age_rmsprop

    @property
    def blank(self) -> Sequence[float]:
        return 0.0, 1.0, 1.0, 0.0

    def step_scalars(self, coefficients: Coefficients) -> tuple[float, ...]:
        (_, rate), (fade, mu, *_, outer_lr) = coefficients
        return rate, 1 - rate, 1 - fade, mu, outer_lr


class RMSpropWithMomentumIdleSteps(RMSpropIdleSteps):
    formula = catch_up_rmsprop_with_momentum


class RMSpropReplay(Replay):
    def fading(self, update: tuple[float, ...]) -> Sequence[float]:
        return 1 - update[0], 0.0, 0.0


@dataclass(frozen=True, kw_only=True)
class RMSprop(Rule):
    """RMSprop, with centering and momentum."""

    name = "rmsprop"
    replay_type = RMSpropReplay

    alpha: float = option(0.99, checks.number, "[0, 1)")
    eps: float = option(1e-8, checks.number, "(0, inf)")
    momentum: float = option(0.0, checks.number, "[0, 1)")
    centered: bool = option(False, checks.flag)
    eps_mode: str = option("torch", checks.choice, ("tensorflow", "torch"))
    rowwise: bool = option(False, checks.flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.centered and self.rowwise:
            problem = (
                "needs an average of squares for each element, and not rowwise=True. Drop one."
            )
            raise checks.HyperparameterError("centered", problem)

    def formula(self) -> Formula:
        if self.rowwise:
            return rowwise_rmsprop_with_momentum if self.momentum else rowwise_rmsprop
        if self.momentum:
            return centered_rmsprop_with_momentum if self.centered else rmsprop_with_momentum
        return centered_rmsprop if self.centered else rmsprop

    def moments(self) -> tuple[Moment, ...]:
        moments = [Moment("square_avg", signed=False, can_be_rowwise=True)]
        if self.centered:
            moments.append(Moment("grad_avg"))
        if self.momentum:
            moments.append(Moment("momentum_buffer"))
        return tuple(moments)

    def scalars(self, lr: float) -> tuple[float, ...]:
        placed = (0.0, self.eps, 1.0, lr) if self.eps_mode == "torch" else (self.eps, 0.0, lr, 1.0)
        return 1 - self.alpha, self.momentum, *placed

    def _closed_form(self) -> IdleSteps:
        return RMSpropWithMomentumIdleSteps() if self.momentum else RMSpropIdleSteps()

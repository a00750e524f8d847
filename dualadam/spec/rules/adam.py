"""Adam, AdamW and AMSGrad.

    m = b1 m + (1 - b1) g
    v = b2 v + (1 - b2) g^2
    w -= lr sqrt(1 - b2^t) / (1 - b1^t) * m / (sqrt(v) + eps)

AMSGrad divides by the largest `v` so far. With torch's epsilon, `eps` is scaled by sqrt(1 - b2^t).
With b1 = 0, `m` is the gradient, so it need not be stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

from dualadam.spec import checks
from dualadam.spec.catch_up import IdleSteps, decayed
from dualadam.spec.namespace import Array, Formula, faded, is_finite, share, xp
from dualadam.spec.node_table import ADAM, AMSGRAD
from dualadam.spec.plan import Coefficients
from dualadam.spec.quadrature import Fading, Quadrature, add_term, gauss_sum
from dualadam.spec.replay import Replay
from dualadam.spec.rules.base import Moment, Rule, TwoMoments, option


def average(old: "Array", new: "Array", rate: "Array") -> "Array":
    # `rate` is 1 - beta. In float32, `beta * old` is inaccurate for a beta near one, and
    # `old + rate * (new - old)` for a beta near zero.
    return (old - rate * old) + rate * new


def wide_average(v: "Array", grad: "Array", square: "Array", rate: "Array") -> "Array":
    # Where `square` or `v` has overflowed, take torch's order of operations. That keeps `v` finite
    # for somewhat larger gradients, and lets an infinite one stay so without becoming NaN.
    usual = average(v, square, rate)
    return xp.where(is_finite(usual), usual, rate * grad * grad - (rate - 1) * v)


def move(weight: "Array", grad: "Array", m: "Array", v: "Array", coefficients: "Array") -> "Array":
    rate1, _, eps, step_size = coefficients
    m = average(m, grad, rate1)
    return weight - step_size * (m / (xp.sqrt(v) + eps)), m


def adam(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    v = average(moments[1], square, coefficients[1])
    weight, m = move(weight, grad, moments[0], v, coefficients)
    return weight, (m, v)


def wide_adam(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    v = wide_average(moments[1], grad, square, coefficients[1])
    weight, m = move(weight, grad, moments[0], v, coefficients)
    return weight, (m, v)


def amsgrad(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    v = average(moments[1], square, coefficients[1])
    v_max = xp.maximum(moments[2], v)
    weight, m = move(weight, grad, moments[0], v_max, coefficients)
    return weight, (m, v, v_max)


def wide_amsgrad(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    v = wide_average(moments[1], grad, square, coefficients[1])
    v_max = xp.maximum(moments[2], v)
    weight, m = move(weight, grad, moments[0], v_max, coefficients)
    return weight, (m, v, v_max)


# The old first moment gets a factor of zero in these four, so the gradient can stand in for it.
def adam_without_momentum(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    weight, after = adam(weight, grad, square, (grad, moments[0]), coefficients)
    return weight, after[1:]


def wide_adam_without_momentum(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    weight, after = wide_adam(weight, grad, square, (grad, moments[0]), coefficients)
    return weight, after[1:]


def amsgrad_without_momentum(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    weight, after = amsgrad(weight, grad, square, (grad, moments[0], moments[1]), coefficients)
    return weight, after[1:]


def wide_amsgrad_without_momentum(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    weight, after = wide_amsgrad(weight, grad, square, (grad, moments[0], moments[1]), coefficients)
    return weight, after[1:]


def debias_adam(step: "Array", coefficients: "Array") -> "Array":
    # expm1 keeps the digits of 1 - beta^step when this runs per row in float32.
    rate1, rate2, log_beta1, log_beta2, fixed_eps, scaled_eps, lr = coefficients
    root = xp.sqrt(-xp.expm1(step * log_beta2))
    return rate1, rate2, fixed_eps + scaled_eps * root, lr * root / -xp.expm1(step * log_beta1)


def catch_up_adam(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    m, v = moments
    lost = scalars[0]
    keep_m = scalars[1]
    keep_v = scalars[2]
    moved = share(lost, weight) + m * gauss_sum(xp.sqrt(v), scalars)
    return weight - moved, (keep_m * m, faded(keep_v, v))


def catch_up_amsgrad(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    m, v, v_max = moments
    weight, rest = catch_up_adam(weight, (m, v_max), scalars)
    return weight, (rest[0], faded(scalars[2], v), v_max)


def add_adam_term(scalars: "Array", age: "Array", step: "Array") -> "Array":
    return add_term(scalars, xp.sqrt(scalars[2]), step)


def add_amsgrad_term(scalars: "Array", age: "Array", step: "Array") -> "Array":
    return add_term(scalars, scalars[3], step)  # that scalar is one


def catch_up_without_momentum(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    return weight - share(scalars[0], weight), (faded(scalars[1], moments[0]),)


def catch_up_amsgrad_without_momentum(
    weight: "Array", moments: "Array", scalars: "Array"
) -> "Array":
    v, v_max = moments
    return weight - share(scalars[0], weight), (faded(scalars[1], v), v_max)


def age_without_momentum(scalars: "Array", step: "Array") -> "Array":
    return decayed(scalars[0], step), scalars[1] * step[1]


class IdleStepsWithoutMomentum(IdleSteps):
    """Only weight decay moves an idle row, while its second moment fades."""

    formula = catch_up_without_momentum
    ageing = age_without_momentum

    @property
    def blank(self) -> Sequence[float]:
        return 0.0, 1.0

    def step_scalars(self, coefficients: Coefficients) -> tuple[float, ...]:
        return coefficients.decay[1], 1 - coefficients.update[1]


class AmsgradIdleStepsWithoutMomentum(IdleStepsWithoutMomentum):
    formula = catch_up_amsgrad_without_momentum


class AdamIdleSteps(Quadrature):
    formula = catch_up_adam
    adding = add_adam_term
    power = 0.5
    node_table = ADAM

    @staticmethod
    def fading(update: tuple[float, ...]) -> Fading:
        rate1, rate2, eps, step_size = update
        return Fading(1 - rate1, 1 - rate2, eps, step_size)


class AmsgradIdleSteps(AdamIdleSteps):
    formula = catch_up_amsgrad
    adding = add_amsgrad_term
    power = 0.0  # the largest `v` so far does not fade
    node_table = AMSGRAD


class AdamReplay(Replay):
    def fading(self, update: tuple[float, ...]) -> Sequence[float]:
        return 0.0, 1 - update[1], 1.0


class ReplayWithoutMomentum(Replay):
    def fading(self, update: tuple[float, ...]) -> Sequence[float]:
        return 1 - update[1], 1.0


@dataclass(frozen=True, kw_only=True)
class Adam(TwoMoments):
    """Adam, AdamW and AMSGrad."""

    name = "adam"
    debias = debias_adam
    replay_type: ClassVar[type[Replay]] = AdamReplay

    amsgrad: bool = option(False, checks.flag)
    rowwise: bool = option(False, checks.flag)

    def formula(self) -> Formula:
        # SparseAdam and Keras overflow as the plain formulas do, which cost TensorFlow fewer ops.
        if self.eps_mode == "torch" and not self.rowwise:
            return wide_amsgrad if self.amsgrad else wide_adam
        return amsgrad if self.amsgrad else adam

    def moments(self) -> tuple[Moment, ...]:
        both = Moment("exp_avg"), Moment("exp_avg_sq", signed=False, can_be_rowwise=True)
        largest = Moment(
            "max_exp_avg_sq", signed=False, can_be_rowwise=True, starts_from="exp_avg_sq"
        )
        return (*both, largest) if self.amsgrad else both

    def scalars(self, lr: float) -> tuple[float, ...]:
        return 1 - self.beta1, 1 - self.beta2, *self.log_betas, *self.placed_eps, lr

    def undoing(self, update: tuple[float, ...]) -> tuple[float, ...] | None:
        _, _, eps, step_size = update
        return 0.0, 0.0, eps, -step_size

    def _closed_form(self) -> IdleSteps | None:
        kind = AmsgradIdleSteps if self.amsgrad else AdamIdleSteps
        return kind.cheapest(self.beta1, self.beta2, self.fewest_nodes)

    def without_unread_moments(self) -> Rule:
        # A user's subclass may have a formula that reads the first moment anyway.
        if self.beta1 or type(self) is not Adam:
            return self
        return AdamWithoutMomentum(**{x.name: getattr(self, x.name) for x in fields(self)})


@dataclass(frozen=True, kw_only=True)
class AdamWithoutMomentum(Adam):
    """Adam at beta1 = 0, with no first moment."""

    name = "adam"
    replay_type = ReplayWithoutMomentum

    def formula(self) -> Formula:
        return _WITHOUT_MOMENTUM[super().formula()]

    def moments(self) -> tuple[Moment, ...]:
        return super().moments()[1:]

    def undoing(self, update: tuple[float, ...]) -> None:
        return None  # The last move followed from the gradient, which is not kept.

    def _closed_form(self) -> IdleSteps:
        return AmsgradIdleStepsWithoutMomentum() if self.amsgrad else IdleStepsWithoutMomentum()


_WITHOUT_MOMENTUM: dict[Formula, Formula] = {
    adam: adam_without_momentum,
    wide_adam: wide_adam_without_momentum,
    amsgrad: amsgrad_without_momentum,
    wide_amsgrad: wide_amsgrad_without_momentum,
}
# How a user gets the first moment back, for the messages of both backends.
KEEP_FIRST_MOMENT = (
    "Adam keeps no first moment while beta1 has only been 0, so beta1 cannot rise later. Start "
    "the run with a beta1 of 1e-30, which takes the same steps and keeps it."
)

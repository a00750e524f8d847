"""The rules of Keras's own optimizers, where their state or their result differs from ours.

`lazify` runs them on the stock optimizer's slots.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dualadam.spec import checks
from dualadam.spec.catch_up import IdleSteps
from dualadam.spec.namespace import Array, Formula, sign, xp
from dualadam.spec.plan import Coefficients
from dualadam.spec.quadrature import Fading
from dualadam.spec.rules.adagrad import Adagrad
from dualadam.spec.rules.adam import Adam, AdamIdleSteps, AdamReplay, average, move
from dualadam.spec.rules.adamax import Adamax
from dualadam.spec.rules.base import Moment, Rule, TwoMoments, option
from dualadam.spec.rules.ftrl import Ftrl, ftrl
from dualadam.spec.rules.lion import Lion
from dualadam.spec.rules.momentum import VelocityRule, dampened_momentum
from dualadam.spec.rules.rmsprop import RMSpropIdleSteps


def _in_float32(x: float) -> float:
    """Keras casts a Python number to float32 first, even on its way to float64."""
    return float(np.float32(x))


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


def keras_lion(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    beta1, beta2, rate1, rate2, lr = coefficients
    (m,) = moments
    return weight - lr * sign(beta1 * m + rate1 * grad), (beta2 * m + rate2 * grad,)


def nadam(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    _, rate2, eps, _, grad_size = coefficients
    v = average(moments[1], square, rate2)
    weight, m = move(weight, grad, moments[0], v, coefficients[:4])
    return weight - grad_size * (grad / (xp.sqrt(v) + eps)), (m, v)


def debias_nadam(step: "Array", coefficients: "Array") -> "Array":
    beta1, rate2, log_beta2, log_warm_up, product, eps, lr = coefficients
    root = xp.sqrt(-xp.expm1(step * log_beta2))
    # The momentum warms up as `beta1 (1 - 0.96^step / 2)`.
    momentum = beta1 * (1 - xp.expm1(step * log_warm_up)) / 2
    next_momentum = beta1 * (1 - xp.expm1((step + 1) * log_warm_up)) / 2
    step_size = lr * root * next_momentum / (1 - product * next_momentum)
    grad_size = lr * root * (1 - momentum) / (1 - product)
    return 1 - beta1, rate2, eps * root, step_size, grad_size


def adadelta(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    rate, eps, lr = coefficients
    squares = average(moments[0], square, rate)
    ratio = (moments[1] + eps) / (squares + eps)
    moves = average(moments[1], ratio * square, rate)
    return weight - lr * (xp.sqrt(ratio) * grad), (squares, moves)


def catch_up_ftrl(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    zero = moments[0] - moments[0]
    return ftrl(weight, zero, zero, moments, scalars)


def age_ftrl(scalars: "Array", step: "Array") -> "Array":
    is_halted = scalars[0] - scalars[0] + step[4] == 0
    return tuple(xp.where(is_halted, old, new) for old, new in zip(scalars, step, strict=True))


class FtrlIdleSteps(IdleSteps):
    """Without shrinkage, an idle row keeps its state, from which each step computes its weight.

    So an age's scalars are just the coefficients of the latest step whose rate was not zero.
    """

    formula = catch_up_ftrl
    ageing = age_ftrl

    @property
    def blank(self) -> Sequence[float]:
        return [0.0] * 5

    def step_scalars(self, coefficients: Coefficients) -> tuple[float, ...]:
        return coefficients.update


class NadamIdleSteps(AdamIdleSteps):
    @staticmethod
    def fading(update: tuple[float, ...]) -> Fading:
        return AdamIdleSteps.fading(update[:4])


class AdadeltaIdleSteps(RMSpropIdleSteps):
    def step_scalars(self, coefficients: Coefficients) -> tuple[float, ...]:
        (_, decay), (rate, *_) = coefficients
        return decay, 1 - decay, 1 - rate, 0.0, 0.0


@dataclass(frozen=True, kw_only=True)
class KerasAdam(Adam):
    """The betas are rounded in the bias correction, which moves its first steps by 6e-6."""

    @functools.cached_property
    def log_betas(self) -> tuple[float, ...]:
        return self.log(_in_float32(self.beta1)), self.log(_in_float32(self.beta2))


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


@dataclass(frozen=True, kw_only=True)
class KerasLion(Lion):
    """A row moves at full speed until its momentum underflows, so that must fade as in Keras."""

    def formula(self) -> Formula:
        return keras_lion

    def scalars(self, lr: float) -> tuple[float, ...]:
        return self.beta1, self.beta2, *super().scalars(lr)


@dataclass(frozen=True, kw_only=True)
class KerasFtrl(Ftrl):
    """FTRL with a closed form. Files of our own `LazyFtrl` hold the histories of replay."""

    def _closed_form(self) -> IdleSteps | None:
        return None if self.l2_shrinkage else FtrlIdleSteps()


@dataclass(frozen=True, kw_only=True)
class KerasNadam(TwoMoments):
    """Adam with Nesterov's momentum. A row without a gradient moves as it does under Adam."""

    debias = debias_nadam
    replay_type = AdamReplay

    # The product of the momenta of all steps up to this one, which Keras keeps in a variable.
    momentum_product: float = option(0.0, checks.number, "[0, 1)")

    def formula(self) -> Formula:
        return nadam

    def moments(self) -> tuple[Moment, ...]:
        return Moment("exp_avg"), Moment("exp_avg_sq", signed=False)

    def scalars(self, lr: float) -> tuple[float, ...]:
        beta1 = _in_float32(self.beta1)
        beta2 = _in_float32(self.beta2)
        log_beta2 = math.log(beta2) if beta2 else -math.inf
        log_warm_up = math.log(_in_float32(0.96))
        return beta1, 1 - beta2, log_beta2, log_warm_up, self.momentum_product, self.eps, lr

    def _closed_form(self) -> IdleSteps | None:
        return NadamIdleSteps.cheapest(self.beta1, self.beta2, self.fewest_nodes)


@dataclass(frozen=True, kw_only=True)
class KerasAdadelta(Rule):
    """A row without a gradient stays, while its averages of squared gradients and moves fade."""

    alpha: float = option(0.95, checks.number, "[0, 1)")
    eps: float = option(1e-7, checks.number, "(0, inf)")

    def formula(self) -> Formula:
        return adadelta

    def moments(self) -> tuple[Moment, ...]:
        return Moment("square_avg", signed=False), Moment("acc_delta", signed=False)

    def scalars(self, lr: float) -> tuple[float, ...]:
        return 1 - self.alpha, self.eps, lr

    def _closed_form(self) -> IdleSteps:
        return AdadeltaIdleSteps()

"""Adamax: Adam with a fading maximum in place of the second moment.

    m = b1 m + (1 - b1) g
    u = max(b2 u, |g|)
    w -= lr / (1 - b1^t) * m / (u + eps)

torch adds `eps` to `|g|`, and not to `u`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dualadam.spec.catch_up import decayed
from dualadam.spec.namespace import Array, Formula, share, xp
from dualadam.spec.node_table import ADAMAX, FLOORED_ADAMAX
from dualadam.spec.quadrature import TINY, Fading, Quadrature, add_term, gauss_sum
from dualadam.spec.replay import Replay, scale
from dualadam.spec.rules.adam import average
from dualadam.spec.rules.base import Moment, TwoMoments


def adamax(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    m, u = moments
    rate1, beta2, inner_eps, outer_eps, step_size = coefficients
    m = average(m, grad, rate1)
    u = xp.maximum(beta2 * u, xp.abs(grad) + inner_eps)
    return weight - step_size * (m / (u + outer_eps)), (m, u)


def debias_adamax(step: "Array", coefficients: "Array") -> "Array":
    rate1, beta2, log_beta1, inner_eps, outer_eps, lr = coefficients
    return rate1, beta2, inner_eps, outer_eps, lr / -xp.expm1(step * log_beta1)


def catch_up_adamax(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    m, u = moments
    lost = scalars[0]
    keep_m = scalars[1]
    keep_u = scalars[2]
    return weight - (share(lost, weight) + m * gauss_sum(u, scalars)), (keep_m * m, keep_u * u)


def catch_up_floored_adamax(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    m, u = moments
    lost = scalars[0]
    keep_m = scalars[1]
    keep_u = scalars[2]
    floor = scalars[3]
    u = xp.maximum(u, floor)
    negated = -(scalars[4] / u + scalars[5])  # the least line is the greatest negated one
    for k in xp.static_range(6, len(scalars), 2):
        negated = xp.maximum(negated, -(scalars[k] / u + scalars[k + 1]))
    return weight - (share(lost, weight) - m * negated), (keep_m * m, xp.maximum(keep_u * u, floor))


def scale_adamax(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    weight, scaled = scale(weight, moments, scalars)
    # With torch's epsilon, `u` stops falling there. Only at age zero is the factor on `m` one.
    floor = scalars[7] - scalars[1] * scalars[7]
    return weight, (scaled[0], xp.maximum(scaled[1], floor))


def add_adamax_term(scalars: "Array", age: "Array", step: "Array") -> "Array":
    return add_term(scalars, scalars[2], step)


def fade_lines(scalars: "Array", step: "Array") -> "Array":
    kept = step[1]
    beta1 = step[2]
    beta2 = step[3]
    eps = step[4]
    floor = xp.maximum(beta2 * scalars[3], eps)
    result = (decayed(scalars[0], step), scalars[1] * beta1, scalars[2] * beta2, floor)
    for k in xp.static_range(4, len(scalars)):
        result = result + (kept * scalars[k],)
    return result


def add_to_lines(scalars: "Array", age: "Array", step: "Array") -> "Array":
    step_size = step[5]
    tiny = step[6]
    switches = step[7:]
    push = step_size * scalars[1]
    floor = scalars[3]
    falling = push / (scalars[2] + tiny)
    floored = push / floor
    result = scalars[:4]
    for k in xp.static_range(len(switches)):
        slope = scalars[4 + 2 * k]
        intercept = scalars[5 + 2 * k]
        early = age < switches[k]
        result = result + (xp.where(early, slope + falling, slope),)
        result = result + (xp.where(early, intercept, intercept + floored),)
    return result


class AdamaxIdleSteps(Quadrature):
    formula = catch_up_adamax
    adding = add_adamax_term
    power = 1.0
    node_table = ADAMAX

    @staticmethod
    def fading(update: tuple[float, ...]) -> Fading:
        rate1, beta2, inner_eps, outer_eps, step_size = update
        return Fading(1 - rate1, beta2, inner_eps + outer_eps, step_size)


class FlooredAdamaxIdleSteps(AdamaxIdleSteps):
    """With torch's epsilon, `u` stops falling at `eps`. That kink defeats a Gauss rule.

    In the notation of `quadrature`, step `j` moves the weight by `a_j M_j / max(u U_j, eps)`. If
    the floor is reached at step `s`, the sum is a line in `1 / u`:

        (sum_{j < s} a_j M_j / U_j) / u  +  sum_{j >= s} a_j M_j / eps

    Any other `s` gives more, so the sum is the least of these lines. Each node keeps the slope and
    the intercept for one `s`. The fourth scalar is the floor.
    """

    formula = catch_up_floored_adamax
    ageing = fade_lines
    adding = add_to_lines
    node_table = FLOORED_ADAMAX

    @property
    def blank(self) -> Sequence[float]:
        return [0.0, 1.0, 1.0, TINY] + [0.0] * 2 * self.nodes

    def pack(self, rate: float, fading: Fading) -> tuple[float, ...]:
        # The lines' values of `s` lie closest where the momentum is still large.
        shares = (k / (self.nodes - 1) for k in range(self.nodes - 1))
        switches = (-self.window / 8 * math.log1p(-share) for share in shares)
        return rate, 1 - rate, *fading, TINY, *switches, math.inf


class AdamaxReplay(Replay):
    formula = scale_adamax

    def fading(self, update: tuple[float, ...]) -> Sequence[float]:
        return 0.0, update[1]


@dataclass(frozen=True, kw_only=True)
class Adamax(TwoMoments):
    """Adam with a fading maximum in place of the second moment."""

    name = "adamax"
    debias = debias_adamax
    replay_type = AdamaxReplay

    def formula(self) -> Formula:
        return adamax

    def moments(self) -> tuple[Moment, ...]:
        return Moment("exp_avg"), Moment("exp_inf", signed=False)

    def scalars(self, lr: float) -> tuple[float, ...]:
        outer, inner = self.placed_eps
        return 1 - self.beta1, self.beta2, self.log_betas[0], inner, outer, lr

    def undoing(self, update: tuple[float, ...]) -> tuple[float, ...]:
        *_, outer_eps, step_size = update
        return 0.0, 1.0, 0.0, outer_eps, -step_size

    def _closed_form(self) -> Quadrature | None:
        kind = FlooredAdamaxIdleSteps if self.eps_mode == "torch" else AdamaxIdleSteps
        return kind.cheapest(self.beta1, self.beta2, self.fewest_nodes)

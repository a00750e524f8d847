"""Adamax: Adam with a fading maximum in place of the second moment.

    m = b1 m + (1 - b1) g
    u = max(b2 u, |g|)
    w -= lr / (1 - b1^t) * m / (u + eps)

torch adds `eps` to `|g|`, and not to `u`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualadam.spec.namespace import Array, Formula, xp
from dualadam.spec.quadrature import TINY, Fading, Quadrature, gauss_sum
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


def coast_adamax(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    m, u = moments
    lost, keep_m, keep_u = scalars[0], scalars[1], scalars[2]
    return weight - (lost * weight + m * gauss_sum(u, scalars)), (keep_m * m, keep_u * u)


def coast_floored_adamax(weight: "Array", moments: "Array", scalars: "Array") -> "Array":
    m, u = moments
    lost, keep_m, keep_u, floor = scalars[0], scalars[1], scalars[2], scalars[3]
    u = xp.maximum(u, floor)
    negated = -(scalars[4] / u + scalars[5])  # the least line is the greatest negated one
    for k in xp.static_range(6, len(scalars), 2):
        negated = xp.maximum(negated, -(scalars[k] / u + scalars[k + 1]))
    return weight - (lost * weight - m * negated), (keep_m * m, xp.maximum(keep_u * u, floor))


class AdamaxCoasting(Quadrature):
    formula = coast_adamax
    power = 1.0

    @staticmethod
    def fading(update: tuple[Any, ...]) -> Fading:
        rate1, beta2, inner_eps, outer_eps, step_size = update
        return Fading(1 - rate1, beta2, inner_eps + outer_eps, step_size)

    @staticmethod
    def moments(m: Array, u: Array) -> tuple[Array, ...]:
        return m, u


class FlooredAdamaxCoasting(AdamaxCoasting):
    """With torch's epsilon, `u` stops falling at `eps`. That kink defeats a Gauss rule.

    In the notation of `quadrature`, step `j` moves the weight by `a_j M_j / max(u U_j, eps)`. If
    the floor is reached at step `s`, the sum is a line in `1 / u`:

        (sum_{j < s} a_j M_j / U_j) / u  +  sum_{j >= s} a_j M_j / eps

    Any other `s` gives more, so the sum is the least of these lines. Each node keeps the slope and
    the intercept for one `s`. The fourth scalar is the floor.
    """

    formula = coast_floored_adamax

    @property
    def at_rest(self) -> Sequence[float]:
        return [1.0, 1.0, TINY] + [0.0] * 2 * self.nodes

    def add_term(
        self,
        arrays: Any,
        extra: Array,
        sums: Array,
        kept: Array,
        left: Array,
        push: Array,
        step: Fading,
    ) -> tuple[Array, Array]:
        floor, window = arrays.maximum(step.beta2 * extra, step.eps), self.window
        slopes, intercepts = self._line_masks()
        young = kept * sums[:, :window] + slopes * (push / left)
        young = young + intercepts * (push / floor[:window])
        return floor, arrays.concatenate([young, kept * sums[:, window:]], 1)

    def _line_masks(self) -> tuple[Array, Array]:
        """For each scalar and age, whether a step adds to it as a slope, or as an intercept."""
        # The lines' values of `s` lie closest where the momentum is still large.
        shares = np.arange(self.nodes - 1) / (self.nodes - 1)
        switches = np.append(-self.window / 8 * np.log1p(-shares), np.inf)
        falling = np.arange(self.window) < switches[:, None]
        masks = np.zeros((2, 2 * self.nodes, self.window))
        masks[0, 0::2], masks[1, 1::2] = falling, ~falling
        return masks[0], masks[1]

    def trial(self, beta1: float, fall: float) -> tuple[Array, Array, Array, Array]:
        ages = np.arange(1, self.window + 1)[:, None]
        u = fall ** -np.geomspace(0.1, self.window, 200)  # reaching the floor at any step
        m = u - 1  # as large as the gradient that set `u`
        exact = m * (beta1**ages / np.maximum(u * fall**ages, 1)).sum(0)
        return m, u, exact, beta1 / (1 - beta1)  # errors count against a full-sized move


@dataclass(frozen=True, kw_only=True)
class Adamax(TwoMoments):
    """Adam with a fading maximum in place of the second moment."""

    name = "adamax"
    debias = debias_adamax

    def formula(self) -> Formula:
        return adamax

    def moments(self) -> tuple[Moment, ...]:
        return Moment("exp_avg"), Moment("exp_inf", signed=False)

    def scalars(self, lr: Any) -> tuple[Any, ...]:
        outer, inner = self.placed_eps
        return 1 - self.beta1, self.beta2, self.log_betas[0], inner, outer, lr

    def coasting(self) -> Quadrature:
        kind = FlooredAdamaxCoasting if self.eps_mode == "torch" else AdamaxCoasting
        return kind.cheapest(self.beta1, self.beta2, self.fewest_nodes)

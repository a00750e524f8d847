"""Catch-up: what a dense optimizer does to a row over the steps that do not list it.

The row's moments only fade, and its weight coasts by `m * sum_j W_j / (u x_j + 1)`, where `u` is
the row's own denominator and `W_j`, `x_j` depend on the steps alone. A *history* holds, for each
age (steps since a row was last current), a few scalars that stand for that sum. `advance` ages
the history by one step, and a *coast* formula applies one age's scalars to a row.
docs/catch-up.md has the derivation.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dualadam.spec import formulas
from dualadam.spec.checks import HyperparameterError
from dualadam.spec.namespace import Array, Formula, xp
from dualadam.spec.plan import Coefficients

AGES = 4096  # the length of a history. A slow sweep keeps every row younger than this.
ACCURACY = 5e-6  # of one coast, relative to its length
_NODE_COUNTS = (4, 6, 8, 12, 16)
_TINY = 1e-30

# The formulas keep to the language of `formulas`. `scalars` are the share of the weight lost to
# decay, the factors on the two moments, one more number, and then a pair for each node.


def _gauss_sum(u: "Array", scalars: "Array") -> "Array":
    """The Gauss quadrature of the sum, as the continued fraction of its Jacobi matrix."""
    one = scalars[3]
    tail = scalars[len(scalars) - 1]
    for k in xp.static_range(len(scalars) - 2, 4, -2):
        tail = scalars[k - 1] - scalars[k] * (scalars[k] * u / (one + u * tail))
    return scalars[4] * scalars[4] * (tail / (one + u * tail))


def coast_adam(weight: "Array", slots: "Array", scalars: "Array") -> "Array":
    m, v = slots
    moved = m * _gauss_sum(xp.sqrt(v), scalars)
    return weight - (scalars[0] * weight + moved), (scalars[1] * m, scalars[2] * v)


def coast_amsgrad(weight: "Array", slots: "Array", scalars: "Array") -> "Array":
    m, v, v_max = slots
    moved = m * _gauss_sum(xp.sqrt(v_max), scalars)
    return weight - (scalars[0] * weight + moved), (scalars[1] * m, scalars[2] * v, v_max)


def coast_adamax(weight: "Array", slots: "Array", scalars: "Array") -> "Array":
    m, u = slots
    moved = m * _gauss_sum(u, scalars)
    return weight - (scalars[0] * weight + moved), (scalars[1] * m, scalars[2] * u)


def coast_floored_adamax(weight: "Array", slots: "Array", scalars: "Array") -> "Array":
    # torch's `u` stops falling at epsilon, so the sum is the least of several lines in 1 / u.
    m, u = slots
    u = xp.maximum(u, scalars[3])
    negated = -(scalars[4] / u + scalars[5])
    for k in xp.static_range(6, len(scalars), 2):
        negated = xp.maximum(negated, -(scalars[k] / u + scalars[k + 1]))
    faded = scalars[1] * m, xp.maximum(scalars[2] * u, scalars[3])
    return weight - (scalars[0] * weight - m * negated), faded


def coast_momentum(weight: "Array", slots: "Array", scalars: "Array") -> "Array":
    (velocity,) = slots
    return weight - (scalars[0] * weight + scalars[3] * velocity), (scalars[1] * velocity,)


@dataclasses.dataclass(frozen=True)
class Coasting:
    """How one rule is caught up. A history is a float64 array of shape `(columns, AGES)`."""

    formula: Formula
    nodes: int = 0
    window: int = 0  # the ages at which a step still adds to the sum

    @property
    def columns(self) -> int:
        return 4 + 2 * self.nodes

    def covers(self, other: "Coasting") -> bool:
        """Whether a history of this kind is accurate enough where `other` is asked for."""
        same = self.formula is other.formula
        return same and self.nodes >= other.nodes and self.window >= other.window

    def new_history(self, ages: int = AGES) -> Array:
        """A history in which every age changes nothing."""
        fourth = {coast_momentum: 0.0, coast_floored_adamax: _TINY}.get(self.formula, 1.0)
        column = np.array([0.0, 1.0, 1.0, fourth] + [0.0] * 2 * self.nodes)
        return np.repeat(column[:, None], ages, axis=1)

    def advance(self, arrays: Any, history: Array, coefficients: Coefficients) -> Array:
        """`history` after one more step. `arrays` has NumPy's `concatenate`, `stack` and more."""
        lost, keep_m, keep_v, fourth = (history[i, :-1] for i in range(4))
        rate = coefficients.decay[1]
        lost, keep = lost + rate * (1 - lost), 1 - rate
        if self.formula is coast_momentum:
            mu, _, velocity_rate = coefficients.update
            keep_m = keep_m * mu
            aged = arrays.stack([lost, keep_m, keep_v, keep * fourth + velocity_rate * keep_m])
            return arrays.concatenate([history[:, :1], aged], 1)

        if self.formula in (coast_adam, coast_amsgrad):
            rate1, rate2, eps, step_size = coefficients.update
            beta2 = 1 - rate2
        else:
            rate1, beta2, inner_eps, outer_eps, step_size = coefficients.update
            eps = inner_eps + outer_eps
        keep_m, keep_v, window = keep_m * (1 - rate1), keep_v * beta2, self.window
        # What is left of the row's denominator `u` at this step.
        power = {coast_adam: 0.5, coast_amsgrad: 0.0}.get(self.formula, 1.0)
        left, push = keep_v[:window] ** power + _TINY, step_size * keep_m[:window]
        young, old = history[4:, :window], history[4:, window:-1]
        if self.formula is coast_floored_adamax:
            fourth = arrays.maximum(beta2 * fourth, eps)
            falls, floored = self._line_masks()
            young = keep * young + falls * (push / left) + floored * (push / fourth[:window])
            old = keep * old
        else:
            rows = [young[i] for i in range(2 * self.nodes)]
            rows[0] = rows[0] * keep**0.5
            young = arrays.stack(_add_point(arrays, rows, left / eps, push / left))
            old = arrays.concatenate([old[:1] * keep**0.5, old[1:]], 0)
        factors = arrays.stack([lost, keep_m, keep_v, fourth])
        aged = arrays.concatenate([factors, arrays.concatenate([young, old], 1)], 0)
        return arrays.concatenate([history[:, :1], aged], 1)

    def _line_masks(self) -> tuple[Array, Array]:
        """Line k takes `u` to fall for its first few steps, and to rest at epsilon after them."""
        shares = np.arange(self.nodes - 1) / (self.nodes - 1)
        switches = np.append(-self.window / 8 * np.log1p(-shares), np.inf)
        falls = np.arange(self.window) < switches[:, None]
        masks = np.zeros((2, 2 * self.nodes, self.window))
        masks[0, 0::2], masks[1, 1::2] = falls, ~falls
        return masks[0], masks[1]


def _add_point(arrays: Any, jacobi: Sequence[Array], x: Array, weight: Array) -> list[Array]:
    """Add one point to measures given as Jacobi matrices, keeping their size.

    `jacobi` is the root of the total weight, then diagonal and off-diagonal entries in turn. The
    point enters as an extra node, which plane rotations chase off the end. That keeps as many
    moments as the Gauss rule of the whole measure would.
    """
    result = []
    link, diagonal, cross = arrays.sqrt(weight), x, 0.0  # the extra node's entries
    coupling = jacobi[0]
    for k in range(1, len(jacobi), 2):
        norm = arrays.sqrt(link * link + coupling * coupling)
        none = norm < _TINY**4
        safe = arrays.where(none, 1 + norm, norm)
        cos, sin = arrays.where(none, safe, link) / safe, coupling / safe
        gap = jacobi[k] - diagonal
        shift = sin * (sin * gap + 2 * cos * cross)
        result += [norm, diagonal + shift]
        if k + 1 < len(jacobi):
            link = cos * sin * gap + (cos - sin) * (cos + sin) * cross
            diagonal = jacobi[k] - shift
            coupling, cross = sin * jacobi[k + 1], cos * jacobi[k + 1]
    return result


def sweep(step: Array, rows: int) -> tuple[Array, int]:
    """The first row and the number of rows to bring up to date at `step`, whether listed or not."""
    count = -(-rows // (AGES - 1))
    return step % (AGES - 1) * count, count


def coasting_for(rule: Any) -> Coasting:
    """The cheapest way to catch `rule` up accurately. Raises if there is none."""
    update, _ = rule.formula()
    if update is formulas.momentum:
        return Coasting(coast_momentum)
    formula = {formulas.adam: coast_adam, formulas.amsgrad: coast_amsgrad}.get(update) or (
        coast_floored_adamax if rule.eps_mode == "torch" else coast_adamax
    )
    # Betas are rounded the hard way to a grid, so that a schedule meets few new ones.
    beta1, beta2 = _on_grid(rule.beta1, math.floor), _on_grid(rule.beta2, math.ceil)
    # torch's epsilon grows quickly over the first steps, which four nodes follow only to 4e-5.
    fewest = 6 if rule.eps_mode == "torch" else 4
    if coasting := _search(formula, beta1, beta2, fewest):
        return coasting
    raise HyperparameterError(
        "catch_up",
        f"cannot follow betas of ({rule.beta1}, {rule.beta2}) accurately: momentum must fade well "
        "before the second moment does. Lower the first beta, or raise the second.",
    )


def _on_grid(beta: float, rounding: Any) -> float:
    return float(1 - 2 ** (rounding(16 * math.log2(1 - beta)) / 16))


@functools.cache
def _search(formula: Formula, beta1: float, beta2: float, fewest: int) -> Coasting | None:
    fall = {coast_adam: beta2**0.5, coast_amsgrad: 1.0}.get(formula, beta2)  # of `u` in a step
    if beta1 >= fall * 1e-8 ** (1 / (AGES - 1)):
        return None
    needed = math.log(1e-8) / math.log(max(beta1 / fall, 0.1))
    window = min(2 ** math.ceil(math.log2(needed)), AGES - 1)

    # Try each size on one long gap, with a step size and an epsilon of one.
    ages = np.arange(1, window + 1)[:, None]
    if formula is coast_floored_adamax:
        u = fall ** -np.geomspace(0.1, window, 200)
        m = u - 1  # as large as the gradient that set `u`
        exact = m * (beta1**ages / np.maximum(u * fall**ages, 1)).sum(0)
    else:
        m = u = np.geomspace(1e-3, 1e9, 200)
        exact = m * (beta1**ages / (u * fall**ages + 1)).sum(0)
    slots = {coast_adam: (m, u * u), coast_amsgrad: (m, u, u * u)}.get(formula, (m, u))
    adam_like = formula in (coast_adam, coast_amsgrad)
    step = Coefficients((1, 0), (1 - beta1, *((1 - beta2, 1) if adam_like else (beta2, 1, 0)), 1))
    for nodes in _NODE_COUNTS[_NODE_COUNTS.index(fewest) :]:
        coasting = Coasting(formula, nodes, window)
        history = coasting.new_history(window + 1)
        for _ in range(window):
            history = coasting.advance(np, history, step)
        weight, _ = formula(0.0, slots, history[:, -1])
        scale = beta1 / (1 - beta1) if formula is coast_floored_adamax else exact
        if (np.abs(weight + exact) <= ACCURACY * scale).all():
            return coasting
    return None

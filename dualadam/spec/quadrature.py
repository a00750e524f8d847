"""Catch-up for rules that divide by a second moment, by Gauss quadrature.

Let a row have momentum `m` and denominator `u` (for Adam, the root of `v`). After `j` steps without
a gradient they have faded to `m * M_j` and `u * U_j`. With step size `a_j`, and with `D_j` the
share of that step's move which later weight decay leaves, the weight travels

    m * sum_j D_j a_j M_j / (u U_j + eps_j)  =  m * sum_j w_j x_j / (u x_j + 1)

    where  x_j = U_j / eps_j  and  w_j = D_j a_j M_j / U_j.

The points `x_j` and their weights `w_j` are the same for every row, so the sum is the integral of
`x / (u x + 1)` against one positive measure. A Gauss rule with a few *nodes* computes that
accurately for any `u`. The rule is kept as the measure's Jacobi matrix `J`, which is symmetric and
tridiagonal, in the order

    root of the total weight, d_0, e_1, d_1, e_2, d_2, ...

with `d` the diagonal and `e` the entries beside it. The weights `w_j` fall geometrically, so only
the first `window` steps of a gap add a point.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from dualadam.spec.catch_up import AGES, IdleSteps, decayed
from dualadam.spec.namespace import Array, is_finite, xp
from dualadam.spec.node_table import NodeTable
from dualadam.spec.plan import Coefficients

TINY = 1e-30
_NEGLIGIBLE = 1e-8  # a point whose weight has fallen by this factor is left out


def gauss_sum(u: "Array", scalars: "Array") -> "Array":
    """The distance travelled per unit of momentum: total weight times `[J (u J + 1)^-1]_00`.

    Eliminating the nodes from the last to the first makes that a continued fraction:

        t_last = d_last,    t_k = d_k - e_{k+1}^2 u / (1 + u t_{k+1}),    sum = W t_0 / (1 + u t_0)

    That overflows where `u` is huge or epsilon is tiny, and there the sum is just `W / u`.
    """
    one = scalars[3]
    root_weight = scalars[4]
    t = scalars[len(scalars) - 1]
    for k in xp.static_range(len(scalars) - 2, 4, -2):
        d = scalars[k - 1]
        e = scalars[k]
        t = d - e * (e * u / (one + u * t))
    denominator = one + u * t
    in_range = is_finite(denominator)
    divisor = xp.where(in_range, denominator, xp.where(u == 0, one, u))
    return root_weight * root_weight * (xp.where(in_range, t, one) / divisor)


def add_point(jacobi: "Array", x: "Array", weight: "Array", negligible: "Array") -> "Array":
    """Add the point `x` with `weight` to a measure given as a Jacobi matrix, keeping its size.

    The point enters as an extra node, linked only to the root. One plane rotation for each node
    restores the tridiagonal form, and moves the extra node a place further, until it falls off the
    end. What is left is the Gauss rule of the old rule and the new point together.
    """
    result = ()
    # The extra node's link to the node before, its diagonal entry, and its link to node `k`.
    link = xp.sqrt(weight)
    diagonal = x
    cross = negligible * 0
    coupling = jacobi[0]  # between the node before and node `k`
    for k in xp.static_range(1, len(jacobi), 2):
        # The rotation that gathers both links in one:  e = sqrt(link^2 + coupling^2).
        norm = xp.sqrt(link * link + coupling * coupling)
        unlinked = norm < negligible  # then rotate by zero
        safe = xp.where(unlinked, norm + 1, norm)
        cos = xp.where(unlinked, safe, link) / safe
        sin = coupling / safe
        # It turns the block [[diagonal, cross], [cross, d]] into one with `shift` moved from its
        # second diagonal entry to its first:  shift = sin^2 (d - diagonal) + 2 sin cos cross.
        gap = jacobi[k] - diagonal
        shift = sin * (sin * gap + cos * 2 * cross)
        result = result + (norm, diagonal + shift)
        if k + 1 < len(jacobi):
            link = cos * sin * gap + (cos - sin) * (cos + sin) * cross
            diagonal = jacobi[k] - shift
            coupling = sin * jacobi[k + 1]
            cross = cos * jacobi[k + 1]
    return result


def fade(scalars: "Array", step: "Array") -> "Array":
    root_kept = step[1]
    beta1 = step[2]
    beta2 = step[3]
    keep_m = scalars[1] * beta1
    keep_v = scalars[2] * beta2
    root_weight = scalars[4] * root_kept  # decay scales every weight so far
    return (decayed(scalars[0], step), keep_m, keep_v, scalars[3], root_weight) + scalars[5:]


def add_term(scalars: "Array", keep_u: "Array", step: "Array") -> "Array":
    """Add this step's point. `keep_u` is the factor that `u` has faded by."""
    eps = step[4]
    step_size = step[5]
    tiny = step[6]
    negligible = step[7]
    left = keep_u + tiny  # U_j
    push = step_size * scalars[1]  # a_j M_j
    return scalars[:4] + add_point(scalars[4:], left / eps, push / left, negligible)


class Fading(NamedTuple):
    """One step of an adaptive rule, as a row without a gradient sees it."""

    beta1: Array
    beta2: Array
    eps: Array
    step_size: Array


@dataclasses.dataclass(frozen=True)
class Quadrature(IdleSteps):
    """An age's scalars are: decay, the factors on the two moments, a one, and the Jacobi matrix."""

    ageing = fade
    power: ClassVar[float]  # `u` fades as the second moment's factor to this power
    node_table: ClassVar[NodeTable]

    nodes: int
    window: int

    @staticmethod
    def fading(update: tuple[float, ...]) -> Fading:
        """What matters here of the rule's coefficients."""
        raise NotImplementedError

    @property
    def blank(self) -> Sequence[float]:
        return [0.0, 1.0, 1.0, 1.0] + [0.0] * 2 * self.nodes

    @property
    def young(self) -> int:
        return self.window

    def covers(self, other: IdleSteps) -> bool:
        if type(other) is not type(self):
            return False
        return self.nodes >= other.nodes and self.window >= other.window

    def follows(self, rate: float) -> bool:
        return rate <= 1  # or earlier moves change sign, and a Gauss rule needs positive weights

    def step_scalars(self, coefficients: Coefficients) -> tuple[float, ...]:
        return self.pack(coefficients.decay[1], self.fading(coefficients.update))

    def pack(self, rate: float, fading: Fading) -> tuple[float, ...]:
        """`step_scalars` for a step with this rate of decay."""
        return rate, abs(1 - rate) ** 0.5, *fading, TINY, TINY**4

    @classmethod
    def cheapest(cls, beta1: float, beta2: float, fewest_nodes: int) -> "Quadrature | None":
        """The one with the fewest nodes that is accurate for these betas.

        There is none unless momentum fades well before the second moment does. `fewest_nodes` is
        4 or 6.
        """
        # Betas are rounded to the table's grid the hard way: beta1 up and beta2 down.
        first = math.ceil(_grid_position(beta1))
        second = math.floor(_grid_position(beta2))
        window = cls.window_for(grid_beta(first), grid_beta(second))
        if window is None:
            return None
        nodes = cls.node_table.nodes(first, second)
        return None if nodes is None else cls(max(nodes, fewest_nodes), window)

    @classmethod
    def window_for(cls, beta1: float, beta2: float) -> int | None:
        """The steps that add a point, or None if the weights outlast the history."""
        fall = beta2**cls.power  # The weights fall as (beta1 / fall)^j.
        if beta1 >= fall * _NEGLIGIBLE ** (1 / (AGES - 1)):
            return None
        needed = math.log(_NEGLIGIBLE) / math.log(max(beta1 / fall, 0.1))
        return min(1 << math.ceil(math.log2(needed)), AGES - 1)


def grid_beta(index: float) -> float:
    """The beta at `index` of the grid, on which `1 - beta` halves every 16 indices."""
    return 1 - math.pow(2, -index / 16)


def _grid_position(beta: float) -> float:
    return -16 * math.log2(1 - beta)

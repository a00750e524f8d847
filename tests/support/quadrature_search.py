"""The numerical search whose results `dualadam.spec.node_table` holds.

It tries each number of nodes on many cells of the grid of betas at once. A quadrature passes if
it catches up 200 rows of all sizes accurately over its whole window, with a step size and an
epsilon of one.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualadam.spec.node_table import NODE_COUNTS
from dualadam.spec.quadrature import TINY, Fading, Quadrature, grid_beta
from dualadam.spec.rules.adam import AdamIdleSteps, AmsgradIdleSteps
from dualadam.spec.rules.adamax import AdamaxIdleSteps, FlooredAdamaxIdleSteps

# Each kind of quadrature, by the name of its table.
KINDS = {
    "ADAM": AdamIdleSteps,
    "AMSGRAD": AmsgradIdleSteps,
    "ADAMAX": AdamaxIdleSteps,
    "FLOORED_ADAMAX": FlooredAdamaxIdleSteps,
}
ACCURACY = 5e-6  # of one catch-up, relative to the distance that it moves
LAST_INDEX = 16 * 53  # that of the greatest float below one
_CHUNK = 4096  # This many cells keep the arrays in the processor's cache.

Floats = NDArray[np.float64]
Cell = tuple[int, int]  # the grid indices of beta1 and beta2


class Trial(NamedTuple):
    """Rows to try the accuracy on, their exact distances, and the scale of their errors."""

    m: Floats
    u: Floats
    exact: Floats
    scale: Floats


def search(kind: type[Quadrature], cells: Iterable[Cell], fewest: int) -> dict[Cell, Quadrature]:
    """The cheapest accurate quadrature of at least `fewest` nodes, for the cells that have one."""
    by_window = defaultdict(list)
    for cell in cells:
        window = kind.window_for(*map(grid_beta, cell))
        if window is not None:
            by_window[window].append(cell)
    found = {}
    for window, left in by_window.items():
        for nodes in NODE_COUNTS[NODE_COUNTS.index(fewest) :]:
            quadrature = kind(nodes, window)
            passed = errors(quadrature, left) <= ACCURACY
            found |= {cell: quadrature for cell, ok in zip(left, passed, strict=True) if ok}
            left = [cell for cell in left if cell not in found]
    return found


def errors(quadrature: Quadrature, cells: Sequence[Cell]) -> Floats:
    """The worst relative error in each cell. It is NaN where the trial overflows."""
    beta1 = np.array([grid_beta(first) for first, _ in cells])
    beta2 = np.array([grid_beta(second) for _, second in cells])
    kind = type(quadrature)
    scalars = np.empty((quadrature.scalar_count, len(cells)))
    worst = np.empty(len(cells))
    with np.errstate(all="ignore"):
        for start in range(0, len(cells), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            scalars[:, chunk] = _oldest_age(quadrature, beta1[chunk], beta2[chunk])
        # Cells with the same beta2 share the denominators of the exact sum.
        for shared in np.unique(beta2).tolist():
            same = beta2 == shared
            m, u, exact, scale = _trial(quadrature, beta1[same, None], shared**kind.power)
            weight, _ = kind.formula(0.0, _moments(quadrature, m, u), scalars[:, same, None])
            relative = np.abs(weight + exact) / np.maximum(scale, TINY)
            worst[same] = relative.max(axis=1)
    return worst


def _oldest_age(quadrature: Quadrature, beta1: Floats, beta2: Floats) -> Floats:
    """Each cell's scalars for a gap as long as the window."""
    kind = type(quadrature)
    step = quadrature.pack(0.0, Fading(beta1, beta2, 1, 1))
    scalars = tuple(quadrature.new_history(len(beta1)))
    for age in range(quadrature.window):
        scalars = kind.ageing(scalars, step)
        scalars = kind.adding(scalars, age, step)
    return np.stack(scalars)


def _trial(quadrature: Quadrature, beta1: Floats, fall: float) -> Trial:
    """`beta1` is a column, with a value for each cell. `fall` is the factor on `u` in each step."""
    ages = np.arange(1, quadrature.window + 1)
    keep_m = beta1**ages
    keep_u = fall ** ages[:, None]
    if isinstance(quadrature, FlooredAdamaxIdleSteps):
        u = fall ** -np.geomspace(0.1, quadrature.window, 200)  # reaching the floor at any step
        m = u - 1  # as large as the gradient that set `u`
        exact = m * (keep_m @ (1 / np.maximum(u * keep_u, 1)))
        return Trial(m, u, exact, beta1 / (1 - beta1))  # Errors count against a full-sized move.
    u = np.geomspace(1e-3, 1e9, 200)
    exact = u * (keep_m @ (1 / (u * keep_u + 1)))
    return Trial(u, u, exact, exact)


def _moments(quadrature: Quadrature, m: Floats, u: Floats) -> tuple[Floats, ...]:
    """The rule's moments for momentum `m` and denominator `u`."""
    if isinstance(quadrature, AmsgradIdleSteps):
        return m, u * u, u * u
    if isinstance(quadrature, AdamIdleSteps):
        return m, u * u
    return m, u

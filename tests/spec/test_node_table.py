"""The stored choice of quadrature is what the numerical search finds."""

import itertools
import math
import random

import pytest

from dualadam.spec.node_table import ANY
from dualadam.spec.quadrature import grid_beta
from dualadam.spec.rules.adam import AdamIdleSteps, AmsgradIdleSteps
from dualadam.spec.rules.adamax import AdamaxIdleSteps, FlooredAdamaxIdleSteps
from tests.support.quadrature_search import KINDS, LAST_INDEX, search

NEARLY_ONE = math.nextafter(1, 0)
BETA1S = 0.0, 1e-30, 0.5, 0.8, 0.85, 0.9, 0.95, NEARLY_ONE
BETA2S = 0.0, 0.5, 0.9, 0.95, 0.98, 0.99, 0.999, 0.9999, NEARLY_ONE
LONGEST_WINDOW = 512  # The search's time grows with the window.


def cell_of(beta1, beta2):
    return -math.floor(16 * math.log2(1 - beta1)), -math.ceil(16 * math.log2(1 - beta2))


def betas_in(first, second):
    """Betas in the middle of the cell, where rounding cannot move them to the next."""
    return grid_beta(max(first - 0.5, 0)), grid_beta(second + 0.5)


def borderline_cells(table):
    """The cells on either side of each stored lead, and in and beside each exception."""
    for first, *leads in table.rows:
        for lead in set(leads) - {ANY}:
            yield first, first + lead - 1
            yield first, first + lead
    for first, second in table.exceptions:
        for offset in -1, 0, 1:
            yield first, second + offset


def is_quick(kind, betas):
    window = kind.window_for(*map(grid_beta, cell_of(*betas)))
    return window is None or window <= LONGEST_WINDOW


@pytest.mark.parametrize("fewest_nodes", [4, 6])
@pytest.mark.parametrize("name", KINDS)
def test_the_table_agrees_with_the_search(name, fewest_nodes):
    kind = KINDS[name]
    rng = random.Random(0)
    cells = list(borderline_cells(kind.node_table))
    cells += [(rng.randrange(90), rng.randrange(200)) for _ in range(100)]
    cells += [(rng.randrange(140), rng.randrange(LAST_INDEX)) for _ in range(50)]
    pairs = [*itertools.product(BETA1S, BETA2S), *itertools.starmap(betas_in, cells)]
    pairs = [betas for betas in pairs if is_quick(kind, betas)]
    found = search(kind, {cell_of(*betas) for betas in pairs}, fewest_nodes)
    chosen = {betas: kind.cheapest(*betas, fewest_nodes) for betas in pairs}
    assert chosen == {betas: found.get(cell_of(*betas)) for betas in pairs}


# The search shares the library's windows and formulas, so it would miss a change to those.
@pytest.mark.parametrize(
    ("kind", "beta1", "beta2", "fewest_nodes", "size"),
    [
        (AdamIdleSteps, 0.9, 0.999, 4, (4, 256)),
        (AdamIdleSteps, 0.9, 0.999, 6, (6, 256)),
        (AdamIdleSteps, 0.9, 0.95, 6, (8, 256)),
        (AdamIdleSteps, 0.85, 0.95, 6, (6, 256)),
        (AdamIdleSteps, 0.95, 0.95, 6, None),
        (AdamIdleSteps, 0.99, 0.999, 6, (6, 2048)),
        (AdamIdleSteps, 0.999, 0.999, 4, None),
        (AdamIdleSteps, 0.0, 0.999, 4, (4, 16)),
        (AdamIdleSteps, 0.9, 0.0, 4, None),
        (AmsgradIdleSteps, 0.9, 0.0, 4, (4, 256)),
        (AmsgradIdleSteps, 0.995, 0.999, 6, (6, 4095)),
        (AdamaxIdleSteps, 0.9, 0.999, 4, (4, 256)),
        (AdamaxIdleSteps, 0.9, 0.98, 4, (6, 256)),
        (FlooredAdamaxIdleSteps, 0.9, 0.999, 6, (6, 256)),
        (FlooredAdamaxIdleSteps, 0.9, 0.99, 6, None),
    ],
)
def test_the_sizes_in_old_checkpoints_stay(kind, beta1, beta2, fewest_nodes, size):
    expected = None if size is None else kind(*size)
    assert kind.cheapest(beta1, beta2, fewest_nodes) == expected

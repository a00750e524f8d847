"""Telling a real difference between two runs from one that rounding explains.

Each weight is judged by how far it has moved, so that rows which no batch has touched count for
nothing. Its difference from the stock run is real if it is far larger than that of a stock run
which was moved by one rounding error, and than what the steps' own rounding can add up to.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from dualadam.trial.runs import Run

Array = npt.NDArray[np.float64]
_ELEMENTS_AT_ONCE = 2**22
_DIVERGED = 1e100  # stands for an infinite gap, and has a finite square
_MARGIN = 10  # Rounding errors grow at random, so one run's may be this many times another's.
_SMALLEST = 1e-4  # of the distance moved. The closed form of catch-up stays within a tenth of it.


class Difference(NamedTuple):
    """For one weight. The numbers are shares of the distance that it has moved in the stock run."""

    name: str
    lazy: float
    nudged: float
    rounding: float
    has_moved: bool  # in the stock run
    has_diverged: bool  # likewise

    @property
    def limit(self) -> float:
        return _SMALLEST + self.rounding + _MARGIN * self.nudged

    @property
    def is_limited_by_precision(self) -> bool:
        """Whether its own dtype sets the limit, more than the script does."""
        return self.rounding > _MARGIN * self.nudged

    @property
    def is_real(self) -> bool:
        return self.lazy > self.limit


def are_comparable(one: Run, other: Run) -> bool:
    """Whether both have trained weights of the same sizes, for as many steps."""

    def form(run: Run) -> tuple[int, list[int]]:
        assert run.findings
        numbers = range(len(run.findings.weights))
        files = (
            run.request.weights_file(x, is_final) for x in numbers for is_final in (False, True)
        )
        return run.findings.steps, [file.stat().st_size for file in files]

    return form(one) == form(other)


def differences(stock: Run, lazy: Run, nudged: Sequence[Run]) -> list[Difference]:
    assert stock.findings
    return [_difference(x, stock, lazy, nudged) for x in range(len(stock.findings.weights))]


def _difference(number: int, stock: Run, lazy: Run, nudged: Sequence[Run]) -> Difference:
    assert stock.findings
    weight = stock.findings.weights[number]
    # These are sums of squares.
    of_moves = 0.0
    of_moved_elements = 0.0
    of_gaps = np.zeros(1 + len(nudged))  # between the stock run and each of the others
    has_diverged = False
    for parts in zip(*(_parts(run, number) for run in (stock, lazy, *nudged)), strict=True):
        (initial, move), *others = parts
        has_diverged |= bool((np.isfinite(initial) & ~np.isfinite(move)).any())
        of_moves += _sum_of_squares(move)
        of_moved_elements += _sum_of_squares(initial[move != 0])
        of_gaps += [_sum_of_squares(_gap(other_move, move)) for _, other_move in others]
    moved = math.sqrt(of_moves)
    lazy_gap, *nudged_gaps = np.sqrt(of_gaps).tolist()
    rounding = stock.findings.steps * weight.rounding * math.sqrt(of_moved_elements)
    return Difference(
        weight.name,
        lazy=_share(lazy_gap, moved),
        nudged=_share(max(nudged_gaps), moved),
        rounding=_share(rounding, moved),
        has_moved=moved > 0,
        has_diverged=has_diverged,
    )


def _parts(run: Run, number: int) -> Iterator[tuple[Array, Array]]:
    """Some of a weight's elements before the first step, and how far each has moved since."""
    assert run.findings
    dtype = run.findings.weights[number].stored_as
    first, last = (run.request.weights_file(number, is_final) for is_final in (False, True))
    with first.open("rb") as before, last.open("rb") as after:
        for _ in range(0, first.stat().st_size // np.dtype(dtype).itemsize, _ELEMENTS_AT_ONCE):
            initial = np.fromfile(before, dtype, _ELEMENTS_AT_ONCE).astype(np.float64)
            final = np.fromfile(after, dtype, _ELEMENTS_AT_ONCE)
            with np.errstate(invalid="ignore"):
                move = final - initial
            yield initial, move


def _gap(one: Array, other: Array) -> Array:
    """Two elements that have both diverged agree, and one that has diverged alone does not."""
    with np.errstate(invalid="ignore"):
        gap = np.where(np.isfinite(one) | np.isfinite(other), one - other, 0)
    return np.nan_to_num(gap, nan=_DIVERGED, posinf=_DIVERGED, neginf=_DIVERGED)


def _sum_of_squares(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return float(finite @ finite)


def _share(distance: float, moved: float) -> float:
    if not moved:
        return math.inf if distance else 0
    return distance / moved

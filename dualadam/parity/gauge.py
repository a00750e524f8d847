"""The measure of how far two tables are apart."""

import numpy as np
from numpy.typing import NDArray


class Gauge:
    """The largest difference, over the largest distance that an expected weight has moved yet."""

    def __init__(self, initial: NDArray[np.floating]) -> None:
        self._initial = initial.astype(np.float64)
        self._distance = 0.0
        self.gaps = np.zeros_like(self._initial)  # of each weight, as last measured

    def error(self, expected: NDArray[np.floating], actual: NDArray[np.floating]) -> float:
        want = expected.astype(np.float64)
        got = actual.astype(np.float64)
        finite = np.isfinite(want), np.isfinite(got)
        with np.errstate(invalid="ignore", divide="ignore"):
            self.gaps = np.where(finite[0] & finite[1], np.abs(want - got), 0)
            self.gaps[finite[0] != finite[1]] = np.inf
            moves = np.abs(want - self._initial)
            self._distance = np.max(moves, where=np.isfinite(moves), initial=self._distance)
            return float(self.gaps.max() / self._distance) if self.gaps.any() else 0.0

"""Naming why two optimizers differ, by probing each with a few small gradients."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualadam.parity.backends import Backend, replay
from dualadam.parity.records import Step
from dualadam.parity.trace import Trace

_SIZES = 10.0 ** -np.arange(0, 15, 0.5)  # of the gradients that look for epsilon


class Behaviour(NamedTuple):
    lazy: bool
    sums_duplicates: bool
    decay: float  # of a weight of one, under a gradient of zero
    first_move: float  # under a gradient of one
    # The gradient size that halves a row's first move, at steps 1 and 2. Adaptive rules only.
    knees: tuple[float, float] | None
    epsilon: float | None


def explain(trace: Trace, first: Backend, second: Backend) -> list[str]:
    """The differences between two backends that `trace` can bring out."""
    dtype = np.float64 if trace.table.dtype == np.float64 else np.float32
    a, b = _probe(first, dtype), _probe(second, dtype)
    listed = [step.ids for step in trace.steps if step.ids is not None]
    causes = []
    if a.lazy != b.lazy and any(len(set(ids)) < len(trace.table) for ids in listed):
        name = second.name if a.lazy else first.name
        causes.append(f"untouched rows move: {name} changes rows that a step does not list")
    if a.sums_duplicates != b.sums_duplicates and any(len(set(ids)) < len(ids) for ids in listed):
        name = second.name if a.sums_duplicates else first.name
        causes.append(f"duplicates not summed: {name} treats a repeated id unlike the sum")
    if not _close(a.decay, b.decay, 1e-2):
        causes.append(
            f"weight decay: a gradient of zero shrinks a weight of one by {a.decay:.3g} in "
            f"{first.name}, and by {b.decay:.3g} in {second.name}"
        )
    same_first_move = _close(a.first_move, b.first_move, 1e-2)
    if a.knees and b.knees and same_first_move:  # the knees of two rules do not compare
        scaled = [x[1] > 1.1 * x[0] for x in (a.knees, b.knees)]
        declared = a.epsilon is not None and b.epsilon is not None
        if declared and a.epsilon != b.epsilon:
            causes.append(
                f"epsilon's value: {a.epsilon:g} in {first.name}, {b.epsilon:g} in {second.name}"
            )
        if scaled[0] != scaled[1]:
            late, early = (first, second) if scaled[0] else (second, first)
            causes.append(
                f"epsilon's placement: {late.name} adds it after bias correction "
                f'(eps_mode="torch"), {early.name} before (eps_mode="tensorflow")'
            )
        elif (not declared or a.epsilon == b.epsilon) and not _close(a.knees[0], b.knees[0], 0.05):
            causes.append(
                f"epsilon's value or placement: a first step is halved by a gradient of "
                f"{a.knees[0]:.1e} in {first.name}, and of {b.knees[0]:.1e} in {second.name}"
            )
    if not same_first_move:
        causes.append(
            f"learning rate or rule: a gradient of one first moves a weight by {a.first_move:.3g} "
            f"in {first.name}, and by {b.first_move:.3g} in {second.name}"
        )
    return causes


def _close(a: float, b: float, tolerance: float) -> bool:
    return math.isclose(a, b, rel_tol=tolerance)


def _probe(backend: Backend, dtype: Any) -> Behaviour:
    def run(rows: int, *steps: tuple[Any, Any], start: float = 0) -> NDArray[np.float64]:
        table = np.full((rows, 1), start, dtype)
        trace = Trace(table, (Step(ids, np.reshape(values, (-1, 1))) for ids, values in steps))
        return replay(trace, backend)[:, 0].astype(np.float64)

    before, after = run(2, ([0], [1]), start=1), run(2, ([0], [1]), ([1], [1]), start=1)
    apart, together = run(1, ([0, 0], [0.75, -0.25])), run(1, ([0], [0.5]))
    ladder, height = (np.arange(len(_SIZES)), _SIZES), len(_SIZES) + 1
    moves = [np.abs(run(height, *idle, ladder)[:-1]) for idle in ([], [([height - 1], [1])])]
    adaptive = moves[0][0] > 0 and _close(moves[0][0], moves[0][1], 0.1)
    return Behaviour(
        lazy=before[0] == after[0] and before[1] == 1,
        sums_duplicates=_close(apart[0], together[0], 1e-3),
        decay=1 - run(1, ([0], [0]), start=1)[0],
        first_move=moves[0][0],
        knees=(_knee(moves[0]), _knee(moves[1])) if adaptive else None,
        epsilon=backend.start(np.zeros((1, 1), dtype)).epsilon,
    )


def _knee(moves: NDArray[np.float64]) -> float:
    """Solve `move = full * g / (g + knee)` where that is best conditioned."""
    index = np.argmin(np.abs(moves / moves[0] - 0.5))
    return float(_SIZES[index] * (moves[0] / moves[index] - 1))

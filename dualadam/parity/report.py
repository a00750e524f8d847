"""Comparing two backends step by step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualadam._frameworks import require
from dualadam.parity.backends import Backend, replay, start_run
from dualadam.parity.causes import explain
from dualadam.parity.files import Path
from dualadam.parity.gauge import Gauge
from dualadam.parity.records import Run
from dualadam.parity.trace import Trace
from dualadam.spec import checks

TOLERANCE = 2e-5
# Executors share their random bits, but a last-bit difference can still tip one rounding.
_HALF_TOLERANCES = {"bfloat16": 2.0**-6, "float16": 2.0**-9}


@dataclass(frozen=True, repr=False)
class Report:
    """The outcome of `compare`. Print it.

    >>> from dualadam import parity
    >>> trace = parity.Trace.generate(steps=5)
    >>> slow, fast = (parity.backend("reference", lr=lr) for lr in (0.01, 0.02))
    >>> report = parity.compare(trace, slow, fast)
    >>> report.ok, report.first_step
    (False, 1)

    Attributes:
        names: The expected backend, and the actual one.
        errors: After each step, the largest difference between the two tables, over the largest
            distance that an expected weight has moved so far.
        tolerance: The largest error that counts as agreement.
        first_step: The first step, counted from 1, whose error is above that. None if they agree.
        first_row: The row that differed most at that step.
        causes: The differences that together close the gap, if such were found.
    """

    names: tuple[str, str]
    errors: NDArray[np.float64]
    tolerance: float
    first_step: int | None
    first_row: int | None
    causes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether the backends agree at every step."""
        return self.first_step is None

    @property
    def max_error(self) -> float:
        """The largest of `errors`."""
        return float(self.errors.max())

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        pair = " and ".join(self.names)
        count = len(self.errors)
        worst = f"{self.max_error:.1e} of the distance moved (tolerance {self.tolerance:.0e})"
        if self.first_step is None:
            return f"{pair} agree over {count} steps: the error is at most {worst}."
        shown = sorted({*np.geomspace(1, count, 6).round().astype(int), self.first_step})
        lines = [
            f"{pair} diverge at step {self.first_step}, row {self.first_row}.",
            f"The error reaches {worst}.",
            "  step " + "".join(f"{step:>9}" for step in shown),
            "  error" + "".join(f"{self.errors[step - 1]:>9.1e}" for step in shown),
            "Causes:" if self.causes else "None of the usual causes closes the gap.",
            *(f"  - {cause}" for cause in self.causes),
        ]
        return "\n".join(lines)

    def plot(self, path: Path | None = None) -> Any:
        """The error over steps, as a matplotlib figure, saved to `path` if one is given."""
        figure = require("matplotlib.figure", extra="dev").Figure((7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(np.arange(1, len(self.errors) + 1), self.errors, label="error")
        axes.axhline(self.tolerance, color="gray", linestyle="--", label="tolerance")
        axes.set_yscale("symlog", linthresh=1e-9)  # exact agreement has no logarithm
        axes.set(xlabel="step", ylabel="error / distance moved", title=" against ".join(self.names))
        axes.set_ylim(bottom=0)
        axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure


def compare(
    trace: Trace, expected: Backend, actual: Backend, tolerance: float | None = None
) -> Report:
    """Replay `trace` on two backends, and report where and why they differ.

    The default tolerance is 2e-5, or a few rounding steps if anything is in half precision.

    >>> from dualadam import parity
    >>> trace = parity.Trace.generate(steps=5)
    >>> compare(trace, parity.backend("reference"), parity.backend("torch-ops")).ok
    True

    Args:
        trace: The gradients.
        expected: The backend to measure from.
        actual: The backend to measure.
        tolerance: The largest error that counts as agreement.
    """
    if not trace.steps:
        raise ValueError("The trace has no steps, so there is nothing to compare. Record some.")
    runs = start_run(expected, trace), start_run(actual, trace)
    if tolerance is None:
        dtypes = trace.table.dtype.name, *(run.options.get("state_dtype") or "" for run in runs)
        tolerance = max(_HALF_TOLERANCES.get(dtype, TOLERANCE) for dtype in dtypes)
    tolerance = checks.number("tolerance", tolerance, "[0, inf)")

    gauge = Gauge(trace.table)
    errors = np.zeros(len(trace.steps))
    first_step = first_row = None
    causes: list[str] = []
    for number, step in enumerate(trace.steps, 1):
        for run in runs:
            run.step(step)
        error = gauge.error(*(run.table() for run in runs))
        if number == len(trace.steps) and error <= tolerance and _can_lag(runs):
            # Reading the table after each step has kept it current, so run once more without.
            error = max(error, gauge.error(replay(trace, expected), replay(trace, actual)))
        errors[number - 1] = error
        if first_step is None and error > tolerance:
            first_step = number
            first_row = int(gauge.gaps.argmax() // gauge.gaps[0].size)
    if first_step is not None:
        causes = explain(trace, expected, actual, tolerance)
        if not causes and gauge.gaps.max() <= 4 * np.spacing(np.abs(trace.table).max()):
            causes = ["rounding: the weights are large beside their moves; raise the tolerance"]
    names = expected.name, actual.name
    return Report(names, errors, tolerance, first_step, first_row, tuple(causes))


def _can_lag(runs: tuple[Run, Run]) -> bool:
    return any(run.options.get("catch_up") for run in runs)


def assert_parity(
    trace: Trace, expected: Backend, *actual: Backend, tolerance: float | None = None
) -> None:
    """Raise an `AssertionError` with the report of each backend that differs from `expected`.

    >>> from dualadam import parity
    >>> trace = parity.Trace.generate(steps=5)
    >>> assert_parity(trace, parity.backend("reference"), parity.backend("torch-ops"))

    Args:
        trace: The gradients.
        expected: The backend to measure from.
        *actual: The backends to measure.
        tolerance: As for `compare`.
    """
    __tracebackhide__ = True
    if not actual:
        raise TypeError("assert_parity needs at least two backends.")
    reports = [compare(trace, expected, other, tolerance) for other in actual]
    if failures := [repr(report) for report in reports if not report.ok]:
        raise AssertionError("\n\n".join(failures))

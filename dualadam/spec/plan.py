"""A plan: what an executor runs on each listed row of one table."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dualadam.spec.namespace import Array, Formula, bind
from dualadam.spec.rounding import ROUNDERS, noise


class Slot(NamedTuple):
    """One array of optimizer state."""

    name: str
    dtype: str
    per_row: bool = False

    def shape(self, table_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(table_shape[:1] if self.per_row else table_shape)


ROW_STEP = Slot("row_step", "int32", per_row=True)


class Coefficients(NamedTuple):
    """The scalars of one step. `update` goes through the plan's `debias` first, if it has one."""

    decay: tuple[Any, ...]
    update: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """Formulas and dtypes, free of hyperparameter values, so that kernels compile once per plan.

    Plans are interned by `make_plan` and compare by identity, which keeps cache look-ups cheap.
    """

    decay: Formula
    update: Formula
    debias: Formula | None  # set when each row counts its own steps
    dtype: str
    moments: tuple[Slot, ...]  # the slots that `update` takes

    @functools.cached_property
    def slots(self) -> tuple[Slot, ...]:
        """All state, in the order in which executors take it and files store it."""
        return (*self.moments, ROW_STEP) if self.debias else self.moments

    @functools.cached_property
    def buffers(self) -> tuple[Slot, ...]:
        """The table, then its state."""
        return (Slot("weight", self.dtype), *self.slots)

    @functools.cached_property
    def compute_dtype(self) -> str:
        return compute_dtype(self.dtype)

    @functools.cached_property
    def rowwise(self) -> bool:
        """Whether `update` takes the row's mean square."""
        return any(slot.per_row for slot in self.moments)

    @functools.cached_property
    def elementwise(self) -> bool:
        """Whether elements are independent, so that any split into rows gives the same result."""
        return not any(slot.per_row for slot in self.slots)

    @functools.cached_property
    def rounds(self) -> bool:
        """Whether anything is stored in half precision, so that a step needs a noise key."""
        return any(buffer.dtype in ROUNDERS for buffer in self.buffers)


make_plan = functools.cache(Plan)


def compute_dtype(dtype: str) -> str:
    """The dtype in which a table's gradients are summed and its arithmetic is done."""
    return "float64" if dtype == "float64" else "float32"


def step_rows(
    xp: Any,
    plan: Plan,
    buffers: Sequence[Array],
    grad: Array,
    coefficients: Coefficients,
    elements: Array = None,
    key: Array = None,
) -> list[Array]:
    """Run `plan` on whole arrays, and return the new rows of each buffer.

    The fused kernels take the same stages in the same order, a few rows at a time.

    Args:
        xp: The array namespace.
        plan: What to run.
        buffers: The listed rows of `plan.buffers`, as `(rows, width)` or, per row, `(rows, 1)`.
        grad: Their summed gradient, in the compute dtype.
        coefficients: This step's scalars.
        elements: Each element's flat index in the table, as int32. Needed if `plan.rounds`.
        key: The step's noise key. Needed if `plan.rounds`.
    """
    weight, *moments = (xp.cast(x, plan.compute_dtype) for x in buffers[: 1 + len(plan.moments)])
    scalars, counts = coefficients.update, []
    if plan.debias:
        counts = [buffers[-1] + 1]
        scalars = bind(plan.debias, xp)(xp.cast(counts[0], plan.compute_dtype), scalars)
    weight, grad = bind(plan.decay, xp)(weight, grad, coefficients.decay)
    square = xp.row_mean(grad * grad) if plan.rowwise else grad * grad
    weight, moments = bind(plan.update, xp)(weight, grad, square, moments, scalars)

    results = [weight, *moments, *counts]
    for stream, buffer in enumerate(plan.buffers):
        if rounder := ROUNDERS.get(buffer.dtype):
            # Multiplying by an array keeps `stream` within int32's wrap-around arithmetic.
            bits = bind(noise, xp)(elements, key * 0 + stream, key)
            results[stream] = xp.cast(bind(rounder, xp)(results[stream], bits), buffer.dtype)
    return results

"""A plan: what an executor runs on each touched row of one table."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dualadam.spec.namespace import Formula
from dualadam.spec.rounding import ROUNDERS


class Slot(NamedTuple):
    """One array of optimizer state."""

    name: str
    dtype: str
    per_row: bool = False

    def shape(self, table_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(table_shape[:1] if self.per_row else table_shape)


# A fused kernel has room for so many.
MOST_BUFFERS = 6
MOST_COEFFICIENTS = 16
ROW_STEP = Slot("row_step", "int32", per_row=True)


class Coefficients(NamedTuple):
    """The scalars of one step. `update` goes through the plan's `debias` first, if it has one.

    Rules compute them as floats. In a graph of either framework, float64 tensors stand in for those
    floats, and an executor may turn them into values of its own kind.
    """

    decay: tuple[Any, ...]  # the gradient's sign, and the rate of weight decay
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
    coefficient_count: int  # the length of `Coefficients.update`
    penalized: bool = False  # whether the last two coefficients are those of `stages.penalty`
    sums_rows: bool = False  # whether `update` calls `xp.row_total`
    is_short: bool = False  # whether `update` is known to be only a few quick operations

    @functools.cached_property
    def with_penalty(self) -> "Plan":
        return replace(self, penalized=True, coefficient_count=self.coefficient_count + 2)

    @functools.cached_property
    def unrounded(self) -> "Plan":
        """The same for a copy of some rows in the compute dtype."""
        moments = tuple(x._replace(dtype=self.compute_dtype) for x in self.moments)
        return replace(self, dtype=self.compute_dtype, moments=moments)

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
        return not (self.sums_rows or any(slot.per_row for slot in self.slots))

    @functools.cached_property
    def rounds(self) -> bool:
        """Whether anything is stored in half precision, so that a step needs a noise key."""
        return any(buffer.dtype in ROUNDERS for buffer in self.buffers)


make_plan = functools.cache(Plan)


def compute_dtype(dtype: str) -> str:
    """The dtype in which a table's gradients are summed and its arithmetic is done."""
    return "float64" if dtype == "float64" else "float32"

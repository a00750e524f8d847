"""The gradient of a penalty on a whole table, which is kept as two numbers and not as a table."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dualadam.kernels.eager.namespace import Namespace
from dualadam.spec import Coefficients, Plan, Rule, bind, stages

_ELEMENTS_AT_ONCE = 2**18  # so that temporaries stay in the cache


class Weights(Protocol):
    """A table's values as they were in the backward pass: see `features.snapshot`."""

    @property
    def is_current(self) -> bool: ...

    def values(self) -> Tensor: ...

    def norm(self, order: float) -> float: ...

    def are_those_of(self, table: object) -> bool:
        """Whether they are this table's present values."""

    def before_step(
        self, rule: Rule, plan: Plan, coefficients: Coefficients, slots: Sequence[Tensor]
    ) -> tuple[dict[str, object], dict[str, object]]:
        """Get ready for a step of the table. It must update the first result with the second."""


class Penalty(NamedTuple):
    """Stands for `factors[0] * weights + factors[1] * sign(weights)`. It never changes."""

    weights: Weights
    factors: Tensor

    def of(self, values: Tensor) -> Tensor:
        """Its value for some of the weights."""
        return bind(stages.penalty, Namespace)(values, 0, self.factors)[0]  # type: ignore[no-any-return]

    def added_to(self, coefficients: Coefficients) -> Coefficients:
        """Those of a step in which the kernel applies the penalty."""
        return Coefficients(coefficients.decay, (*coefficients.update, *self.factors.tolist()))

    def in_rows(self, ids: Tensor | None) -> Tensor:
        return self.of(self.weights.values()[ids])

    def add_to(self, dense: Tensor) -> None:
        for part, values in zip(in_parts(dense), in_parts(self.weights.values()), strict=True):
            part.add_(self.of(values))

    def squared_norm(self) -> float:
        """This and the next need weights that are current."""
        of_weight, of_sign = self.factors.tolist()
        norm = self.weights.norm
        total = (of_weight * norm(2)) * (of_weight * norm(2)) if of_weight else 0.0
        return total + of_sign * (2 * of_weight * norm(1) + of_sign * norm(0)) if of_sign else total

    def is_within(self, bound: float) -> bool:
        """Whether no element is larger. The 2-norm is known already, and often settles that."""
        of_weight, of_sign = self.factors.abs().tolist()
        return any(of_weight * self.weights.norm(x) + of_sign <= bound for x in (2, torch.inf))


def in_parts(table: Tensor) -> Sequence[Tensor]:
    """Views of consecutive rows. On a GPU each part costs launches, so they are larger."""
    size = _ELEMENTS_AT_ONCE if table.is_cpu else 64 * _ELEMENTS_AT_ONCE
    return torch.split(table, max(size * len(table) // table.numel(), 1))

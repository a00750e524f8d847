"""Quasi-hyperbolic momentum: momentum's formula and catch-up, with another mix.

a = momentum a + g
w -= lr ((1 - nu) g + nu (1 - momentum) a)
"""

from dataclasses import dataclass

from dualadam.spec import checks
from dualadam.spec.rules.base import option
from dualadam.spec.rules.momentum import VelocityRule


@dataclass(frozen=True, kw_only=True)
class QHM(VelocityRule):
    """Quasi-hyperbolic momentum."""

    name = "qhm"

    momentum: float = option(0.999, checks.number, "[0, 1)")
    nu: float = option(0.7, checks.number, "[0, 1]")

    def scalars(self, lr: float) -> tuple[float, ...]:
        return self.momentum, lr * (1 - self.nu), lr * (self.nu * (1 - self.momentum))

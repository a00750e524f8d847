"""Lion: a step of fixed size, in the direction of a mix of the gradient and its average.

w -= lr sign(b1 m + (1 - b1) g)
m = b2 m + (1 - b2) g
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dualadam.spec import checks
from dualadam.spec.namespace import Array, Formula, sign
from dualadam.spec.replay import Replay
from dualadam.spec.rules.adam import average
from dualadam.spec.rules.base import Moment, Rule, option


def lion(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    rate1, rate2, lr = coefficients
    mix = average(moments[0], grad, rate1)
    return weight - lr * sign(mix), (average(moments[0], grad, rate2),)


class LionReplay(Replay):
    """However small its momentum is, a row moves at full speed. So only zeros settle."""

    def fading(self, update: tuple[float, ...]) -> Sequence[float]:
        return (0.0,)


@dataclass(frozen=True, kw_only=True)
class Lion(Rule):
    """Lion."""

    name = "lion"
    replay_type = LionReplay

    beta1: float = option(0.9, checks.number, "[0, 1)")
    beta2: float = option(0.99, checks.number, "[0, 1)")

    def formula(self) -> Formula:
        return lion

    def moments(self) -> tuple[Moment, ...]:
        return (Moment("exp_avg"),)

    def scalars(self, lr: float) -> tuple[float, ...]:
        return 1 - self.beta1, 1 - self.beta2, lr

"""Adagrad.

s += g^2
w -= lr / (1 + (t - 1) lr_decay) * g / (sqrt(s) + eps)
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dualadam.spec import checks
from dualadam.spec.catch_up import DecayOnly, IdleSteps
from dualadam.spec.namespace import Array, Formula, xp
from dualadam.spec.replay import Replay
from dualadam.spec.rules.base import Moment, Rule, option


def adagrad(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    (total,) = moments
    eps, lr = coefficients
    total = total + square
    return weight - lr * (grad / (xp.sqrt(total) + eps)), (total,)


def decay_rate(step: "Array", coefficients: "Array") -> "Array":
    eps, lr, lr_decay = coefficients
    return eps, lr / (1 + (step - 1) * lr_decay)


class AdagradReplay(Replay):
    def fading(self, update: tuple[float, ...]) -> Sequence[float]:
        return (1.0,)


@dataclass(frozen=True, kw_only=True)
class Adagrad(Rule):
    """Adagrad."""

    name = "adagrad"
    debias = decay_rate
    replay_type = AdagradReplay

    eps: float = option(1e-10, checks.number, "(0, inf)")
    initial_accumulator_value: float = option(0.0, checks.number, "[0, inf)")
    rowwise: bool = option(False, checks.flag)
    lr_decay: float = option(0.0, checks.number, "[0, inf)")

    @property
    def needs_step_count(self) -> bool:
        return bool(self.lr_decay)

    def formula(self) -> Formula:
        return adagrad

    def moments(self) -> tuple[Moment, ...]:
        return (
            Moment(
                "sum", signed=False, can_be_rowwise=True, initial=self.initial_accumulator_value
            ),
        )

    def scalars(self, lr: float) -> tuple[float, ...]:
        return self.eps, lr, self.lr_decay

    def _closed_form(self) -> IdleSteps:
        return DecayOnly()

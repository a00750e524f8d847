"""Users' formulas that lean on much of Python, and what they should give by NumPy alone."""

import dataclasses
import functools
import math
import types

import numpy as np

import dualadam
from dualadam import Moment, Rule, xp
from tests.support.own_rule import IDS, INITIAL, LR


def rule_with_constants():
    """A new rule, and a function that gives all its constants another value.

    Its update multiplies the gradient by one constant of each kind, and its `debias` the rate.
    """
    module = types.ModuleType("settings")
    exec("def scaled(x):\n    return FACTOR * x", vars(module))
    settings = type("Settings", (), {})
    in_dict, in_list = {}, [None]
    in_closure = in_tuple = None

    def with_default(x, factor=None, *, other=None):
        return factor * x * other

    def change(value):
        nonlocal in_closure, in_tuple
        in_closure, in_tuple = value, ((np.float64(value),),)
        in_dict["factor"] = in_list[0] = settings.factor = module.FACTOR = value
        with_default.__defaults__, with_default.__kwdefaults__ = (value,), {"other": value}

    def scaled(x):
        x = in_tuple[0][0] * x * in_dict["factor"] * in_list[0] * settings.factor
        return with_default(module.scaled(x * module.FACTOR * in_closure))

    def update(weight, grad, square, moments, coefficients):
        velocity = coefficients[1] * moments[0] + scaled(grad)
        return weight - coefficients[0] * velocity, (velocity,)

    @dataclasses.dataclass(frozen=True)
    class Constants(Rule):
        keep: float = 0.5

        def debias(step, scalars):
            return scaled(scalars[0]) / step, scalars[1]

        def formula(self):
            return update

        def moments(self):
            return (Moment("velocity"),)

        def scalars(self, lr):
            return lr, self.keep

    change(0.9)
    return Constants, change


def result_with_constants(value, keeps=(0.5,) * 7):
    """After dense steps on the loss `sum(table[ids] ** 2)`, as in all that follows."""
    weight, velocity, factor = INITIAL.copy(), 0, value**9
    for step, (ids, keep) in enumerate(zip(IDS, keeps, strict=True), 1):
        velocity = keep * velocity + factor * gradient(weight, ids)
        weight -= LR * factor / step * velocity
    return weight


def gradient(weight, ids):
    grad = np.zeros_like(weight)
    np.add.at(grad, ids, 2 * weight[ids])
    return grad


def augmented(weight, grad, square, moments, coefficients, limit):
    (velocity,), (rate, keep, one) = moments, coefficients
    velocity *= keep
    velocity += grad
    square += one
    grad /= dualadam.xp.sqrt(square)
    inside = velocity < limit
    inside &= velocity > -math.inf
    inside |= velocity > 3
    rate *= 0.1
    weight -= rate * (grad + xp.where(inside, velocity, -0.3)) + 0.01 * coefficients[0] * grad
    return weight, (velocity,)


def schedule(step, scalars):
    """It calls each function on the step, and on a scalar alone."""
    lr, keep = scalars
    lr *= xp.minimum(step / 3, 1.0) * xp.maximum(0.3, 1 / step) * xp.sqrt(xp.abs(0.5 - step))
    lr *= xp.where((step > 1) & (keep > 0), 1 / (step - 1), 0.7) * xp.where(step == 2, 0.1, 1)
    keep = xp.sqrt(keep) * xp.abs(-keep) * xp.maximum(keep, 0.9) * xp.minimum(0.9, keep)
    return lr * xp.expm1(scalars[1]), -keep * xp.expm1(-step) / xp.sqrt(2), 1


@dataclasses.dataclass(frozen=True)
class Scheduled(Rule):
    bias_correction: str = "global"
    debias = schedule

    def formula(self):
        return functools.partial(augmented, limit=0.1)

    def moments(self):
        return (Moment("velocity"),)

    def scalars(self, lr):
        return lr, 0.8


# Rows that count their own steps cannot be caught up.
SCHEDULED_OPTIONS = [{}, {"bias_correction": "row"}, {"catch_up": True}]


def scheduled_result(bias_correction="global", catch_up=False):
    weight, velocity, visits = INITIAL.copy(), np.zeros_like(INITIAL), np.zeros(len(INITIAL))
    for step, ids in enumerate(IDS, 1):
        grads = gradient(weight, ids)
        for row in range(len(weight)) if catch_up else set(ids):
            visits[row] += 1
            t = visits[row] if bias_correction == "row" else step
            lr = LR * min(t / 3, 1) * max(0.3, 1 / t) * (t - 0.5) ** 0.5 * (math.exp(0.8) - 1)
            lr *= {1: 0.7, 2: 0.1}.get(t) or 1 / (t - 1)
            keep = 0.8**2.5 * 0.9 * (1 - math.exp(-t)) / 2**0.5
            v = velocity[row] = keep * velocity[row] + grads[row]
            unit = grads[row] / np.sqrt(grads[row] ** 2 + 1)
            weight[row] -= lr * (0.11 * unit + 0.1 * np.where((v < 0.1) | (v > 3), v, -0.3))
    return weight

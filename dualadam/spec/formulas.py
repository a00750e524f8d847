"""The arithmetic of every rule.

These functions are compiled by Triton and traced into LLVM, so they keep to a small language:
`+ - * /`, the functions of `xp`, tuple unpacking and quoted annotations. They may call helpers
of the same kind, and hold no float literals; constants arrive as coefficients.

A listed row passes through a *decay*, then an *update*. An update is given `square`, which is
`grad * grad`, or its mean over the row when the second moment is row-wise. The moment then
broadcasts, so one formula serves both layouts.

Averages are written `(x - rate * x) + rate * new`, with `rate = 1 - beta`. In float32,
`beta * x` is inaccurate for a beta near one, and `x + rate * (new - x)` for a beta near zero.
"""

from dualadam.spec.namespace import Array, xp


def no_decay(weight: "Array", grad: "Array", coefficients: "Array") -> "Array":
    sign, _ = coefficients
    return weight, sign * grad


def l2_decay(weight: "Array", grad: "Array", coefficients: "Array") -> "Array":
    sign, rate = coefficients
    return weight, sign * grad + rate * weight


def decoupled_decay(weight: "Array", grad: "Array", coefficients: "Array") -> "Array":
    # Not `weight * (1 - rate)`: in float32 that factor keeps few digits of a small rate.
    sign, rate = coefficients
    return weight - rate * weight, sign * grad


def adam(
    weight: "Array", grad: "Array", square: "Array", slots: "Array", coefficients: "Array"
) -> "Array":
    m, v = slots
    rate1, rate2, eps, step_size = coefficients
    m = (m - rate1 * m) + rate1 * grad
    v = (v - rate2 * v) + rate2 * square
    return weight - step_size * (m / (xp.sqrt(v) + eps)), (m, v)


def amsgrad(
    weight: "Array", grad: "Array", square: "Array", slots: "Array", coefficients: "Array"
) -> "Array":
    m, v, v_max = slots
    rate1, rate2, eps, step_size = coefficients
    m = (m - rate1 * m) + rate1 * grad
    v = (v - rate2 * v) + rate2 * square
    v_max = xp.maximum(v_max, v)
    return weight - step_size * (m / (xp.sqrt(v_max) + eps)), (m, v, v_max)


def adam_debias(step: "Array", coefficients: "Array") -> "Array":
    # expm1 keeps the digits of 1 - beta^step when this runs per row in float32.
    rate1, rate2, log_beta1, log_beta2, fixed_eps, scaled_eps, lr = coefficients
    root = xp.sqrt(-xp.expm1(step * log_beta2))
    return rate1, rate2, fixed_eps + scaled_eps * root, lr * root / -xp.expm1(step * log_beta1)


def adamax(
    weight: "Array", grad: "Array", square: "Array", slots: "Array", coefficients: "Array"
) -> "Array":
    m, u = slots
    rate1, beta2, inner_eps, outer_eps, step_size = coefficients
    m = (m - rate1 * m) + rate1 * grad
    u = xp.maximum(beta2 * u, xp.abs(grad) + inner_eps)
    return weight - step_size * (m / (u + outer_eps)), (m, u)


def adamax_debias(step: "Array", coefficients: "Array") -> "Array":
    rate1, beta2, log_beta1, inner_eps, outer_eps, lr = coefficients
    return rate1, beta2, inner_eps, outer_eps, lr / -xp.expm1(step * log_beta1)


def momentum(
    weight: "Array", grad: "Array", square: "Array", slots: "Array", coefficients: "Array"
) -> "Array":
    # Plain, Nesterov and quasi-hyperbolic momentum differ only in the two rates.
    (velocity,) = slots
    mu, grad_rate, velocity_rate = coefficients
    velocity = mu * velocity + grad
    return weight - (grad_rate * grad + velocity_rate * velocity), (velocity,)


def adagrad(
    weight: "Array", grad: "Array", square: "Array", slots: "Array", coefficients: "Array"
) -> "Array":
    (total,) = slots
    eps, lr = coefficients
    total = total + square
    return weight - lr * (grad / (xp.sqrt(total) + eps)), (total,)

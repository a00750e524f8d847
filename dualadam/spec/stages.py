"""What happens to a touched row, and in which order. Every executor runs `step_row`."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from dualadam.spec.namespace import Array, Formula, bind, share, sign, xp
from dualadam.spec.plan import Coefficients, Plan
from dualadam.spec.rounding import CATCH_UP_STREAM, ROUNDERS, noise

# The stages of `step_row`, which `row_formula` fills in from a plan.
debias = penalize = decay = square = update = cast(Formula, None)


def step_row(
    weight: "Array",
    grad: "Array",
    moments: "Array",
    row_step: "Array",
    width: "Array",
    decay_coefficients: "Array",
    coefficients: "Array",
) -> "Array":
    grad, biased = penalize(weight, grad, coefficients)
    own_coefficients = debias(row_step, biased)
    weight, grad = decay(weight, grad, decay_coefficients)
    return update(weight, grad, square(grad, width), moments, own_coefficients)


def already_debiased(step: "Array", coefficients: "Array") -> "Array":
    return coefficients


def no_penalty(weight: "Array", grad: "Array", coefficients: "Array") -> "Array":
    return grad, coefficients


def penalty(weight: "Array", grad: "Array", coefficients: "Array") -> "Array":
    """Add the gradient of a penalty in the loss, whose two factors are the last coefficients."""
    of_weight, of_sign = coefficients[len(coefficients) - 2 :]
    added = of_weight * weight + of_sign * sign(weight)
    return grad + added, coefficients[: len(coefficients) - 2]


def no_decay(weight: "Array", grad: "Array", coefficients: "Array") -> "Array":
    direction, _ = coefficients
    return weight, direction * grad


def l2_decay(weight: "Array", grad: "Array", coefficients: "Array") -> "Array":
    direction, rate = coefficients
    return weight, direction * grad + rate * weight


def decoupled_decay(weight: "Array", grad: "Array", coefficients: "Array") -> "Array":
    # Not `weight * (1 - rate)`: in float32 that factor keeps few digits of a small rate.
    direction, rate = coefficients
    return weight - share(rate, weight), direction * grad


def element_square(grad: "Array", width: "Array") -> "Array":
    return grad * grad


def mean_square(grad: "Array", width: "Array") -> "Array":
    # One number a row. It broadcasts, so an update need not know that its slot is row-wise.
    return xp.row_sum(grad * grad) / width


def _given_square(grad: "Array", squares: "Array") -> "Array":
    return squares


def row_formula(
    plan: Plan,
    namespace: object,
    wrap: Callable[[Formula], Formula] | None = None,
    takes_squares: bool = False,
) -> Formula:
    """`step_row` with the stages of `plan`. `namespace` and `wrap` are those of `bind`.

    With `takes_squares`, it takes the gradient's squares in the place of the width.
    """
    square: Formula = mean_square if plan.rowwise else element_square
    if takes_squares:
        square = _given_square
    return bind(
        step_row,
        namespace,
        wrap,
        debias=plan.debias or already_debiased,
        penalize=penalty if plan.penalized else no_penalty,
        decay=plan.decay,
        square=square,
        update=plan.update,
    )


def step_rows(
    namespace: Any,
    plan: Plan,
    buffers: Sequence[Array],
    grad: Array,
    width: Array,
    coefficients: Coefficients,
    elements: Array = None,
    noise_key: Array = None,
    squares: Array = None,
) -> list[Array]:
    """Take one step on some rows, and return what to store in each buffer.

    Args:
        namespace: The formulas' `xp`.
        plan: What to run.
        buffers: The rows of `plan.buffers`, as `(rows, width)` or, per row, `(rows, 1)`.
        grad: Their summed gradient, in the compute dtype.
        width: The number of elements in a row.
        coefficients: This step's scalars.
        elements: Each element's flat index in the table, as int32. Needed if `plan.rounds`.
        noise_key: The step's key for stochastic rounding. Needed if `plan.rounds`.
        squares: What the update is to take for `grad * grad`, if that is something else.
    """
    counts = [buffers[-1] + 1] if plan.debias else []
    floats = [*buffers[: 1 + len(plan.moments)], *counts]
    weight, *moments = (namespace.cast(x, plan.compute_dtype) for x in floats)
    row_step = moments.pop() if counts else None
    formula = row_formula(plan, namespace, takes_squares=squares is not None)
    width = width if squares is None else squares
    weight, moments = formula(weight, grad, moments, row_step, width, *coefficients)
    return _narrowed(namespace, plan, [weight, *moments, *counts], elements, noise_key, 0)


def catch_up_rows(
    namespace: Any,
    plan: Plan,
    formula: Formula,
    buffers: Sequence[Array],
    scalars: Array,
    elements: Array = None,
    noise_key: Array = None,
) -> list[Array]:
    """`step_rows` for catch-up: apply its `formula`, with the `scalars` of the rows' age."""
    weight, *moments = (namespace.cast(x, plan.compute_dtype) for x in buffers)
    weight, moments = bind(formula, namespace)(weight, moments, scalars)
    return _narrowed(namespace, plan, [weight, *moments], elements, noise_key, CATCH_UP_STREAM)


def _narrowed(
    namespace: Any, plan: Plan, results: list[Array], elements: Array, key: Array, first_stream: int
) -> list[Array]:
    """`results`, with those for half-precision buffers rounded."""
    for number, buffer in enumerate(plan.buffers):
        if rounder := ROUNDERS.get(buffer.dtype):
            # As an array, the stream takes part in int32's wrap-around arithmetic.
            bits = bind(noise, namespace)(elements, key * 0 + (first_stream + number), key)
            rounded = bind(rounder, namespace)(results[number], bits)
            results[number] = namespace.cast(rounded, buffer.dtype)
    return results

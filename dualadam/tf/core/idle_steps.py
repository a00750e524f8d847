"""Computing the current values of rows that are behind, by a closed form or by replay."""

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from dualadam import spec
from dualadam.spec import replay
from dualadam.spec.catch_up import IdleSteps
from dualadam.tf._private.internals import in_xla
from dualadam.tf.core import fusing
from dualadam.tf.core.namespace import Namespace


@fusing.cached
def catch_up_function(
    idle_steps: IdleSteps,
    plan: spec.Plan,
    row_shape: tuple[int, ...],
    weight_only: bool,
    is_fused: bool,
) -> Callable[..., list[tf.Tensor]]:
    """`catch_up(ages, history, weight, *slots)`, which gives the same rows as they are now."""
    within_row = (..., *[None] * len(row_shape))

    def catch_up(ages: tf.Tensor, history: tf.Tensor, *stored: tf.Tensor) -> list[tf.Tensor]:
        ages = tf.clip_by_value(ages, 0, idle_steps.unfused_period)
        rows = [
            x[within_row] if y.per_row else x for x, y in zip(stored, plan.buffers, strict=True)
        ]
        if isinstance(idle_steps, replay.Replay):
            rows, ages = _replay(idle_steps, plan, math.prod(row_shape), history, rows, ages)
        scalars = tf.cast(tf.gather(history, ages, axis=1), plan.dtype)[within_row]
        formula = spec.bind(type(idle_steps).formula, Namespace)
        weight, slots = formula(rows[0], rows[1:], tf.unstack(scalars, idle_steps.scalar_count))
        if weight_only:
            return [weight]
        pairs = zip(slots, plan.moments, strict=True)
        return [weight, *(tf.reshape(x, tf.shape(ages)) if y.per_row else x for x, y in pairs)]

    # Under XLA, replay could not skip the rows that have settled.
    return fusing.shared(catch_up, is_fused and not isinstance(idle_steps, replay.Replay))


def _replay(
    kind: replay.Replay,
    plan: spec.Plan,
    width: int,
    history: tf.Tensor,
    rows: list[tf.Tensor],
    ages: tf.Tensor,
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Take the missed steps in rows that have not settled. Returns the rows and their ages."""
    pairs = zip(rows, plan.buffers, strict=True)
    matrices = [tf.reshape(x, [-1, 1 if buffer.per_row else width]) for x, buffer in pairs]
    left = tf.reshape(ages, [-1, 1])
    if kind.watched:
        measure = spec.bind(replay.motion, Namespace)
        motion = measure(matrices[0], tuple(matrices[1:]), kind.watched, kind.twins)
        left = Namespace.where(motion <= kind.negligible(plan.dtype), 0, left)
    take_steps = functools.partial(_take_steps, plan, width, tf.cast(history, plan.dtype))
    if in_xla():  # which needs fixed shapes, so it masks the other rows
        matrices = take_steps(left, matrices)
    else:
        moving = tf.where(left[:, 0] > 0)
        moved = take_steps(tf.gather_nd(left, moving), [tf.gather_nd(x, moving) for x in matrices])
        matrices = list(map(tf.tensor_scatter_nd_update, matrices, [moving] * len(moved), moved))
    shaped = [tf.reshape(x, tf.shape(like)) for x, like in zip(matrices, rows, strict=True)]
    return shaped, ages - tf.reshape(left, tf.shape(ages))


def _take_steps(
    plan: spec.Plan, width: int, history: tf.Tensor, ages: tf.Tensor, rows: list[tf.Tensor]
) -> list[tf.Tensor]:
    formula = replay.step_formula(plan, Namespace)
    zero = tf.zeros_like(rows[0])

    def step(age: tf.Tensor, weight: tf.Tensor, *moments: tf.Tensor) -> tuple[tf.Tensor, ...]:
        scalars = Namespace.unstack(tf.gather(history, age, axis=1))
        moved, after = formula(ages >= age, weight, zero, moments, width, scalars)
        return age - 1, moved, *after

    start = tf.reduce_max(ages), *rows
    return list(tf.while_loop(lambda age, *_: age > 0, step, start, parallel_iterations=1)[1:])

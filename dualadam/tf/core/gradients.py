"""Gradients on their way to the executor: reduced, summed and clipped."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import tensorflow as tf

from dualadam.spec.plan import compute_dtype
from dualadam.tf._private.internals import Raw as Raw
from dualadam.tf._private.internals import at_its_bound, in_xla
from dualadam.tf.core import fusing
from dualadam.tf.core.variables import Variable, dtype_name, path

Limits = tuple[float | None, float | None, float | None]  # by value, by norm and by the global norm
# What Keras 3's own optimizers add up over a repeated id, to take it for the gradient's square.
Repeats = Literal["squares", "magnitudes", None]


class Summed(NamedTuple):
    """One vector for each of the distinct `rows`, or for every row if that is None."""

    rows: tf.Tensor | None
    values: tf.Tensor
    due: tf.Tensor | None = None  # if given and false, a dense gradient is not to be applied
    squares: tf.Tensor | None = None  # if they are not those of `values`
    penalty: tuple[tf.Tensor, ...] = ()  # the factors of one whose gradient is to be added
    padded_rows: tf.Tensor | None = None  # if `values` is padded too: see `fusing`

    def squared_norm(self) -> tf.Tensor:
        return tf.reduce_sum(tf.square(self.values))


def prepare(grad: Raw, variable: Variable) -> Raw:
    """`grad` in the compute dtype, with its shape checked and with one dimension of int64 ids."""
    dtype = compute_dtype(dtype_name(variable))
    if isinstance(grad, tf.SparseTensor | tf.RaggedTensor):
        raise TypeError(
            f"The gradient of {path(variable)!r} is a {type(grad).__name__}. Pass a tensor or "
            "tf.IndexedSlices."
        )
    sparse = isinstance(grad, tf.IndexedSlices)
    values = tf.convert_to_tensor(grad.values if sparse else grad, dtype_hint=dtype)
    shape = tf.TensorShape(variable.shape)
    if sparse:
        ids = tf.convert_to_tensor(grad.indices, dtype_hint=tf.int64)
        if not ids.dtype.is_integer:
            raise TypeError(f"The ids of {path(variable)!r} are {ids.dtype.name}. Pass integers.")
        ids = tf.cast(ids, tf.int64)  # a GPU leaves int32 to the host
        shape = ids.shape.concatenate(shape[1:])
    if not values.shape.is_compatible_with(shape):
        raise ValueError(
            f"The gradient of {path(variable)!r} has values of shape {values.shape}, not {shape}. "
            "Pass gradients and variables in the same order."
        )
    values = tf.cast(values, dtype)
    if not sparse:
        return values if values.shape.is_fully_defined() else tf.ensure_shape(values, shape)
    if ids.shape.rank != 1:
        ids = tf.reshape(ids, [-1])
        values = tf.reshape(values, [tf.size(ids), *variable.shape[1:]])
    return tf.IndexedSlices(values, ids, tf.constant(tuple(variable.shape), tf.int64))


def divide(grad: Raw, divisor: float) -> Raw:
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(divide(grad.values, divisor), grad.indices, grad.dense_shape)
    return grad / divisor


def all_reduce(grads: list[Raw]) -> list[Raw]:
    """The sum over replicas. Sparse gradients are concatenated, so they stay sparse."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return grads
    return list(context.all_reduce(tf.distribute.ReduceOp.SUM, grads))


def sum_duplicates(grad: Raw, variable: Variable, repeats: Repeats = None) -> Summed:
    if not isinstance(grad, tf.IndexedSlices):
        return Summed(None, grad)
    ids = grad.indices
    values = grad.values
    if not in_xla():
        rows, segments = tf.unique(ids)
        return _by_segment(rows, values, segments, tf.size(rows), repeats)

    # Under XLA, `tf.unique` is silently wrong on dynamically sized input. This sorts instead.
    # Bad ids join the padding, whose sum is zero and whose rows are never written.
    height = variable.shape[0]
    count = tf.size(ids)
    if ids.shape[0] == 0:
        return Summed(ids, values)
    if ids.shape[0] is None:  # in TensorFlow 2.19, `tf.cumsum` is wrong on that too
        shape = values.shape
        ids = at_its_bound(ids)
        values = at_its_bound(values)
        bound = tf.size(ids)
        ids = tf.where(tf.range(bound) < count, ids, height)
        count = bound
        ids.set_shape([None])
        values.set_shape(shape)
    ids = tf.where((ids >= 0) & (ids < height), ids, height)
    if height < 2**31:
        ids = tf.cast(ids, tf.int32)
    order = tf.argsort(ids, stable=True)
    ids = tf.gather(ids, order)
    is_first = ids != tf.pad(ids, [[1, 0]], constant_values=-1)[:-1]
    segments = tf.where(ids < height, tf.cumsum(tf.cast(is_first, tf.int32)) - 1, -1)
    rows = tf.minimum(tf.math.unsorted_segment_min(ids, segments, count), height)
    return _by_segment(tf.cast(rows, tf.int64), tf.gather(values, order), segments, count, repeats)


def _by_segment(
    rows: tf.Tensor | None,
    values: tf.Tensor,
    segments: tf.Tensor,
    count: tf.Tensor,
    repeats: Repeats,
) -> Summed:
    add_up = functools.partial(
        tf.math.unsorted_segment_sum, segment_ids=segments, num_segments=count
    )
    if repeats == "magnitudes":
        return Summed(rows, add_up(values), squares=tf.square(add_up(tf.abs(values))))
    return Summed(rows, add_up(values), squares=add_up(tf.square(values)) if repeats else None)


def summed_and_padded(grad: tf.IndexedSlices) -> Summed:
    """Outside XLA. Padding the sums afterwards would copy them."""
    rows, segments = tf.unique(grad.indices)
    (padded,) = fusing.padded(tf.size(rows), rows)
    return _by_segment(rows, grad.values, segments, tf.size(padded), None)._replace(
        padded_rows=padded
    )


def summed_densely(grad: tf.IndexedSlices, variable: Variable, repeats: Repeats) -> Summed:
    """One vector for every row of the table."""
    return _by_segment(None, grad.values, grad.indices, variable.shape[0], repeats)


def emptied_unless(
    condition: tf.Tensor, grad: tf.IndexedSlices, variable: Variable
) -> tf.IndexedSlices:
    if in_xla():  # Shapes are static there, so all the ids become padding.
        ids = tf.where(condition, grad.indices, variable.shape[0])
        return tf.IndexedSlices(grad.values, ids, grad.dense_shape)
    count = tf.where(condition, tf.size(grad.indices), 0)
    return tf.IndexedSlices(grad.values[:count], grad.indices[:count], grad.dense_shape)


def clippers(
    limits: Sequence[float | None],
    squared_norms: Sequence[Callable[[], tf.Tensor]],
) -> list[Callable[[tf.Tensor], tf.Tensor]]:
    """For each gradient, the function that clips its summed values to the limit that is given."""
    value, norm, global_norm = limits
    if value:
        return [lambda values: tf.clip_by_value(values, -value, value)] * len(squared_norms)
    limit = norm or global_norm
    if limit:
        squares = [tf.cast(squared_norm(), tf.float64) for squared_norm in squared_norms]
        if global_norm:
            squares = [tf.add_n(squares)] * len(squares)
        scales = [limit / tf.maximum(tf.sqrt(square), limit) for square in squares]
        return [functools.partial(_scale, scale) for scale in scales]
    return [lambda values: values] * len(squared_norms)


def _scale(scale: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return values * tf.cast(scale, values.dtype)

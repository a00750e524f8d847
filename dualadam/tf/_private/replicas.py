"""Lookups in a mirrored table. TensorFlow would read the replica's copy whole, and then gather."""

import functools
from collections.abc import Callable

import tensorflow as tf

from dualadam.patches import for_keras
from dualadam.tf._private.internals import local_copy
from dualadam.tf._private.listening import listener_of


def hook() -> None:
    for_keras.REPLICATED_GATHER.apply({"sparse_read": _sparse_read})
    for_keras.REPLICATED_LOOKUP.apply(_in_local_copy)


def _heard_copy(variable: object) -> tf.Variable | None:
    """This replica's copy of a distributed variable, if that has a listener."""
    if not (
        isinstance(variable, tf.Variable) and isinstance(variable, tf.distribute.DistributedValues)
    ):
        return None
    copy = local_copy(variable)
    return copy if listener_of(copy) else None


@tf.autograph.experimental.do_not_convert
def _sparse_read(variable: tf.Variable, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
    copy = _heard_copy(variable)
    if copy is None:
        raise AttributeError  # as the stock method does, so that `tf.gather` takes its other way
    return copy.sparse_read(indices, name=name)


def _in_local_copy(stock: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    @functools.wraps(stock)
    def look_up(params: object, *args: object, **kwargs: object) -> tf.Tensor:
        copy = _heard_copy(params)
        return stock(params if copy is None else copy, *args, **kwargs)

    return look_up

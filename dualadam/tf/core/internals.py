"""Every use of TensorFlow's private interfaces. None has a public counterpart."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record


def in_xla() -> bool:
    """Whether the function that is being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def under_gradient_tape() -> bool:
    return bool(record.could_possibly_record())


def across_replicas(function: Callable[..., None], *arguments: Any) -> None:
    """From a replica, run `function(strategy, *arguments)` as Keras's optimizers run an update."""
    strategy = tf.distribute.get_strategy()
    tf.__internal__.distribute.interim.maybe_merge_call(function, strategy, *arguments)

"""An optimizer's distribution strategy. This must load even where the rest of the backend fails."""

import contextlib

import tensorflow as tf


def own_strategy(optimizer: object) -> contextlib.AbstractContextManager[object]:
    """The scope that an optimizer was made in, unless some scope is open."""
    strategy: tf.distribute.Strategy = getattr(optimizer, "_distribution_strategy", None)
    is_open = tf.distribute.has_strategy() or strategy in (None, tf.distribute.get_strategy())
    return contextlib.nullcontext() if is_open else strategy.scope()

"""`lazify` for Keras 2, which makes the tables of a stock optimizer lazy in place."""

from typing import TypeVar

import tf_keras

from dualadam.lazified_keras import KNOWN_IN_KERAS_2, Backend, Subclasses

Optimizer = TypeVar("Optimizer")  # Keras 2 has two base classes.


def load_backend() -> Backend:
    """It imports private names of TensorFlow, so it may fail where this module must not."""
    from dualadam.tf.legacy.hooks import BACKEND

    return BACKEND


_register = tf_keras.utils.register_keras_serializable
_SUBCLASSES = Subclasses("tf_keras", load_backend)
_SUBCLASSES.add(tf_keras.optimizers, KNOWN_IN_KERAS_2, _register("dualadam.lazified"))
_SUBCLASSES.add(tf_keras.optimizers.legacy, ("Adam",), _register("dualadam.lazified.legacy"))


def lazify(optimizer: Optimizer, model: tf_keras.layers.Layer | None = None) -> Optimizer:
    """`dualadam.tf.lazify`, for Keras 2.

    >>> model = tf_keras.Sequential([tf_keras.layers.Embedding(100_000, 8)])
    >>> model.compile(optimizer=lazify(tf_keras.optimizers.Adam()), loss="mse")

    Args:
        optimizer: One of the same classes from `tf_keras.optimizers`, except for `Nadam`; the
            `Adam` of its `legacy`; or a `LossScaleOptimizer` around one.
        model: If it is given and built, the optimizer is built for it at once: see `attach`.
    """
    return _SUBCLASSES.lazify(optimizer, model)

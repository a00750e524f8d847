"""`lazify` for Keras 3, which makes the tables of a stock optimizer lazy in place."""

from typing import TypeVar

import keras

from dualadam.lazified_keras import KNOWN, Backend, Subclasses

Optimizer = TypeVar("Optimizer", bound=keras.Optimizer)


def load_backend() -> Backend:
    """It imports private names of TensorFlow, so it may fail where this module must not."""
    from dualadam.tf.hooks import BACKEND

    return BACKEND


_register = keras.saving.register_keras_serializable
_SUBCLASSES = Subclasses("keras", load_backend)
_SUBCLASSES.add(keras.optimizers, KNOWN, _register("dualadam.lazified"))


def lazify(optimizer: Optimizer, model: keras.Layer | None = None) -> Optimizer:
    """Make an optimizer's steps on large tables follow the batch, with the same result.

    It returns the object that it was given, and may be called at any point of a run. Options,
    schedules and state stay the stock ones, and so does the step of every variable that is not a
    table. The optimizer gains `report`, `attach`, `flush` and `detach`. Where a table's step cannot
    be matched, the stock step takes it, and `report()` says why.

    >>> model = keras.Sequential([keras.layers.Embedding(100_000, 8)])
    >>> model.compile(optimizer=lazify(keras.optimizers.AdamW()), loss="mse")

    Args:
        optimizer: An `Adam`, `AdamW`, `Adamax`, `Nadam`, `Adagrad`, `Adadelta`, `RMSprop`, `SGD`,
            `Ftrl` or `Lion` from `keras.optimizers`, or a `LossScaleOptimizer` around one.
        model: If it is given and built, the optimizer is built for it at once: see `attach`.
    """
    return _SUBCLASSES.lazify(optimizer, model)

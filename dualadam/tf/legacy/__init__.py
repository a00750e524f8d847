"""Lazy optimizers for Keras 2 (`tf_keras`), on which Addons and Recommenders are built."""

from dualadam._frameworks import raising_for, require

require("tf_keras", extra="tf-legacy")

from dualadam.tf.legacy.lazify import lazify

__all__ = [
    "LazyAdagrad",
    "LazyAdam",
    "LazyAdamW",
    "LazyAdamax",
    "LazyFtrl",
    "LazyLion",
    "LazyMomentum",
    "LazyQHM",
    "LazyRMSprop",
    "LazySGD",
    "lazify",
]

try:
    from dualadam.tf.legacy.optimizers import (
        LazyAdagrad,
        LazyAdam,
        LazyAdamax,
        LazyAdamW,
        LazyFtrl,
        LazyLion,
        LazyMomentum,
        LazyQHM,
        LazyRMSprop,
        LazySGD,
    )
except Exception as error:
    # `lazify` can do without the backend, so the error waits until one of these is asked for.
    __getattr__ = raising_for(__all__, __name__, error)

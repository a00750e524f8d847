"""Lazy optimizers for Keras 3 on TensorFlow. Those for Keras 2 are in `dualadam.tf.legacy`."""

from dualadam._frameworks import load_triton_before_tensorflow, raising_for, require

load_triton_before_tensorflow()
require("tensorflow", extra="tf")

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
    "LossScaleOptimizer",
    "lazify",
    "optimizer_for",
]


def _require_keras_3() -> None:
    keras = require("keras", extra="tf")
    if int(keras.__version__.partition(".")[0]) < 3:
        raise ImportError(f"dualadam.tf needs Keras 3, not {keras.__version__}. Upgrade `keras`.")
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise ImportError(
            f"dualadam.tf needs Keras on TensorFlow, but its backend is {backend!r}, for which "
            "dualadam has no optimizer: `fit` takes only Keras's own kind, so dualadam.torch "
            "cannot serve there. Set KERAS_BACKEND=tensorflow before importing Keras."
        )


try:
    _require_keras_3()
    from dualadam.tf.lazify import lazify  # noqa: I001 (first, since the others may fail)
    from dualadam.tf.custom import optimizer_for
    from dualadam.tf.loss_scale import LossScaleOptimizer
    from dualadam.tf.optimizers import (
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
    # `legacy` needs no Keras 3, and `lazify` can do without the backend. So the error waits until
    # one of the missing names is asked for.
    __getattr__ = raising_for(__all__, __name__, error)

"""Lazy optimizers for Keras 3 on TensorFlow."""

from dualadam._frameworks import require

require("tensorflow", extra="tf")
_keras = require("keras", extra="tf")
if int(_keras.__version__.partition(".")[0]) < 3:
    raise ImportError(f"dualadam.tf needs Keras 3, not {_keras.__version__}. Upgrade `keras`.")
if _keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"dualadam.tf needs Keras on TensorFlow, but its backend is {_keras.backend.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow before importing Keras, or use dualadam.torch."
    )

from dualadam.tf.loss_scale import LossScaleOptimizer
from dualadam.tf.optimizers import (
    LazyAdagrad,
    LazyAdam,
    LazyAdamax,
    LazyAdamW,
    LazyMomentum,
    LazyQHM,
)

__all__ = [
    "LazyAdagrad",
    "LazyAdam",
    "LazyAdamW",
    "LazyAdamax",
    "LazyMomentum",
    "LazyQHM",
    "LossScaleOptimizer",
]

"""Applying the patches that lazy steps need in Keras 2."""

import functools

from dualadam.tf._private import keras2
from dualadam.tf.backend import Backend, takeover_of

_hook_keras = functools.partial(keras2.hook_optimizers, takeover_of)
BACKEND = Backend("tf_keras", [keras2.Keras2Optimizer, keras2.LegacyOptimizer], _hook_keras)

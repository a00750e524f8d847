"""Applying the patches that lazy steps need in Keras 3."""

from dualadam.tf import lookups
from dualadam.tf._private import keras3
from dualadam.tf.backend import Backend, takeover_of
from dualadam.tf.loss_scale import mend_stock_wrapper


def _hook_keras() -> None:
    lookups.hook()
    keras3.hook_optimizers(takeover_of)
    mend_stock_wrapper()


BACKEND = Backend("keras", [keras3.Keras3Optimizer], _hook_keras)

"""Applying the patches that lazy steps need in Keras 3."""

from dualadam.tf._private import keras3
from dualadam.tf.loss_scale import mend_stock_wrapper
from dualadam.tf.tables import lookups
from dualadam.tf.takeover import Backend, takeover_of


def _hook_keras() -> None:
    lookups.hook()
    keras3.hook_optimizers(takeover_of)
    mend_stock_wrapper()


BACKEND = Backend("keras", [keras3.Stock], _hook_keras)

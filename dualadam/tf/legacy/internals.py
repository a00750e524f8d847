"""Every use of the private interfaces of Keras 2. Tests of behaviour fail if any of them goes."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from dualadam.tf.core.other_keras import NamesTheOtherKeras


class KerasOptimizer(NamesTheOtherKeras, tf_keras.optimizers.legacy.Optimizer):  # type: ignore[misc]
    """The base class that Addons used, with the steps of its `apply_gradients` in our words.

    Its checkpoints hold slots and hyperparameters by name, so Addons' resume as they are.
    """

    _HAS_AGGREGATE_GRAD = True
    own_keras = 2

    def build(self, variables: Sequence[tf.Variable]) -> None:
        """Make all state."""
        self._create_all_weights(variables)

    def _add_state(self, variables: Sequence[tf.Variable]) -> None:
        raise NotImplementedError

    def _update(self, grads: list[Any], variables: list[tf.Variable]) -> None:
        """Take a step, once the replicas' gradients have been summed."""
        raise NotImplementedError

    def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
        self._add_state(var_list)

    def _prepare(self, var_list: Sequence[tf.Variable]) -> dict[Any, Any]:
        return {}

    def _transform_gradients(self, grads_and_vars: Any) -> Any:
        """Without the stock clipping, which comes before repeated ids are summed."""
        return functools.reduce(lambda x, f: f(x), self.gradient_transformers, grads_and_vars)

    def _distributed_apply(self, distribution: Any, grads_and_vars: Any, **_: Any) -> Any:
        grads, variables = zip(*grads_and_vars, strict=True)
        # Every replica holds the same sums, so the first one's serve all.
        self._update([distribution.experimental_local_results(x)[0] for x in grads], [*variables])
        return self.iterations if tf.executing_eagerly() else tf.no_op()

    def _make_live(self, name: str, value: Any) -> None:
        """Hold a hyperparameter in a variable, which can be set at any time and is saved."""
        self._set_hyper(name, value)

    def _live_value(self, name: str) -> tf.Tensor:
        return self._get_hyper(name, tf.float64)

    def _stored_value(self, name: str) -> Any:
        return self._serialize_hyperparameter(name)

    def _current_rate(self) -> tf.Tensor:
        """After the schedule and `decay`."""
        return self._decayed_lr(tf.float32)

    @property
    def _decay(self) -> float:
        return float(self._initial_decay)

    @staticmethod
    def _key(variable: tf.Variable) -> str:
        """The same for a variable and for its mixed-precision wrapper."""
        return str(variable._unique_id)

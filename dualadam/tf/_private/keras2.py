"""The private interfaces of Keras 2, which has two base classes of optimizers."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf
import tf_keras

from dualadam.lazified_keras import KNOWN_IN_KERAS_2
from dualadam.patches import for_keras
from dualadam.patching import Replacement
from dualadam.tf._private import stock_step
from dualadam.tf._private.internals import Pair, Raw, Scalar, Variable
from dualadam.tf._private.stock import FindTakeover, StockOptimizer, wrapping
from dualadam.tf._private.stock_step import taking_over

_LEGACY = tf_keras.optimizers.legacy.Optimizer
_HOOKS = (
    "_resource_apply_dense",
    "_resource_apply_sparse",
    "_resource_apply_sparse_duplicate_indices",
)
ADVICE = "For Keras 3, import it from `dualadam.tf`"


class Keras2Optimizer(StockOptimizer):
    base = tf_keras.optimizers.Optimizer
    known: ClassVar = {name: getattr(tf_keras.optimizers, name) for name in KNOWN_IN_KERAS_2}
    step_methods = "update_step", "_update_step", "_apply_weight_decay", "_internal_apply_gradients"

    def step_alone(self, grad: Raw, variable: Variable, rate: Scalar) -> None:
        optimizer = self.optimizer
        stock_step.decay(optimizer, [variable])
        if optimizer.jit_compile:
            optimizer._update_step_xla(grad, variable, id(optimizer._var_key(variable)))
        else:
            optimizer._update_step(grad, variable)

    def is_built(self) -> bool:
        return bool(getattr(self.optimizer, "_built", False))

    def position(self, variable: Variable) -> int | None:
        return getattr(self.optimizer, "_index_dict", {}).get(self.optimizer._var_key(variable))

    def set_exclusions(self, decays: Sequence[tuple[Variable, bool]]) -> None:
        if decays:
            names = [variable.name for variable, _ in decays]
            raise ValueError(
                f"The saved exclusions from weight decay differ in {names}, and Keras 2 takes them "
                "only before it builds. Call `exclude_from_weight_decay` first."
            )

    def has_momentum(self) -> bool:
        return True  # it keeps a velocity even if that is zero


class LegacyOptimizer(StockOptimizer):
    """Its other classes update only the rows of a sparse gradient anyway."""

    base = _LEGACY
    known: ClassVar = {"Adam": tf_keras.optimizers.legacy.Adam}
    step_methods = *_HOOKS, "_prepare_local", "_distributed_apply"
    has_weight_decay = False
    rounds_betas = False  # They are float32 variables.

    def step_alone(self, grad: Raw, variable: Variable, rate: Scalar) -> None:
        self.optimizer._resource_apply_sparse_duplicate_indices(grad.values, variable, grad.indices)

    def is_built(self) -> bool:
        return bool(self.optimizer._hypers_created)

    def set_exclusions(self, decays: Sequence[tuple[Variable, bool]]) -> None:
        pass

    def option(self, name: str) -> Any:
        if name not in self.optimizer._hyper:
            return vars(self.optimizer).get(name)
        value = self.optimizer._hyper[name]
        if not callable(value):
            with tf.init_scope():
                return float(value)
        return value

    def parts_of_step(self) -> list[object]:
        """Its betas are variables, which change in place."""
        return [object()]

    def live_options(self, kind: str) -> Mapping[str, Scalar]:
        return {f"beta{x}": self.optimizer._get_hyper(f"beta_{x}", tf.float32) for x in (1, 2)}

    def rate(self) -> Scalar:
        return self.optimizer._decayed_lr(tf.float32)

    def decays(self, variable: Variable) -> bool:
        return False

    def trains(self, variable: Variable) -> bool:
        return _key(variable) in self.optimizer._slots

    def slots(self, variable: Variable) -> list[Variable]:
        return [self.optimizer.get_slot(variable, x) for x in self.optimizer.get_slot_names()]

    def build(self, variables: Sequence[Variable]) -> None:
        self.optimizer._create_all_weights(variables)


def _key(variable: Variable) -> object:
    return sys.modules[_LEGACY.__module__]._var_key(variable)


def constant_betas(
    optimizer: tf_keras.optimizers.legacy.Optimizer, values: dict[str, float]
) -> list[tf.Operation]:
    """Assertions that these hyperparameters, which are variables, have kept their values."""
    message = "Under catch-up, `{}` cannot change once a step is traced. Compile the model again."
    return [
        tf.raw_ops.Assert(
            condition=optimizer._get_hyper(name, tf.float32) == tf.constant(value, tf.float32),
            data=[message.format(name)],
        )
        for name, value in values.items()
    ]


def hook_optimizers(takeover_of: FindTakeover) -> None:
    """Let an optimizer's takeover, if it has one, step its tables. See `stock_step`."""
    wrappers: dict[Replacement, Callable[..., object]] = {
        for_keras.BUILD_OF_KERAS_2: stock_step.noting_variables,
        for_keras.DECAY_OF_KERAS_2: stock_step.putting_off_decay,
        for_keras.UPDATE_OF_KERAS_2: _updating_tables,
        for_keras.STEP_OF_KERAS_2: _taking_over,
        for_keras.BUILD_OF_LEGACY: stock_step.noting_variables,
        for_keras.STEP_OF_LEGACY: _taking_over_legacy,
    }
    for patch, wrapper in wrappers.items():
        patch.apply(functools.partial(wrapper, takeover_of))


def _taking_over(takeover_of: FindTakeover, stock: Callable[..., object]) -> object:
    @wrapping(stock)
    def step(optimizer: tf_keras.optimizers.Optimizer, *args: object, **kwargs: object) -> object:
        takeover = takeover_of(optimizer)
        if not (takeover and takeover.can_match()):
            return stock(optimizer, *args, **kwargs)
        with taking_over:
            return stock(optimizer, *args, **kwargs)

    return step


def _updating_tables(takeover_of: FindTakeover, stock: Callable[..., object]) -> object:
    @wrapping(stock)
    def update(optimizer: tf_keras.optimizers.Optimizer, grads_and_vars: Sequence[Pair]) -> object:
        takeover = takeover_of(optimizer)
        if takeover and taking_over:
            grads_and_vars = takeover.take(grads_and_vars, is_reduced=True)
            stock_step.decay_late(optimizer, takeover, grads_and_vars)
        elif takeover and not takeover.can_match():
            takeover.take(grads_and_vars, is_reduced=True)  # This only notes why, for the report.
        return stock(optimizer, grads_and_vars)

    return update


def _taking_over_legacy(takeover_of: FindTakeover, stock: Callable[..., object]) -> object:
    @wrapping(stock)
    def step(
        optimizer: tf_keras.optimizers.legacy.Optimizer,
        distribution: tf.distribute.Strategy,
        grads_and_vars: Sequence[Pair],
        *args: object,
        **kwargs: object,
    ) -> object:
        if takeover := takeover_of(optimizer):
            # Every replica holds the same sums, so the first one's serve all.
            pairs = [(distribution.experimental_local_results(x)[0], y) for x, y in grads_and_vars]
            left = {id(x) for _, x in takeover.take(pairs, is_reduced=True)}
            grads_and_vars = [pair for pair in grads_and_vars if id(pair[1]) in left]
        return stock(optimizer, distribution, grads_and_vars, *args, **kwargs)

    return step


class KerasOptimizer(_LEGACY):  # type: ignore[misc, valid-type]
    """The base class that Addons used, with the steps of its `apply_gradients` in our words.

    Its checkpoints hold slots and hyperparameters by name, so Addons' resume as they are.
    """

    _HAS_AGGREGATE_GRAD = True

    def __repr__(self) -> str:
        """Keras 3 prints an optimizer that it refuses, so this names the one that it takes."""
        return f"<{type(self).__name__} for Keras 2 (tf_keras). {ADVICE}>"

    def build(self, variables: Sequence[tf.Variable]) -> None:
        """Make all state."""
        self._create_all_weights(variables)

    def _add_state(self, variables: Sequence[tf.Variable]) -> None:
        raise NotImplementedError

    def _update(self, grads: list[Raw], variables: list[tf.Variable]) -> None:
        """Take a step, once the replicas' gradients have been summed."""
        raise NotImplementedError

    def _update_one(self, grad: Raw, variable: tf.Variable) -> None:
        """Update one replica's copy of a variable, without clipping and without counting a step."""
        raise NotImplementedError

    def _clipped(self, grads: list[Raw], variables: list[tf.Variable]) -> list[Raw]:
        raise NotImplementedError

    # Wrappers, such as Addons' `Lookahead`, call these two, and subclasses extend them.

    def _resource_apply_dense(
        self, grad: tf.Tensor, var: tf.Variable, apply_state: object = None
    ) -> tf.Operation:
        self._update_one(grad, var)
        return tf.no_op()

    def _resource_apply_sparse(
        self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor, apply_state: object = None
    ) -> tf.Operation:
        self._update_one(tf.IndexedSlices(grad, indices), var)
        return tf.no_op()

    @property
    def _is_extended(self) -> bool:
        return any(getattr(type(self), x) is not getattr(KerasOptimizer, x) for x in _HOOKS)

    def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
        self._add_state(var_list)

    def _prepare(self, var_list: Sequence[tf.Variable]) -> dict[object, object]:
        return super()._prepare(var_list) if self._is_extended else {}

    def _transform_gradients(self, grads_and_vars: list[Pair]) -> list[Pair]:
        """Without the stock clipping, which comes before repeated ids are summed."""
        for transform in self.gradient_transformers:
            grads_and_vars = transform(grads_and_vars)
        return grads_and_vars

    def _distributed_apply(
        self, distribution: tf.distribute.Strategy, grads_and_vars: Sequence[Pair], **rest: object
    ) -> object:
        # Every replica holds the same sums, so the first one's serve all.
        grads = [distribution.experimental_local_results(grad)[0] for grad, _ in grads_and_vars]
        variables = [variable for _, variable in grads_and_vars]
        if self._is_extended:  # then its hooks must be called for each variable, as Keras does
            pairs = zip(self._clipped(grads, variables), variables, strict=True)
            return super()._distributed_apply(distribution, list(pairs), **rest)
        self._update(grads, variables)
        return self.iterations if tf.executing_eagerly() else tf.no_op()

    def _make_live(self, name: str, value: object) -> None:
        """Hold a hyperparameter in a variable, which can be set at any time and is saved."""
        self._set_hyper(name, value)

    def _live_value(self, name: str) -> tf.Tensor:
        return self._get_hyper(name, tf.float64)

    def _stored_value(self, name: str) -> object:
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
        return str(_key(variable))

"""The private interfaces of Keras 3."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar

import keras
import numpy as np
import tensorflow as tf

from dualadam.lazified_keras import KNOWN
from dualadam.patches import for_keras
from dualadam.patching import Replacement
from dualadam.tf._private import stock_step
from dualadam.tf._private.internals import Raw, Scalar, Variable, copies_of, unwrap
from dualadam.tf._private.listening import as_plain, listener_of
from dualadam.tf._private.stock import FindTakeover, StockOptimizer, wrapping
from dualadam.tf._private.stock_step import taking_over

_ADVICE = "For tf_keras, import it from `dualadam.tf.legacy`"


class Keras3Optimizer(StockOptimizer):
    base = keras.optimizers.Optimizer
    known: ClassVar = {name: getattr(keras.optimizers, name) for name in KNOWN}
    step_methods = (
        *("_backend_apply_gradients", "_clip_gradients", "_apply_weight_decay"),
        *("_backend_update_step", "update_step", "assign", "assign_add", "assign_sub"),
    )
    is_keras_3 = True

    def step_alone(self, grad: Raw, variable: Variable, rate: Scalar) -> None:
        stock_step.decay(self.optimizer, [variable])
        if _clips_by_global_norm(self.optimizer):
            grad = tf.convert_to_tensor(grad)
        self.optimizer.update_step(grad, unwrap(variable), rate)

    def is_built(self) -> bool:
        return bool(self.optimizer.built)

    def built_for(self) -> Sequence[Variable]:
        return list(self.optimizer._trainable_variables)

    @staticmethod
    def new_variable(value: np.ndarray) -> Variable:
        return keras.Variable(value, dtype=value.dtype.name, name="table")

    def position(self, variable: Variable) -> int | None:
        key = self.optimizer._var_key(unwrap(variable))
        return self.optimizer._trainable_variables_indices.get(key)  # type: ignore[no-any-return]

    def set_exclusions(self, decays: Sequence[tuple[Variable, bool]]) -> None:
        known = {self.optimizer._var_key(variable): value for variable, value in decays}
        for cache in ("_weight_decay_by_var_key", "_exclude_from_weight_decay_cache"):
            getattr(self.optimizer, cache, {}).update(known)


def hook_optimizers(takeover_of: FindTakeover) -> None:
    """Let an optimizer's takeover, if it has one, step its tables. See `stock_step`."""
    wrappers: dict[Replacement, Callable[..., object]] = {
        for_keras.BUILD_OF_KERAS_3: stock_step.noting_variables,
        for_keras.DECAY_OF_KERAS_3: stock_step.putting_off_decay,
        for_keras.CLIPPING_OF_KERAS_3: _keeping_sparse,
        for_keras.UPDATE_OF_KERAS_3: _updating_tables,
        for_keras.STEP_OF_KERAS_3: _taking_over,
    }
    for patch, wrapper in wrappers.items():
        patch.apply(functools.partial(wrapper, takeover_of))


def _taking_over(takeover_of: FindTakeover, stock: Callable[..., None]) -> object:
    @wrapping(stock)
    def step(
        optimizer: keras.Optimizer, grads: Sequence[Raw], trainable_variables: Sequence[Variable]
    ) -> None:
        takeover = takeover_of(optimizer)
        if not takeover:
            return stock(optimizer, grads, trainable_variables)
        takeover.add_variables(trainable_variables)
        if any(map(takeover.may_take, trainable_variables)) and takeover.can_match():
            with taking_over:
                return stock(optimizer, grads, trainable_variables)
        # This takes nothing, and notes why for the report.
        takeover.take(list(zip(grads, trainable_variables, strict=True)), is_reduced=False)
        return stock(optimizer, grads, trainable_variables)

    return step


def _clips_by_global_norm(optimizer: keras.Optimizer) -> bool:
    return bool(optimizer.global_clipnorm and optimizer.global_clipnorm > 0)


def _keeping_sparse(takeover_of: FindTakeover, stock: Callable[..., list[Raw]]) -> object:
    """Clipping by the global norm only scales each gradient, but Keras makes it dense for that."""

    @wrapping(stock)
    def clip(optimizer: keras.Optimizer, grads: Sequence[Raw]) -> list[Raw]:
        if not (taking_over and _clips_by_global_norm(optimizer)):
            return stock(optimizer, grads)
        values = [x.values if isinstance(x, tf.IndexedSlices) else x for x in grads]
        clipped = stock(optimizer, values)
        for number, grad in enumerate(grads):
            if isinstance(grad, tf.IndexedSlices):
                clipped[number] = tf.IndexedSlices(clipped[number], grad.indices, grad.dense_shape)
        return clipped

    return clip


def _updating_tables(takeover_of: FindTakeover, stock: Callable[..., None]) -> object:
    @wrapping(stock)
    def update(
        optimizer: keras.Optimizer,
        grads: Sequence[Raw],
        trainable_variables: Sequence[Variable],
        learning_rate: Scalar,
    ) -> None:
        takeover = takeover_of(optimizer) if taking_over else None
        if not takeover:
            return stock(optimizer, grads, trainable_variables, learning_rate)
        # The stock clipping would have made every gradient dense, which sums repeated ids.
        is_summed = _clips_by_global_norm(optimizer)
        pairs = list(zip(grads, trainable_variables, strict=True))
        left = takeover.take(pairs, learning_rate, is_reduced=False, is_summed=is_summed)
        stock_step.decay_late(optimizer, takeover, left)
        grads = [tf.convert_to_tensor(grad) if is_summed else grad for grad, _ in left]
        return stock(optimizer, grads, [variable for _, variable in left], learning_rate)

    return update


class SavesItself(keras.Variable):  # type: ignore[misc]
    """A variable that tells its listener of a checkpoint, as a distributed one's copies do not."""

    def _serialize_to_tensors(self) -> object:
        for copy in copies_of(unwrap(self)):
            if listener := listener_of(copy):
                with as_plain:
                    listener.before_checkpoint()
        return super()._serialize_to_tensors()


class Placeholder(keras.Variable):  # type: ignore[misc]
    """A scalar in the place of a slot that is not kept. It discards whatever is loaded into it.

    Files and checkpoints both find an optimizer's variables by position. With this, the others stay
    where they are in a file that has the slot.
    """

    def assign(self, value: object) -> None:
        pass

    def _restore_from_tensors(self, restored_tensors: object) -> tf.Operation:
        return tf.no_op()


class KerasOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    """`keras.optimizers.Optimizer`, with names for the parts that its `apply` is made of."""

    gradient_accumulation_steps: int | None

    def __repr__(self) -> str:
        """Keras 2 prints an optimizer that it refuses, so this names the one that it takes."""
        return f"<{type(self).__name__} for Keras 3. {_ADVICE}>"

    @property
    def _calls(self) -> Variable:
        """How often `apply` has run. Under accumulation, `iterations` counts only updates."""
        return self._iterations

    @property
    def _built_for(self) -> list[Variable]:
        return list(self._trainable_variables)

    def _position(self, variable: Variable) -> int:
        return int(self._get_variable_index(variable))

    def _decays(self, variable: Variable) -> bool:
        return bool(self._use_weight_decay(variable))

    def _beside(self, variable: Variable) -> AbstractContextManager[None]:
        """A scope in which new variables live where `variable` does, and are not sharded."""
        extended = self._distribution_strategy.extended
        scope: AbstractContextManager[None] = extended.colocate_vars_with(unwrap(variable))
        return scope

    def _build_without_accumulators(self, variables: Sequence[Variable]) -> None:
        steps = self.gradient_accumulation_steps
        self.gradient_accumulation_steps = None
        try:
            super().build(variables)
        finally:
            self.gradient_accumulation_steps = steps

    def _add_placeholder(self, name: str) -> Placeholder:
        with tf.init_scope():
            placeholder = Placeholder("zeros", (), "float32", trainable=False, name=name)
        self._track_variable(placeholder)
        return placeholder

    def _share_accumulators(self, totals: list[Variable]) -> None:
        """Keras accumulates the variables that it overwrites (float8 scales) by itself."""
        object.__setattr__(self, "_accumulated_gradients", totals)

    def _pair_up(
        self, grads: Sequence[Raw], variables: Sequence[Variable] | None
    ) -> tuple[list[Raw], list[Variable]]:
        """Build if need be, and return the gradients to apply, with their variables."""
        if variables is None and not self.built:
            raise ValueError("Pass the variables too, or call `optimizer.build(variables)` first.")
        variables = self._built_for if variables is None else list(variables)
        if len(grads) != len(variables):
            raise ValueError(
                f"Got {len(grads)} gradients for {len(variables)} variables. Pass one for each, "
                "with None where there is none."
            )
        if not self.built:
            with keras.name_scope(self.name, caller=self):
                self.build(variables)
        self._check_variables_are_known(variables)
        if len(set(map(self._position, variables))) != len(variables):
            raise ValueError("A variable is listed twice. List it once, with its total gradient.")
        grads, variables = self._filter_empty_gradients(grads, variables)
        grads, variables = self._overwrite_variables_directly_with_gradients(grads, variables)
        return list(grads), list(variables)

    def _update_averages(self) -> None:
        """The stock EMA."""
        self._update_model_variables_moving_average(self._trainable_variables)
        if frequency := self.ema_overwrite_frequency:
            tf.cond(
                (self.iterations + 1) % frequency == 0,
                lambda: self._overwrite_model_variables_with_average_value(self._built_for),
                lambda: None,
            )

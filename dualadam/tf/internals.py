"""Every use of Keras's private interfaces. Tests of behaviour fail if any of them goes."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from dualadam.tf.core.internals import copies_of, listener_of, unheard
from dualadam.tf.core.other_keras import NamesTheOtherKeras
from dualadam.tf.core.variables import Variable, unwrap


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """`model` and the layers within it, at any depth. Only a `Model` has a public list of them."""
    return list(model._flatten_layers())


def forget_traces(model: keras.Model) -> None:
    """Drop the graphs of `fit`, `evaluate` and `predict`. TensorFlow's tracking holds them too."""
    for name in ("train_function", "test_function", "predict_function"):
        model._delete_tracking(name)
        setattr(model, name, None)


def calling_wrapper() -> keras.optimizers.LossScaleOptimizer | None:
    """The stock `LossScaleOptimizer` that is being made or built further up the stack, if any.

    The wrapper gives its inner optimizer no reference to itself, and the only sign of it is the
    reset of `loss_scale_factor`. The other way to mend its overflow check would be to patch Keras's
    class, for every optimizer in the process.
    """
    for frame in _stack():
        if frame.f_code.co_name in ("__init__", "build"):
            caller = frame.f_locals.get("self")
            if isinstance(caller, keras.optimizers.LossScaleOptimizer):
                return caller
    return None


def _stack() -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _is_in(frame: Any, package: str, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_globals["__name__"].startswith(package)  # type: ignore[no-any-return]


def is_exporting() -> bool:
    """Whether `Model.export` is tracing. It tells a model's layers nothing of that."""
    return any(_is_in(frame, "keras.src.models", "export") for frame in _stack())


def is_called_by_take() -> bool:
    """Whether the nearest caller beyond TensorFlow and dualadam is `keras.ops.take`."""
    ours = "tensorflow.", "dualadam."
    outside = (x for x in _stack() if not x.f_globals.get("__name__", "").startswith(ours))
    return _is_in(next(outside), "keras.src.backend", "take")


def copy_exclusions(source: Any, target: Any) -> None:
    """What `exclude_from_weight_decay` has noted, which no config holds."""
    for name, value in vars(source).items():
        if name.startswith("_exclude_from_weight_decay"):
            setattr(target, name, value)


def state_of(optimizer: Any) -> tuple[Any, list[Variable], list[tuple[Variable, ...]]]:
    """A stock optimizer's rate or schedule, its variables, and their slots in our order."""
    rate = optimizer._learning_rate
    rate = float(rate.numpy()) if isinstance(rate, keras.Variable) else rate
    if not optimizer.built:
        return rate, [], []
    names = "_momentums _velocities _velocity_hats _m _u _accumulators"
    if isinstance(optimizer, keras.optimizers.RMSprop):
        names = "_velocities _average_gradients _momentums"
    slots = [x for name in names.split() if (x := getattr(optimizer, name, None))]
    variables = list(optimizer._trainable_variables)
    return rate, variables, [tuple(x[i] for x in slots) for i in range(len(variables))]


class SavesItself(keras.Variable):  # type: ignore[misc]
    """A variable that tells its listener of a checkpoint, as a distributed one's copies do not."""

    def _serialize_to_tensors(self) -> Any:
        for copy in copies_of(unwrap(self)):
            if listener := listener_of(copy):
                with unheard:
                    listener.before_direct_use(copy)
        return super()._serialize_to_tensors()


class KerasOptimizer(NamesTheOtherKeras, keras.optimizers.Optimizer):  # type: ignore[misc]
    """`keras.optimizers.Optimizer`, with names for the parts that its `apply` is made of."""

    gradient_accumulation_steps: Any
    own_keras = 3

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

    def _beside(self, variable: Variable) -> Any:
        """A scope in which new variables live where `variable` does, and are not sharded."""
        return self._distribution_strategy.extended.colocate_vars_with(unwrap(variable))

    def _own_strategy(self) -> contextlib.AbstractContextManager[Any]:
        """The scope that this optimizer was made in, unless some scope is open."""
        strategy = self._distribution_strategy
        outside = not tf.distribute.has_strategy() and strategy is not tf.distribute.get_strategy()
        return strategy.scope() if outside else contextlib.nullcontext()

    def _build_without_accumulators(self, variables: Sequence[Variable]) -> None:
        steps, self.gradient_accumulation_steps = self.gradient_accumulation_steps, None
        try:
            super().build(variables)
        finally:
            self.gradient_accumulation_steps = steps

    def _share_accumulators(self, totals: list[Variable]) -> None:
        """Keras accumulates the variables that it overwrites (float8 scales) by itself."""
        object.__setattr__(self, "_accumulated_gradients", totals)

    def _pair_up(
        self, grads: Sequence[Any], variables: Sequence[Variable] | None
    ) -> tuple[list[Any], list[Variable]]:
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

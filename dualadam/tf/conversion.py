"""From one of Keras's optimizers to the lazy one that gives its result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from dualadam.tf import optimizers
from dualadam.tf.base import LazyOptimizer
from dualadam.tf.internals import copy_exclusions, state_of

_NO_EPSILON = 1e-30  # for a rule whose epsilon has gone into its state


class _Match(NamedTuple):
    kind: type[LazyOptimizer]
    # Edits Keras's config. It returns what our slots hold beyond Keras's.
    translate: Callable[[dict[str, Any]], float] = lambda config: 0


def _adagrad(config: dict[str, Any]) -> float:
    """Keras adds epsilon under the root, which is the same as starting the sum that much higher."""
    epsilon, config["epsilon"] = config["epsilon"], _NO_EPSILON
    config["initial_accumulator_value"] += epsilon
    return float(epsilon)


def _sgd(config: dict[str, Any]) -> float:
    if config["momentum"]:
        raise ValueError(
            "lazify cannot match SGD with momentum, which folds the learning rate into its "
            "velocity. At a constant rate, LazyMomentum with catch_up=True gives the same result."
        )
    config["nesterov"] = False  # which means nothing without momentum
    return 0


_MATCHES = {
    keras.optimizers.SGD: _Match(optimizers.LazySGD, _sgd),
    keras.optimizers.RMSprop: _Match(optimizers.LazyRMSprop),
    keras.optimizers.Adam: _Match(optimizers.LazyAdam),
    keras.optimizers.AdamW: _Match(optimizers.LazyAdamW),
    keras.optimizers.Adamax: _Match(optimizers.LazyAdamax),
    keras.optimizers.Adagrad: _Match(optimizers.LazyAdagrad, _adagrad),
}


def lazify(optimizer: keras.optimizers.Optimizer, model: keras.Layer) -> LazyOptimizer:
    """The optimizer that gives the result of `optimizer`, at a cost that follows the batch.

    It has the same options, a copy of any state, and `catch_up=True`, and is attached to `model`.

    Its result is the one that `optimizer` gives on dense gradients. On sparse ones, Keras's own
    Adam squares the vectors of a repeated id before it sums them, and this does not.

    >>> model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=lazify(keras.optimizers.AdamW(), model), loss="mse")

    Args:
        optimizer: An `Adam`, `AdamW`, `Adamax`, `Adagrad`, `RMSprop`, or `SGD` without momentum,
            from `keras.optimizers`.
        model: A built model or layer.
    """
    if (match := _MATCHES.get(type(optimizer))) is None:
        known = ", ".join(kind.__name__ for kind in _MATCHES)
        raise TypeError(
            f"lazify takes an instance of {known} from keras.optimizers, and cannot match "
            f"{type(optimizer).__name__}, nor a subclass or a wrapper. Lazify the optimizer before "
            "it is wrapped, or use one of dualadam's with catch_up=True."
        )
    config = optimizer.get_config()
    offset = match.translate(config)
    config["learning_rate"], variables, slots = state_of(optimizer)
    if optimizer.built and optimizer.gradient_accumulation_steps:
        raise ValueError(
            "This optimizer may hold accumulated gradients, which would be lost. Call `lazify` "
            "before it is built."
        )
    lazy = match.kind(**config, catch_up=True)
    copy_exclusions(optimizer, lazy)
    if optimizer.built:
        with lazy._own_strategy():
            lazy.build(variables)
        lazy.iterations.assign(optimizer.iterations)
        for table, stock in zip(lazy._tables, slots, strict=True):
            for ours, theirs in zip(table.state, stock, strict=True):
                ours.assign(theirs + offset)
    lazy.attach(model)
    return lazy

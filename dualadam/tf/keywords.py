"""Validation of the arguments that every Keras 3 optimizer has."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import keras
import tensorflow as tf

from dualadam import spec
from dualadam.spec import checks

LearningRate: TypeAlias = (
    float | keras.optimizers.schedules.LearningRateSchedule | Callable[[], float]
)


def check_learning_rate(value: LearningRate) -> LearningRate:
    if isinstance(value, tf.Variable | keras.Variable):
        raise TypeError(
            "`learning_rate` is a variable, and would be read only once. Pass "
            "`lambda: variable`, or assign to `optimizer.learning_rate`."
        )
    return value if callable(value) else spec.check_learning_rate(value, "learning_rate")


def check_keras_options(options: Mapping[str, object]) -> dict[str, object]:
    """Validate the base class's keywords, some of which it would accept and then ignore."""
    options = dict(options)
    if "lr" in options:
        raise TypeError(f"`lr` is not an argument. Write `learning_rate={options['lr']!r}`.")
    if decay := options.pop("decay", None):
        raise TypeError(
            "`decay` is not an argument. For the same effect, write `learning_rate=keras."
            f"optimizers.schedules.InverseTimeDecay(rate, decay_steps=1, decay_rate={decay})`."
        )
    for name in ("clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor"):
        if options.get(name) is not None:
            options[name] = checks.number(name, options[name], "(0, inf)")
    if "ema_momentum" in options:
        checks.number("ema_momentum", options["ema_momentum"], "[0, 1]")
    if options.get("ema_overwrite_frequency") and not options.get("use_ema"):
        raise ValueError("`ema_overwrite_frequency` has no effect unless you pass `use_ema=True`.")
    steps = options.get("gradient_accumulation_steps")
    if steps is not None and (not isinstance(steps, int) or steps < 2):
        problem = f"must be None or an integer of at least 2, but is {steps!r}."
        raise spec.HyperparameterError("gradient_accumulation_steps", problem)
    return options

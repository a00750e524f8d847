"""Keras's and Addons' arguments, read as rules of the spec."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from dualadam import spec
from dualadam.spec import checks

SPELLING = {"beta1": "beta_1", "beta2": "beta_2", "eps": "epsilon", "eps_mode": "epsilon_mode"}


def option_names(rule_type: type[spec.Rule]) -> dict[str, str]:
    """The spec's name for each argument that makes up a rule."""
    names = (field.name for field in dataclasses.fields(rule_type))
    return {SPELLING.get(name, name): name for name in names if name != "maximize"}


def to_options(rule: spec.Rule) -> dict[str, Any]:
    """`rule` in the words of Keras."""
    options = {ours: getattr(rule, name) for ours, name in option_names(type(rule)).items()}
    return options | {"weight_decay": rule.weight_decay or None}


def make_rule(rule_type: type[spec.Rule], options: Mapping[str, Any]) -> spec.Rule:
    values = {name: options[ours] for ours, name in option_names(rule_type).items()}
    if values["weight_decay"] is None:
        values["weight_decay"] = 0.0
    if isinstance(values["state_dtype"], tf.DType):
        values["state_dtype"] = values["state_dtype"].name
    for name, value in values.items():
        if isinstance(value, tf.Variable | keras.Variable) or callable(value):
            problem = "must be a constant: only `learning_rate` can follow a schedule or variable."
            raise spec.HyperparameterError(name, problem).renamed(SPELLING)
    try:
        rule = rule_type(**values)
    except spec.HyperparameterError as error:
        raise error.renamed(SPELLING) from None
    rule.check_rows_can_rest()
    return rule


def check_learning_rate(value: Any) -> Any:
    if isinstance(value, tf.Variable | keras.Variable):
        raise TypeError(
            "`learning_rate` is a variable, and would be read only once. Pass "
            "`lambda: variable`, or assign to `optimizer.learning_rate`."
        )
    return value if callable(value) else spec.check_learning_rate(value, "learning_rate")


def check_keras_options(options: Mapping[str, Any]) -> dict[str, Any]:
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

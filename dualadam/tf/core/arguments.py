"""Keras's and Addons' arguments, read as rules of the spec."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dualadam import spec

SPELLING = {"beta1": "beta_1", "beta2": "beta_2", "eps": "epsilon", "eps_mode": "epsilon_mode"}
SPELLING |= {"alpha": "rho", "lr_power": "learning_rate_power"}
SPELLING |= {name: f"{name}_regularization_strength" for name in ("l1", "l2", "l2_shrinkage")}
_ONLY_IN_TORCH = "maximize", "dampening", "lr_decay"


def _spelling(rule_type: type[spec.Rule]) -> Mapping[str, str]:
    """A user's rule keeps its own names."""
    return SPELLING if rule_type in spec.RULES.values() else {}


def option_names(rule_type: type[spec.Rule]) -> dict[str, str]:
    """The spec's name for each argument that makes up a rule."""
    names = (field.name for field in dataclasses.fields(rule_type))
    spelling = _spelling(rule_type)
    lacking = _ONLY_IN_TORCH if spelling else ("maximize",)
    return {spelling.get(name, name): name for name in names if name not in lacking}


def to_options(rule: spec.Rule) -> dict[str, object]:
    """`rule` in the words of Keras."""
    names = option_names(type(rule))
    for name in _ONLY_IN_TORCH:
        if name not in names.values() and getattr(rule, name, None):
            fix = "Negate the loss instead" if name == "maximize" else "Train without it"
            raise ValueError(f"Keras optimizers have no `{name}`. {fix}.")
    options = {ours: getattr(rule, name) for ours, name in names.items()}
    return options | {"weight_decay": rule.weight_decay or None}


def make_rule(rule_type: type[spec.Rule], options: Mapping[str, Any]) -> spec.Rule:
    values = {name: options[ours] for ours, name in option_names(rule_type).items()}
    if values["weight_decay"] is None:
        values["weight_decay"] = 0.0
    if isinstance(values["state_dtype"], tf.DType):
        values["state_dtype"] = values["state_dtype"].name
    for name, value in values.items():
        if hasattr(value, "assign") or callable(value):
            problem = "must be a constant: it cannot follow a schedule or a variable."
            raise spec.HyperparameterError(name, problem).renamed(_spelling(rule_type))
    try:
        return rule_type(**values)
    except spec.HyperparameterError as error:
        raise error.renamed(_spelling(rule_type)) from None


def storage_dtype(dtype: str) -> str:
    """TensorFlow keeps int32 variables on the host."""
    return "int64" if dtype == "int32" else dtype

"""The rules that Keras's own optimizers follow, and what their steps cost."""

from typing import NamedTuple

import tensorflow as tf

from dualadam import spec
from dualadam.spec.rules import keras as rules
from dualadam.tf._private.stock import StockOptimizer
from dualadam.tf.core.arguments import SPELLING
from dualadam.tf.core.prices import StockCost


class _Kind(NamedTuple):
    rule_type: type[spec.Rule]
    options: str  # those of the rule that the stock class has
    in_keras_3: StockCost
    in_keras_2: StockCost | None  # Zero is for a step that touches only the rows of its batch.


_KINDS = {
    "Adam": _Kind(
        rules.KerasAdam, "beta1 beta2 eps amsgrad", StockCost(1.7, 1.5), StockCost(2.8, 0.6)
    ),
    "Adamax": _Kind(rules.KerasAdamax, "beta1 beta2 eps", StockCost(1.4, 1.4), StockCost(2.8, 0.6)),
    "Nadam": _Kind(rules.KerasNadam, "beta1 beta2 eps", StockCost(2.1, 1.5), None),
    "Adagrad": _Kind(
        rules.KerasAdagrad, "eps initial_accumulator_value", StockCost(1.2, 1.2), StockCost(0, 0)
    ),
    "Adadelta": _Kind(rules.KerasAdadelta, "alpha eps", StockCost(2.9, 1.5), StockCost(3.6, 0.6)),
    "RMSprop": _Kind(
        spec.RMSprop, "alpha eps momentum centered", StockCost(1.4, 1.4), StockCost(0.7, 0.15)
    ),
    "SGD": _Kind(
        rules.KerasMomentum, "momentum nesterov", StockCost(0.7, 0.7), StockCost(1.1, 0.3)
    ),
    "Ftrl": _Kind(
        rules.KerasFtrl,
        "lr_power initial_accumulator_value l1 l2 l2_shrinkage beta",
        StockCost(3.1, 1.5),
        StockCost(4.6, 1.5),
    ),
    "Lion": _Kind(rules.KerasLion, "beta1 beta2", StockCost(1.5, 0.9), StockCost(1.8, 0.5)),
}
_KINDS["AdamW"] = _KINDS["Adam"]

# Options that take effect before or after the part of a step that we take, or not in a step at all.
_OUTSIDE_OUR_PART = {
    *("learning_rate", "name", "clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor"),
    *("ema_momentum", "ema_overwrite_frequency", "jit_compile"),
    *("gradient_aggregator", "gradient_transformers"),
}


def option_names(stock: StockOptimizer) -> dict[str, str]:
    """Keras's name for each option of the rule."""
    kind = stock.kind
    if kind is None:
        known = ", ".join(sorted(stock.known))
        raise ValueError(f"dualadam can match only the unpatched steps of {known}")
    names = _KINDS[kind].options.split()
    if stock.has_weight_decay:
        names.append("weight_decay")
    return {name: SPELLING.get(name, name) for name in names}


def unknown_options(stock: StockOptimizer, kind: str) -> list[str]:
    """Those that are set, and that might bear on our part of the step."""
    known = {*_OUTSIDE_OUR_PART, *option_names(stock).values(), "adaptive_epsilon"}
    defaults = {name: x for name, x in stock.defaults(kind).items() if name not in known}
    values = {name: stock.option(name) for name in defaults}
    return [name for name, x in values.items() if x is not None and x != defaults[name]]


def rule_of(stock: StockOptimizer) -> spec.Rule:
    """The rule that a stock step follows. Raises a `ValueError` that says why if there is none."""
    values = {name: stock.option(theirs) for name, theirs in option_names(stock).items()}
    assert stock.kind is not None  # `option_names` has checked this.
    rule_type = _KINDS[stock.kind].rule_type
    if any(tf.is_tensor(x) or callable(x) for x in values.values()):
        raise ValueError("one of its options, besides the rate, is no constant")
    if rule_type in (rules.KerasAdam, spec.RMSprop):
        values["eps_mode"] = "torch" if stock.option("adaptive_epsilon") else "tensorflow"
    if rule_type is rules.KerasAdam and not stock.rounds_betas:
        rule_type = spec.Adam
    if rule_type is rules.KerasNadam:
        values["eps_mode"] = "torch"
    decay = values.pop("weight_decay", None) or 0.0
    if rule_type is rules.KerasMomentum and not stock.has_momentum():
        rule_type = spec.SGD
        values = {}
    try:
        return rule_type(**values, weight_decay=decay, decoupled_weight_decay=True, catch_up=True)
    except spec.HyperparameterError as error:
        raise error.renamed(SPELLING) from None


def cost_of(stock: StockOptimizer, kind: str, rule: spec.Rule) -> StockCost:
    if type(rule) is spec.SGD:
        return StockCost(0, 0)
    cost = _KINDS[kind].in_keras_3 if stock.is_keras_3 else _KINDS[kind].in_keras_2
    assert cost  # A class that a version lacks matches nothing there.
    return cost

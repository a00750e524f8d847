"""The rules that Keras's own optimizers follow."""

import tensorflow as tf

from dualadam import spec
from dualadam.spec.rules.keras import KerasAdagrad, KerasAdamax, KerasMomentum
from dualadam.tf._private.internals import Stock
from dualadam.tf.core.arguments import SPELLING

_RULES: dict[str, tuple[type[spec.Rule], str]] = {  # by the stock class, with the options it has
    "Adam": (spec.Adam, "beta1 beta2 eps amsgrad"),
    "Adamax": (KerasAdamax, "beta1 beta2 eps"),
    "Adagrad": (KerasAdagrad, "eps initial_accumulator_value"),
    "RMSprop": (spec.RMSprop, "alpha eps momentum centered"),
    "SGD": (KerasMomentum, "momentum nesterov"),
}
_RULES["AdamW"] = _RULES["Adam"]


def option_names(stock: Stock) -> dict[str, str]:
    """Keras's name for each option of the rule."""
    if stock.kind is None:
        raise ValueError(f"dualadam can match only the steps of {', '.join(sorted(stock.known))}")
    names = _RULES[stock.kind][1].split()
    if stock.has_weight_decay:
        names.append("weight_decay")
    return {name: SPELLING.get(name, name) for name in names}


def rule_of(stock: Stock) -> spec.Rule:
    """The rule that a stock step follows. Raises a `ValueError` that says why if there is none."""
    values = {name: stock.option(theirs) for name, theirs in option_names(stock).items()}
    assert stock.kind is not None  # `option_names` has checked this.
    rule_type = _RULES[stock.kind][0]
    if any(tf.is_tensor(x) or callable(x) for x in values.values()):
        raise ValueError("one of its options, besides the rate, is no constant")
    if rule_type in (spec.Adam, spec.RMSprop):
        values["eps_mode"] = "torch" if stock.option("adaptive_epsilon") else "tensorflow"
    decay = values.pop("weight_decay", None) or 0.0
    if rule_type is KerasMomentum and not stock.has_momentum():
        rule_type = spec.SGD
        values = {}
    return rule_type(**values, weight_decay=decay, decoupled_weight_decay=True, catch_up=True)

"""`optimizer_for`, which makes an optimizer class from a user's own rule."""

import functools
import inspect
from typing import Any

import keras

from dualadam import spec
from dualadam.tf.base import LazyOptimizer
from dualadam.tf.core import arguments
from dualadam.tf.core.history import without_and_with_decay
from dualadam.tf.keywords import LearningRate

# An option becomes an attribute of the optimizer.
_TAKEN = {*dir(LazyOptimizer), *inspect.signature(keras.optimizers.Adam).parameters, "built"}
_TAKEN -= {"beta_1", "beta_2", "epsilon", "amsgrad", "weight_decay"}


class _OfRule(LazyOptimizer):
    def __init__(
        self, learning_rate: LearningRate = 0.001, name: str | None = None, **kwargs: Any
    ) -> None:
        # Keras allows no attribute before its own constructor has run.
        object.__setattr__(self, "rule_type", type(self).rule_type.pinned())
        defaults = arguments.to_options(self.rule_type())
        options = {option: kwargs.pop(option, x) for option, x in defaults.items()}
        super().__init__(learning_rate, name, kwargs, **options)
        for rule in without_and_with_decay(self._rule()):
            rule.read_formulas()


def optimizer_for(rule: type) -> type[Any]:
    """The optimizer class that runs a rule of your own, in the same way as `LazyAdam`.

    It takes `learning_rate`, `name`, the rule's fields with their defaults, and the arguments of
    every Keras optimizer. Call this before you load a model that was saved with such an optimizer.
    A formula that cannot be compiled raises here, with the line that is at fault.

    >>> from dualadam import Rule
    >>> def descend(weight, grad, square, moments, coefficients):
    ...     return weight - coefficients[0] * grad, ()
    >>> class Descent(Rule):
    ...     def formula(self):
    ...         return descend
    ...     def moments(self):
    ...         return ()
    ...     def scalars(self, lr):
    ...         return (lr,)
    >>> optimizer = optimizer_for(Descent)(learning_rate=0.1)

    Args:
        rule: A subclass of `dualadam.Rule`.
    """
    spec.check_rule_type(rule, _TAKEN)
    # In a package of its own, a rule named Adam cannot displace ours.
    return keras.saving.register_keras_serializable("dualadam.custom")(_class_of(rule))  # type: ignore[no-any-return]


@functools.cache
def _class_of(rule: type) -> type:
    attributes = {"rule_type": rule, "__doc__": rule.__doc__, "__module__": __name__}
    return type(f"Lazy{rule.__name__}", (_OfRule,), attributes)

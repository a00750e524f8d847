"""`optimizer_for`, which makes an optimizer class from a user's own rule."""

import dataclasses
import functools
from typing import Any, SupportsIndex

import torch
from torch.optim.optimizer import ParamsT

from dualadam import spec
from dualadam.signatures import list_options
from dualadam.torch.base import LazyOptimizer
from dualadam.torch.core import groups
from dualadam.torch.optimizers import Options

_TAKEN = {*groups.FRONT_END, "params", "param_names", "lr", "capturable", "differentiable"}


class _OfRule(LazyOptimizer):
    def __init__(self, params: ParamsT, lr: float | torch.Tensor = 1e-3, **options: object) -> None:
        self.rule_type = type(self).rule_type.pinned()
        super().__init__(params, options, lr=lr)
        self._read_formulas()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "rule_type" not in vars(self):  # Loading a state dict comes here too, and keeps it.
            self.rule_type = type(self).rule_type.pinned()
        super().__setstate__(state)
        self._read_formulas()

    def _read_formulas(self) -> None:
        for group in self.param_groups:
            groups.read(self.rule_type, group).rule.read_formulas()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """No module holds the class, so a pickle names the rule."""
        rule = type(self).rule_type
        if type(self) is not _class_of(rule):
            return super().__reduce_ex__(protocol)  # A subclass has a name of its own.
        return _blank, (rule,), self.__getstate__()


def _blank(rule: type[spec.Rule]) -> object:
    return object.__new__(optimizer_for(rule))


def optimizer_for(rule: type) -> type[Any]:
    """The optimizer class that runs a rule of your own, on the same kernels as `LazyAdam`.

    It takes the parameters, `lr`, the rule's fields, and the `Options` that all optimizers share.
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
    >>> optimizer = optimizer_for(Descent)(torch.nn.Embedding(100, 8).parameters(), lr=0.1)

    Args:
        rule: A subclass of `dualadam.Rule`.
    """
    spec.check_rule_type(rule, _TAKEN)
    return _class_of(rule)


@functools.cache
def _class_of(rule: type) -> type:
    @functools.wraps(_OfRule.__init__)
    def initialise(self: _OfRule, *args: Any, **options: Any) -> None:
        _OfRule.__init__(self, *args, **options)

    types = {field.name: field.type for field in dataclasses.fields(rule)}
    defaults = {**groups.defaults(rule), "capturable": False}
    list_options(initialise, types | Options.__annotations__, defaults)
    attributes = {"rule_type": rule, "__doc__": rule.__doc__, "__module__": __name__}
    return type(f"Lazy{rule.__name__}", (_OfRule,), attributes | {"__init__": initialise})

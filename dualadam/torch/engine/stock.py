"""The optimizers of `torch.optim` whose step is one of our rules, and their options."""

import functools
import inspect
from collections.abc import Mapping
from typing import NamedTuple

from dualadam import spec
from dualadam.torch.core import groups
from dualadam.torch.engine import stock_code


class Match(NamedTuple):
    rule_type: type[spec.Rule]
    options: Mapping[str, object]  # With these options of ours, the rule computes as torch does.
    from_defaults: tuple[str, ...] = ()  # what torch reads from `defaults`, and not from a group
    counts_steps: bool = True


_TORCH_EPSILON = {"eps_mode": "torch"}
_BY_NAME = {
    "Adam": Match(spec.Adam, _TORCH_EPSILON),
    "Adamax": Match(spec.Adamax, _TORCH_EPSILON),
    "RMSprop": Match(spec.RMSprop, _TORCH_EPSILON),
    "Adagrad": Match(spec.Adagrad, {}, from_defaults=("initial_accumulator_value",)),
    "SGD": Match(spec.Momentum, {}, counts_steps=False),
}
_CLASSES = {name: stock_code.torch_class(name) for name in stock_code.KNOWN}
MATCHES: dict[type, Match] = {kind: _BY_NAME[name] for name, kind in _CLASSES.items() if kind}


@functools.cache
def option_names(kind: type) -> list[str]:
    """The keys of a stock group that shape its result, besides `lr`."""
    others = "params", "lr", "fused", "foreach"
    return [name for name in inspect.signature(kind).parameters if name not in others]


def refuses_sparse(kind: type | None, param_groups: list[groups.Group], param: object) -> bool:
    """Whether the stock step is known to raise for a sparse gradient of `param`."""
    if kind is None:
        return False
    if kind.__name__ not in ("SGD", "Adagrad"):
        return True
    refusing = (group for group in param_groups if group["weight_decay"] or group["fused"])
    return any(id(param) in map(id, group["params"]) for group in refusing)


def as_our_options(
    kind: type, stock_defaults: Mapping[str, object], group: Mapping[str, object]
) -> groups.Group:
    """The options with which our step equals that of this group of a stock optimizer."""
    match = MATCHES[kind]
    rule_type: groups.RuleType = match.rule_type
    ours = groups.defaults(rule_type)
    given = {name: group[name] for name in option_names(kind) if name in ours}
    given.update((name, stock_defaults[name]) for name in match.from_defaults)
    if group.get("capturable"):
        given["capturable"] = group["capturable"]
    return {**ours, **given, **match.options, "catch_up": True, "auto_sparse": True}


@functools.cache
def foreign_options(rule_type: groups.RuleType) -> list[str]:
    """Keys that mean something to another optimizer. Any other unknown key is the user's own."""
    rule_types: list[groups.RuleType] = list(spec.RULES.values())
    known = {name for other in rule_types for name in groups.option_names(other)}
    known.update(name for kind in MATCHES for name in option_names(kind))
    return sorted(known - {*groups.option_names(rule_type), "capturable"})


def check_group(
    rule_type: groups.RuleType,
    group: Mapping[str, object],
    owner: str,
    fix: str = "Remove it from the param group",
) -> groups.Settings:
    """Validate all that a group holds."""
    spec.check_learning_rate(group["lr"])
    for name in foreign_options(rule_type):
        if group.get(name):
            raise ValueError(f"{owner} has no option `{name}`. {fix}.")
    return groups.read(rule_type, group)

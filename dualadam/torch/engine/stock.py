"""The optimizers of `torch.optim` whose step is one of our rules, and their options."""

import functools
import inspect
from collections.abc import Mapping
from typing import NamedTuple

from dualadam import spec
from dualadam.torch.core import groups
from dualadam.torch.core.prices import USUAL_EFFORT, StockEffort, arrays_of_fused_step
from dualadam.torch.engine import stock_code


class Match(NamedTuple):
    rule_type: type[spec.Rule]
    options: Mapping[str, object]  # With these options of ours, the rule computes as torch does.
    effort: StockEffort | None  # of its default form. None if it updates only the batch's rows
    from_defaults: tuple[str, ...] = ()  # what torch reads from `defaults`, and not from a group
    counts_steps: bool = True


_DENSE = {"catch_up": True, "auto_sparse": True}
_TORCH_EPSILON = _DENSE | {"eps_mode": "torch"}
# These count what the functions of `torch.optim` do. Adam's is `USUAL_EFFORT`.
_ADAMAX = StockEffort(arrays=12, operators=7, sparse_operators=None)
_RMSPROP = StockEffort(arrays=13, operators=6, sparse_operators=None)
_ADAGRAD = StockEffort(arrays=11, operators=5, sparse_operators=12)
_SGD = StockEffort(arrays=3, operators=1, sparse_operators=1)
_BY_NAME = {
    "Adam": Match(spec.Adam, _TORCH_EPSILON, USUAL_EFFORT.stock),
    "Adamax": Match(spec.Adamax, _TORCH_EPSILON, _ADAMAX),
    "RMSprop": Match(spec.RMSprop, _TORCH_EPSILON, _RMSPROP),
    "Adagrad": Match(spec.Adagrad, _DENSE, _ADAGRAD, from_defaults=("initial_accumulator_value",)),
    "SGD": Match(spec.Momentum, _DENSE, _SGD, counts_steps=False),
    stock_code.SPARSE_ADAM: Match(spec.Adam, {"eps_mode": "tensorflow"}, None),
}
_CLASSES = {name: stock_code.torch_class(name) for name in stock_code.KNOWN}
MATCHES: dict[type, Match] = {kind: _BY_NAME[name] for name, kind in _CLASSES.items() if kind}


@functools.cache
def option_names(kind: type) -> list[str]:
    """The keys of a stock group that shape its result, besides `lr`."""
    others = "params", "lr", "fused", "foreach"
    return [name for name in inspect.signature(kind).parameters if name not in others]


def refusing_sparse(kind: type, param_groups: list[groups.Group]) -> set[int]:
    """The ids of the parameters for whose sparse gradient the stock step is known to raise."""
    effort = MATCHES[kind].effort
    refusing: set[int] = set()
    for group in param_groups:
        if effort and not _takes_sparse(effort, group):
            refusing.update(map(id, group["params"]))
    return refusing


def _takes_sparse(effort: StockEffort, group: groups.Group) -> bool:
    return bool(effort.sparse_operators) and not (group.get("weight_decay") or group.get("fused"))


def effort_of(kind: type, group: groups.Group, slots: int) -> StockEffort | None:
    """What the stock step does under this group's options, with so many slots for a parameter."""
    usual = MATCHES[kind].effort
    if usual is None:
        return None
    if group.get("fused"):
        return StockEffort(arrays_of_fused_step(slots), operators=1, sparse_operators=None)
    # Each of these adds an operator or two. Counting the least leans towards the stock step.
    extras = ("weight_decay", "maximize", "amsgrad", "centered", "nesterov")
    more = sum(bool(group.get(name)) for name in extras) + 2 * bool(group.get("momentum"))
    # With momentum, the sparse velocity gains the entries of every batch.
    keeps_to_batch = _takes_sparse(usual, group) and not group.get("momentum")
    sparse_operators = usual.sparse_operators if keeps_to_batch else None
    return StockEffort(usual.arrays + 2 * more, usual.operators + more, sparse_operators)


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
    return {**ours, **given, **match.options}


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

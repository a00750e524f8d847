"""The optimizers of `torch.optim` whose step is one of our rules."""

import functools
import inspect
from typing import Any, NamedTuple

from torch import optim

from dualadam import spec
from dualadam.torch._private import internals


class Match(NamedTuple):
    rule_type: type[spec.Rule]
    options: dict[str, Any]  # ours that make the rule compute as torch does
    from_defaults: tuple[str, ...] = ()  # what torch reads from `defaults`, and not from a group
    counts_steps: bool = True


_TORCH_EPSILON = {"eps_mode": "torch"}
MATCHES: dict[type, Match] = {
    optim.Adam: Match(spec.Adam, _TORCH_EPSILON),  # AdamW is a subclass with the same step
    optim.Adamax: Match(spec.Adamax, _TORCH_EPSILON),
    optim.RMSprop: Match(spec.RMSprop, _TORCH_EPSILON),
    optim.Adagrad: Match(spec.Adagrad, {}, from_defaults=("initial_accumulator_value",)),
    optim.SGD: Match(spec.Momentum, {}, counts_steps=False),
}
_BY_STEP = {internals.step_code(kind): kind for kind in MATCHES}


def class_with_step_of(kind: type) -> type | None:
    """The class in `MATCHES` whose very code `kind` steps with, if there is one."""
    return _BY_STEP.get(internals.step_code(kind))


@functools.cache
def option_names(kind: type) -> list[str]:
    """The keys of a stock group that shape its result, besides `lr`."""
    others = "params", "lr", "fused", "foreach"
    return [name for name in inspect.signature(kind).parameters if name not in others]


def refuses_sparse(kind: type | None, groups: list[dict[str, Any]], param: Any) -> bool:
    """Whether the stock step is known to raise for a sparse gradient of `param`."""
    if kind not in (optim.SGD, optim.Adagrad):
        return kind is not None
    return any(id(param) in map(id, x["params"]) for x in groups if x["weight_decay"] or x["fused"])

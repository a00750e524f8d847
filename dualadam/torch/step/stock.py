"""The optimizers of `torch.optim` whose step is one of our rules."""

import functools
import inspect
from typing import Any, NamedTuple

from dualadam import spec
from dualadam.torch.step import stock_code


class Match(NamedTuple):
    rule_type: type[spec.Rule]
    options: dict[str, Any]  # ours that make the rule compute as torch does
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
MATCHES: dict[type, Match] = {
    kind: _BY_NAME[name] for name in stock_code.KNOWN if (kind := stock_code.torch_class(name))
}


@functools.cache
def option_names(kind: type) -> list[str]:
    """The keys of a stock group that shape its result, besides `lr`."""
    others = "params", "lr", "fused", "foreach"
    return [name for name in inspect.signature(kind).parameters if name not in others]


def refuses_sparse(kind: type | None, groups: list[dict[str, Any]], param: Any) -> bool:
    """Whether the stock step is known to raise for a sparse gradient of `param`."""
    if kind is None or kind.__name__ not in ("SGD", "Adagrad"):
        return kind is not None
    return any(id(param) in map(id, x["params"]) for x in groups if x["weight_decay"] or x["fused"])

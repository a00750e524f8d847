"""Loading the state dicts of earlier releases. `migrations` opens their pickles."""

from collections.abc import Mapping
from typing import Any

import torch

from dualadam import spec
from dualadam.torch.core import groups
from dualadam.torch.engine import stock
from dualadam.torch.engine.takeover import Takeover


def users_own_keys(rule_type: type, saved_group: Mapping[str, object]) -> set[str]:
    """Releases up to 0.2 let users keep keys in a group that are now another rule's options."""
    own = set(groups.option_names(rule_type))
    foreign = set(stock.foreign_options(rule_type))
    later = {"dampening", "lr_decay"}  # No group of those releases has these as options.
    rules = (set(groups.to_options(other())) - later for other in spec.RULES.values())
    of_another_rule = any(names <= saved_group.keys() and not names <= own for names in rules)
    return foreign if "kernel" in saved_group and not of_another_rule else set()


def to_stock(
    saved: dict[str, Any], param_groups: list[groups.Group], engine: Takeover
) -> dict[str, object]:
    """A state dict of one of our classes, which `lazify` of 0.2 returned, as the stock one."""
    pairs = list(zip(saved["param_groups"], param_groups, strict=False))
    if len(pairs) != len(saved["param_groups"]) or not all("kernel" in x for x, _ in pairs):
        return saved
    stock_names = stock.option_names(engine.kind)
    converted = []
    for theirs, group in pairs:
        implied = engine.options(group)
        ours = implied.keys() - stock_names
        for name in ours - {*groups.FRONT_END, "catch_up", "seed", "state_dtype"}:
            if theirs.get(name, implied[name]) != implied[name]:
                raise ValueError(
                    f"The state dict has {name}={theirs[name]!r}, which a stock optimizer lacks. "
                    "Load it into the dualadam optimizer of the same rule."
                )
        converted.append(group | {name: x for name, x in theirs.items() if name not in ours})
    counts = stock.MATCHES[engine.kind].counts_steps
    state = {}
    for key, entry in saved["state"].items():
        state[key] = {name: x for name, x in entry.items() if name != "step"}
        if counts and "step" in entry:
            state[key]["step"] = int(entry["step"])  # torch turns it into its own kind of tensor.
    for group in converted:
        if engine.rule_type is not spec.Adam or group["betas"][0]:
            continue
        # Our classes keep no first moment at beta1=0, and the stock step overwrites it unread.
        for entry in (state[key] for key in group["params"] if state.get(key)):
            if "exp_avg" not in entry:
                entry["exp_avg"] = torch.zeros_like(entry["exp_avg_sq"])
    return saved | {"state": state, "param_groups": converted}

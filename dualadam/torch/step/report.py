"""What to call each parameter in a message, and the table that `report()` gives."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from dualadam import text_table, torch_layers
from dualadam.torch.tables.usage import Usage


def labels(
    param_groups: Sequence[dict[str, Any]], only: int | None = None
) -> list[tuple[torch.Tensor, str]]:
    """Each parameter, with the name that the optimizer or its model has for it, and its shape.

    `only` is the number of a group, if the others are not wanted.
    """
    groups = list(enumerate(param_groups)) if only is None else [(only, param_groups[only])]
    found = torch_layers.names([x for _, group in groups for x in group["params"]])
    uses, result = collections.Counter(found.values()), []
    for number, group in groups:
        given = group.get("param_names", ())
        for index, param in enumerate(group["params"]):
            place, name = f"{index} of group {number}", found.get(id(param))
            if len(given) == len(group["params"]):
                label = repr(given[index])
            else:
                label = place if name is None else repr(name) + f", {place}" * (uses[name] > 1)
            if not torch.nn.parameter.is_lazy(param):
                label += f" (shape {tuple(param.shape)})"
            result.append((param, label))
    return result


def report_of(usages: Iterable[Usage]) -> str:
    lines: Any = [("parameter", "kernel", "lazy steps", "dense steps", "flushes", "cause")]
    for used in usages:
        counts = map(str, (used.lazy_steps, used.dense_steps, used.flushes))
        lines.append((used.name, used.kernel or "-", *counts, used.cause or ""))
    return text_table.lay_out(lines, "<<>>><")

"""What to call each parameter in a message."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from dualadam import torch_layers


def labels(
    param_groups: Sequence[dict[str, Any]], only: int | None = None
) -> list[tuple[torch.Tensor, str]]:
    """Each parameter, with the name that the optimizer or its model has for it, and its shape.

    `only` is the number of a group, if the others are not wanted.
    """
    groups = list(enumerate(param_groups)) if only is None else [(only, param_groups[only])]
    found = torch_layers.names([x for _, group in groups for x in group["params"]])
    uses = collections.Counter(found.values())
    result = []
    for number, group in groups:
        given = group.get("param_names", ())
        for index, param in enumerate(group["params"]):
            place = f"{index} of group {number}"
            name = found.get(id(param))
            if len(given) == len(group["params"]):
                label = repr(given[index])
            elif name is None:
                label = place
            else:
                label = f"{name!r}, {place}" if uses[name] > 1 else repr(name)
            if not torch.nn.parameter.is_lazy(param):
                label += f" (shape {tuple(param.shape)})"
            result.append((param, label))
    return result

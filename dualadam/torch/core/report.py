"""What to call each parameter in a message, and the table that `report()` gives."""

import collections
import dataclasses
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from dualadam import text_table, torch_layers

STOCK_KERNEL = "torch"  # what `kernel_used` calls the stock step


@dataclasses.dataclass(slots=True)
class Stopwatch:
    """The time that an optimizer's steps have taken. This too is output only."""

    seconds: float = 0
    started: float = 0
    counts_closure: bool = False  # An unknown step may call its closure at any point.

    def start(self) -> None:
        self.started = time.perf_counter()

    def stop(self) -> None:
        self.seconds += time.perf_counter() - self.started


@dataclasses.dataclass(slots=True)
class Tally:
    """What has become of a parameter. This is output only: no step depends on it."""

    name: str = ""  # with its shape
    is_a_table: bool = False  # whether it is looked up, or is the weight of an embedding layer
    is_small: bool = False
    kernel: str | None = None  # of the latest step
    lazy_steps: int = 0
    dense_steps: int = 0
    stock_steps: int = 0
    flushes: int = 0
    cause: str | None = None  # of the latest step that was not lazy, or that followed a flush
    has_warned: bool = False

    def count_dense_step(self, cause: str) -> None:
        self.dense_steps += 1
        self.cause = cause

    def count_stock_step(self) -> None:
        self.stock_steps += 1
        self.kernel = STOCK_KERNEL

    def count_flush(self) -> None:
        self.flushes += 1

    def explain(self, cause: str | None) -> None:
        self.cause = cause

    def warn_once(self) -> bool:
        """Whether the user has yet to hear of it."""
        is_first = not self.has_warned
        self.has_warned = True
        return is_first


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


def report_of(tallies: Iterable[Tally]) -> str:
    lines: list[Sequence[str]] = [
        ("parameter", "lazy steps", "dense steps", "stock steps", "flushes", "cause")
    ]
    for tally in tallies:
        counts = tally.lazy_steps, tally.dense_steps, tally.stock_steps, tally.flushes
        lines.append((tally.name, *map(str, counts), tally.cause or ""))
    return text_table.lay_out(lines, "<>>>><")

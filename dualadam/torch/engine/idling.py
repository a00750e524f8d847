"""The step of a stock optimizer that has no table for us, which must cost next to nothing.

With a tiny model, each call of Python is about one percent of a step. So this checks only what
cannot wait for the engine's next review, and calls nothing of ours.
"""

import dataclasses
import time
from collections.abc import Sized
from operator import is_

from torch import Tensor

from dualadam.torch.core.groups import Group
from dualadam.torch.core.report import STOCK_KERNEL, Stopwatch, Tally


@dataclasses.dataclass(slots=True)
class Idling:
    """It holds until the engine hears of anything new."""

    steps_left: float  # until a review is due
    lists: list[list[Tensor]]  # copies of the groups' lists of parameters
    tallies: list[tuple[Tensor, Tally]]
    refusing_sparse: set[int]  # the ids of those whose sparse gradient we have to make dense
    stopwatch: Stopwatch
    steps: int = 0

    def take_step(self, param_groups: list[Group], args: Sized, kwargs: Sized) -> bool:
        """Count the stock step that is about to begin. False if the engine must see to it."""
        if len(args) + len(kwargs) > 1:
            return False  # It has a closure, so the gradients are yet to come.
        if self.steps >= self.steps_left or len(param_groups) != len(self.lists):
            return False
        for group, known in zip(param_groups, self.lists):  # noqa: B905
            params = group["params"]
            if len(params) != len(known) or not all(map(is_, params, known)):
                return False
        stepping = []
        for param, tally in self.tallies:
            grad = param.grad
            if grad is not None:
                if grad.is_sparse and id(param) in self.refusing_sparse:
                    return False
                stepping.append(tally)
        for tally in stepping:
            tally.stock_steps += 1
            tally.kernel = STOCK_KERNEL
        self.steps += 1
        self.stopwatch.started = time.perf_counter()
        return True

"""The step of a stock optimizer that has no table for us, which must cost next to nothing.

With a tiny model, each call of Python is about one percent of a step. So this checks only what
cannot wait for the engine's next review, and calls nothing of ours.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from operator import is_

from dualadam.torch.core.groups import Group
from dualadam.torch.core.report import STOCK_KERNEL, Stopwatch
from dualadam.torch.core.table import Table


class Idling:
    """It holds until the engine hears of anything new."""

    def __init__(
        self,
        param_groups: list[Group],
        tables: Iterable[Table],
        steps_left: float,
        refusing_sparse: set[int],
        stopwatch: Stopwatch,
    ) -> None:
        self.steps = 0
        self._steps_left = steps_left  # until a review is due
        self._lists = [list(group["params"]) for group in param_groups]
        self._tallies = [(table.whole, table.tally) for table in tables]
        self._refusing_sparse = refusing_sparse  # the ids of those whose gradient must be dense
        self._stopwatch = stopwatch

    def take_step(
        self, param_groups: list[Group], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> bool:
        """Count the stock step that is about to begin. False if the engine must see to it."""
        if (args[1] if len(args) > 1 else kwargs.get("closure")) is not None:
            return False  # The gradients are yet to come.
        if self.steps >= self._steps_left or len(param_groups) != len(self._lists):
            return False
        for group, known in zip(param_groups, self._lists):  # noqa: B905
            params = group["params"]
            if len(params) != len(known) or not all(map(is_, params, known)):
                return False
        stepping = []
        for param, tally in self._tallies:
            grad = param.grad
            if grad is not None:
                if grad.is_sparse and id(param) in self._refusing_sparse:
                    return False
                stepping.append(tally)
        for tally in stepping:  # This is `count_stock_step`, without the call.
            tally.stock_steps += 1
            tally.kernel = STOCK_KERNEL
        self.steps += 1
        self._stopwatch.started = time.perf_counter()
        return True

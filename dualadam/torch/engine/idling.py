"""The step of a stock optimizer that has no table for us, which must cost next to nothing.

With a tiny model, each call of Python is about one percent of a step. So this checks only what
cannot wait for the engine's next review, and calls nothing of ours.
"""

from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter

from dualadam.torch.core.groups import Group
from dualadam.torch.core.report import STOCK_KERNEL, Stopwatch
from dualadam.torch.core.table import Table


class Idling:
    """It holds until the engine hears of anything new."""

    def __init__(
        self,
        param_groups: list[Group],
        tables: Iterable[Table],
        steps_left: int,
        refusing_sparse: set[int],
        stopwatch: Stopwatch,
    ) -> None:
        """`refusing_sparse` has the ids of the parameters whose gradient must be dense."""
        self.steps = 0
        self._steps_left = steps_left  # until a review is due
        # Plain loops over these are quicker than `zip` and `map`, which start slowly.
        lists = [group["params"] for group in param_groups]
        self._lists = [(number, params, len(params)) for number, params in enumerate(lists)]
        self._places = [(params, *each) for params in lists for each in enumerate(params)]
        self._group_count = len(lists)
        self._tallies = [(table.whole, table.tally) for table in tables]
        self._refusing_sparse = [x for x, _ in self._tallies if id(x) in refusing_sparse]
        self._stopwatch = stopwatch

    def try_count_step(
        self, param_groups: list[Group], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> bool:
        """Count the stock step that is about to begin. False if the engine must see to it."""
        if (args[1] if len(args) > 1 else kwargs.get("closure")) is not None:
            return False  # The gradients are yet to come.
        if self.steps >= self._steps_left or len(param_groups) != self._group_count:
            return False
        for number, params, length in self._lists:
            if param_groups[number]["params"] is not params or len(params) != length:
                return False
        for params, place, param in self._places:
            if params[place] is not param:
                return False
        if self._refusing_sparse:  # An empty loop would still make its iterator.
            for param in self._refusing_sparse:
                grad = param.grad
                if grad is not None and grad.is_sparse:
                    return False
        for param, tally in self._tallies:
            if param.grad is not None:  # This is `count_stock_step`, without the call.
                tally.stock_steps += 1
                tally.kernel = STOCK_KERNEL
        self.steps += 1
        self._stopwatch.started = perf_counter()
        return True

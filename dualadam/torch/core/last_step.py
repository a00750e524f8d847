"""Catching rows up between steps, from what the latest step has left."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.executor import Executor, Lag, Operand
from dualadam.torch._private import internals

Result = TypeVar("Result")


class LastStep(NamedTuple):
    """A table has one while its memory is set aside. It is never saved, since saving flushes."""

    operand: Operand
    executor: Executor
    tensors: Sequence[Tensor]  # the parameter and its slots, as the user holds them

    @property
    def lag(self) -> Lag:
        """Only a lazy step has one."""
        assert self.operand.lag
        return self.operand.lag

    @property
    def has_rows_behind(self) -> bool:
        return bool(self.operand.lag and self.operand.lag.history)

    def catch_up(self, rows: Tensor | range) -> None:
        history = self.lag.history
        if history:
            refreshes = [(self.operand, rows)]
            internals.call_plainly(self.executor.catch_up, history.idle_steps, refreshes)

    def catch_up_all(self) -> None:
        self.catch_up(range(self.operand.rows))
        self.lag.history = None

    def measure(self) -> dict[float, float]:
        """Catch up all rows. Returns those norms of the weight, by order, that came for free."""
        with torch.inference_mode(False), internals.outside_transforms():
            norms = self.executor.measure(self.operand)
        self.lag.history = None
        return norms

    def read_without_a_trace(self, ids: Tensor, read: Callable[[], Result]) -> Result:
        """Catch these rows up for `read`, and then put them back as they were."""
        ids = ids.clamp(0, self.operand.rows - 1)
        stored = [x.data for x in (*self.operand.buffers, self.lag.last)]
        before = [x[ids] for x in stored]
        try:
            self.catch_up(ids)
            return read()
        finally:
            for tensor, values in zip(stored, before, strict=True):
                tensor[ids] = values
            self.lag.fresh_ids = None

    def follow_graph(self) -> None:
        """Go by the history on the device, which the replays of a CUDA graph take forward."""
        assert self.lag.on_device
        self.lag.history = self.lag.on_device.history

    def keep_for_stream(self) -> None:
        """Its tensors may be freed while the current stream still works on them."""
        lag = self.operand.lag
        if lag:
            history = [lag.history.scalars] if lag.history else []
            cuda.record_use((*self.operand.buffers, lag.last, *history))

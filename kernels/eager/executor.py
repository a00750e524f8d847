"""Gather the touched rows, run the plan on them, and scatter them back, one table at a time."""

import collections
import itertools
import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch

from dualadam import spec
from dualadam.kernels.contract.executor import (
    Commit,
    Executor,
    Launch,
    NativeCommit,
    Operand,
    Refresh,
    Update,
    check_ids,
)
from dualadam.kernels.contract.history import History
from dualadam.kernels.contract.layout import Layout
from dualadam.kernels.eager.namespace import Namespace
from dualadam.spec import replay
from dualadam.spec.catch_up import IdleSteps
from dualadam.spec.namespace import NumPy

_ROWS_AT_ONCE = 65_536  # of a catch-up, so that a flush needs no table-sized temporaries
Index = torch.Tensor | tuple[torch.Tensor, ...] | EllipsisType


class _Write(NamedTuple):
    target: torch.Tensor
    rows: Index
    values: torch.Tensor


class EagerExecutor(Executor):
    """Holds a step's new rows until it commits, so a dense step needs memory for a second copy."""

    name = "eager"

    def __init__(self, plan: spec.Plan, layout: Layout) -> None:
        super().__init__(plan, layout)
        self.history_device = torch.device("cpu")  # it is float64, which Apple's MPS lacks

    @torch.no_grad()
    def prepare(self, launch: Launch) -> Commit:
        check_ids(launch.updates)
        return _writing([write for update in launch.updates for write in self._step(update)])

    def _step(self, update: Update) -> list[_Write]:
        operand = update.operand
        gradient = update.gradient.touched()
        if not gradient.vectors.numel() or (gradient.ids is not None and not gradient.ids.numel()):
            return []
        shape = operand.buffers[0].shape
        split = self.layout.index_dims
        index: Index = ...
        if split is None:
            split = 1
        else:
            gradient = gradient.summed()
            assert gradient.ids is not None
            index = unravel(gradient.ids, shape[:split])
        width = math.prod(shape[split:])
        grad = Namespace.cast(gradient.vectors, self.plan.compute_dtype).reshape(-1, width)
        touched = [buffer[index] for buffer in operand.buffers]
        as_rows = [x.reshape(len(grad), -1) for x in touched]
        noise = self._noise_inputs(gradient.ids, as_rows[0], update.noise_key)
        results = spec.step_rows(
            Namespace, self.plan, as_rows, grad, width, update.coefficients, *noise
        )
        return _writes(
            operand, index, touched, results, stamp=operand.lag.now + 1 if operand.lag else 0
        )

    @torch.no_grad()
    def catch_up(self, idle_steps: IdleSteps, refreshes: Sequence[Refresh]) -> None:
        for operand, rows in refreshes:
            if isinstance(rows, range):
                first = max(rows.start, 0)
                stop = max(min(rows.stop, operand.rows), first)
                rows = torch.arange(first, stop, device=self.layout.device)
            else:
                rows = rows[(rows >= 0) & (rows < operand.rows)].unique()
            for part in rows.split(_ROWS_AT_ONCE):
                _writing(self._caught_up(idle_steps, operand, part))()

    def period(self, idle_steps: IdleSteps) -> int:
        return idle_steps.unfused_period

    def age(
        self, idle_steps: IdleSteps, scalars: torch.Tensor, step: Sequence[float]
    ) -> torch.Tensor:
        # It takes a hundred small operations, which NumPy calls faster than torch does.
        with np.errstate(all="ignore"):  # a tiny epsilon overflows, which `gauss_sum` allows for
            aged = idle_steps.advance(NumPy, scalars.numpy(), tuple(step))
        return torch.from_numpy(aged)

    def _caught_up(
        self, idle_steps: IdleSteps, operand: Operand, rows: torch.Tensor
    ) -> list[_Write]:
        plan = self.plan
        lag = operand.lag
        assert lag
        history = lag.history
        assert history
        stale = rows[lag.last[rows] < lag.now]
        if not len(stale) or not self.layout.width:
            return []
        ages = (lag.now - lag.last[stale]).cpu()
        touched = [x[stale] for x in operand.buffers]
        as_rows = [x.reshape(len(stale), -1) for x in touched]
        noise = self._noise_inputs(stale, as_rows[0], lag.noise_key)
        if isinstance(idle_steps, replay.Replay):
            as_rows, ages = self._replay(idle_steps, history, as_rows, ages)
        scalars = Namespace.cast(history.scalars[:, ages, None], plan.compute_dtype)
        formula = type(idle_steps).formula
        results = spec.catch_up_rows(
            Namespace, plan, formula, as_rows, scalars.to(stale.device), *noise
        )
        return _writes(operand, stale, touched, results, stamp=lag.now)

    def _replay(
        self, kind: replay.Replay, history: History, rows: list[torch.Tensor], ages: torch.Tensor
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Take the missed steps in rows that have not settled. Returns the rows and their ages."""
        dtype = self.plan.compute_dtype
        left = ages
        weight, *rest = (Namespace.cast(x, dtype) for x in rows)
        moments = tuple(rest)
        zero = torch.zeros_like(weight)
        if kind.watched:
            motion = spec.bind(replay.motion, Namespace)(weight, moments, kind.watched, kind.twins)
            left = ages.masked_fill(motion.view(-1).cpu() <= kind.negligible(dtype), 0)
        step = replay.step_formula(self.plan, Namespace)
        due = left[:, None].to(weight.device)
        for age in range(int(left.max()), 0, -1):
            scalars = history.scalars[:, age].tolist()
            weight, moments = step(due >= age, weight, zero, moments, self.layout.width, scalars)
        return [weight, *moments], ages - left

    def _noise_inputs(
        self, rows: torch.Tensor | None, weight: torch.Tensor, noise_key: int
    ) -> tuple[torch.Tensor, ...]:
        """Each element's flat index, and the key as a tensor, if anything is rounded."""
        if not self.plan.rounds:
            return ()
        count, width = weight.shape
        rows = torch.arange(count, device=weight.device) if rows is None else rows
        elements = (rows[:, None] * width + torch.arange(width, device=weight.device)).int()
        return elements, elements.new_full((1,), noise_key)


def unravel(ids: torch.Tensor, shape: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    """The index into `shape` that each flat id stands for."""
    return torch.unravel_index(ids, shape) if len(shape) > 1 else (ids,)[: len(shape)]


def _writes(
    operand: Operand, index: Index, old: list[torch.Tensor], new: list[torch.Tensor], stamp: int
) -> list[_Write]:
    parts = zip(operand.buffers, old, new, strict=True)
    writes = [_Write(buffer, index, after.reshape(before.shape)) for buffer, before, after in parts]
    if operand.lag:
        writes.append(_Write(operand.lag.last, index, operand.lag.last.new_full((), stamp)))
    return writes


def _writing(writes: list[_Write]) -> Commit:
    # Through `.data`, as the fused kernels write through pointers: the caller counts versions.
    arguments = [(target.data, rows, values) for target, rows, values in writes]
    return NativeCommit(collections.deque, itertools.starmap(operator.setitem, arguments), 0)

"""PyTorch's part of the summary that is printed when the process ends."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Protocol

import torch

from dualadam import summary
from dualadam.torch.core.report import Stopwatch, Tally, report_of

_COUNTS = "lazy_steps", "dense_steps", "stock_steps", "flushes"


class _Table(Protocol):
    @property
    def tally(self) -> Tally: ...


class _Engine(Protocol):
    on_departure: Callable[[Tally], None]
    stopwatch: Stopwatch

    @property
    def tables(self) -> Mapping[int, _Table]: ...


class _Line:
    """A search over hyperparameters makes many optimizers, whose like tables share a line."""

    def __init__(self, tally: Tally, optimizer: int) -> None:
        self._total = dataclasses.replace(tally)
        self._optimizers = 1
        self._last_optimizer = optimizer

    def add(self, tally: Tally, optimizer: int) -> None:
        counts = {x: getattr(self._total, x) + getattr(tally, x) for x in _COUNTS}
        self._total = dataclasses.replace(tally, **counts)
        self._optimizers += optimizer != self._last_optimizer
        self._last_optimizer = optimizer

    def tally(self) -> Tally:
        if self._optimizers == 1:
            return self._total
        name = f"{self._total.name}, in {self._optimizers:,} optimizers"
        return dataclasses.replace(self._total, name=name)


def _was_lazy(tally: Tally) -> bool:
    return tally.lazy_steps > tally.dense_steps + tally.stock_steps


class _Part:
    """What became of the tables of one process. It outlives the optimizers, and holds no tensor."""

    def __init__(self) -> None:
        # By optimizer class, and then by the table's name and whether it was lazy.
        self._totals: dict[str, dict[tuple[str, bool], _Line]] = {}
        self._stopwatches: dict[str, Stopwatch] = {}  # by optimizer class
        # Unlike a set, this keeps the order in which the optimizers were made.
        self._engines: weakref.WeakKeyDictionary[_Engine, None] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        summary.of_this_process().add(self._lines)

    def follow(self, kind: str, engine: _Engine, is_timed: bool = True) -> None:
        """`kind` names the optimizer. `is_timed` says that the engine knows when it steps."""
        self._engines[engine] = None
        engine.on_departure = functools.partial(self._add, kind, next(self._numbers))
        if is_timed:
            engine.stopwatch = self._stopwatches.setdefault(kind, engine.stopwatch)

    def _add(self, kind: str, optimizer: int, tally: Tally) -> None:
        if not (tally.lazy_steps or tally.dense_steps or tally.stock_steps):
            return
        lines = self._totals.setdefault(kind, {})
        if not tally.is_a_table:
            return
        key = tally.name, _was_lazy(tally)
        if key in lines:
            lines[key].add(tally, optimizer)
        else:
            lines[key] = _Line(tally, optimizer)

    def _lines(self) -> list[str]:
        for engine in list(self._engines):
            for table in engine.tables.values():
                engine.on_departure(table.tally)
        lines = []
        for kind, tables in self._totals.items():
            if tables:
                tallies = [line.tally() for line in tables.values()]
                lines += _lines_of(kind, tallies, self._stopwatches.get(kind))
        if self._totals and not lines:
            return [summary.heading(summary.NO_TABLE)]
        return lines


def _lines_of(kind: str, tallies: list[Tally], stopwatch: Stopwatch | None) -> list[str]:
    lazy = sum(map(_was_lazy, tallies))
    lines = [summary.count_of_lazy(lazy, len(tallies), kind)]
    large = [x for x in tallies if not x.is_small or x.lazy_steps]
    if large:
        lines.append(report_of(large))
    lines += summary.count_of_small(len(tallies) - len(large))
    if not stopwatch:
        return lines
    run = summary.of_this_process().seconds
    # A GPU may finish a step after the call has returned.
    where = ", on the host" if torch.cuda.is_initialized() else ""
    where += ", with their closure" if stopwatch.counts_closure else ""
    share = stopwatch.seconds / run
    lines.append(f"The steps of {kind} took {share:.0%} of this run's {run:.1f} s{where}.")
    return lines


@functools.cache
def part_of_process(process: int) -> _Part:
    """A forked child starts a summary of its own."""
    return _Part()

"""PyTorch's part of the summary that is printed when the process ends."""

import dataclasses
import functools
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


class _Part:
    """What became of the tables of one process. It outlives the optimizers, and holds no tensor."""

    def __init__(self) -> None:
        self._totals: dict[str, dict[str, Tally]] = {}  # by optimizer class, and by parameter
        self._stopwatches: dict[str, Stopwatch] = {}  # by optimizer class
        self._engines: weakref.WeakKeyDictionary[_Engine, str] = weakref.WeakKeyDictionary()
        summary.of_this_process().add(self._lines)

    def follow(self, kind: str, engine: _Engine, is_timed: bool = True) -> None:
        """`kind` names the optimizer. `is_timed` says that the engine knows when it steps."""
        self._engines[engine] = kind
        engine.on_departure = functools.partial(self._add, kind)
        if is_timed:
            engine.stopwatch = self._stopwatches.setdefault(kind, engine.stopwatch)

    def _add(self, kind: str, tally: Tally) -> None:
        """A search over hyperparameters makes many optimizers, whose tables share a line."""
        if not (tally.lazy_steps or tally.dense_steps or tally.stock_steps):
            return
        totals = self._totals.setdefault(kind, {})
        if tally.is_a_table:
            old = totals.get(tally.name, Tally())
            counts = {x: getattr(old, x) + getattr(tally, x) for x in _COUNTS}
            totals[tally.name] = dataclasses.replace(tally, **counts)

    def _lines(self) -> list[str]:
        for engine, kind in list(self._engines.items()):
            for table in engine.tables.values():
                self._add(kind, table.tally)
        lines = []
        for kind, tables in self._totals.items():
            if tables:
                lines += _lines_of(kind, list(tables.values()), self._stopwatches.get(kind))
        if self._totals and not lines:
            return [summary.heading(summary.NO_TABLE)]
        return lines


def _lines_of(kind: str, tallies: list[Tally], stopwatch: Stopwatch | None) -> list[str]:
    lazy = sum(x.lazy_steps > x.dense_steps + x.stock_steps for x in tallies)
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

"""Under `install()`: the summary of the tables, which is printed when the process ends."""

import dataclasses
import functools
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Protocol

from dualadam.torch.core.report import Tally, report_of

_COUNTS = "lazy_steps", "dense_steps", "flushes"


class _Table(Protocol):
    @property
    def tally(self) -> Tally: ...


class _Engine(Protocol):
    on_departure: Callable[[Tally], None]

    @property
    def tables(self) -> Mapping[int, _Table]: ...


class _Summary:
    """What became of the tables of one process. It outlives the optimizers, and holds no tensor."""

    def __init__(self) -> None:
        self._totals: dict[str, dict[str, Tally]] = {}  # by optimizer class, and by parameter
        self._engines: weakref.WeakKeyDictionary[_Engine, str] = weakref.WeakKeyDictionary()
        # Unlike `atexit`, this also runs in a forked worker.
        multiprocessing.util.Finalize(None, self._print, exitpriority=0)

    def follow(self, kind: str, engine: _Engine) -> None:
        """`kind` is the name of the optimizer's class."""
        self._engines[engine] = kind
        engine.on_departure = functools.partial(self._add, kind)

    def _add(self, kind: str, tally: Tally) -> None:
        """A search over hyperparameters makes many optimizers, whose tables share a line."""
        if not (tally.lazy_steps or tally.dense_steps):
            return
        totals = self._totals.setdefault(kind, {})
        if tally.is_a_table:
            old = totals.get(tally.name, Tally())
            counts = {x: getattr(old, x) + getattr(tally, x) for x in _COUNTS}
            totals[tally.name] = dataclasses.replace(tally, **counts)

    def _print(self) -> None:
        for engine, kind in list(self._engines.items()):
            for table in engine.tables.values():
                self._add(kind, table.tally)
        rank = os.environ.get("RANK")
        who = f"dualadam on rank {rank}" if rank else "dualadam"
        parts = []
        for kind, tables in self._totals.items():
            lazy = sum(x.lazy_steps > x.dense_steps for x in tables.values())
            if tables:
                parts.append(f"{who}: {lazy} of {len(tables)} tables of {kind} were lazy.")
                parts.append(report_of(tables.values()))
        if self._totals:
            lines = parts or [f"{who}: no optimizer trained an embedding table."]
            sys.stderr.write("\n".join(lines) + "\n")


@functools.cache
def summary_of_process(process: int) -> _Summary:
    """A forked child starts a summary of its own."""
    return _Summary()

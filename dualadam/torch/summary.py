"""Under `install()`: the summary of the tables, which is printed when the process ends."""

import dataclasses
import functools
import multiprocessing.util
import os
import sys
import weakref
from typing import Any

from dualadam.torch.step.report import report_of
from dualadam.torch.tables.usage import Usage

_COUNTS = "lazy_steps", "dense_steps", "flushes"


class _Summary:
    """What became of the tables of one process. It outlives the optimizers, and holds no tensor."""

    def __init__(self) -> None:
        self._totals: dict[str, dict[str, Usage]] = {}  # by optimizer class, and by parameter
        self._engines: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        # Unlike `atexit`, this also runs in a forked worker.
        multiprocessing.util.Finalize(None, self._print, exitpriority=0)

    def follow(self, kind: str, engine: Any) -> None:
        """`kind` is the name of the optimizer's class."""
        self._engines[engine] = kind
        engine.on_departure = functools.partial(self._add, kind)

    def _add(self, kind: str, usage: Usage) -> None:
        """A search over hyperparameters makes many optimizers, whose tables share a line."""
        if not (usage.lazy_steps or usage.dense_steps):
            return
        totals = self._totals.setdefault(kind, {})
        if usage.looked_up or usage.in_embedding_layer:
            old = totals.get(usage.name, Usage())
            counts = {x: getattr(old, x) + getattr(usage, x) for x in _COUNTS}
            totals[usage.name] = dataclasses.replace(usage, **counts)

    def _print(self) -> None:
        for engine, kind in list(self._engines.items()):
            for member in engine.members.values():
                self._add(kind, member.usage)
        who = "dualadam" + (f" on rank {rank}" if (rank := os.environ.get("RANK")) else "")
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

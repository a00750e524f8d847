"""Under `install()`: lazifying each optimizer as it is made, and the summary at exit."""

import dataclasses
import functools
import multiprocessing.util
import os
import sys
import weakref
from typing import Any

import torch

from dualadam.torch._private import internals
from dualadam.torch.lazify import take_over
from dualadam.torch.step import stock
from dualadam.torch.step.methods import ENGINE, LazyMethods
from dualadam.torch.step.report import report_of
from dualadam.torch.tables.usage import Usage

# A program may test an optimizer's exact class, so here the methods go on the base class.
for _name in (x for x in vars(LazyMethods) if not x.startswith("_")):
    setattr(torch.optim.Optimizer, _name, getattr(LazyMethods, _name))


def adopt(optimizer: Any) -> None:
    """Called at the end of `Optimizer.__init__`."""
    if not vars(optimizer).get(ENGINE):
        internals.call_uncompiled(_adopt, optimizer)


def _adopt(optimizer: Any) -> None:
    # Any other may turn out to be a wrapper, whose inner optimizer does the work.
    take_over(optimizer, warns=bool(stock.class_with_step_of(type(optimizer))))
    _summary(os.getpid()).follow(type(optimizer).__name__, vars(optimizer)[ENGINE])


class _Summary:
    """What became of the tables of one process. It outlives the optimizers, and holds no tensor."""

    def __init__(self) -> None:
        self._totals: dict[str, dict[str, Usage]] = {}  # by optimizer class, and by parameter
        self._unfinished: dict[int, Any] = {}
        # Unlike `atexit`, this also runs in a forked worker.
        multiprocessing.util.Finalize(None, self._print, exitpriority=0)

    def follow(self, kind: str, engine: Any) -> None:
        self._unfinished[id(engine)] = kind, engine.usages
        weakref.finalize(engine, self._add, id(engine)).atexit = False

    def _add(self, key: int) -> None:
        """A search over hyperparameters makes many optimizers, whose tables share a line."""
        kind, usages = self._unfinished.pop(key, ("", []))
        for usage in (x for x in usages if x.lazy_steps or x.dense_steps):
            totals = self._totals.setdefault(kind, {})
            if usage.looked_up or usage.in_embedding_layer:
                old = totals.get(usage.name, Usage())
                counts = {x: getattr(old, x) + getattr(usage, x) for x in _COUNTS}
                totals[usage.name] = dataclasses.replace(usage, **counts)

    def _print(self) -> None:
        for key in list(self._unfinished):
            self._add(key)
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


_COUNTS = "lazy_steps", "dense_steps", "flushes"
_summary = functools.cache(lambda process: _Summary())


def adopt_all() -> None:
    def adopting(method: Any) -> Any:
        @functools.wraps(method)
        def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            method(optimizer, *args, **kwargs)
            adopt(optimizer)

        return wrapper

    kind: Any = torch.optim.Optimizer
    kind.__init__ = adopting(kind.__init__)
    kind.__setstate__ = adopting(kind.__setstate__)

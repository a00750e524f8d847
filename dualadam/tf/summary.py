"""Keras's part of the summary that is printed when the process ends."""

import functools
import os

from dualadam import notices, summary
from dualadam.tf.core.report import Tally, report_of


class _Part:
    """What became of the tables of one process. It outlives the optimizers, and holds no tensor."""

    def __init__(self) -> None:
        self.tallies: dict[str, list[Tally]] = {}  # by optimizer class
        summary.of_this_process().add(self._lines)

    def _lines(self) -> list[str]:
        lines = []
        has_stepped = False
        for kind, tallies in self.tallies.items():
            stepped = [tally for tally in tallies if tally.step != "-"]
            has_stepped |= bool(stepped)
            # A search over hyperparameters makes many optimizers, whose tables share a line.
            tables = {(x.name, x.shape): x for x in stepped if x.is_a_table}
            if tables:
                lines += _lines_of(kind, list(tables.values()))
        return [summary.heading(summary.NO_TABLE)] if has_stepped and not lines else lines


def _lines_of(kind: str, tallies: list[Tally]) -> list[str]:
    lazy = sum(tally.step == "lazy" for tally in tallies)
    large = [tally for tally in tallies if not tally.is_small]
    lines = [summary.count_of_lazy(lazy, len(tallies), kind)]
    if large:
        lines.append(report_of(large))
    return lines + summary.count_of_small(len(tallies) - len(large))


@functools.cache
def _part_of(process: int) -> _Part:
    """A forked child starts a summary of its own."""
    return _Part()


def follow(kind: str, tally: Tally) -> None:
    """`kind` is the name of the optimizer's class."""
    if notices.is_installed:
        _part_of(os.getpid()).tallies.setdefault(kind, []).append(tally)

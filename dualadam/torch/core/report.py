"""The counts and times behind `report()` and the summary. No step depends on them."""

import dataclasses
import time
from collections.abc import Iterable, Sequence

from dualadam import text_table

STOCK_KERNEL = "torch"  # what `kernel_used` calls the stock step


@dataclasses.dataclass(slots=True)
class Stopwatch:
    """The time that an optimizer's steps have taken."""

    seconds: float = 0
    started: float = 0
    counts_closure: bool = False  # An unknown step may call its closure at any point.

    def start(self) -> None:
        self.started = time.perf_counter()

    def stop(self) -> None:
        self.seconds += time.perf_counter() - self.started


@dataclasses.dataclass(slots=True)
class Tally:
    """What has become of a parameter."""

    name: str = ""  # with its shape
    is_a_table: bool = False  # whether it is looked up, or is the weight of an embedding layer
    is_small: bool = False
    kernel: str | None = None  # of the latest step
    lazy_steps: int = 0
    dense_steps: int = 0
    stock_steps: int = 0
    flushes: int = 0
    cause: str | None = None  # of the latest step that was not lazy, or that followed a flush
    has_warned: bool = False

    def count_dense_step(self, cause: str) -> None:
        self.dense_steps += 1
        self.cause = cause

    def count_stock_step(self) -> None:
        self.stock_steps += 1
        self.kernel = STOCK_KERNEL

    def count_flush(self) -> None:
        self.flushes += 1

    def explain(self, cause: str | None) -> None:
        self.cause = cause

    def claim_warning(self) -> bool:
        """True only the first time, so that the user is warned once."""
        is_first = not self.has_warned
        self.has_warned = True
        return is_first


def report_of(tallies: Iterable[Tally]) -> str:
    lines: list[Sequence[str]] = [
        ("parameter", "lazy steps", "dense steps", "stock steps", "flushes", "cause")
    ]
    for tally in tallies:
        counts = tally.lazy_steps, tally.dense_steps, tally.stock_steps, tally.flushes
        lines.append((tally.name, *map(str, counts), tally.cause or ""))
    return text_table.lay_out(lines, "<>>>><")

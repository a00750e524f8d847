"""Counting lazy and dense steps, and telling the user what made a table's step slow."""

import dataclasses
import warnings
from collections.abc import Iterable

from dualadam import text_table

_PATIENCE = 5  # table-sized steps in a row before the warning; saving or evaluating causes one


@dataclasses.dataclass(slots=True)
class Usage:
    """What has happened to one parameter."""

    label: str = "parameter"  # how messages refer to it
    kernel: str | None = None
    lazy_steps: int = 0
    dense_steps: int = 0
    flushes: int = 0
    cause: str | None = None  # of the latest dense step or flush
    streak: int = 0  # how many steps in a row have had to visit the whole table
    warned: bool = False

    def warn_if_recurring(self, cause: str) -> None:
        """Call this for a step that has to visit the whole table."""
        if self.streak + 1 >= _PATIENCE and not self.warned:
            self.warned = True
            warnings.warn(
                f"dualadam visits all of the {self.label} at every step: {cause}. The result is "
                "right, but its cost follows the table, not the batch. See `optimizer.report()`.",
                stacklevel=1,
            )


def report(parameters: Iterable[tuple[str, Usage]]) -> str:
    lines = [("parameter", "kernel", "lazy steps", "dense steps", "flushes", "cause")]
    for name, usage in parameters:
        lazy, dense, flushes = map(str, (usage.lazy_steps, usage.dense_steps, usage.flushes))
        lines.append((name, usage.kernel or "-", lazy, dense, flushes, usage.cause or ""))
    return text_table.lay_out(lines, "<<>>><")

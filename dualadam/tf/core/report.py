"""What has become of each variable, and the table that `report()` gives."""

import dataclasses
from collections.abc import Iterable

from dualadam import notices, text_table
from dualadam.decisions import SMALL, Decision, Lazy, Stock
from dualadam.tf.core.decide import USED_DIRECTLY


@dataclasses.dataclass
class Tally:
    """What has become of a variable. This is output only: no step depends on it."""

    name: str
    shape: tuple[int, ...]
    is_large: bool
    is_a_table: bool  # whether it is looked up, or is the weight of an embedding layer
    step: str = "-"  # the kind of its latest
    cause: str = ""  # why that was not lazy
    has_warned: bool = False
    direct_steps: int = 0  # those whose function has used the table directly

    @property
    def is_small(self) -> bool:
        return self.cause == SMALL.cause

    def record(self, decision: Decision) -> None:
        """Note a step. A large table draws one warning for steps that could have been lazy."""
        self.step = type(decision).__name__.lower()
        self.cause = ""
        if isinstance(decision, Lazy):
            return
        self.cause = decision.cause
        if self.cause == USED_DIRECTLY.cause:
            self.direct_steps += 1
            if self.direct_steps == 1:
                return  # The trace that built the optimizer may be run, but only once.
        is_fallback = isinstance(decision, Stock) and decision.is_fallback
        if (is_fallback or decision.is_avoidable) and self.is_large and not self.has_warned:
            self.has_warned = True
            notices.warn(f"Each step visits all of {self.name!r}: {self.cause}.")


def report_of(tallies: Iterable[Tally]) -> str:
    lines = [(x.name, str(x.shape), x.step, x.cause) for x in tallies]
    return text_table.lay_out([("variable", "shape", "step", "cause"), *lines], "<<<<")

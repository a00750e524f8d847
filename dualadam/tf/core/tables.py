"""What an optimizer keeps for each variable."""

import dataclasses
import math
import warnings
from collections.abc import Iterable

from dualadam import spec, text_table
from dualadam.tf.core.accumulation import Accumulator
from dualadam.tf.core.variables import Variable, move_to_huge_pages, path

FEWEST_FOR_A_WARNING = 2**18  # elements. Below that, a dense step costs about what a lazy one does
TIED = "its gradient is dense, as it is with tied weights or LoRA. Reach the table by lookups only"
CONSTRAINED = "its constraint applies to it whole. Constrain the looked-up vectors instead"


@dataclasses.dataclass(eq=False)
class Table:
    """A variable and its state."""

    variable: Variable
    position: int
    decays: bool
    slots: tuple[spec.Slot, ...]
    state: list[Variable]  # one for each slot
    accumulator: Accumulator | None = None
    warned: bool = False
    had_sparse_gradient: bool = False
    step: str = "-"  # "lazy" or "dense", as last run or traced
    cause: str = ""  # why a table that is looked up takes dense steps

    @property
    def buffers(self) -> list[Variable]:
        return [self.variable, *self.state]

    def note_gradient(self, sparse: bool) -> None:
        self.step, self.cause = "lazy" if sparse else "dense", ""
        if sparse and not self.had_sparse_gradient:
            self.had_sparse_gradient = True
            for buffer in self.buffers:
                move_to_huge_pages(buffer)

    def warn_not_lazy(self, cause: str) -> None:
        """For a table that is looked up, and whose steps cost what dense ones do.

        `report` names the cause at any size. The warning comes once, and only for a large table.
        """
        self.step, self.cause = "dense", cause
        if not self.warned and math.prod(self.variable.shape) >= FEWEST_FOR_A_WARNING:
            self.warned = True
            message = f"Each step visits all of {path(self.variable)!r}: {cause}."
            warnings.warn(message, stacklevel=1)


def report(tables: Iterable[Table]) -> str:
    lines = [(path(x.variable), str(tuple(x.variable.shape)), x.step, x.cause) for x in tables]
    return text_table.lay_out([("variable", "shape", "step", "cause"), *lines], "<<<<")

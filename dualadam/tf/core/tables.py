"""What an optimizer keeps for each variable."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import ClassVar

from dualadam import notices, spec, switch, text_table
from dualadam.tf.core.accumulation import Accumulator
from dualadam.tf.core.variables import Variable, move_to_huge_pages, path

FEWEST_ELEMENTS = 2**18  # below that, a dense step costs about what a lazy one does
DENSE = (
    "its gradient is dense, as it is with tied weights or LoRA. A regularizer makes it so too, "
    "except for Keras's L1, L2 and L1L2 in a graph without XLA, distribution, clipping or loss "
    "scaling (which mixed_float16 turns on)"
)
PENALIZED = "its regularizer takes one pass over it at each step"
CONSTRAINED = "its constraint applies to it whole. Constrain the looked-up vectors instead"


def is_large(variable: Variable) -> bool:
    shape = tuple(variable.shape)
    if None in shape:
        return False
    return math.prod(shape) >= FEWEST_ELEMENTS or switch.is_always()


@dataclasses.dataclass(eq=False)
class Table:
    """A variable and its state."""

    HEADING: ClassVar = "variable", "shape", "step", "cause"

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
    # For each plan, the compiled function that steps all rows: see `executor`.
    fused: dict[spec.Plan, Callable[..., None]] = dataclasses.field(default_factory=dict)

    @property
    def buffers(self) -> list[Variable]:
        return [self.variable, *self.state]

    @property
    def is_named_a_table(self) -> bool:
        return path(self.variable).endswith("embeddings")

    @property
    def line(self) -> tuple[str, ...]:
        return path(self.variable), str(tuple(self.variable.shape)), self.step, self.cause

    def note_gradient(self, sparse: bool) -> None:
        self.step = "lazy" if sparse else "dense"
        self.cause = ""
        if sparse and not self.had_sparse_gradient:
            self.had_sparse_gradient = True
            for buffer in self.buffers:
                move_to_huge_pages(buffer)

    def warn_not_lazy(self, cause: str) -> None:
        """For a table that is looked up, and whose steps cost what dense ones do.

        `report` names the cause at any size. The warning comes once, and only for a large table.
        """
        self.step = "dense"
        self.cause = cause
        if not self.warned and is_large(self.variable):
            self.warned = True
            notices.warn(f"Each step visits all of {path(self.variable)!r}: {cause}.")


def report(tables: Iterable[Table]) -> str:
    return text_table.lay_out([Table.HEADING, *(table.line for table in tables)], "<<<<")

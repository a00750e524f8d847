"""What an optimizer keeps for each variable."""

import dataclasses
import math
import warnings

from dualadam import spec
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

    @property
    def buffers(self) -> list[Variable]:
        return [self.variable, *self.state]

    def expect_sparse_steps(self) -> None:
        if not self.had_sparse_gradient:
            self.had_sparse_gradient = True
            for buffer in self.buffers:
                move_to_huge_pages(buffer)

    def warn_not_lazy(self, cause: str) -> None:
        """For a table that is looked up, and whose steps cost what dense ones do."""
        if not self.warned and math.prod(self.variable.shape) >= FEWEST_FOR_A_WARNING:
            self.warned = True
            message = f"Each step visits all of {path(self.variable)!r}: {cause}."
            warnings.warn(message, stacklevel=1)

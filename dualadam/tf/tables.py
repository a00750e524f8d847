"""What the optimizer keeps for each variable."""

import dataclasses
import warnings

from dualadam import spec
from dualadam.tf.core.accumulation import Accumulator
from dualadam.tf.core.variables import Variable, path


@dataclasses.dataclass
class Table:
    """A variable and its state."""

    variable: Variable
    position: int
    decays: bool
    slots: tuple[spec.Slot, ...]
    state: list[Variable]  # one for each slot
    accumulator: Accumulator | None
    warned: bool = False

    @property
    def buffers(self) -> list[Variable]:
        return [self.variable, *self.state]

    def warn_if_not_lazy(self, sparse: bool, use_ema: bool) -> None:
        variable = self.variable
        if self.warned:
            return
        if sparse and use_ema:
            cause = "`use_ema` averages it whole. Average checkpoints instead"
        elif sparse and variable.constraint:
            cause = "its constraint applies to it whole. Constrain the looked-up vectors instead"
        elif sparse or "embeddings" not in path(variable).rpartition("/")[2]:
            return
        elif getattr(variable, "regularizer", None):
            cause = (
                "its regularizer makes its gradient dense. Use the optimizer's `weight_decay`, or "
                "an `activity_regularizer`"
            )
        else:
            cause = (
                "its gradient is dense, as it is with tied weights or LoRA. Reach the table by "
                "lookups only"
            )
        self.warned = True
        warnings.warn(f"Each step visits all of {path(variable)!r}: {cause}.", stacklevel=1)

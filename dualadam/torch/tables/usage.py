"""What has happened to a parameter, for `report()` and the choice of a lazy or dense step."""

import dataclasses


@dataclasses.dataclass(slots=True)
class Usage:
    label: str = "parameter"  # how messages refer to it
    kernel: str | None = None
    lazy_steps: int = 0
    dense_steps: int = 0
    flushes: int = 0
    cause: str | None = None  # of the latest dense step or flush
    streak: int = 0  # how many steps in a row have had to visit the whole table
    warned: bool = False
    looked_up: bool | None = None  # None until a lookup, or a step without one, has shown it
    # The first operation of each kind since the last step, with the user's line.
    flushed_by: str | None = None
    differentiated_by: str | None = None  # it is not a lookup, so its gradient is dense

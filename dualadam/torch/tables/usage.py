"""The record of how each parameter has been used and stepped."""

import dataclasses

from dualadam.locks import Lock


@dataclasses.dataclass(slots=True)
class Usage:
    """What has happened to a parameter, for `report()` and for choosing a lazy or dense step."""

    name: str = ""  # with its shape
    lock: Lock | None = None  # its optimizer's, which its row gradients take too
    in_embedding_layer: bool = False
    kernel: str | None = None
    lazy_steps: int = 0
    dense_steps: int = 0
    flushes: int = 0
    cause: str | None = None  # of the latest dense step or flush
    streak: int = 0  # how many steps in a row have had to visit the whole table
    warned: bool = False
    given_up: str | None = None  # why it is left plain for good
    kept_by_ddp: str | None = None  # why stock DDP all-reduces its whole gradient, if it does
    looked_up: bool | None = None  # None until a lookup, or a step without one, has shown it
    # The first operation of each kind since the last step, with the user's line.
    flushed_by: str | None = None
    differentiated_by: str | None = None  # it is not a lookup, so its gradient is dense
    is_used_whole: bool = False  # whether that was a use of the table, and not of its gradient
    read_by: str | None = None  # it may be a penalty, and otherwise counts as a flush

    @property
    def label(self) -> str:
        """How messages refer to it."""
        return f"parameter {self.name}"

    def note_whole_use(self, cause: str) -> None:
        self.differentiated_by, self.is_used_whole = self.differentiated_by or cause, True

    def start_step(self) -> None:
        self.flushed_by = self.differentiated_by = self.read_by = None
        self.is_used_whole = False

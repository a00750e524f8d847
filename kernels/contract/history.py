"""A catch-up history, which all the tables that take the same steps share."""

import torch

from dualadam.spec.catch_up import IdleSteps


class History:
    """The scalars that bring a row of each age up to date: see `spec.catch_up`.

    A history never changes; a step makes a new one. So a table that skips a step simply keeps the
    old one, and a step that fails has changed nothing.
    """

    __slots__ = ("address", "ages", "idle_steps", "scalars", "steps")

    def __init__(self, idle_steps: IdleSteps, scalars: torch.Tensor, steps: int = 0) -> None:
        self.idle_steps = idle_steps
        self.scalars = scalars
        self.steps = steps
        self.address = scalars.data_ptr()
        self.ages = scalars.size(1)

    def with_room(self) -> torch.Tensor:
        """The scalars, with room for one more step. A history grows as rows grow older."""
        if self.steps + 1 < self.ages:
            return self.scalars
        period = self.idle_steps.period
        if self.ages > period:
            return self.scalars
        # With a power of two for its length, one age's scalars would evict each other from the
        # processor's cache.
        more = min(self.ages, period + 9 - self.ages)
        blank = self.scalars[:, :1]  # The scalars of age 0 are blank.
        return torch.cat([self.scalars, blank.expand(-1, more)], 1)

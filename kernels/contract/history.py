"""A catch-up history, which all the tables that take the same steps share."""

import torch

from dualadam.kernels.contract import card
from dualadam.spec.catch_up import AGES, Coasting


class History:
    """The scalars that coast a row of each age, on the tables' device: see `spec.catch_up`.

    A history never changes; a step makes a new one. So a table that skips a step simply keeps the
    old one, and a step that fails has changed nothing.
    """

    __slots__ = ("address", "ages", "coasting", "scalars", "steps")

    def __init__(self, coasting: Coasting, scalars: torch.Tensor, steps: int) -> None:
        self.coasting, self.scalars, self.steps = coasting, scalars, steps
        self.address, self.ages = scalars.data_ptr(), scalars.size(1)

    @classmethod
    def blank(cls, coasting: Coasting, device: torch.device) -> "History":
        """One in which every age changes nothing."""
        return cls(coasting, _at_rest(coasting, max(coasting.young, 1) + 1, device), 0)

    def with_room(self) -> torch.Tensor:
        """The scalars, with room for one more step. A history grows as rows grow older."""
        if self.steps + 1 < self.ages or self.ages >= AGES:
            return self.scalars
        # With a power of two for its length, one age's scalars would evict each other.
        more = _at_rest(self.coasting, min(self.ages, AGES + 8 - self.ages), self.scalars.device)
        return torch.cat([self.scalars, more], 1)


def _at_rest(coasting: Coasting, ages: int, device: torch.device) -> torch.Tensor:
    return card.upload(torch.from_numpy(coasting.new_history(1)), device).repeat(1, ages)

"""A catch-up history, which all the tables that take the same steps share."""

import numpy as np
import torch

from dualadam.spec import Array, Coefficients
from dualadam.spec.catch_up import AGES, Coasting


class History:
    """The scalars that coast a row of each age: see `spec.catch_up`.

    A history never changes; a step makes a new one. So a table that skips a step simply keeps the
    old one, and a step that fails has changed nothing.
    """

    def __init__(self, coasting: Coasting, scalars: Array = None, steps: int = 0) -> None:
        self.coasting, self.steps = coasting, steps
        self.scalars = coasting.new_history(coasting.fewest_ages) if scalars is None else scalars
        self.ages: int = self.scalars.shape[1]
        self._copies: dict[torch.device, torch.Tensor] = {}

    def after(self, coefficients: Coefficients) -> "History":
        """The history after one more step."""
        scalars = self.scalars
        if self.ages <= self.steps + 1 and self.ages < AGES:  # it grows as rows grow older
            # With a power of two for its length, one age's scalars would evict each other.
            room = self.coasting.new_history(min(self.ages, AGES + 8 - self.ages))
            scalars = np.concatenate([scalars, room], 1)
        with np.errstate(all="ignore"):  # a tiny epsilon overflows, which `gauss_sum` allows for
            scalars = self.coasting.advance(np, scalars, coefficients)
        return History(self.coasting, scalars, self.steps + 1)

    def address(self, device: torch.device) -> int:
        """Where the scalars are on `device`, for as long as this history lives."""
        return self.on(device).data_ptr()

    def on(self, device: torch.device) -> torch.Tensor:
        """The scalars on `device`. The copy does not wait for it."""
        if (copy := self._copies.get(device)) is None:
            copy = self._copies[device] = upload(torch.from_numpy(self.scalars), device)
        return copy


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a CPU tensor to `device`. Through pinned memory, CUDA does that without waiting."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

"""One table trained under catch-up, or by the dense optimizer that it must match."""

import pytest
import torch

from dualadam.torch import LazyAdamW, lazify
from tests.support.tensors import table

ROWS, ALL = 50, torch.arange(50)
INITIAL = table(ROWS, 4, dtype=torch.float64).detach()
recurring = pytest.mark.filterwarnings("ignore:dualadam visits all")


class Run:
    def __init__(self, way="dense"):
        self.model = torch.nn.Embedding.from_pretrained(
            INITIAL.clone(), False, sparse=way == "sparse"
        )
        if way == "sparse":
            self.optimizer = LazyAdamW([self.weight], 0.02, eps_mode="torch", catch_up=True)
        else:
            self.optimizer = torch.optim.AdamW([self.weight], 0.02)
        if way == "lazify":
            self.optimizer = lazify(self.optimizer)
        self.steps = 0

    @property
    def weight(self):
        return self.model.weight

    @property
    def state(self):
        return self.optimizer.state[self.weight]

    def train(self, steps=6, look_up=None):
        for _ in range(steps):
            self.steps += 1
            ids = torch.randint(ROWS, (4,), generator=torch.Generator().manual_seed(self.steps))
            self.optimizer.zero_grad()
            ((self.model if look_up is None else look_up)(ids) - 1).square().sum().backward()
            self.optimizer.step()
        return self


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7, check_dtype=False)

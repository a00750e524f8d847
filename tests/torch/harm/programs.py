"""A small model in training, for programs that must end alike with and without `lazify`."""

import pytest
import torch
from torch import nn

from dualadam.torch import lazify
from tests.support.tensors import counts

ROWS = 60
ALL = torch.arange(ROWS)
falls_back = pytest.mark.filterwarnings("ignore:dualadam (leaves|visits)")


class Training:
    def __init__(self, convert=lazify, make=None, **layer_options):
        torch.manual_seed(0)
        layers = nn.Embedding(ROWS, 4, **layer_options), nn.Linear(4, 1)
        self.model = nn.Sequential(*layers).double()
        make = make or (lambda params: torch.optim.Adam(params, 0.05))
        self.optimizer = convert(make(self.model.parameters()))
        self.steps = 0

    @property
    def table(self):
        return self.model[0].weight

    @property
    def counts(self):
        """The table's lazy steps, dense steps and flushes."""
        return counts(self.optimizer)

    def batch(self):
        self.steps += 1
        return torch.randint(ROWS, (5,), generator=torch.Generator().manual_seed(self.steps))

    def loss(self, ids):
        return (self.model(ids) - 1).square().mean()

    def backward(self):
        self.optimizer.zero_grad()
        self.loss(self.batch()).backward()
        return self

    def train(self, steps=3, backward=None):
        """`backward(ids)` takes the place of the usual forward and backward pass."""
        for _ in range(steps):
            if backward:
                self.optimizer.zero_grad()
                backward(self.batch())
            else:
                self.backward()
            self.optimizer.step()
        return self


def stock(optimizer):
    return optimizer


def assert_same_both_ways(program, **options):
    """`program(training)` must return the same, and leave the same model. Returns the lazy run."""
    torch.compiler.reset()
    expected, actual = Training(stock, **options), Training(lazify, **options)
    outcomes = []
    for training in (actual, expected):
        torch.compiler.reset()
        result = program(training)
        outcomes.append(None if result is training else result)
    actual.counts_at_end = actual.counts
    torch.testing.assert_close(*outcomes, rtol=1e-6, atol=1e-6)
    weights = (list(x.model.parameters()) for x in (actual, expected))
    torch.testing.assert_close(*weights, rtol=1e-6, atol=1e-6)
    return actual

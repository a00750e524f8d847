"""What the tests of the ledger share."""

from functools import partial

import torch
from torch import nn, optim

from tests.support.setups import LARGE, LARGE_WEIGHTS, layer_of

FUSED = partial(optim.Adam, lr=0.01, fused=True)
MIDDLING = LARGE.but(model=layer_of(LARGE_WEIGHTS[:10_000].repeat(1, 8)))


def is_plain(table):
    return type(table) is nn.Parameter and not vars(table)


def constrained(run):
    """Take a step, and apply a constraint that cannot be recorded."""
    run.train(1)
    with torch.no_grad():
        run.table.fmod_(3)


def evaluate(run, users=1500):
    with torch.no_grad():
        return torch.stack([run.model(x).sum() for x in torch.arange(users).split(1)])

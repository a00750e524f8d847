"""The setups that several files train with the harness. `but` gives a variant of one."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from dualadam.torch import LazyAdamW
from tests.support.harness import Setup, clear_last
from tests.support.tensors import table

falls_back = pytest.mark.filterwarnings("ignore:dualadam (leaves|visits)")
recurring = pytest.mark.filterwarnings("ignore:dualadam visits all")


def layer_of(weights, kind=nn.Embedding, **options):
    """A setup's `model`: one layer, which starts from a copy of these weights."""
    return lambda: kind.from_pretrained(weights.detach().clone(), freeze=False, **options)


def random_ids(below, size, first_seed=0):
    """A setup's `batch`: this many ids, drawn evenly."""

    def batch(number):
        generator = torch.Generator().manual_seed(first_seed + number)
        return torch.randint(below, (size,), generator=generator)

    return batch


def table_and_head(**layer_options):
    return nn.Sequential(nn.Embedding(60, 4, **layer_options), nn.Linear(4, 1)).double()


# This is a table under a dense layer. It is lazy only with the fixture `any_size` or `always`.
WITH_A_HEAD = Setup(
    model=table_and_head,
    batch=random_ids(60, 5, first_seed=1),
    optimizer=partial(optim.Adam, lr=0.05),
    table=lambda model: model[0].weight,
    loss=lambda model, ids: (model(ids) - 1).square().mean(),
    rtol=1e-6,
    atol=1e-6,
)

# This is a table alone, for both values of the fixture `way`. Under `lazify` it needs `any_size`.
SMALL_WEIGHTS = table(50, 4, dtype=torch.float64).detach()
SMALL = Setup(
    model=layer_of(SMALL_WEIGHTS),
    batch=random_ids(50, 4, first_seed=1),
    optimizer=partial(optim.AdamW, lr=0.02),
    our_class=partial(LazyAdamW, lr=0.02, eps_mode="torch", catch_up=True),
    steps=6,
    rtol=1e-6,
    atol=1e-7,
)

# This table is large enough to be lazy under the default settings, as users have them.
LARGE_WEIGHTS = torch.randn(
    100_000, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
)
LARGE = Setup(
    model=layer_of(LARGE_WEIGHTS),
    batch=random_ids(40, 8),
    optimizer=partial(optim.AdamW, lr=0.01),
    step=clear_last,
    steps=6,
    max_error=1e-5,
)


def large_under(kind):
    """`LARGE`, trained at the same rate by another kind of stock optimizer."""
    return LARGE.but(optimizer=partial(kind, lr=0.01))

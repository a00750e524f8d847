"""At a real size, float32 and float16 round and overflow as they do in the stock step."""

import functools

import pytest
import torch
from torch import optim

from tests.support.harness import Run, both_ways
from tests.support.setups import LARGE, LARGE_WEIGHTS, large_under, layer_of

FLOAT32 = LARGE.but(model=layer_of(LARGE_WEIGHTS.float()), max_error=None)


def test_a_backward_pass_that_follows_another_step_in_float32():
    """Its rows were current when they were looked up, and are so no longer."""

    def program(run):
        run.train()
        for loss in [run.loss(run.batch()), run.loss(run.batch())]:
            loss.backward()
            run.optimizer.step()
            run.optimizer.zero_grad()

    both_ways(FLOAT32, program, counts=(8, 0, 0))


def step_on_one_row(run, row, size):
    rows = run.model(torch.tensor([row]))
    rows.backward(torch.full(rows.shape, float(size)))
    run.optimizer.step()
    run.optimizer.zero_grad()


KINDS = {
    "adam": optim.Adam,
    "amsgrad": functools.partial(optim.AdamW, amsgrad=True),
    "adamax": optim.Adamax,
    "adagrad": optim.Adagrad,
    "rmsprop": optim.RMSprop,
    "centered": functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    "momentum": functools.partial(optim.SGD, momentum=0.9),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_huge_gradients_and_infinite_weights_in_float32(kind):
    weights = LARGE_WEIGHTS.float()
    weights[[0, 50], :2] = torch.tensor([torch.inf, -torch.inf])
    setup = large_under(kind).but(model=layer_of(weights))
    ours = Run(setup, "lazify")
    stock = Run(setup, "stock")
    for run in (ours, stock):
        for row, size in ((0, 1), (1, 1e20), (2, 1e30), (3, 1), (1, 1), (2, 1), (0, 1)):
            step_on_one_row(run, row, size)
    assert ours.counts[:2] == (7, 0)
    assert (stock.table[:2].isnan().sum(), stock.table.isinf().sum()) == (0, 4)
    torch.testing.assert_close(ours.table, stock.table, equal_nan=True)


def test_an_overflowed_average_stays_infinite_through_a_long_gap():
    def program(run):
        for row, size in ((0, 1e30), *[(1, 1.0)] * 30, (0, 1.0)):
            step_on_one_row(run, row, size)

    setup = FLOAT32.but(optimizer=functools.partial(optim.RMSprop, alpha=0.01))
    both_ways(setup, program, counts=(32, 0))


def test_a_fused_optimizer_unscales_float16_gradients_itself(any_size):
    def program(run):
        scaler = torch.GradScaler("cpu", init_scale=8.0)
        scaler.scale(run.loss(run.batch()).float()).backward()
        scaler.step(run.optimizer)

    setup = LARGE.but(
        model=layer_of(LARGE_WEIGHTS.half()),
        optimizer=functools.partial(optim.AdamW, lr=0.1, eps=1e-4, fused=True),
        rtol=0,
        atol=0,
        max_error=None,
    )
    with pytest.warns(UserWarning, match="it is torch.float16"):
        both_ways(setup, program, counts=(0, 1))

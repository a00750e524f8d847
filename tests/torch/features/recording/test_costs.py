"""Recorded steps at sizes where the ledger has a say, and on other kernels."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

from dualadam.kernels.cpu import replay
from dualadam.torch import lazify
from tests.support.harness import AtLeast, Run, both_ways
from tests.support.recorded import MOSTLY_LAZY, RADAM, Custom, cause, momentum, under, with_habit
from tests.support.setups import (
    LARGE,
    LARGE_WEIGHTS,
    large_under,
    layer_of,
    random_ids,
    recurring,
)
from tests.support.tensors import all_counts, largest_allocation


@pytest.mark.usefixtures("any_size")
def test_a_kernel_that_is_wrong_gives_stock_steps_and_one_warning(monkeypatch):
    def update(param, state):
        momentum(param, state)
        param.mul_(0.99).mul_(0.98).mul_(0.97)  # No other test has compiled this formula.

    step_of_age = replay._step_of_age
    monkeypatch.setattr(replay, "_step_of_age", lambda *args: step_of_age(*args)[::-1])
    with pytest.warns(RuntimeWarning, match="self-test .* a recorded step is") as seen:
        ours = both_ways(under(update, rtol=0, atol=0), counts=(0, 12))
    assert len(seen) == 1
    assert type(ours.table) is nn.Parameter


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [5, 32])
def test_on_a_gpu(gpu, width, dtype):
    def program(run):
        average = run.table.detach().clone()
        for _ in range(12):
            run.train(1)
            with torch.no_grad():
                run.table.data = functional.normalize(run.table + 1)
                average.lerp_(run.table, 0.1)
        if run.way != "stock":
            assert run.optimizer.kernel_used(run.table) == "triton"
        return average

    weights = LARGE_WEIGHTS.view(-1)[: 60 * width].view(60, width).to(gpu, dtype)
    setup = large_under(optim.NAdam).but(
        model=layer_of(weights), batch=lambda x: random_ids(60, 5)(x).to(gpu)
    )
    both_ways(setup, program, counts=MOSTLY_LAZY)


def test_a_step_allocates_nothing_of_the_tables_size():
    run = Run(large_under(optim.RAdam), "lazify").train(10)
    assert largest_allocation(run.train) < LARGE_WEIGHTS.nbytes / 100
    assert run.counts == (13, 3, 1)


def test_a_step_that_changes_only_the_batch_leaves_no_row_behind():
    def descend(param, state):
        param.add_(param.grad, alpha=-0.1)

    setup = LARGE.but(optimizer=partial(Custom, update=descend), max_error=1e-12)
    ours = both_ways(setup, lambda run: run.train().table.norm(), counts=(6, 0, 0))
    assert ours.counts == (6, 0, 0)


@recurring
def test_a_table_whose_step_cannot_be_recorded_leaves():
    setup = large_under(optim.Adafactor).but(steps=60, max_error=0)
    ours = both_ways(setup, counts=(0, 60))
    assert type(ours.table) is nn.Parameter
    assert "uses it whole" in cause(ours)


@recurring
def test_state_that_began_as_a_gradient_is_ordinary_once_the_table_has_left():
    def update(param, state):
        velocity = state.setdefault("velocity", param.grad.clone())
        param.sub_(velocity.div_(velocity.flatten().cumsum(0).max().abs() + 1), alpha=0.01)

    ours = both_ways(LARGE.but(optimizer=partial(Custom, update=update), steps=60), counts=(0, 60))
    assert type(ours.state["velocity"]) is torch.Tensor


@recurring
def test_so_is_such_state_that_only_recorded_operators_have_used():
    def update(param, state):
        if not state:
            state["mean"] = param.grad.clone()
        state["mean"].lerp_(param.grad, 0.5)
        spread = (param.grad - state["mean"]).add_(param).flatten().cumsum(0).abs().max()
        param.sub_(param.grad, alpha=0.01 / (1 + float(spread)))

    ours = both_ways(LARGE.but(optimizer=partial(Custom, update=update), steps=60), counts=(0, 60))
    assert type(ours.state["mean"]) is torch.Tensor


def test_a_small_table_is_never_recorded():
    ours = both_ways(RADAM.but(rtol=0, atol=0), counts=(0, 12))
    assert all_counts(ours.optimizer) == (0, 0, 12, 0)
    assert "too small" in cause(ours)


def test_a_habit_that_cannot_be_recorded_gives_the_table_back_to_the_rule():
    def log(model):
        return lambda: float(model.weight.detach().abs().max()), []

    setup = LARGE.but(model=layer_of(LARGE_WEIGHTS.repeat(4, 1)), steps=40)
    with pytest.warns(UserWarning, match="visits all"):
        both_ways(setup, with_habit(log), counts=(AtLeast(32),))


def test_a_step_that_works_only_in_place_leaves_where_one_that_makes_tensors_stays():
    def mean_of(param, state):
        if not state:
            state["mean"] = torch.zeros_like(param)
        return state["mean"]

    def in_place(param, state):
        mean = mean_of(param, state)
        mean.mul_(0.5).add_(param.grad).add_(param).mul_(0.1)
        param.add_(param.grad, alpha=-0.1).lerp_(mean, 0.01)

    def with_new_tensors(param, state):
        mean = mean_of(param, state)
        mean.mul_(0.5).add_(param.grad).add_(param)
        param.add_(param.grad * -0.1).lerp_(mean * 0.1, 0.01)

    def after_training(update):
        layer = nn.Embedding(100_000, 32)
        optimizer = lazify(Custom(layer.parameters(), update=update))
        for ids in torch.arange(128).split(2):
            optimizer.zero_grad()
            layer(ids).sum().backward()
            optimizer.step()
        return type(layer.weight) is nn.Parameter, optimizer.report()

    has_left, report = after_training(in_place)
    assert has_left
    assert "a lazy step is no faster" in report
    assert not after_training(with_new_tensors)[0]

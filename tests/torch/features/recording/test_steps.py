"""Optimizers that are lazy by a record of their own operators."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn, optim

from tests.support import random_optimizers
from tests.support.harness import AtLeast, both_ways
from tests.support.recorded import (
    ADAM,
    HABITS,
    MOSTLY_LAZY,
    RADAM,
    Custom,
    cause,
    momentum,
    under,
    with_habit,
)
from tests.support.setups import (
    LARGE_WEIGHTS,
    layer_of,
    random_ids,
    recurring,
    table_and_head,
)

pytestmark = pytest.mark.usefixtures("always")


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["RAdam", "NAdam", "Adadelta", "ASGD", "Rprop"])
def test_torchs_other_optimizers_under_a_schedule(name, foreach):
    def program(run):
        run.scheduler = optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 30)
        return run.train().state

    make = partial(getattr(optim, name), lr=0.05, foreach=foreach)
    both_ways(RADAM.but(optimizer=make), program, counts=MOSTLY_LAZY)


@pytest.mark.parametrize("width", [1, 5, 37])
@pytest.mark.parametrize("number", range(len(random_optimizers.ROW_BY_ROW)))
def test_each_operator(number, width):
    def update(param, state):
        momentum(param, state)
        param.copy_(random_optimizers.ROW_BY_ROW[number](param, state["velocity"], 0.7))

    model = layer_of(LARGE_WEIGHTS.view(-1)[: 60 * width].view(60, width))
    setup = under(update, model=model, table=lambda x: x.weight, steps=6)
    both_ways(setup, counts=(AtLeast(4),))


@pytest.mark.parametrize("width", [1, 37, 128, 1030])
def test_a_short_formula_on_rows_of_any_width(width):
    """The CPU replays it in pieces of a fixed size, which need not end where a row does."""
    weights = torch.linspace(-1, 1, 60 * width, dtype=LARGE_WEIGHTS.dtype).view(60, width)
    setup = under(momentum, model=layer_of(weights), table=lambda x: x.weight)
    both_ways(setup, lambda run: run.train().state, counts=MOSTLY_LAZY)


def test_state_with_one_number_for_each_row():
    def update(param, state):
        if param.dim() == 2:
            squares = param.grad.square().mean(1)
            state["sum"] = state.get("sum", param.new_ones(len(param))).mul_(0.9).add_(squares)
            param.mul_(0.99).addcdiv_(param.grad, state["sum"].sqrt()[:, None], value=-0.1)

    both_ways(under(update), lambda run: run.train().state, counts=MOSTLY_LAZY)


@pytest.mark.parametrize("start", [torch.zeros_like, lambda x: x.grad.clone()])
@pytest.mark.parametrize("write", random_optimizers.WRITES)
def test_each_way_to_keep_state(write, start):
    def update(param, state):
        state.setdefault("velocity", start(param))
        write(state, "velocity", 0.9 * state["velocity"] + param.grad)
        param.data = param.data - 0.05 * state["velocity"]

    def program(run):
        state = run.train().optimizer.state_dict()["state"][0]
        assert type(state["velocity"]) is torch.Tensor
        return state

    ours = both_ways(under(update), program, counts=MOSTLY_LAZY)
    assert ours.counts[2] <= 3


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_step_that_writes_to_the_gradient(set_to_none):
    def update(param, state):
        param.grad.add_(param, alpha=0.1)
        momentum(param, state)

    def step(run):
        loss = run.loss(run.batch())  # The last gradient is still there.
        run.optimizer.zero_grad(set_to_none)
        loss.backward()
        run.optimizer.step()

    def program(run):
        return run.train().table.grad.clone(), run.train(2).table.grad.numpy().copy()

    ours = both_ways(under(update, step=step), program, counts=MOSTLY_LAZY)
    assert ours.counts[2] <= 3


@pytest.mark.parametrize("foreach", [False, True])
def test_accumulation_clipping_and_a_scaler(foreach):
    scaler = partial(torch.amp.GradScaler, "cpu", growth_interval=5)

    def program(run):
        scale = scaler()
        for _ in range(12):
            run.optimizer.zero_grad()
            for _ in range(2):
                scale.scale(run.loss(run.batch())).backward()
            scale.unscale_(run.optimizer)
            run.seen.append(
                nn.utils.clip_grad_norm_(run.model.parameters(), 0.3, 2, False, foreach)
            )
            scale.step(run.optimizer)
            scale.update()
            with torch.no_grad():
                run.seen.append(run.model(torch.tensor([run.steps])))  # `.grad` is still there.
            run.seen.append(run.table.grad.norm())

    both_ways(RADAM, program, counts=(9, 3, 1))


def test_rows_that_wait_longer_than_the_history():
    setup = RADAM.but(optimizer=partial(optim.NAdam, lr=0.01, weight_decay=0.01), steps=600)
    rarely = random_ids(60, 5)
    setup = setup.but(batch=lambda x: rarely(x) % (60 if x % 290 == 0 else 3))
    both_ways(setup, counts=(598, 2, 0))


def test_a_sign_sees_a_momentum_that_has_become_denormal():
    def update(param, state):
        state.setdefault("momentum", torch.zeros_like(param)).mul_(0.6).add_(param.grad)
        param.sub_(state["momentum"].sign(), alpha=2**-10)

    model = layer_of(torch.zeros(60, 4))
    setup = under(update, model=model, table=lambda x: x.weight, steps=250)
    first_only = setup.but(batch=lambda number: torch.tensor([1 if number < 5 else 0]))
    both_ways(first_only, counts=(AtLeast(247),))


@pytest.mark.parametrize("first_step", [1, 7])
def test_an_epsilon_that_is_denormal(first_step):
    def update(param, state):
        state["step"] = state.get("step", 0) + 1
        eps = 1e-39 if state["step"] >= first_step else 1e-3
        squares = state.setdefault("squares", torch.zeros_like(param))
        squares.mul_(0.9).addcmul_(param.grad, param.grad)
        param.mul_(0.99).addcdiv_(param.grad, squares.sqrt() + eps, value=-0.01)

    setup = under(update, model=layer_of(torch.ones(60, 4)), table=lambda x: x.weight)
    both_ways(setup.but(rtol=1e-5), counts=(AtLeast(8),))


def test_a_step_that_raises_leaves_the_operators_so_far():
    def update(param, state):
        momentum(param, state)
        if state.get("fails"):
            param.add_(torch.ones(7))

    def program(run):
        run.train().state["fails"] = True
        with pytest.raises(RuntimeError, match="must match the size"):
            run.train(1)
        del run.state["fails"]
        run.train()

    both_ways(under(update), program, counts=(AtLeast(20),))


@pytest.mark.parametrize("has_failed", [False, True])
def test_the_elements_of_a_foreach_call_keep_their_order(has_failed):
    def update(param, state):
        momentum(param, state)
        factor = torch.tensor(2.0, dtype=param.dtype)
        first = torch.ones(2) if has_failed else torch.tensor(0.45)
        with contextlib.suppress(RuntimeError):
            torch._foreach_mul_([factor, param], [first, factor])

    both_ways(under(update), counts=MOSTLY_LAZY)


@recurring
@pytest.mark.parametrize("make", [optim.SGD, partial(Custom, update=momentum)])
def test_a_sparse_layer_takes_stock_steps(make):
    setup = RADAM.but(model=partial(table_and_head, sparse=True), optimizer=make)
    both_ways(setup, with_habit(HABITS["clamp_"]), counts=(AtLeast(0), AtLeast(4)))


def test_a_later_optimizer_takes_the_table_from_an_earlier_one():
    def program(run):
        earlier = run.train(3).optimizer
        run.optimizer = optim.NAdam(run.model.parameters())
        run.lazify()
        for _ in range(12):
            run.optimizer.zero_grad(set_to_none=False)
            run.loss(run.batch()).backward()
            run.optimizer.step()
        del earlier

    both_ways(ADAM, program, counts=MOSTLY_LAZY)


@recurring
def test_the_report_counts_each_step_once():
    def step(run):
        run.optimizer.zero_grad()
        for _ in range(3):
            run.loss(run.batch()).backward()
            run.table.grad.add_(run.table.data, alpha=0.01)
        run.optimizer.step()

    lazy, others, _ = both_ways(RADAM.but(step=step), counts=(AtLeast(0),)).counts
    assert lazy + others == 12


def test_an_operator_across_rows_is_named():
    def update(param, state):
        momentum(param, state)
        param.div_(param.norm())

    with pytest.warns(UserWarning, match=r"visits all .*`norm` at .*test_steps.py") as seen:
        ours = both_ways(under(update, rtol=0, atol=0), counts=(0, 12))
    assert len(seen) == 1
    assert "`norm` at" in cause(ours)


@recurring
def test_a_step_with_too_many_tensors_is_dense():
    def update(param, state):
        for number in range(6):
            momentum(param, state.setdefault(number, {}))

    assert "over 6 tensors" in cause(both_ways(under(update), counts=(1, 11)))

"""Replay skips the rows that have had no gradient, but only where the stock step leaves them."""

from functools import partial

import pytest
import torch
from torch import optim

from dualadam.kernels.cpu import executor, replay
from dualadam.torch.core.comparing import SelfTestError
from tests.support.harness import AtLeast, Run, both_ways
from tests.support.recorded import MOSTLY_LAZY, RADAM, momentum, under
from tests.support.setups import LARGE_WEIGHTS, layer_of, random_ids

pytestmark = pytest.mark.usefixtures("always")
LOOKED_UP = 20  # The other rows of the 60 never are.


def on_a_layer(setup, width=5, device="cpu", dtype=torch.float64):
    weights = LARGE_WEIGHTS.view(-1)[: 60 * width].view(60, width).to(device, dtype)
    return setup.but(
        model=layer_of(weights),
        table=lambda layer: layer.weight,
        batch=lambda number: random_ids(LOOKED_UP, 5)(number).to(device),
    )


def with_state(run):
    return run.train().state


def toward_a_copy(param, state):
    """As under schedule-free. The copies of two rows start off the weight, so those rows move."""
    if not state:
        state["squares"] = torch.zeros_like(param)
        state["copy"] = param.detach().clone()
        state["copy"][40:42, -1] += 1
    state["squares"].mul_(0.9).addcmul_(param.grad, param.grad)
    state["copy"].addcdiv_(param.grad, state["squares"].sqrt() + 1e-3, value=-0.05)
    param.lerp_(state["copy"], 0.1)


def with_a_number_for_each_row(param, state):
    if not state:
        state["drift"] = param.new_zeros(len(param), 1)
        state["drift"][40] = 1
    state["drift"].mul_(0.9).add_(param.grad.mean(1, keepdim=True))
    param.sub_(state["drift"], alpha=0.05)


@pytest.mark.parametrize("width", [5, 32])
@pytest.mark.parametrize("update", [toward_a_copy, with_a_number_for_each_row])
def test_rows_that_differ_from_a_settled_one_in_one_number(update, width):
    both_ways(on_a_layer(under(update), width), with_state, counts=MOSTLY_LAZY)


@pytest.mark.parametrize("update", [toward_a_copy, with_a_number_for_each_row])
def test_on_a_gpu(gpu, update):
    both_ways(on_a_layer(under(update), device=gpu), with_state, counts=MOSTLY_LAZY)


@pytest.mark.parametrize(
    "disturb",
    [
        lambda param, state, x: param.add_(param, alpha=-x),
        lambda param, state, x: param.add_(x),
        lambda param, state, x: state["velocity"].add_(x),
        lambda param, state, x: param.add_((state["velocity"].abs() < x) * param, alpha=0.1),
        # This tells the two zeros apart.
        lambda param, state, x: param.add_((param * 0.0).reciprocal().clamp(-1, 0), alpha=x),
    ],
)
def test_a_number_that_disturbs_them_only_at_later_steps(disturb):
    def update(param, state):
        momentum(param, state)
        state["step"] = state.get("step", 0) + 1
        disturb(param, state, 0.01 if state["step"] > 6 and state["step"] % 2 else 0.0)

    ours = both_ways(on_a_layer(under(update, steps=16)), with_state, counts=(AtLeast(12),))
    assert ours.counts[2] <= 2


@pytest.mark.parametrize(("eps", "dtype"), [(0.0, torch.float64), (1e-50, torch.float32)])
def test_without_an_epsilon_they_become_nan_as_in_torch(eps, dtype):
    def update(param, state):
        state["step"] = state.get("step", 0) + 1
        squares = state.setdefault("squares", torch.zeros_like(param))
        squares.mul_(0.9).addcmul_(param.grad, param.grad)
        param.addcdiv_(param.grad, squares.sqrt() + (eps if state["step"] > 6 else 1e-3))

    setup = on_a_layer(under(update), dtype=dtype)
    ours, stock = (Run(setup, way).train() for way in ("lazify", "stock"))
    assert ours.counts[0] >= 8
    assert stock.table[LOOKED_UP:].isnan().all()
    assert ours.table.isnan().equal(stock.table.isnan())


@pytest.fixture
def fresh_kernels(monkeypatch):
    """No kernel comes from another test, and none is kept for one."""
    monkeypatch.setattr("dualadam.torch.features.recording.replay._kernels", {})
    monkeypatch.setattr(executor, "worker", executor.worker.__wrapped__)


@pytest.mark.usefixtures("fresh_kernels")
def test_the_self_test_finds_a_wrong_kernel_though_each_row_of_the_batch_is_new(monkeypatch):
    step_of_age = replay._step_of_age
    monkeypatch.setattr(replay, "_step_of_age", lambda *args: step_of_age(*args)[::-1])
    setup = on_a_layer(under(momentum)).but(batch=lambda number: torch.tensor([number + 1]))
    with pytest.raises(SelfTestError, match="a recorded step is"):
        Run(setup, "lazify").train()


@pytest.mark.usefixtures("fresh_kernels")
@pytest.mark.parametrize(
    "setup",
    [RADAM.but(optimizer=partial(optim.Adadelta, rho=0.8)), under(toward_a_copy)],
    ids=["Adadelta", "a copy"],
)
def test_they_take_no_step(setup, monkeypatch):
    """With a kernel whose steps write NaN, any row that it has replayed shows."""

    def poisoned(table, age, kind):
        return [replay.F64(float("nan"))] * kind.coefficient_count

    monkeypatch.setattr(replay, "_step_of_age", poisoned)
    monkeypatch.setattr("dualadam.torch.features.recording.replay._test", lambda *args: None)
    run = Run(on_a_layer(setup), "lazify")
    before = run.table.detach().clone()
    after = run.train().table.detach()
    assert after[:LOOKED_UP].isnan().any()
    assert after[42:].equal(before[42:])

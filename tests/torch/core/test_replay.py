"""Catch-up where there is no closed form: against torch's dense optimizers, or the textbook."""

import functools

import pytest
import torch
from torch import optim

from dualadam.torch import LazyAdagrad, LazyAdam, LazyAdamax, LazyMomentum, LazyRMSprop
from tests.support.cases import ADAM, CASES, L2, LR
from tests.support.harness import Run, Setup
from tests.support.oracles import Textbook
from tests.support.setups import layer_of
from tests.support.tensors import counts, error, sparse, table

TORCH_EPS = {"eps_mode": "torch"}
PEERS = {
    optim.Adam: functools.partial(LazyAdam, **TORCH_EPS),
    optim.Adamax: functools.partial(LazyAdamax, **TORCH_EPS),
    optim.Adagrad: LazyAdagrad,
    optim.RMSprop: LazyRMSprop,
    optim.SGD: LazyMomentum,
}
ROWS = 700  # so that the sweep takes several a step, and a flush more than one batch


def train(kind, options, steps, executor=None, dtype=torch.float64, width=5):
    """With an executor, under catch-up. Otherwise on the dense optimizer."""
    kernel, device = executor or (None, "cpu")
    uniform = torch.rand(steps, 4, generator=torch.Generator().manual_seed(0))
    batches = (1 / uniform**2).long() % ROWS
    setup = Setup(
        model=layer_of(table(ROWS, width, dtype=dtype, device=device)),
        batch=lambda number: batches[number].to(device),
        optimizer=functools.partial(kind, **options),
        our_class=functools.partial(PEERS[kind], catch_up=True, kernel=kernel, **options),
    )
    run = Run(setup, "sparse" if executor else "stock")
    run.scheduler = optim.lr_scheduler.LinearLR(run.optimizer, 1.0, 0.5, steps)
    run.train(steps)
    assert not executor or run.counts == (steps, 0, 0)
    slots = {name: x.cpu().double() for name, x in run.state.items() if name != "step"}
    return run.table.detach().cpu().double(), slots


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.Adam, {"weight_decay": 1e-4}),
        (optim.Adam, {"betas": (0.9, 0.8)}),
        (optim.Adamax, {"weight_decay": 1e-4}),
        (optim.Adagrad, {"weight_decay": 0.1, "lr_decay": 0.05}),
        (optim.RMSprop, {"weight_decay": 0.1, "eps": 0.1, "momentum": 0.5, "centered": True}),
        (optim.SGD, {"weight_decay": 0.1, "momentum": 0.9, "dampening": 0.4}),
    ],
    ids=["adam", "betas", "adamax", "adagrad", "rmsprop", "dampening"],
)
def test_every_executor_gives_the_dense_result(kind, options, executor):
    steps = {"numba": 300, "eager": 40, "triton": 12}[executor.kernel]  # past the first's periods
    ours, expected = (train(kind, options, steps, x) for x in (executor, None))
    torch.testing.assert_close(ours, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "case",
    [CASES[x] for x in ("adam-rowwise-l2", "adagrad-rowwise", "ftrl", "lion-decoupled")],
    ids=lambda case: case.rule,
)
def test_rules_that_torch_lacks_give_the_textbooks_dense_result(case, executor):
    param = table(20, 5, dtype=torch.float64, device=executor.device)
    initial = param.detach().cpu().clone()
    oracle = Textbook(initial, case.rule, **case.options)
    optimizer = case.torch([param], catch_up=True, kernel=executor.kernel)
    for step in range(12):
        param.grad = sparse(param, [step, 3 * step % 5], seed=step)
        optimizer.step()
        oracle.step(None, param.grad.to_dense().cpu(), LR)
    assert counts(optimizer) == (12, 0, 0)
    assert error(param, oracle.table, initial) <= 1e-12


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.Adam, {"amsgrad": True}),
        (optim.Adamax, {}),
        (optim.Adagrad, {}),
        (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_state_of_a_row_that_has_died_out_fades_as_it_should(kind, options, executor):
    def run(make, lazy):
        param = torch.nn.Parameter(torch.zeros(3, 5, dtype=torch.float64, device=executor.device))
        optimizer = make([param], weight_decay=1e-4, **options)
        for step in range(8):
            grad = sparse(param, [2 * (step == 7)], seed=step)
            param.grad = grad if lazy else grad.to_dense()
            optimizer.step()
            for name, slot in optimizer.state[param].items() if not step else ():
                if name.endswith(("_sq", "exp_inf", "sum", "square_avg")):
                    slot[2] = 0.5  # as a gradient of long ago would leave it
        return param, {k: x for k, x in optimizer.state[param].items() if k != "step"}

    ours = functools.partial(PEERS[kind], catch_up=True, kernel=executor.kernel)
    torch.testing.assert_close(run(ours, True), run(kind, False), rtol=1e-12, atol=0)


@pytest.mark.parametrize("decay", [1e-6, 1e-3, 1e-2])
@pytest.mark.slow
def test_float32_stays_within_the_dense_optimizers_own_rounding(decay):
    """Idle rows die out under the first of these, and oscillate under the others."""
    run = functools.partial(train, optim.Adam, {"lr": 3e-3, "weight_decay": decay}, 2500, width=16)
    exact, initial = run()[0], table(ROWS, 16)
    assert error(run(("numba", "cpu"))[0], exact, initial) <= 1e-5
    rounding = error(run(dtype=torch.float32)[0], exact, initial)
    assert error(run(("numba", "cpu"), torch.float32)[0], exact, initial) <= 10 * rounding


def test_half_precision_is_rounded_once_for_all_the_missed_steps(executor):
    def run(dtype, kernel, device):
        param = torch.nn.Parameter(table(9, 20).detach().bfloat16().to(device, dtype))
        optimizer = ADAM.but(**L2).torch([param], lr=1e-4, catch_up=True, kernel=kernel)
        for _ in range(10):
            param.grad = sparse(param, [0], torch.ones(1, 20))
            optimizer.step()
        return param.detach().cpu().float()[1:]

    exact = run(torch.float32, "eager", "cpu")
    torch.testing.assert_close(run(torch.bfloat16, *executor), exact, rtol=2**-7, atol=2e-5)


def test_the_first_step_has_no_dampening_however_the_state_came_about():
    def run(*kinds):
        param, options = table(4, 2, dtype=torch.float64), {"momentum": 0.9, "dampening": 0.5}
        optimizer = kinds[0]([param], **options)
        for step, kind in enumerate(kinds):
            param.grad = sparse(param, [0, 1], seed=step).to_dense()
            saved, optimizer = optimizer.state_dict(), kind([param], **options)
            optimizer.load_state_dict(saved)
            optimizer.step()
        return param

    for first in (LazyMomentum, optim.SGD):
        ours, expected = run(first, LazyMomentum), run(optim.SGD, optim.SGD)
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-15)

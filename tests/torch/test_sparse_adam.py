"""`lazify` runs `SparseAdam` on our kernel, with its own result and state."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

from dualadam.torch import lazify
from tests.support.harness import Run, Setup, both_ways
from tests.support.setups import SMALL_WEIGHTS, falls_back, layer_of, random_ids
from tests.support.tensors import all_counts, sparse

SETUP = Setup(
    model=layer_of(SMALL_WEIGHTS, sparse=True),
    batch=random_ids(50, 30),
    optimizer=partial(optim.SparseAdam, lr=0.02),
    steps=6,
    rtol=1e-10,
    atol=1e-12,
)
OPTIONS = [
    {},
    {"maximize": True},
    {"betas": (0.0, 0.9), "eps": 0.1},
    {"lr": torch.tensor(0.25).double()},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_result_and_the_state_are_the_stock_ones(options):
    def program(run):
        run.train()
        assert type(run.table) is nn.Parameter
        assert run.table.grad.is_sparse
        assert list(run.state) == ["step", "exp_avg", "exp_avg_sq"]
        assert repr(run.state["step"]) == "6"
        return run.state

    setup = SETUP.but(optimizer=partial(SETUP.optimizer, **options))
    ours = both_ways(setup, program, counts=(6, 0, 0))
    assert ours.optimizer.kernel_used(ours.table) == "numba"


def test_a_schedule_a_closure_and_a_checkpoint():
    def program(run):
        run.scheduler = optim.lr_scheduler.OneCycleLR(run.optimizer, 0.1, 20)
        run.train()
        saved = copy.deepcopy(run.optimizer.state_dict())
        run.train(2).optimizer.load_state_dict(saved)
        run.optimizer.step(run.backward)
        return run.train(2).state

    both_ways(SETUP, program, counts=(11, 0, 0))


def test_an_empty_a_missing_and_an_elementwise_gradient():
    def program(run):
        run.train(2)
        for grad in (sparse(run.table, []), None, sparse(run.table, [[3, 3, 9], [1, 1, 2]])):
            run.table.grad = grad
            run.optimizer.step()
        return run.train(2).state

    both_ways(SETUP, program, counts=(6, 0, 0))


@falls_back
def test_a_dense_gradient_raises_as_in_torch_and_loses_no_other():
    table, head = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1)
    optimizer = lazify(optim.SparseAdam([*table.parameters(), *head.parameters()]))
    head(table(torch.arange(3))).sum().backward()
    with pytest.raises(RuntimeError, match="SparseAdam does not support dense gradients"):
        optimizer.step()
    assert table.weight.grad.is_sparse


def test_half_precision_takes_the_stock_step():
    setup = SETUP.but(model=layer_of(SMALL_WEIGHTS.bfloat16(), sparse=True), rtol=0, atol=0)
    with pytest.warns(UserWarning, match="bfloat16"):
        assert all_counts(both_ways(setup, counts=(0, 6)).optimizer) == (0, 0, 6, 0)


@falls_back
def test_a_patched_formula_is_left_to_run(monkeypatch):
    run = Run(SETUP, "lazify").train(2)
    before = run.table.detach().clone()
    monkeypatch.setattr("torch.optim._functional.sparse_adam", lambda *_, **__: None)
    assert run.train(2).table.equal(before)


def test_after_a_failure_of_ours_the_stock_step_takes_each_table_once(monkeypatch):
    def fail(*_):
        raise RuntimeError("planted for SparseAdam")

    def program(run):
        run.train(2)
        monkeypatch.setattr("dualadam.kernels.cpu.executor.CpuExecutor.prepare", fail)
        return run.train(2).state

    with pytest.warns(RuntimeWarning, match="planted"):
        both_ways(SETUP, program, counts=(2, 2))

"""At a real size, sparse layers and the parameters beside a table get the stock result."""

import warnings

import pytest
import torch
from torch import nn, optim

from tests.support.harness import Run, both_ways, squared_error
from tests.support.setups import LARGE, LARGE_WEIGHTS, layer_of
from tests.support.tensors import assert_same, counts


@pytest.mark.parametrize("with_a_table", [False, True])
@pytest.mark.parametrize("options", [{}, {"foreach": True}], ids=str)
def test_all_other_parameters_keep_the_stock_bits(options, with_a_table):
    def program(run):
        head = nn.Linear(2000, 1000)  # This is as large as a table.
        odd = [torch.ones(4, dtype=x) for x in (torch.complex64, torch.bfloat16, torch.uint8)]
        odd = [nn.Parameter(x, x.dtype is not torch.uint8) for x in odd]
        others = [*head.parameters(), *odd]
        params = [run.table] * with_a_table + others
        run.optimizer = optim.AdamW(params, betas=(0.9, 0.95), **options)
        run.lazify()
        if not with_a_table:
            run.scheduler = optim.lr_scheduler.OneCycleLR(run.optimizer, 0.01, 20)
        for _ in range(4):
            (head(torch.randn(2000)).sin().sum() + (odd[0] * odd[1]).abs().sum()).backward()
            run.train(1)
        assert {type(x) for x in others} == {nn.Parameter}
        assert run.way == "stock" or run.counts[0] == 4 * with_a_table
        return others, [run.optimizer.state[x] for x in others]

    with warnings.catch_warnings(action="error"):
        assert_same(program(Run(LARGE, "later")), program(Run(LARGE, "stock")))


@pytest.mark.parametrize("beside_a_large_one", [False, True])
@pytest.mark.parametrize("with_a_closure", [False, True])
def test_a_small_table_may_be_sparse_too(beside_a_large_one, with_a_closure):
    def program(run):
        sparse = run.way != "stock"
        run.model.sparse = sparse
        large = LARGE.model()
        run.optimizer = optim.Adam([run.table, *[large.weight] * beside_a_large_one])
        run.lazify()
        for _ in range(3):
            run.optimizer.zero_grad()
            ids = run.batch()
            backward = (run.loss(ids) + squared_error(large, ids)).backward
            run.optimizer.step(backward if with_a_closure else backward())
        assert run.table.grad.is_sparse == sparse

    setup = LARGE.but(model=layer_of(LARGE_WEIGHTS[:40]), max_error=None)
    ours = both_ways(setup, program, counts=(0, 3), way="later")
    assert not beside_a_large_one or counts(ours.optimizer, 1)[:2] == (3, 0)


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_layer_keeps_its_sparse_gradient(layer, any_size):
    def program(run):
        def backward(row):
            run.model(torch.tensor([[4, 4, row]])).square().sum().backward()
            assert run.table.grad.coalesce().indices().tolist() == [[row, 4]]

        run.train(3, backward)

    setup = LARGE.but(
        model=layer_of(LARGE_WEIGHTS, layer, sparse=True),
        batch=lambda number: number,
        optimizer=optim.Adagrad,
    )
    both_ways(setup, program, counts=(3, 0))


@pytest.mark.filterwarnings("ignore:optimizer contains", "ignore:dualadam leaves.*listed twice")
@pytest.mark.parametrize("steps_before", [0, 4])
@pytest.mark.parametrize("kind", [optim.Adam, optim.SparseAdam])
def test_a_table_that_is_listed_twice_takes_two_stock_steps(kind, steps_before):
    def program(run):
        run.train(steps_before).optimizer.param_groups[0]["params"].append(run.table)
        run.train(3)

    model = layer_of(LARGE_WEIGHTS, sparse=kind is optim.SparseAdam)
    ours = both_ways(LARGE.but(model=model, optimizer=kind), program, counts=(steps_before, 3))
    assert "listed twice" in ours.optimizer.report()


@pytest.mark.filterwarnings("ignore:optimizer contains")
def test_a_table_is_lazy_beside_a_parameter_that_is_listed_twice():
    setup = LARGE.but(
        model=lambda: nn.Sequential(layer_of(LARGE_WEIGHTS)(), nn.Linear(16, 1).double()),
        params=lambda model: [*model.parameters(), model[1].bias],
    )
    both_ways(setup, counts=(6, 0, 0))

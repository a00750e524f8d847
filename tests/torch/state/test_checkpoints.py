"""What a checkpoint keeps, and what the optimizer lets go of."""

import copy
import gc

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.multiprocessing.reductions import StorageWeakRef

from dualadam.torch import LazyAdam, LazyAdamax, LazyAdamW, LazyRMSprop
from tests.support.checkpoints import load, state_of
from tests.support.harness import Run, Setup, clear_last
from tests.support.tensors import assert_same, error, table, train, twin

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def loss(layers, number):
    """The second table gets its first gradient at step 2."""
    ids = torch.arange(number, number + 4)
    in_use = layers if number >= 2 else layers[:1]
    return sum(layer(ids).square().sum() for layer in in_use)


TWO_TABLES = Setup(
    model=lambda: nn.ModuleList(nn.Embedding(100_000, 16, dtype=torch.float64) for _ in "ab"),
    batch=lambda number: number,
    optimizer=lambda params: optim.AdamW(params, 0.1),
    our_class=lambda params: LazyAdam(params, 0.1, weight_decay=0.1, auto_sparse=True),
    table=lambda layers: layers[0].weight,
    loss=loss,
    step=clear_last,
)


def first_rows(run):
    return torch.cat([x.weight.detach()[:12] for x in run.model])


@pytest.mark.parametrize(
    ("saved_at", "loader"),
    [(0, "new"), (1, "new"), (3, "has gradients"), (3, "has stepped")],
)
def test_a_distributed_checkpoint_resumes_exactly(saved_at, loader, tmp_path):
    expected = first_rows(Run(TWO_TABLES, "our class").train(5))
    first = Run(TWO_TABLES, "our class").train(saved_at)
    second = Run(TWO_TABLES, "our class")
    dcp.save(state_of(first), checkpoint_id=tmp_path)
    if loader == "has gradients":
        second.loss(0).backward()
    if loader == "has stepped":
        second.train(1)
    load(second, tmp_path, saved_at)
    for run in (first, second):
        assert_same(first_rows(run.train(5 - saved_at)), expected)
    assert first.counts[:2] == (5, 0)


def test_under_lazify_one_from_before_the_first_step_is_the_stock_one(tmp_path):
    ours = Run(TWO_TABLES, "lazify")
    stock = Run(TWO_TABLES, "stock")
    initial = first_rows(ours)
    for run in (ours, stock):
        dcp.save(state_of(run), checkpoint_id=tmp_path / run.way)
        load(run, tmp_path / run.way, steps=0)
        run.train(4)
    assert ours.counts[0] == 4
    assert error(first_rows(ours), first_rows(stock), initial) <= 1e-5


def test_an_asynchronous_checkpoint_holds_the_step_at_which_it_began(tmp_path):
    first = Run(TWO_TABLES, "lazify")
    second = Run(TWO_TABLES, "lazify")
    assert first.train(4).counts == (4, 0, 0)
    saving = dcp.async_save(state_of(first), checkpoint_id=tmp_path)
    first.train(3)
    saving.result()
    load(second, tmp_path, steps=4)
    assert_same(first_rows(second.train(3)), first_rows(first))


def test_saving_after_detach_leaves_the_model_plain():
    run = Run(TWO_TABLES, "our class").train(1)
    run.optimizer.detach()
    assert [int(x["step"]) for x in run.optimizer.state_dict()["state"].values()] == [1, 0]
    assert {type(x) for x in run.model.parameters()} == {nn.Parameter}


def test_a_first_step_at_a_rate_of_zero_counts_if_it_has_a_gradient():
    optimizer = LazyAdam([param := table(3, 2)], lr=0.0)
    param.grad = torch.ones(3, 2)
    optimizer.step()
    assert optimizer.state[param]["step"] == 1


@pytest.mark.parametrize(
    ("stock", "ours", "on", "off"),
    [
        (optim.Adam, LazyAdam, {"amsgrad": True}, {"amsgrad": False}),
        (optim.RMSprop, LazyRMSprop, {"momentum": 0.5}, {"momentum": 0.0}),
        (optim.RMSprop, LazyRMSprop, {"centered": True}, {"centered": False}),
    ],
)
def test_state_that_is_switched_off_survives_a_save_and_a_load(stock, ours, on, off):
    def run(make):
        optimizer = make([param := table(6, 3, dtype=torch.float64)], **on)
        train(optimizer, range(3), dense=True)
        optimizer.param_groups[0].update(off)
        optimizer.state[param]["note"] = [1.5]
        train(optimizer, range(3, 5), dense=True)
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), make([param])
        optimizer.load_state_dict(saved)
        optimizer.param_groups[0].update(on)
        train(optimizer, range(5, 8), dense=True)
        assert optimizer.state[param]["note"] == [1.5]
        return param

    lazy = run(lambda *args, **options: ours(*args, eps_mode="torch", **options))
    assert error(lazy, run(stock), table(6, 3)) <= 1e-9


@pytest.mark.parametrize(
    ("stock", "ours", "other_mode"),
    [
        (optim.Adam, LazyAdam, "tensorflow"),
        (optim.AdamW, LazyAdamW, "tensorflow"),
        (optim.Adamax, LazyAdamax, "tensorflow"),
        (optim.RMSprop, LazyRMSprop, "tensorflow"),
        (optim.SparseAdam, LazyAdam, "torch"),
    ],
)
def test_a_stock_state_dict_brings_its_epsilon(stock, ours, other_mode):
    dense, expected = stock is not optim.SparseAdam, table(6, 3, dtype=torch.float64)
    train(theirs := stock([expected], eps=0.1), range(2), dense)
    optimizer = ours([param := twin(expected)], eps_mode=other_mode)
    optimizer.load_state_dict(theirs.state_dict())
    train(optimizer, range(2, 5), dense), train(theirs, range(2, 5), dense)
    assert error(param, expected, table(6, 3)) <= 1e-9


@pytest.mark.parametrize("in_place", [False, True], ids=["a new dict", "entry by entry"])
@pytest.mark.parametrize("way", ["lazify", "our class"])
def test_state_that_is_offloaded_is_freed_and_trains_on(way, in_place):
    setup = TWO_TABLES.but(optimizer=optim.AdamW)
    run = Run(setup, way).train(3)
    assert run.counts == (3, 0, 0)
    states, param = run.optimizer.state, run.model[0].weight
    old = [StorageWeakRef(states[param][x].untyped_storage()) for x in ("exp_avg", "exp_avg_sq")]
    copies = {name: x.clone() for name, x in states[param].items()}
    states[param].update(copies) if in_place else states.update({param: copies})
    gc.collect()
    assert [x.expired() for x in old] == [True, True]
    torch.testing.assert_close(first_rows(run.train(2)), first_rows(Run(setup, way).train(5)))

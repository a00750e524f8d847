"""What a checkpoint keeps, and what the optimizer lets go of."""

import copy
import gc

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.multiprocessing.reductions import StorageWeakRef

from dualadam.torch import LazyAdam, LazyAdamax, LazyAdamW, LazyRMSprop, lazify
from tests.support.tensors import assert_same, error, table, train, twin

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Run:
    """The second table gets its first gradient at step 2."""

    def __init__(self, make):
        torch.manual_seed(0)
        self.model = nn.ModuleList(nn.Embedding(100_000, 16, dtype=torch.float64) for _ in "ab")
        self.optimizer = make(self.model.parameters())

    def backward(self, step):
        for layer in self.model[: 1 + (step >= 2)]:
            layer(torch.arange(step, step + 4)).square().sum().backward()

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.optimizer.step(), self.optimizer.zero_grad()
        return self

    def state(self):
        pair = get_state_dict(self.model, self.optimizer)
        return dict(zip(("model_state_dict", "optim_state_dict"), pair, strict=True))

    def load(self, folder):
        dcp.load(state := self.state(), checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, **state)
        self.optimizer.zero_grad()
        return self

    def weights(self):
        return torch.cat([x.weight.detach()[:12] for x in self.model])


def with_l2_decay(params):
    return LazyAdam(params, 0.1, weight_decay=0.1, auto_sparse=True)


@pytest.mark.parametrize(
    ("saved_at", "loader"),
    [(0, "new"), (1, "new"), (3, "has gradients"), (3, "has stepped")],
)
def test_a_distributed_checkpoint_resumes_exactly(saved_at, loader, tmp_path):
    expected = Run(with_l2_decay).train(range(5)).weights()
    first, second = Run(with_l2_decay).train(range(saved_at)), Run(with_l2_decay)
    dcp.save(first.state(), checkpoint_id=tmp_path)
    if loader == "has gradients":
        second.backward(0)
    second.train(range(loader == "has stepped")).load(tmp_path)
    for run in (first, second):
        assert_same(run.train(range(saved_at, 5)).weights(), expected)


def test_under_lazify_one_from_before_the_first_step_is_the_stock_one(tmp_path):
    runs = Run(lambda params: lazify(optim.AdamW(params, 0.1))), Run(lambda x: optim.AdamW(x, 0.1))
    initial = runs[0].weights()
    for number, run in enumerate(runs):
        dcp.save(run.state(), checkpoint_id=tmp_path / str(number))
        run.load(tmp_path / str(number)).train(range(4))
    assert error(*(run.weights() for run in runs), initial) <= 1e-5


def test_an_asynchronous_checkpoint_holds_the_step_at_which_it_began(tmp_path):
    first, second = (Run(lambda params: lazify(optim.AdamW(params, 0.1))) for _ in range(2))
    saving = dcp.async_save(first.train(range(4)).state(), checkpoint_id=tmp_path)
    first.train(range(4, 7)), saving.result()
    assert_same(second.load(tmp_path).train(range(4, 7)).weights(), first.weights())


def test_saving_after_detach_leaves_the_model_plain():
    run = Run(with_l2_decay).train(range(1))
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
@pytest.mark.parametrize("make", [lambda x: lazify(optim.AdamW(x)), with_l2_decay])
def test_state_that_is_offloaded_is_freed_and_trains_on(make, in_place):
    run = Run(make).train(range(3))
    states, param = run.optimizer.state, run.model[0].weight
    old = [StorageWeakRef(states[param][x].untyped_storage()) for x in ("exp_avg", "exp_avg_sq")]
    copies = {name: x.clone() for name, x in states[param].items()}
    states[param].update(copies) if in_place else states.update({param: copies})
    gc.collect()
    assert [x.expired() for x in old] == [True, True]
    torch.testing.assert_close(
        run.train(range(3, 5)).weights(), Run(make).train(range(5)).weights()
    )

"""One line on an unmodified model gives the stock optimizer's result."""

import copy
import functools

import pytest
import torch
from torch import nn, optim

from tests.support.harness import Run, Setup, assert_same_weights, both_ways
from tests.support.tensors import counts

ROWS = 300


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids + 1) * 2


class Net(nn.Module):
    def __init__(self, rows=ROWS, tied=False):
        super().__init__()
        self.words, self.bags = Scaled(rows + 1, 8), nn.EmbeddingBag(rows, 8, padding_idx=0)
        self.raw = nn.Parameter(torch.randn(rows, 8))
        self.head = nn.Linear(8, rows + 1 if tied else 1)
        self.again = nn.Embedding(rows + 1, 8)
        self.again.weight = self.words.weight
        if tied:
            self.head.weight = self.words.weight
        self.double()

    def forward(self, ids):
        x = self.words(ids[:, 0]) + self.bags(ids) * self.raw[ids[:, 1]] - self.again(ids[:, 2])
        return (self.head(x) - 1).square().mean()


def clipped_step(run):
    run.model.zero_grad()
    run.loss(run.batch()).backward()
    nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
    run.optimizer.step()


def net(rows=ROWS, tied=False):
    """A setup that trains a `Net` on skewed ids."""

    def batch(number):
        generator = torch.Generator().manual_seed(number)
        return (rows * torch.rand(4, 3, generator=generator) ** 3).long()

    return Setup(
        model=functools.partial(Net, rows, tied),
        batch=batch,
        optimizer=optim.AdamW,
        loss=lambda model, ids: model(ids),
        step=clipped_step,
        max_error=1e-5,
    )


STOCK = {
    "adam": optim.Adam,
    "fused amsgrad": functools.partial(optim.Adam, amsgrad=True, fused=True),
    "decoupled adam": functools.partial(optim.Adam, weight_decay=0.1, decoupled_weight_decay=True),
    "adamw": functools.partial(optim.AdamW, betas=(0.9, 0.95), foreach=True),
    "adamax": functools.partial(optim.Adamax, maximize=True),
    "sgd": optim.SGD,
    "nesterov": functools.partial(optim.SGD, momentum=0.9, nesterov=True),
    "rmsprop": functools.partial(optim.RMSprop, eps=1e-3),
    "adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.1),
}


@pytest.mark.parametrize("start", [0, 10], ids=["fresh", "with state"])
@pytest.mark.parametrize("stock", STOCK.values(), ids=STOCK)
def test_the_result_is_the_stock_optimizers(stock, start, any_size):
    def groups(model):
        rest = [x for x in model.named_parameters() if x[0] != "raw"]
        return [{"params": [("raw", model.raw)], "lr": 0.03, "mine": 7}, {"params": rest}]

    def program(run):
        run.train(start)
        run.lazify()
        run.scheduler = optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 70)
        run.train(60 - start)

    setup = net().but(optimizer=functools.partial(stock, lr=0.01), params=groups)
    ours = both_ways(setup, program, counts=(60 - start, 0), lines=range(3), way="later")
    assert counts(ours.optimizer, 3)[:2] == (0, 60 - start)
    assert ours.optimizer.param_groups[0]["mine"] == 7


def test_large_tables_are_lazy_and_small_ones_stay_plain():
    for rows, expected in ((70_000, (5, 0, 0)), (ROWS, (0, 5, 0))):
        setup = net(rows).but(params=Net.named_parameters, steps=5)
        ours = both_ways(setup, counts=expected, lines=range(3))
    assert type(ours.model.raw.grad) is torch.Tensor
    assert "small" in ours.optimizer.report()


def test_tied_weights_are_right_and_warn_once(any_size):
    setup = net(tied=True).but(params=Net.named_parameters, steps=20)
    with pytest.warns(UserWarning, match=r"'words.weight'.*`linear` at .*test_lazify.py") as seen:
        # The first line is that of `raw`, which is not tied.
        both_ways(setup, counts=(20, 0))
    assert len(seen) == 1


def test_l2_decay_in_one_group(any_size):
    def groups(model):
        rest = [x for x in model.parameters() if x is not model.raw]
        return [{"params": [model.raw], "weight_decay": 0.1}, {"params": rest}]

    setup = net().but(optimizer=optim.Adam, params=groups, steps=20)
    both_ways(setup, counts=(20, 0, 0), lines=[0, 1])


def set_option(name, values):
    return lambda optimizer, turn: optimizer.param_groups[0].update({name: values[turn]})


def zero_the_state(optimizer, turn):
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()


def helpers_dummy_step(optimizer, turn):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    get_optimizer_state_dict(nn.ParameterList(optimizer.param_groups[0]["params"]), optimizer)


@pytest.mark.parametrize(
    ("stock", "change", "lazy_steps"),
    [
        (optim.SGD, set_option("momentum", [0, 0.9, 0, 0.9]), 12),
        (optim.SGD, set_option("weight_decay", [0, 0.1, 0, 0]), 12),
        (optim.Adam, zero_the_state, 12),
        (optim.Adam, helpers_dummy_step, 12),
    ],
    ids=["momentum", "L2", "state", "distributed checkpoint"],
)
def test_what_programs_do_to_a_stock_optimizer(stock, change, lazy_steps, any_size):
    def program(run):
        for turn in range(4):
            change(run.optimizer, turn)
            run.train(3)

    setup = net().but(optimizer=functools.partial(stock, lr=0.01))
    both_ways(setup, program, counts=(lazy_steps,))


def test_checkpoints_pass_between_the_two(any_size):
    ours = Run(net(), "later")
    for turn in range(3):
        saved = copy.deepcopy(ours.optimizer.state_dict())
        ours.optimizer = optim.AdamW(ours.model.parameters())
        if turn != 1:
            ours.lazify()
        ours.optimizer.load_state_dict(saved)
        ours.train(10)
        assert turn == 1 or ours.counts[:2] == (10, 0)
    assert_same_weights(ours, Run(net(), "stock").train(30))


def test_a_model_that_was_compiled_before_it_was_lazified(any_size):
    def program(run):
        if run.way != "stock":
            run.forward = torch.compile(run.model, backend="aot_eager")
        run.train(3)
        run.lazify()
        run.train(9)

    both_ways(net(), program, counts=(9, 0), way="later")

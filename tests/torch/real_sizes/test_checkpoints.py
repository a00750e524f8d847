"""At a real size, checkpoints pass between stock optimizers and lazified ones."""

import copy
import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import optim

from tests.support.checkpoints import load, state_of
from tests.support.harness import Run, assert_same_weights, both_ways
from tests.support.setups import LARGE, large_under


def test_adams_checkpoint_in_adamw():
    def program(run):
        saved = run.train().optimizer.state_dict()
        run.optimizer = optim.AdamW(run.model.parameters())
        run.lazify()
        run.optimizer.load_state_dict(saved)
        run.optimizer.param_groups[0]["weight_decay"] = 0.1
        run.train()

    both_ways(large_under(optim.Adam), program, counts=(6, 0), way="later")


def train_scaled(run, numbers):
    scaler = torch.GradScaler("cpu")
    for number in numbers:
        loss = run.loss(LARGE.batch(number))
        scaler.scale(loss * (torch.inf if number == 8 else 1)).backward()
        scaler.step(run.optimizer)
        scaler.update()
        run.optimizer.zero_grad()


@pytest.mark.parametrize(
    "order", [("lazify", "stock"), ("stock", "lazify")], ids=["to stock", "from stock"]
)
@pytest.mark.parametrize(
    "kind",
    [
        *(optim.Adam, optim.Adamax, optim.SGD, optim.Adagrad, optim.RMSprop),
        functools.partial(optim.SGD, momentum=0.9, fused=True),
        functools.partial(optim.AdamW, fused=True),
    ],
)
def test_a_checkpoint_resumes_with_a_scaler(kind, order):
    def resume(first_way, second_way):
        first = Run(large_under(kind), first_way).train()
        assert first_way == "stock" or first.counts[:2] == (6, 0)
        weights, saved = copy.deepcopy([first.model.state_dict(), first.optimizer.state_dict()])
        second = Run(large_under(kind), second_way)
        second.model.load_state_dict(weights)
        second.optimizer.load_state_dict(saved)
        train_scaled(second, range(6, 12))
        assert second_way == "stock" or second.counts[:2] == (5, 0)
        return second, saved

    ours, saved = resume(*order)
    stock, stock_saved = resume("stock", "stock")
    assert saved["param_groups"] == stock_saved["param_groups"]
    torch.testing.assert_close(saved["state"], stock_saved["state"], rtol=1e-5, atol=1e-7)
    assert_same_weights(ours, stock)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("first", "second"), [("lazify", "stock"), ("stock", "lazify"), ("lazify", "lazify")]
)
def test_a_distributed_checkpoint_resumes(first, second, tmp_path):
    dcp.save(state_of(Run(LARGE, first).train()), checkpoint_id=tmp_path)
    run = Run(LARGE, second)
    load(run, tmp_path, steps=6)
    run.train()
    assert second == "stock" or run.counts[0] == 6
    assert_same_weights(run, Run(LARGE, "stock").train(12))

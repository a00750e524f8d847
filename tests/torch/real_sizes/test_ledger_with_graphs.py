"""A table that is compiled or checkpointed leaves only where that disturbs no graph."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from tests.support.harness import AtLeast, both_ways
from tests.support.ledgers import FUSED, MIDDLING, constrained, evaluate, is_plain
from tests.support.recorded import cause
from tests.support.setups import LARGE, recurring
from tests.support.tensors import all_counts


def checkpointed(run, ids):
    return checkpoint(run.loss, ids, use_reentrant=False)


def covering(number):
    return torch.randperm(10_000, generator=torch.Generator().manual_seed(number))[:9_000]


def test_an_evaluation_within_a_checkpointed_step_leaves_its_backward_pass_whole():
    def backward(run, ids):
        loss = checkpoint(run.loss, ids, use_reentrant=False)
        evaluate(run)
        loss.backward()

    both_ways(LARGE, lambda run: run.train(3, partial(backward, run)), counts=(1, 2))


def test_a_checkpointed_table_that_cannot_gain_leaves_for_good():
    def program(run):
        plain = []
        for _ in range(12):
            run.train(20, lambda ids: checkpointed(run, ids).backward())
            plain.append(is_plain(run.table))
        assert all(plain[2:])

    both_ways(MIDDLING.but(optimizer=FUSED, batch=covering), program, counts=(0, 240))


def test_a_table_does_not_leave_while_a_checkpoint_has_yet_to_repeat_its_lookup():
    def program(run):
        early = checkpointed(run, torch.arange(5))
        run.train(60)
        run.optimizer.zero_grad()
        early.backward()
        run.optimizer.step()
        assert is_plain(run.train(20).table)

    both_ways(MIDDLING.but(optimizer=FUSED, batch=covering), program, counts=(AtLeast(0),))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("make", [FUSED, partial(optim.Adam, lr=0.01)], ids=["fused", "default"])
def test_a_table_that_cannot_gain_leaves_before_it_is_compiled(make, dynamic):
    def program(run):
        torch.compiler.reset()
        run.forward = torch.compile(run.model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
        assert type(run.train(1).table) is nn.Parameter
        with torch.compiler.set_stance("fail_on_recompile"):
            assert type(run.train(40).table) is nn.Parameter

    ours = both_ways(MIDDLING.but(optimizer=make, batch=covering), program, counts=(0, 41))
    assert all_counts(ours.optimizer)[:3] == ((0, 0, 41) if make is FUSED else (0, 41, 0))
    assert "a lazy step is no faster" in cause(ours)


@pytest.mark.slow
@recurring
@pytest.mark.parametrize("leaves_first", [False, True])
def test_the_ledger_never_makes_a_function_compile_again(leaves_first):
    def program(run):
        for _ in range(30 if leaves_first else 0):
            constrained(run)
        run.forward = torch.compile(run.model, backend="aot_eager")
        run.train(1)
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(30):
                constrained(run)
            run.train(900)

    both_ways(MIDDLING.but(optimizer=FUSED), program, counts=(AtLeast(1),))

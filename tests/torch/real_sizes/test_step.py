"""At a real size, the step may be inherited, wrapped, hooked or compiled."""

import inspect

import pytest
import torch
from torch import optim

from dualadam.torch import lazify
from tests.support.harness import both_ways
from tests.support.setups import LARGE, large_under


class Logged(optim.AdamW):
    def zero_grad(self):
        self.cleared = getattr(self, "cleared", 0) + 1
        super().zero_grad()


class Halved(optim.AdamW):
    def step(self):
        self.param_groups[0]["params"][0].grad.mul_(0.5)
        super().step()


class Wrapper:
    def __init__(self, *args, **kwargs):
        self.inner = optim.AdamW(*args, **kwargs)
        self.step = self.inner.step
        self.zero_grad = self.inner.zero_grad


@pytest.mark.parametrize("kind", [Logged, Wrapper])
def test_a_subclass_or_a_wrapper_with_torchs_step_is_lazy(kind):
    optimizer = both_ways(large_under(kind), counts=(6, 0)).optimizer
    assert isinstance(optimizer, kind)
    assert kind is Wrapper or optimizer.cleared == 6


@pytest.mark.parametrize("kind", [Halved, optim.NAdam, optim.Adadelta])
def test_any_other_step_is_recorded(kind):
    ours = both_ways(large_under(kind).but(steps=12, max_error=1e-9), counts=(10, 2, 0))
    assert ours.optimizer.kernel_used(ours.table) == "numba"


def test_hooks_and_closures_see_what_they_would_see():
    def program(run):
        def look(*_):
            grad = run.table.grad
            run.seen.append(None if grad is None else grad.norm())
            run.seen.append(run.model(torch.arange(40)).detach())

        def closure():
            run.optimizer.zero_grad()
            loss = run.loss(run.batch())
            loss.backward()
            return loss.detach()

        run.optimizer.register_step_pre_hook(look)
        run.optimizer.register_step_post_hook(look)
        run.lazify()
        run.optimizer.register_step_pre_hook(look)
        run.optimizer.register_step_post_hook(look)
        return [run.optimizer.step(closure) for _ in range(6)]

    both_ways(LARGE.but(rtol=1e-6, atol=1e-7), program, counts=(6, 0, 0), way="later")


def test_a_compiled_step():
    def program(run):
        run.train(1)
        optimizer = run.optimizer
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for _ in range(5):
            run.loss(run.batch()).backward()
            step()
            optimizer.zero_grad()

    both_ways(LARGE, program, counts=(6, 0))


def test_the_param_groups_are_the_optimizers_own_list():
    optimizer = optim.AdamW(LARGE.model().parameters())
    groups = optimizer.param_groups
    assert inspect.getattr_static(lazify(optimizer), "param_groups") is groups

"""A program can tell a lazified optimizer's step from the stock one by nothing but its speed."""

import functools
import sys

import pytest
import torch
from torch import nn, optim

from dualadam.torch import lazify
from tests.support.harness import AtLeast, Run, Setup, both_ways
from tests.support.setups import WITH_A_HEAD, falls_back, table_and_head

ALL = torch.arange(60)
pytestmark = pytest.mark.usefixtures("always")
ADAM = sys.modules["torch.optim.adam"]


def clamp_gradients(params):
    for param in params:
        param.grad.clamp_(-1e-9, 1e-9)


def rebind_class(patch):
    patch.setattr(optim, "Adam", optim.RAdam)


def patch_step(patch):
    original = optim.Adam.step

    @functools.wraps(original)
    def step(self, closure=None):
        if closure:
            closure()
        clamp_gradients(self.param_groups[0]["params"])
        return original(self)

    patch.setattr(optim.Adam, "step", step)


def patch_gathering(patch):
    original = optim.Adam._init_group

    def gather(self, group, *lists):
        clamp_gradients(group["params"])
        return original(self, group, *lists)

    patch.setattr(optim.Adam, "_init_group", gather)


def patch_arithmetic(patch):
    """It acts only on a tall table, so no small trial could find it."""
    original = ADAM._single_tensor_adam

    def adam(params, grads, *args, **kwargs):
        grads = [grad * (len(grad) < 50) for grad in grads]
        return original(params, grads, *args, **kwargs)

    patch.setattr(ADAM, "_single_tensor_adam", adam)


@falls_back
@pytest.mark.parametrize("when", ["before", "in mid-run"])
@pytest.mark.parametrize("change", [rebind_class, patch_step, patch_gathering, patch_arithmetic])
def test_a_patched_optimizer_takes_its_own_step(change, when):
    def program(run):
        with pytest.MonkeyPatch.context() as patch:
            if when == "before":
                change(patch)
            run.optimizer = optim.Adam(run.model.parameters(), 0.05)
            run.lazify()
            run.train()
            if when != "before":
                change(patch)
            run.train()

    if when == "before":
        lazy_steps = AtLeast(4)  # Its own operators are recorded.
    elif change is rebind_class:
        lazy_steps = 6  # An optimizer that exists already keeps its class.
    else:
        lazy_steps = 3
    both_ways(WITH_A_HEAD.but(rtol=0), program, counts=(lazy_steps,), way="later")


@pytest.mark.parametrize("failing", [0, 1], ids=["before the table", "after it"])
def test_a_step_that_raises_leaves_the_table_and_its_gradient(failing):
    def make(params):
        table, *head = params
        return optim.Adam([{"params": head[:1]}, {"params": head[1:]}, {"params": [table]}], 0.05)

    def program(run):
        run.train().backward()
        group = run.optimizer.param_groups[failing]
        group["lr"] = None
        with pytest.raises(TypeError):
            run.optimizer.step()
        seen = run.table.grad.clone().to_dense(), run.model[0](ALL).detach()
        group["lr"] = 0.05
        run.optimizer.step()
        return seen, run.train().steps

    both_ways(WITH_A_HEAD.but(optimizer=make), program, counts=(7, 0), lines=[2])


OPTIMIZERS = {
    "adam": functools.partial(optim.Adam, amsgrad=True),
    "adamax": optim.Adamax,
    "adagrad": optim.Adagrad,
    "rmsprop": functools.partial(optim.RMSprop, momentum=0.5, centered=True),
    "sgd": optim.SGD,
    "momentum": functools.partial(optim.SGD, momentum=0.9),
}


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("kind", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_state_has_the_stock_order(kind, place):
    def make(params):
        table, *others = params
        others.insert(place, table)
        return kind(others)

    def order(way):
        state = Run(WITH_A_HEAD.but(optimizer=make), way).train().optimizer.state_dict()["state"]
        return [(key, list(entries)) for key, entries in state.items()]

    assert order("lazify") == order("stock")


@falls_back
@pytest.mark.parametrize(("foreach", "lazy_steps"), [(True, 0), (False, 3)])
def test_a_gradient_that_is_kept_is_what_the_stock_step_leaves(foreach, lazy_steps):
    def program(run):
        for _ in range(3):
            run.loss(run.batch()).backward()
            run.optimizer.step()
        return run.table.grad.to_dense()

    make = functools.partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True, foreach=foreach)
    both_ways(WITH_A_HEAD.but(optimizer=make), program, counts=(lazy_steps,))


def test_a_helper_that_detaches_everything_keeps_the_optimizer():
    def program(run):
        if hasattr(run.train().optimizer, "detach"):
            run.optimizer = run.optimizer.detach()
        return run.train()

    # The report starts afresh at `detach()`.
    both_ways(WITH_A_HEAD, program, counts=(2, 1))


GRADIENTS_WITHOUT_MEMORY = {
    "zero tensor": lambda rows: rows.sgn().sum().backward(),
    "negated view": lambda rows: rows.backward(torch.ones_like(rows)._neg_view()),
    "expanded": lambda rows: rows.sum().backward(),
}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "backward", GRADIENTS_WITHOUT_MEMORY.values(), ids=GRADIENTS_WITHOUT_MEMORY
)
def test_a_gradient_whose_values_are_not_in_its_memory(backward, sparse):
    def program(run):
        return run.train(1).train(2, lambda ids: backward(run.model[0](ids)))

    make = functools.partial(optim.SGD, lr=0.1, momentum=0.9)
    model = functools.partial(table_and_head, sparse=sparse)
    both_ways(WITH_A_HEAD.but(model=model, optimizer=make), program, counts=(3,))


@pytest.mark.parametrize(
    "show",
    [
        lambda grad, row: f"{grad.norm(dim=1)[row]:.4f}",
        lambda grad, row: f"{grad[row][0]:.4f} {grad[row, 1]:+.2e} {grad.abs().sum(1)[row]}",
        lambda grad, row: f"{grad[row]}",
        lambda grad, row: f"{float(grad.sum(1)[row]):.4f} {int(grad.ne(0).sum(1)[row])}",
    ],
)
def test_a_part_of_a_gradient_is_formatted_as_a_tensor_is(show):
    def text(way):
        run = Run(WITH_A_HEAD, way)
        run.loss(torch.tensor([3, 7])).backward()
        return show(run.table.grad, 3)

    assert text("lazify") == text("stock")


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, 1, 9])
def test_a_bag_with_ids_beyond_its_last_offset_is_torchs(mode, padding):
    def layer():
        return nn.EmbeddingBag(20, 4, mode=mode, include_last_offset=True, padding_idx=padding)

    def pooled(run):
        return run.model(torch.arange(4), torch.tensor([0, 3, 3])).detach()

    both_ways(Setup(layer, batch=None, optimizer=optim.Adam), pooled, counts=(0, 0))


@falls_back
def test_a_differentiable_step_on_a_tensor_that_is_no_leaf():
    def rate_gradient(convert):
        rate = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
        table = torch.ones(6, 2, dtype=torch.float64, requires_grad=True).clone()
        optimizer = convert(optim.SGD([table], rate.clone(), differentiable=True))
        for _ in range(2):
            optimizer.zero_grad()
            table[torch.tensor([1])].square().sum().backward(inputs=[table], create_graph=True)
            optimizer.step()
        return torch.autograd.grad(table.sum(), rate)

    torch.testing.assert_close(rate_gradient(lazify), rate_gradient(lambda optimizer: optimizer))


@falls_back
def test_a_table_that_is_cast_to_half_precision_gets_the_stock_bits():
    def program(run):
        run.model.bfloat16()
        run.train(2, lambda ids: run.loss(ids.repeat(99)).backward())

    setup = WITH_A_HEAD.but(optimizer=functools.partial(optim.SGD, lr=0.1), rtol=0, atol=0)
    both_ways(setup, program, counts=(0, 2))


@falls_back
def test_two_optimizers_that_share_their_state():
    def program(run):
        run.train()
        other = Run(WITH_A_HEAD, run.way)
        other.optimizer.load_state_dict(run.optimizer.state_dict())
        for _ in range(3):
            run.train(1)
            other.train(1)
        return other.table

    both_ways(WITH_A_HEAD.but(rtol=0), program, counts=(6, 0))


def test_a_subclass_with_slots_and_a_constructor_of_its_own():
    class Mine(optim.AdamW):
        __slots__ = ("label",)

        def __init__(self, params, label):
            super().__init__(params, 0.05)
            self.label = label

    make = functools.partial(Mine, label="mine")
    both_ways(WITH_A_HEAD.but(optimizer=make), counts=(3,))


def test_state_has_the_stock_order_after_a_first_step_that_overflows():
    def order(way):
        run = Run(WITH_A_HEAD.but(optimizer=functools.partial(optim.AdamW, fused=True)), way)
        run.model.float()
        scaler = torch.GradScaler("cpu")
        for factor in (torch.inf, 1):
            run.optimizer.zero_grad()
            scaler.scale(run.loss(ALL[:3]) * factor).backward()
            scaler.step(run.optimizer), scaler.update()
        return list(run.optimizer.state_dict()["state"])

    assert order("lazify") == order("stock")

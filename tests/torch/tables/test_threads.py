"""Which thread trains, or runs backward, changes no result."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from dualadam.torch import LazyAdamW, lazify
from tests.support.tensors import assert_same, counts

SAVE_PRODUCTS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)
CHECKPOINTS = {
    "none": lambda block, *ids: block(*ids),
    "whole": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=SAVE_PRODUCTS),
}
OPTIMIZERS = {
    "lazify": lambda params: lazify(torch.optim.AdamW(params, 0.1)),
    "eager": lambda params: LazyAdamW(
        params, 0.1, eps_mode="torch", catch_up=True, auto_sparse=True, kernel="eager"
    ),
}


def train(make, on_device_thread, recompute=CHECKPOINTS["none"], in_a_hook=False):
    """Between steps it evaluates, so the bits also show how that was served."""
    torch.manual_seed(0)
    layer, head = nn.Embedding(100_000, 16, dtype=torch.float64), nn.Linear(16, 16).double()
    optimizer = make(layer.parameters())

    def block(ids, target_ids):
        with torch.no_grad():
            targets = layer(target_ids)
        return (head(layer(ids)) - targets).square()

    def step(*_):
        optimizer.step(), optimizer.zero_grad()

    if in_a_hook:
        layer.weight.register_post_accumulate_grad_hook(step)
    for ids in torch.randint(60, (8, 3, 8)):
        on_device_thread(recompute(block, *ids[:2]).sum().backward)
        if not in_a_hook:
            step()
        with torch.no_grad():
            layer(ids[2])
    return layer, optimizer


@pytest.mark.parametrize("in_a_hook", [False, True], ids=["step after", "step in a hook"])
@pytest.mark.parametrize("recompute", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_thread_of_backward_changes_no_bit(make, recompute, in_a_hook, on_device_thread):
    layer, optimizer = train(make, on_device_thread, recompute, in_a_hook)
    assert counts(optimizer) == (8, 0, 0)
    assert_same(layer.weight, train(make, lambda call: call(), recompute, in_a_hook)[0].weight)
    stock, _ = train(functools.partial(torch.optim.AdamW, lr=0.1), on_device_thread)
    torch.testing.assert_close(layer.weight, stock.weight, rtol=0, atol=1e-5)


def test_a_state_dict_writes_to_a_table_that_another_thread_has_trained(on_device_thread):
    layer, _optimizer = on_device_thread(lambda: train(OPTIMIZERS["lazify"], lambda call: call()))
    layer.state_dict()["weight"].fill_(7.0)
    assert layer.weight.eq(7).all()


def test_a_replica_made_as_data_parallel_makes_it_is_current():
    class Broadcast(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *params):  # its C++ code flattens them, past any Python hook
            with torch._C.DisableTorchFunction():
                return torch._C._nn.flatten_dense_tensors(params).clone()

    layer, _optimizer = train(OPTIMIZERS["lazify"], lambda call: call())
    stock, _ = train(functools.partial(torch.optim.AdamW, lr=0.1), lambda call: call())
    replica = Broadcast.apply(layer.weight).view_as(stock.weight)
    torch.testing.assert_close(replica, stock.weight, rtol=0, atol=1e-5)

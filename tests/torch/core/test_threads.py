"""Which thread trains, or runs backward, changes no result."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from dualadam.torch import LazyAdamW
from tests.support.harness import Run, Setup, assert_same_weights
from tests.support.tensors import assert_same

SAVE_PRODUCTS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)
CHECKPOINTS = {
    "none": lambda block, *ids: block(*ids),
    "whole": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=SAVE_PRODUCTS),
}
BATCHES = torch.randint(60, (8, 3, 8), generator=torch.Generator().manual_seed(0))
SETUP = Setup(
    model=lambda: nn.Sequential(nn.Embedding(100_000, 16), nn.Linear(16, 16)).double(),
    batch=lambda number: BATCHES[number],
    optimizer=functools.partial(torch.optim.AdamW, lr=0.1),
    our_class=functools.partial(
        LazyAdamW, lr=0.1, eps_mode="torch", catch_up=True, auto_sparse=True, kernel="eager"
    ),
    params=lambda model: model[0].parameters(),
    table=lambda model: model[0].weight,
    rtol=0,
    atol=1e-5,
)


def train(
    way, on_device_thread=lambda call: call(), recompute=CHECKPOINTS["none"], in_a_hook=False
):
    """Between steps it evaluates, so the bits also show how that was served."""
    run = Run(SETUP, way)
    layer, head = run.model

    def block(ids, target_ids):
        with torch.no_grad():
            targets = layer(target_ids)
        return (head(layer(ids)) - targets).square()

    def step(*_):
        run.optimizer.step()
        run.optimizer.zero_grad()

    if in_a_hook:
        layer.weight.register_post_accumulate_grad_hook(step)
    for ids in BATCHES:
        on_device_thread(recompute(block, *ids[:2]).sum().backward)
        if not in_a_hook:
            step()
        with torch.no_grad():
            layer(ids[2])
    assert way == "stock" or run.counts == (8, 0, 0)
    return run


@pytest.mark.parametrize("in_a_hook", [False, True], ids=["step after", "step in a hook"])
@pytest.mark.parametrize("recompute", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("side", ["lazify", "our class"], ids=["lazify", "eager"])
def test_the_thread_of_backward_changes_no_bit(side, recompute, in_a_hook, on_device_thread):
    ours = train(side, on_device_thread, recompute, in_a_hook)
    assert_same(ours.table, train(side, recompute=recompute, in_a_hook=in_a_hook).table)
    assert_same_weights(ours, train("stock", on_device_thread))


def test_a_state_dict_writes_to_a_table_that_another_thread_has_trained(on_device_thread):
    run = on_device_thread(lambda: train("lazify"))
    run.model[0].state_dict()["weight"].fill_(7.0)
    assert run.table.eq(7).all()


def test_a_replica_made_as_data_parallel_makes_it_is_current():
    class Broadcast(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *params):  # its C++ code flattens them, past any Python hook
            with torch._C.DisableTorchFunction():
                return torch._C._nn.flatten_dense_tensors(params).clone()

    ours = train("lazify")
    stock = train("stock")
    replica = Broadcast.apply(ours.table).view_as(stock.table)
    SETUP.assert_close(replica, stock.table)

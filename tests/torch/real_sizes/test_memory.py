"""At a real size, whatever reaches the memory of a table or a gradient finds current values."""

import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack

from tests.support import torchscript
from tests.support.harness import Run, squared_error, trained_pair
from tests.support.setups import LARGE, LARGE_WEIGHTS
from tests.support.tensors import assigned, error


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor * 1


READS = {
    "tensor": torch.tensor,
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float32),
    "asarray": lambda x: torch.asarray(x, copy=True, requires_grad=False),
    "new_tensor": LARGE_WEIGHTS.new_tensor,
    "from_dlpack": lambda x: from_dlpack(x.detach()),
    "other.data": assigned,
    "torchscript": lambda x: torchscript.script(copy_of)(x),
}


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:.*torch.jit")
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_that_passes_no_python_hook(read):
    ours, stock = trained_pair(LARGE)
    assert ours.counts == (6, 0, 0)
    torch.testing.assert_close(read(ours.table), read(stock.table), rtol=1e-7, atol=1e-7)


def test_a_reader_of_raw_memory_gets_current_rows():
    ours, stock = trained_pair(LARGE)
    assert ours.counts == (6, 0, 0)
    kept = from_dlpack(to_dlpack(ours.table))
    assert error(kept, stock.table, LARGE_WEIGHTS) <= LARGE.max_error
    ours.train(3)
    assert error(kept, stock.table, LARGE_WEIGHTS) > 0.1
    stock.train(3)
    assert error(kept, stock.table, LARGE_WEIGHTS) <= LARGE.max_error


def test_the_array_that_a_table_was_made_from_stays_current():
    array = np.array(LARGE_WEIGHTS)
    model = nn.Embedding.from_pretrained(torch.from_numpy(array), freeze=False)
    with pytest.warns(UserWarning, match="from_numpy"):
        ours = Run(LARGE.but(model=lambda: model), "lazify").train()
    assert ours.counts[:2] == (0, 6)
    stock = Run(LARGE, "stock").train()
    assert error(array, stock.table, LARGE_WEIGHTS) <= LARGE.max_error


def assigned_gradient(model):
    squared_error(model, LARGE.batch(0)).backward()
    return assigned(model.weight.grad)


def batched_gradients(model, by_vmap):
    losses, picks = model(torch.arange(3)).square().sum(1), torch.eye(3, dtype=torch.float64)
    grad = functools.partial(torch.autograd.grad, losses, model.weight, retain_graph=True)
    return torch.vmap(grad)(picks) if by_vmap else grad(picks, is_grads_batched=True)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "gradient",
    [assigned_gradient, *(functools.partial(batched_gradients, by_vmap=x) for x in (False, True))],
    ids=["other.data", "is_grads_batched", "vmap"],
)
def test_gradients_that_need_memory(gradient):
    ours, stock = trained_pair(LARGE)
    assert ours.counts == (6, 0, 0)
    torch.testing.assert_close(gradient(ours.model), gradient(stock.model))


def test_a_dropped_model_is_freed_though_its_hook_leads_to_the_optimizer():
    run = Run(LARGE, "lazify").train()
    run.model.optimizer = run.optimizer
    run.table.register_hook(lambda grad, owner=run.model: grad * 0.5)
    assert run.train(1).counts == (7, 0, 0)
    held = [weakref.ref(x) for x in (run.table, run.state["exp_avg"])]
    del run
    gc.collect()
    gc.collect()
    assert [x() for x in held] == [None, None]

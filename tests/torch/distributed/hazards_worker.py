"""One of two ranks, in the ways in which sharded tables could lose data or hang."""

import copy
import functools
import io
import pathlib
import sys
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from dualadam.torch import LazyAdamW, data_parallel, lazify
from dualadam.torch.distributed import channel, sharding
from tests.support.tensors import assert_same
from tests.torch.distributed.shard_worker import adam, gathered, sharded, train


def as_release_0_2_saved(state_dict):
    def plain(x):
        return DTensor.from_local(
            x.to_local(), x.device_mesh, x.placements, shape=x.shape, stride=x.stride()
        )

    torch.save(tree_map_only(DTensor, plain, state_dict), file := io.BytesIO())
    return file.getvalue()


def saving():
    for make in (adam, lambda params: lazify(torch.optim.AdamW(params))):
        wrapped = sharded()
        train(wrapped, optimizer := make(wrapped.parameters()), range(2))
        for owner in (wrapped, optimizer):
            for saved in (owner, owner.state_dict(), copy.deepcopy(owner.state_dict())):
                with pytest.raises(RuntimeError, match="only one rank's rows"):
                    torch.save(saved, io.BytesIO())
            files, before = [None, None], copy.deepcopy(gathered(owner.state_dict()))
            dist.all_gather_object(files, as_release_0_2_saved(owner.state_dict()))
            other, own = (torch.load(io.BytesIO(files[dist.get_rank() - x])) for x in (1, 0))
            with pytest.raises(RuntimeError, match="lacks the other ranks' rows"):
                owner.load_state_dict(other)
            owner.load_state_dict(own)
            after = gathered(owner.state_dict())
            assert_same(after.get("state", after), before.get("state", before))
        train(wrapped, optimizer, [2])
        with pytest.raises(RuntimeError, match="only one rank's rows"):
            torch.save(optimizer.state_dict(), io.BytesIO())


def first_checkpoint():
    """It is saved before the first step, and loaded by a run that has gradients."""
    folder, runs = pathlib.Path(sys.argv[2], "first"), [sharded() for _ in range(3)]
    optimizers = [LazyAdamW(run.parameters(), 0.1) for run in runs]

    def state(number):
        pair = get_state_dict(runs[number], optimizers[number])
        return dict(zip(("model_state_dict", "optim_state_dict"), pair, strict=True))

    dcp.async_save(state(0), checkpoint_id=folder).result()
    runs[1](torch.arange(3)).backward()
    dcp.load(saved := state(1), checkpoint_id=folder)
    set_state_dict(runs[1], optimizers[1], **saved)
    for run, optimizer in zip(runs, optimizers, strict=True):
        train(run, optimizer, range(3))
    for run in runs[:2]:
        assert_same(gathered(run.state_dict()), gathered(runs[2].state_dict()))


def initialising():
    layer = nn.Embedding(301, 4, padding_idx=200, device="meta")
    data_parallel(layer, shard=[layer])(torch.tensor([1]))
    ways = [
        layer.reset_parameters,
        functools.partial(nn.init.xavier_uniform_, layer.weight),
        functools.partial(nn.init.trunc_normal_, layer.weight),
        lambda: layer.weight.data.uniform_(generator=torch.Generator().manual_seed(1)),
        lambda: layer.weight.data.copy_(torch.randn_like(layer.weight)),
    ]
    for number, initialise in enumerate(ways):
        torch.manual_seed(0)
        initialise()
        whole, draws = layer.weight.full_tensor().detach(), [None, None]
        assert len(whole.unique(dim=0)) == 301, number
        assert whole.eq(0).all(1).nonzero().view(-1).tolist() == [200] * (number == 0)
        dist.all_gather_object(draws, torch.rand(()))
        assert draws[0] == draws[1]
    layer.weight.data[-1].fill_(3.0)
    assert_same(
        layer.weight.full_tensor().detach(), torch.cat([whole[:-1], torch.full((1, 4), 3.0)])
    )
    with pytest.raises(RuntimeError, match="would change nothing"):
        layer.weight.data[:2].zero_()


class Recomputing(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(100, 4), nn.Linear(4, 4)
        self.shift = nn.Parameter(torch.zeros(4))

    def forward(self, rank):
        early = self.head(torch.ones(4)) if rank else 0
        rows = checkpoint(
            lambda x: self.table(x).tanh(), torch.tensor([1, 70]), use_reentrant=False
        )
        return (rows + self.shift + early).sum()


def recomputing():
    """On one rank, DDP's all-reduce starts before the lookup is repeated, and on one after it."""
    model, expected = Recomputing(), Recomputing()
    wrapped = data_parallel(model, shard=[model.table], find_unused_parameters=True)
    wrapped(dist.get_rank()).backward()
    ((expected(0) + expected(1)) / 2).backward()
    torch.testing.assert_close(
        model.table.weight.grad.to_dense().full_tensor(), expected.table.weight.grad
    )
    torch.testing.assert_close(model.head.weight.grad, expected.head.weight.grad)


def devices():
    """Rank 0 has loaded a table on the CPU. The other has none, and a model on a GPU."""
    rank = dist.get_rank()
    model = nn.Sequential(layer := nn.Embedding(6, 2, device="meta" if rank else "cpu"))
    with FakeTensorMode():
        on_a_gpu = torch.empty(1, device="cuda")
    model._parameters["dense"] = on_a_gpu
    sharding.split(model, [layer], None, sync=True)
    assert layer.weight.is_cpu
    assert layer(torch.arange(6)).shape == (6, 2)


def lopsided():
    layer, ids = nn.Embedding(100_000, 2), torch.arange(3000)
    model = data_parallel(layer, shard=[layer])
    with pytest.warns(UserWarning, match="far more than its share"):
        model(ids)
    with warnings.catch_warnings(action="error"):
        model(ids * 2_654_435_761 % 100_000)


def slow_rank():
    """One that is late is waited for, however long it takes."""
    model = data_parallel(layer := nn.Embedding(6, 2), shard=[layer])
    time.sleep(dist.get_rank() * 4 * channel.PATIENCE)
    assert model(torch.arange(6)).shape == (6, 2)


def alone():
    data_parallel(layer := nn.Embedding(6, 2), shard=[layer])
    if dist.get_rank() == 0:
        with torch.no_grad():
            layer(torch.arange(6))
    dist.barrier()


if __name__ == "__main__":
    channel.PATIENCE = 1.0
    dist.init_process_group("cpu:gloo")  # with the default timeout, of half an hour
    for name in sys.argv[1].split(","):
        globals()[name]()
    dist.destroy_process_group()

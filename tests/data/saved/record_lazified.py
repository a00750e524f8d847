"""Saves what `lazify` and `data_parallel` give: python -m tests.data.saved.record_lazified FOLDER

As with `record`, never run this over the files of a release.
"""

import contextlib
import pathlib
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from dualadam.torch import LazyAdam, data_parallel, lazify

HALFWAY = 6
STOCK = {
    "Adam": {"amsgrad": True},
    "Adam with L2": {"weight_decay": 0.1},
    "AdamW": {"fused": True},
    "Adamax": {},
    "SGD": {},
    "SGD with momentum": {"momentum": 0.9, "nesterov": True},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
}
PARALLEL = "copied", "tables only", "sharded"


def new_model(head=True):
    torch.manual_seed(0)
    layers = torch.nn.Embedding(40, 3), *[torch.nn.Linear(3, 1)] * head
    model = torch.nn.Sequential(*layers).double()
    for param in model.parameters():  # values that no release of torch draws differently
        param.data = torch.arange(param.numel()).double().cos().view(param.shape)
    return model


def stock_optimizer(name, model):
    return getattr(torch.optim, name.split()[0])(model.parameters(), 0.01, **STOCK[name])


def train(model, optimizer, steps):
    for step in steps:
        (model(torch.tensor([step, 3 * step % 7])) - 1).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


# If a DDP wrapper is a group's last owner, torch joins gloo's thread while it holds the GIL. That
# deadlocks when the thread has yet to release a tensor, so the groups outlive the wrappers.
_GROUPS = []


@contextlib.contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    _GROUPS.append(dist.group.WORLD)
    try:
        yield
    finally:
        dist.destroy_process_group()


def parallel_pair(kind):
    model = new_model(head=kind != "tables only")
    wrapped = data_parallel(model, shard=[model[0]] * (kind == "sharded"))
    return wrapped, LazyAdam(wrapped.parameters(), 0.01, auto_sparse=True)


def record(folder):
    folder.mkdir()
    pairs = {}
    for name in STOCK:
        model = new_model()
        pairs[name] = model, lazify(stock_optimizer(name, model))
        train(*pairs[name], range(HALFWAY))
    torch.save(pairs, folder / "pairs.pt")
    states = {name: [x.state_dict() for x in pair] for name, pair in pairs.items()}
    torch.save(states, folder / "state_dicts.pt")
    state = dict(zip(("model", "optimizer"), get_state_dict(*pairs["AdamW"]), strict=True))
    dcp.save(state, checkpoint_id=folder / "distributed")

    with one_rank():
        for kind in PARALLEL:
            train(*(pair := parallel_pair(kind)), range(HALFWAY))
            torch.save(pair, folder / f"{kind.replace(' ', '_')}.pt")


if __name__ == "__main__":
    record(pathlib.Path(sys.argv[1]))

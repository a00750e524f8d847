"""What lets an unedited script run here: with no GPU or network, on today's NumPy, in a minute.

Every way of running a project gets the same shims. None touches a model or an optimizer's step.
"""

import functools
import importlib
import sys
from collections.abc import Callable

import numpy as np

Globals = dict[str, object]  # names that the script finds defined as it starts


def for_all_of_torch() -> None:
    import torch

    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.nn.Module.cuda = lambda self, *_, **__: self
    vars(np).update(int=int, float=float, object=object, in1d=np.isin)  # NumPy has dropped these.


def with_options(function: Callable[..., None], **options: object) -> Callable[..., None]:
    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> None:
        function(*args, **kwargs | options)

    return wrapper


def for_ncf() -> None:
    """Its settings name a folder on its author's machine."""
    vars(importlib.import_module("config")).update(train_rating="train", test_negative="negatives")


def for_openke() -> None:
    """The script has no option for its 1,000 epochs."""
    trainer = importlib.import_module("openke.config").Trainer
    trainer.__init__ = with_options(trainer.__init__, train_times=1)


def for_node2vec() -> Globals:
    """A random graph of Cora's size, uniform walks in place of pyg-lib's, and 2 epochs of 100."""
    import torch
    from torch import Tensor
    from torch_geometric import datasets, utils
    from torch_geometric.data import Data, InMemoryDataset

    def random_walk(
        starts: Tensor, targets: Tensor, nodes: Tensor, length: int, *_: float
    ) -> Tensor:
        walk = [nodes]
        for _step in range(length):
            first = starts[walk[-1]]
            degree = starts[walk[-1] + 1] - first
            walk.append(targets[first + (torch.rand(len(nodes)) * degree).long()])
        return torch.stack(walk, 1)

    nodes = torch.arange(2708)
    sources = torch.arange(5278) % len(nodes)
    edges = utils.to_undirected(torch.stack([sources, torch.randint_like(sources, len(nodes))]))
    graph = Data(edge_index=edges, y=nodes % 7, train_mask=nodes < 140, test_mask=nodes >= 1708)
    cora = InMemoryDataset()
    cora.data = graph
    datasets.Planetoid = lambda *_, **__: cora
    torch.ops.pyg.random_walk = random_walk
    importlib.import_module("torch_geometric.nn")
    sys.modules["torch_geometric.nn.models.node2vec"].WITH_PYG_LIB = True
    return {"range": lambda *bounds: range(1, 3) if bounds == (1, 101) else range(*bounds)}

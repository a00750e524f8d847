"""One interface to a real GPU and to the emulated one, whose device is "cpu"."""

import contextlib
import copy
import functools

import torch
from torch import nn

from dualadam.torch import EmbeddingBags
from tests.support.harness import Setup
from tests.support.ptx import streams
from tests.support.tensors import error

HEIGHTS, WIDTH = (40, 9), 16


@contextlib.contextmanager
def never_waiting(device, optimizer):
    if device == "cpu":
        counts = [x["step"] for x in optimizer.state.values()]  # these are the host's own
        with streams.Waits(() if optimizer.defaults.get("capturable") else counts) as waits:
            yield
        assert waits.found == []
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def warm_up(device, function):
    """As torch's guide to graphs asks, on a stream of its own."""
    if device == "cpu":
        return function()
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    return torch.cuda.current_stream().wait_stream(stream)


def captured(device, function):
    """A graph of `function`, whose work has been done once."""
    if device == "cpu":
        return streams.Graph(function)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    graph.replay()
    return graph


class Model(nn.Module):
    """Two tables whose gradients share memory, and a dense head. Row 0 may be padding."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        sparse, padding = kind == "sparse", 0 if "padded" in kind else None
        if kind == "merged":
            self.tables = EmbeddingBags(HEIGHTS, WIDTH, "mean")
        elif "bags" in kind:
            self.tables = nn.ModuleList(
                nn.EmbeddingBag(rows, WIDTH, padding_idx=padding) for rows in HEIGHTS
            )
        else:
            self.tables = nn.ModuleList(
                nn.Embedding(rows, WIDTH, padding, sparse=sparse) for rows in HEIGHTS
            )
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, ids):
        if isinstance(self.tables, EmbeddingBags):
            features = self.tables(ids).sum(1)
        else:
            features = self.tables[0](ids[:, 0]) + self.tables[1](ids[:, 1])
        return (self.head(features) - 1).square().mean()

    def with_dense_gradients(self):
        """A copy for torch's own optimizers."""
        model = copy.deepcopy(self)
        for layer in model.modules():
            layer.sparse = False
        return model

    def flat(self):
        return torch.cat([x.detach().flatten() for x in self.parameters()]).cpu()


def batch(step, device, samples=20):
    """Skewed bags of three ids, as `(samples, tables, 3)`."""
    uniform = torch.rand(samples, 2, 3, generator=torch.Generator().manual_seed(step))
    return (uniform**3 * torch.tensor(HEIGHTS)[:, None]).long().to(device)


def setup_on(device, kind, dtype=torch.float32, samples=20):
    """A setup that trains a `Model` of this kind."""
    return Setup(
        model=lambda: Model(kind).to(device, dtype),
        batch=functools.partial(batch, device=device, samples=samples),
        optimizer=functools.partial(torch.optim.AdamW, lr=0.05),
        table=lambda model: next(model.parameters()),
        loss=lambda model, ids: model(ids),
    )


def whole_error(ours, stock):
    """The error of all the weights of a run together, relative to the distance moved."""
    actual, expected, initial = (
        nn.utils.parameters_to_vector(model.parameters())
        for model in (ours.model, stock.model, ours.setup.new_model())
    )
    return error(actual, expected, initial)

"""Under torch.compile, a lazified model is one graph, and ends where the stock one does."""

import functools

import pytest
import torch
from torch import nn, optim
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

from dualadam.torch import EmbeddingBags, LazyAdam
from tests.support.harness import Run, Setup, assert_same_weights, both_ways
from tests.support.tensors import counts

ROWS = 3000
pytestmark = pytest.mark.usefixtures("any_size")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Model(nn.Module):
    """Each kind of lookup, in a loop, beside a linear layer that is as large as a table."""

    def __init__(self, extra=lambda self: 0):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, 4, padding_idx=x) for x in (None, -ROWS + 1))
        self.bags, self.merged = nn.EmbeddingBag(ROWS, 4), EmbeddingBags([ROWS, 40], 4)
        self.raw, self.head, self.extra = nn.Parameter(torch.randn(ROWS, 4)), nn.Linear(4, 1), extra
        self.double()

    def forward(self, ids):
        first, offsets = ids[:, 0], torch.arange(ids.shape[0]) * 2
        features = self.raw[first - 3] + self.raw.index_select(0, first) / self.raw.shape[1]
        for table in self.tables:
            features = features + table(first) + table(first)
        weights = ids.flatten().double()
        pooled = functional.embedding_bag(
            ids.flatten(), self.bags.weight, offsets, mode="sum", per_sample_weights=weights
        )
        features = features + self.bags(ids) + pooled / 9 + self.merged(ids).sum(1)
        return self.head(features.tanh()).square().mean() + self.extra(self)


def batch(step):
    return torch.randint(12, (3 + step, 2), generator=torch.Generator().manual_seed(step))


def clipped_step(run):
    run.backward()
    nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
    run.optimizer.step()


SETUP = Setup(
    model=Model,
    batch=batch,
    optimizer=functools.partial(optim.AdamW, lr=0.05),
    loss=lambda model, ids: model(ids),
    step=clipped_step,
    steps=5,
    rtol=1e-6,
    atol=1e-7,
)


def compiled(model, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(
        model, backend=counter, dynamic=True, **{"fullgraph": True} | options
    ), counter


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.stacks)]
)
def test_one_graph_serves_all_steps_batch_sizes_and_flushes(backend):
    ours = Run(SETUP, "lazify")
    ours.forward, counter = compiled(ours.model, backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        ours.train(1)
        at_first = counter.frame_count  # over 1, since Dynamo starts again on meeting a float
        ours.train(2)
        ours.optimizer.flush()
        ours.train(2)
    assert counter.frame_count == at_first
    assert [counts(ours.optimizer, line) for line in range(5)] == [(5, 0, 1)] * 5
    assert_same_weights(ours, Run(SETUP, "stock").train())


def test_plain_lazy_steps_on_merged_bags_and_a_sparse_layer():
    def run(compile):
        torch.manual_seed(0)
        bags = EmbeddingBags([ROWS, 40], 4, "mean", include_last_offset=True)
        layer = nn.Embedding(ROWS, 4, sparse=True)
        groups = [{"params": bags.parameters()}, {"params": layer.parameters(), "catch_up": True}]
        optimizer = LazyAdam(groups, 0.05)
        forward = compile(lambda ids, offsets: bags(ids, offsets).sin().sum() + layer(ids).sum())
        for step in range(4):
            optimizer.zero_grad()
            ids = batch(step).flatten()
            forward(ids, torch.tensor([0, 1, 1, 4, len(ids)])).backward()
            assert layer.weight.grad.is_sparse
            optimizer.step()
        assert counts(optimizer, 0) == counts(optimizer, 1) == (4, 0, 0)
        return bags.weight, layer.weight

    torch.testing.assert_close(run(lambda x: compiled(x)[0]), run(lambda x: x))


def test_a_table_that_the_graph_uses_whole_is_left_to_torch():
    setup = SETUP.but(model=lambda: Model(lambda self: self.tables[0].weight.square().mean()))
    ours = Run(setup, "lazify")
    ours.forward, _ = compiled(ours.model)
    once = torch._dynamo.config.patch(error_on_recompile=True)
    with once, pytest.warns(UserWarning, match="'tables.0.weight'.*torch.compile"):
        ours.train()
    assert (counts(ours.optimizer, 1), counts(ours.optimizer, 2)) == ((0, 5, 0), (5, 0, 0))
    assert_same_weights(ours, Run(setup, "stock").train())


@pytest.mark.filterwarnings("ignore:dualadam")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_evaluation_sees_current_rows(fullgraph):
    def program(run):
        table = run.model.tables[0]
        score = torch.no_grad(lambda ids: table(ids) @ table.weight.T)
        if run.way != "stock":
            score, _ = compiled(score, fullgraph=fullgraph)
        for _ in range(2):
            run.train(3)
            run.seen.append(score(torch.tensor([1, 50])))

    both_ways(SETUP.but(atol=1e-6), program, counts=(6,), lines=[1])


def test_hooks_freezing_and_autograd_grad():
    def program(run):
        model = run.model
        if run.way != "stock":
            run.forward, _ = compiled(model)
        model.raw.register_hook(lambda grad: 2 * grad)
        run.train(2)
        run.optimizer.zero_grad()
        for param in (model.head.weight, model.raw):
            run.seen.append(torch.autograd.grad(run.loss(batch(7)), param))
        assert model.raw.grad is None
        model.bags.requires_grad_(False)
        run.train(2)

    both_ways(SETUP, program, counts=(4, 0))


def test_a_model_goes_on_when_its_optimizer_is_dropped():
    run = Run(SETUP, "lazify")
    run.forward, _ = compiled(run.model)
    assert run.train().counts == (5, 0, 0)
    del run.optimizer
    assert type(run.model.raw) is nn.Parameter
    torch.testing.assert_close(run.forward(batch(9)), run.model(batch(9)))


@pytest.mark.parametrize("mode", ["embedding", "mean"])
def test_the_operator_passes_opcheck(mode):
    from dualadam.torch.features.lookup_operator import LOOKUP, Anchor

    anchor = Anchor(nn.Parameter(torch.randn(ROWS, 4)))
    token = anchor.new_token().detach().requires_grad_()
    arguments = token, batch(0), None, None, [4], torch.float32, mode, False, 1, [], False
    assert set(torch.library.opcheck(LOOKUP, arguments).values()) == {"SUCCESS"}

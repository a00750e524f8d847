"""Under torch.compile, a lazified model is one graph, and ends where the stock one does."""

import pytest
import torch
from torch import nn, optim
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

from dualadam.torch import EmbeddingBags, LazyAdam, lazify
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
        torch.manual_seed(0)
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


def train(model, optimizer, forward=None, steps=range(5), between=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        (model if forward is None else forward)(batch(step)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        between()
    return list(model.parameters())


def assert_ends_as_stock(model, **options):
    stock = Model(**options)
    expected = train(stock, optim.AdamW(stock.parameters(), 0.05))
    torch.testing.assert_close(list(model.parameters()), expected, rtol=1e-6, atol=1e-7)


def compiled(model, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(
        model, backend=counter, dynamic=True, **{"fullgraph": True} | options
    ), counter


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.stacks)]
)
def test_one_graph_serves_all_steps_batch_sizes_and_flushes(backend):
    optimizer = lazify(optim.AdamW((model := Model()).parameters(), 0.05))
    forward, counter = compiled(model, backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        train(model, optimizer, forward, range(1))
        at_first = counter.frame_count  # over 1, since Dynamo starts again on meeting a float
        train(model, optimizer, forward, range(1, 3))
        optimizer.flush()
        train(model, optimizer, forward, range(3, 5))
    assert counter.frame_count == at_first
    assert [counts(optimizer, line) for line in range(5)] == [(5, 0, 1)] * 5
    assert_ends_as_stock(model)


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
    extra = lambda self: self.tables[0].weight.square().mean()  # noqa: E731
    optimizer = lazify(optim.AdamW((model := Model(extra)).parameters(), 0.05))
    once = torch._dynamo.config.patch(error_on_recompile=True)
    with once, pytest.warns(UserWarning, match="'tables.0.weight'.*torch.compile"):
        train(model, optimizer, compiled(model)[0])
    assert (counts(optimizer, 1), counts(optimizer, 2)) == ((0, 5, 0), (5, 0, 0))
    assert_ends_as_stock(model, extra=extra)


@pytest.mark.filterwarnings("ignore:dualadam")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_evaluation_sees_current_rows(fullgraph):
    def run(convert):
        optimizer, seen = convert(optim.AdamW((model := Model()).parameters(), 0.05)), []
        table = model.tables[0]
        score = torch.no_grad(lambda ids: table(ids) @ table.weight.T)
        score = compiled(score, fullgraph=fullgraph)[0] if convert is lazify else score
        for steps in (range(3), range(3, 6)):
            train(model, optimizer, steps=steps)
            seen.append(score(torch.tensor([1, 50])))
        assert convert is not lazify or counts(optimizer, 1)[0] == 6, optimizer.report()
        return seen

    torch.testing.assert_close(run(lazify), run(lambda x: x), rtol=1e-6, atol=1e-6)


def test_hooks_freezing_and_autograd_grad():
    def run(convert, compile):
        optimizer = convert(optim.AdamW((model := Model()).parameters(), 0.05))
        forward = compile(model)
        model.raw.register_hook(lambda grad: 2 * grad)
        train(model, optimizer, forward, range(2))
        optimizer.zero_grad()
        seen = [torch.autograd.grad(forward(batch(7)), x) for x in (model.head.weight, model.raw)]
        assert model.raw.grad is None
        model.bags.requires_grad_(False)
        return seen, train(model, optimizer, forward, range(2, 4))

    ours = run(lazify, lambda model: compiled(model)[0])
    torch.testing.assert_close(ours, run(lambda x: x, lambda x: x), rtol=1e-6, atol=1e-7)


def test_a_model_goes_on_when_its_optimizer_is_dropped():
    optimizer = lazify(optim.AdamW((model := Model()).parameters(), 0.05))
    train(model, optimizer, forward := compiled(model)[0])
    del optimizer
    assert type(model.raw) is nn.Parameter
    torch.testing.assert_close(forward(batch(9)), model(batch(9)))


@pytest.mark.parametrize("mode", ["embedding", "mean"])
def test_the_operator_passes_opcheck(mode):
    from dualadam.torch.features.lookup_operator import LOOKUP, Anchor

    anchor = Anchor(nn.Parameter(torch.randn(ROWS, 4)))
    token = anchor.new_token().detach().requires_grad_()
    arguments = token, batch(0), None, None, [4], torch.float32, mode, False, 1, [], False
    assert set(torch.library.opcheck(LOOKUP, arguments).values()) == {"SUCCESS"}

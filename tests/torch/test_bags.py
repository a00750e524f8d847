"""`EmbeddingBags`, against one stock layer for each table under torch's own optimizers."""

import copy
import io
import sys

import pytest
import torch
from torch import nn

from dualadam.kernels import choice
from dualadam.torch import EmbeddingBags, LazyAdam, LazyMomentum, clip_grad_norm_, lazify
from tests.support import torchscript
from tests.support.tensors import assert_same, counts

HEIGHTS = 40, 1, 7


def stock(width=5, mode="sum", dtype=torch.float64, device="cpu", heights=HEIGHTS, **options):
    torch.manual_seed(0)
    made = (nn.EmbeddingBag(rows, width, mode=mode, dtype=dtype, **options) for rows in heights)
    return nn.ModuleList(made).to(device)


class Batch:
    """The same bags, as each side takes them."""

    def __init__(self, form, seed, weighted=False, samples=6, heights=HEIGHTS, device="cpu"):
        generator, shape = torch.Generator().manual_seed(seed), (samples, len(heights))
        sizes = torch.full(shape, 1 if form == "single" else 3)
        if form == "ragged":
            sizes = torch.randint(4, shape, generator=generator)
        tables = torch.arange(sizes.numel()).repeat_interleave(sizes.view(-1)) % len(heights)
        ids = (
            torch.randint(2**30, tables.shape, generator=generator) % torch.tensor(heights)[tables]
        )
        weights = torch.randn(len(ids), generator=generator, dtype=torch.float64)
        self.sizes, self.tables, self.ids = sizes.to(device), tables.to(device), ids.to(device)
        self.weights, self.form = weights.to(device) if weighted else None, form

    def merged(self, bags):
        shape = {"single": self.sizes.shape, "fixed": (*self.sizes.shape, 3)}.get(self.form, (-1,))
        sizes = self.sizes.view(-1)
        offsets = sizes.cumsum(0) - sizes if self.form == "ragged" else None
        weights = None if self.weights is None else self.weights.view(shape).to(bags.weight.dtype)
        return bags(self.ids.view(shape), offsets, weights)

    def separate(self, layers):
        results = []
        for number, layer in enumerate(layers):
            own, sizes = self.tables == number, self.sizes[:, number]
            weights = None if self.weights is None else self.weights[own].to(layer.weight.dtype)
            results.append(layer(self.ids[own], sizes.cumsum(0) - sizes, weights))
        return torch.stack(results, 1)


def loss(features):
    return (features.cumsum(1) - 1).square().sum()


def weights_of(layers):
    return torch.cat([layer.weight.detach() for layer in layers])


@pytest.fixture(params=["numba", "torch-ops"])
def lookup(request, monkeypatch):
    """torch's ops serve every device but the CPU."""
    if request.param == "torch-ops":
        monkeypatch.setattr(choice, "for_bags", lambda weight: choice.bags)


FORMS = pytest.mark.parametrize("form", ["single", "fixed", "ragged"])
POOLINGS = pytest.mark.parametrize("pooling", ["sum", "mean", "weighted"])


def train_both(form, pooling, device="cpu", **options):
    layers = stock(mode="mean" if pooling == "mean" else "sum", device=device, sparse=True)
    bags = EmbeddingBags.from_layers(layers)
    ours = LazyAdam(bags.parameters(), 0.1, **options)
    theirs = torch.optim.SparseAdam(layers.parameters(), 0.1)
    for seed in range(3):
        batch = Batch(form, seed, pooling == "weighted", device=device)
        ours.zero_grad(), theirs.zero_grad()
        actual, expected = batch.merged(bags), batch.separate(layers)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)
        loss(actual).backward(), loss(expected).backward()
        ours.step(), theirs.step()
    torch.testing.assert_close(bags.weight.detach(), weights_of(layers), rtol=0, atol=1e-12)
    assert counts(ours) == (3, 0, 0)


@FORMS
@POOLINGS
def test_trains_as_stock_layers_do(form, pooling, lookup):
    train_both(form, pooling)


def test_on_every_executor(executor):
    train_both("ragged", "weighted", executor.device, kernel=executor.kernel)


@FORMS
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 16), (torch.float32, 37), (torch.bfloat16, 37)], ids=str
)
def test_large_batches_give_the_rounded_sums_on_any_threads(form, dtype, width):
    layers = stock(width, dtype=dtype)
    bags, batch = EmbeddingBags.from_layers(layers), Batch(form, 0, samples=3001)
    expected, original = batch.separate(layers.float()).to(dtype), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert_same(batch.merged(bags), expected)
    finally:
        torch.set_num_threads(original)


@FORMS
def test_lazify_gives_dense_adamw(form, any_size):
    heights = 4000, 1, 700
    layers = stock(heights=heights)
    bags = EmbeddingBags.from_layers(layers)
    ours = lazify(torch.optim.AdamW(bags.parameters(), 0.01))
    theirs = torch.optim.AdamW(layers.parameters(), 0.01)
    for seed in range(20):
        batch = Batch(form, seed % 7, heights=heights)
        for optimizer, features in ((ours, batch.merged(bags)), (theirs, batch.separate(layers))):
            optimizer.zero_grad()
            loss(features).backward()
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
            optimizer.step()
    with torch.no_grad():
        batch = Batch(form, 1, heights=heights)
        torch.testing.assert_close(batch.merged(bags), batch.separate(layers), rtol=0, atol=1e-6)
    assert counts(ours) == (20, 0, 0)
    torch.testing.assert_close(weights_of(bags.to_layers()), weights_of(layers), rtol=0, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}], ids=str)
def test_a_stock_optimizer_sees_a_dense_gradient(options):
    layers = stock()
    bags, batch = EmbeddingBags.from_layers(layers), Batch("ragged", 0)
    for module, call in ((bags, batch.merged), (layers, batch.separate)):
        optimizer = torch.optim.AdamW(module.parameters(), 0.1, **options)
        for _ in range(2):
            optimizer.zero_grad()
            loss(call(module)).backward()
            optimizer.step()
    torch.testing.assert_close(bags.weight.detach(), weights_of(layers), rtol=0, atol=1e-12)


@FORMS
def test_sample_weights_get_their_gradient(form):
    layers, batch = stock(), Batch(form, 0, weighted=True)
    bags = EmbeddingBags.from_layers(layers)
    batch.weights.requires_grad_()
    actual = torch.autograd.grad(loss(batch.merged(bags).mul_(2)), [batch.weights, bags.weight])
    inputs = [batch.weights, *layers.parameters()]
    expected = torch.autograd.grad(loss(batch.separate(layers) * 2), inputs)
    torch.testing.assert_close(actual[0], expected[0])
    torch.testing.assert_close(actual[1].to_dense(), torch.cat(expected[1:]))


@pytest.mark.parametrize("held", [True, False], ids=["by our optimizer", "by none yet"])
def test_buffers_may_be_refilled_between_accumulations(held):
    bags = EmbeddingBags([4, 4], 1)
    nn.init.zeros_(bags.weight)
    optimizer = held and LazyMomentum(bags.parameters(), 1, 0)
    ids, weights, grad = torch.tensor([[0, 1]]), torch.ones(1, 2), torch.ones(1, 2, 1)
    for _ in range(2):
        bags(ids, per_sample_weights=weights).backward(grad)
        ids += 2
        weights *= 3
        grad *= 10
    clip_grad_norm_(bags.parameters(), 1e9)
    (optimizer or torch.optim.SGD(bags.parameters(), 1)).step()
    assert bags.weight.view(-1).tolist() == [-1, 0, -30, 0, 0, -1, 0, -30]


@FORMS
@pytest.mark.parametrize("bad", [-1, 1, 2**40])
def test_an_id_beyond_its_table_is_named(form, bad, lookup):
    batch = Batch(form, 3)
    entry = (batch.tables == 1).nonzero()[-1, 0]
    sample, batch.ids[entry] = batch.sizes[:, 1].nonzero()[-1, 0], bad
    with pytest.raises(IndexError, match=f"Sample {sample} has id {bad} for table 1, which has 1 "):
        batch.merged(EmbeddingBags(HEIGHTS, 5))


IDS = torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IDS,), r"shape \(batch, 2\)"),
        ((IDS.view(1, 4),), r"They have shape \(1, 4\), without"),
        ((IDS.view(2, 2), IDS), "with offsets"),
        ((IDS.view(2, 2).float(),), "int64 or int32, but is torch.float32"),
        (([[0, 0]],), "but is list"),
        ((IDS, torch.tensor([0, 2, 4])), "there are 3. `include_last_offset`"),
        ((IDS, IDS[:0]), "there are 0"),
        ((IDS, torch.tensor([2, 2])), "not the bags' lengths"),
        ((IDS, torch.tensor([0, 3, 2, 4])), "must start at 0 and rise"),
        ((IDS, torch.tensor([0, 5])), "at most the number of ids, 4"),
        ((IDS, torch.tensor([0, -1])), "must start at 0 and rise"),
        ((IDS.view(2, 2), None, torch.ones(4)), r"of shape \(2, 2\)"),
        ((IDS.view(2, 2), None, torch.ones(2, 2).double()), "must be torch.float32"),
    ],
)
def test_bad_batches(arguments, message, lookup):
    with pytest.raises((TypeError, ValueError), match=message):
        EmbeddingBags([3, 3], 5)(*arguments)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_empty_batches_and_bags(mode, lookup):
    bags = EmbeddingBags([3, 3], 5, mode)
    before, optimizer = bags.weight.detach().clone(), LazyAdam(bags.parameters())
    for arguments, samples in [
        ((IDS[:0].view(0, 2),), 0),
        ((IDS[:0].view(3, 2, 0),), 3),
        ((IDS[:0], IDS[:0]), 0),
        ((IDS[:0], IDS), 2),
    ]:
        assert_same(result := bags(*arguments), torch.zeros(samples, 2, 5))
        result.sum().backward()
        optimizer.step()
    assert_same(bags.weight.detach(), before)


def test_a_last_offset_int32_and_strided_ids():
    layers = stock(heights=(9, 9), include_last_offset=True)
    bags, ids = EmbeddingBags.from_layers(layers), torch.arange(8, dtype=torch.int32)[::2]
    expected = torch.stack([layers[0].weight[0], layers[1].weight[[2, 4, 6]].sum(0)])
    assert_same(bags(ids, torch.tensor([0, 1, 4], dtype=torch.int32))[0], expected)
    with pytest.raises(ValueError, match="must be the number of ids, 4, not 3"):
        bags(ids, torch.tensor([0, 1, 3]))


def test_layers_come_back_as_they_went_in():
    layers = nn.ModuleList([nn.Embedding(3, 4), nn.EmbeddingBag(5, 4)]).requires_grad_(False)
    bags = pickled(EmbeddingBags.from_layers(layers))
    back = bags.to_layers()
    assert (repr(back), list(bags.state_dict())) == (repr(layers), ["weight"])
    assert not any(x.requires_grad for x in (bags.weight, *back.parameters()))
    bags.weight.zero_()
    assert_same(back.state_dict(), layers.state_dict())
    torchscript.script(back[1])


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (nn.EmbeddingBag(3, 5), "differ in width: 4, 5"),
        (nn.EmbeddingBag(3, 4, mode="sum"), "differ in mode"),
        (nn.EmbeddingBag(3, 4).double(), "differ in dtype"),
        (nn.Embedding(3, 4).requires_grad_(False), "differ in requires_grad"),
        (nn.Embedding(3, 4, padding_idx=0), "no `padding_idx`"),
        (nn.Embedding(3, 4, max_norm=1), "no `max_norm`"),
        (nn.Embedding(3, 4, scale_grad_by_freq=True), "no `scale_grad_by_freq`"),
        (nn.Linear(3, 4), "Layer 1 is a Linear"),
        (None, "share a weight"),
    ],
)
def test_layers_that_cannot_be_merged(other, message):
    first = nn.EmbeddingBag(3, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        EmbeddingBags.from_layers([first, other or first])


@pytest.mark.parametrize("arguments", [(5, 4), ([], 4), ([3, 0], 4), ([2.5], 4), ([3], 4, "max")])
def test_bad_construction(arguments):
    with pytest.raises(ValueError, match=r"takes a list|auto_sparse"):
        EmbeddingBags(*arguments)


def test_a_weight_of_another_shape_is_refused():
    bags = EmbeddingBags([3, 3], 5)
    bags.weight.data = torch.zeros(2, 5)
    with pytest.raises(ValueError, match=r"shape \(2, 5\), which does not fit"):
        bags(IDS.view(2, 2))


def test_export_and_compile():
    bags, ids = EmbeddingBags([3, 3], 5), torch.tensor([[[0, 2], [1, 1]]])
    exported = torch.export.export(copy.deepcopy(bags), (ids,)).module()
    assert_same(exported(ids.flip(1)), bags(ids.flip(1)))
    with pytest.raises((IndexError, RuntimeError)):
        exported(ids + 1)  # row 3 of the first table would be row 0 of the second
    optimizer = LazyAdam(bags.parameters())
    torch.compile(lambda x: bags(x).sum(), backend="aot_eager")(ids).backward()
    optimizer.step()
    assert counts(optimizer) == (1, 0, 0)


def test_without_llvmlite_it_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "dualadam.kernels.cpu", None)
    monkeypatch.setattr(choice, "_cpu_bags", choice._cpu_bags.__wrapped__)
    monkeypatch.setattr(choice, "_warn_once", choice._warn_once.__wrapped__)
    bags = EmbeddingBags([3, 3], 5)
    with pytest.warns(RuntimeWarning, match="pip install llvmlite"):
        assert_same(bags(IDS.view(2, 2))[0], bags.weight[[0, 3]])


@pytest.mark.parametrize("form", ["embedding", "padded", "sum", "mean", "ragged", "last offset"])
def test_stock_layers_keep_torchs_bits_once_the_kernel_looks_them_up(form):
    torch.manual_seed(0)
    layer, arguments = (
        nn.Embedding(50, 37, 4 if form == "padded" else None),
        [torch.randint(50, (90, 7))],
    )
    if form not in ("embedding", "padded"):
        mode, last = "sum" if form == "sum" else "mean", form == "last offset"
        layer = nn.EmbeddingBag(50, 37, mode=mode, include_last_offset=last)
    if form in ("ragged", "last offset"):
        arguments = [arguments[0].view(-1).int(), torch.tensor([0, 0, 3, 200, 630]).int()]
    plain, optimizer = copy.deepcopy(layer), LazyMomentum(layer.parameters(), 0, auto_sparse=True)
    plain(*arguments).square().sum().backward()
    for _ in range(2):
        optimizer.zero_grad()
        assert_same(result := layer(*arguments), plain(*arguments))
        result.square().sum().backward()
        optimizer.step()
        torch.testing.assert_close(layer.weight.grad.to_dense(), plain.weight.grad)
    with pytest.raises((IndexError, RuntimeError), match=r"out of range|valid range|Expected i"):
        layer(arguments[0] + 1, *arguments[1:])

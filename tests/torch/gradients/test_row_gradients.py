"""`auto_sparse=True`, against the gradients that torch itself makes."""

import copy
import math
import pickle

import pytest
import torch
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import dualadam.torch
from dualadam.torch import LazyAdam, LazyMomentum
from tests.support.tensors import assert_same, counts, table

IDS = torch.tensor([[1, 4, 4], [0, 0, 0], [7, 1, 0], [9, 9, 2]])
FLAT, OFFSETS = IDS.view(-1), torch.tensor([0, 0, 5, 6, 6])
WEIGHTS = torch.linspace(-1, 2, 12, dtype=torch.float64)


def bag(ids=IDS, **options):
    def look_up(weight):
        moved = {k: x.to(weight.device) if torch.is_tensor(x) else x for k, x in options.items()}
        return functional.embedding_bag(ids.to(weight.device), weight, **moved)

    return look_up


def rows(ids=IDS, **options):
    return lambda weight: functional.embedding(ids.to(weight.device), weight, **options)


LOOKUPS = {
    "embedding": rows(),
    "int32": rows(IDS.int().T),
    "one id": rows(IDS[0, 0]),
    "no ids": rows(IDS[:0]),
    "padding": rows(padding_idx=-30),
    "max_norm": rows(max_norm=0.02),
    "frequency": rows(scale_grad_by_freq=True, padding_idx=0),
    "changed in place": lambda weight: rows()(weight).mul_(3).relu_(),
    "raw": lambda weight: torch.embedding(weight, IDS.to(weight.device), 4),
    "indexing": lambda weight: weight[IDS - 2],
    "list": lambda weight: weight[[3, 3, 5], ...],
    "index_select": lambda weight: torch.index_select(weight, 0, FLAT.to(weight.device)),
    **{f"{mode} bags": bag(mode=mode) for mode in ("sum", "mean", "max")},
    **{f"{x} ragged": bag(FLAT, offsets=OFFSETS, mode=x) for x in ("sum", "mean", "max")},
    **{f"{mode} padded": bag(mode=mode, padding_idx=0) for mode in ("sum", "mean", "max")},
    "one bag": bag(FLAT[None]),
    "bags of one": bag(FLAT[:, None], padding_idx=0),
    "last offset": bag(
        FLAT.int(), offsets=torch.tensor([0, 5, 12]).int(), include_last_offset=True
    ),
    "weighted": bag(FLAT, offsets=OFFSETS, mode="sum", per_sample_weights=WEIGHTS, padding_idx=9),
    "bag max_norm": bag(max_norm=0.02, norm_type=1),
    "bag frequency": bag(scale_grad_by_freq=True),
    "three lookups": lambda x: bag()(x) * rows()(x)[:, 0] + LOOKUPS["weighted"](x)[1:],
}


def pair(kind=LazyMomentum, device="cpu", dtype=torch.float64, **options):
    """A table under `auto_sparse`, its optimizer, and a plain twin."""
    ours, plain = (table(30, 5, dtype=dtype, device=device) for _ in range(2))
    return ours, kind([ours], auto_sparse=True, **options), plain


def backward(look_up, *weights):
    for weight in weights:
        result = look_up(weight)
        factors = torch.arange(result.numel(), device=result.device).view(result.shape).cos()
        (result * factors).sum().backward()


@pytest.mark.parametrize("look_up", LOOKUPS.values(), ids=LOOKUPS)
def test_each_lookup_gives_torchs_gradient_lazily(look_up, executor):
    ours, optimizer, plain = pair(lr=1, kernel=executor.kernel, device=executor.device)
    backward(look_up, ours, plain)
    torch.testing.assert_close(ours.grad.to_dense(), plain.grad)
    optimizer.step()
    torch.testing.assert_close(ours, plain - plain.grad)
    assert counts(optimizer) == (1, 0, 0)


@pytest.mark.parametrize("name", ["padding", "frequency", "sum padded", "max padded"])
def test_the_padding_row_is_not_listed(name):
    ours, optimizer, plain = pair(weight_decay=0.5)
    backward(LOOKUPS[name], ours)
    optimizer.step()
    assert (ours != plain).any(1).nonzero().view(-1).tolist() == [1, 2, 4, 7, 9]


def test_sample_weights_get_their_gradient():
    ours, _optimizer, plain = pair()
    weights = [WEIGHTS.view(4, 3).clone().requires_grad_() for _ in range(2)]
    for weight, own in zip((ours, plain), weights, strict=True):
        backward(bag(mode="sum", per_sample_weights=own), weight)
    torch.testing.assert_close(weights[0].grad, weights[1].grad)
    torch.testing.assert_close(ours.grad.to_dense(), plain.grad)


@pytest.mark.parametrize("shape", [(30,), (30, 2, 3)], ids=str)
def test_vectors_and_higher_ranks_can_be_looked_up(shape):
    ours, plain = table(*shape), table(*shape)
    optimizer = LazyMomentum([ours], 1, auto_sparse=True)
    backward(lambda weight: weight[IDS], ours, plain)
    optimizer.step()
    torch.testing.assert_close(ours, plain - plain.grad)
    assert counts(optimizer) == (1, 0, 0)


def test_hot_ids_in_bags_are_scaled_and_summed_exactly(executor):
    """Long runs take another path through both fused kernels."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(60, (40, 20), generator=generator).clamp(25, 29)
    weights = torch.randint(-4, 5, ids.shape, generator=generator).double()
    ours, optimizer, plain = pair(lr=1, kernel=executor.kernel, device=executor.device)
    for weight in (ours, plain):
        weight.data.zero_()
        result = bag(ids, mode="sum", per_sample_weights=weights)(weight)
        result.backward(torch.arange(200.0, device=weight.device).double().view(40, 5))
    optimizer.step()
    assert_same(ours, -plain.grad)


def test_a_bags_gradient_is_never_expanded():
    weight = torch.nn.Parameter(torch.zeros(1000, 256))
    optimizer, ids = LazyAdam([weight], auto_sparse=True), torch.randint(1000, (8, 1000))
    for _ in range(2):
        optimizer.zero_grad()
        result = functional.embedding_bag(ids, weight, mode="mean")
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            result.sum().backward()
            optimizer.step()
    sizes = [x.nbytes() for x in profile.kineto_results.events() if x.name() == "[memory]"]
    assert 0 < sum(size for size in sizes if size > 0) < 40 * ids.numel()


def unscale(weight):
    scaler = torch.GradScaler("cpu", init_scale=8)
    scaler.scale(torch.ones(()))
    scaler.unscale_(torch.optim.SGD([weight]))


AT_THE_BATCHS_COST = {
    **{
        f"norm {order} {foreach}": lambda x, a=(order, False, foreach): clip_grad_norm_(x, 0.1, *a)
        for order in (2, 1, math.inf)
        for foreach in (None, True)
    },
    "value": lambda x: clip_grad_value_(x, 0.3),
    "value foreach": lambda x: clip_grad_value_(x, 0.3, foreach=True),
    "our norm": lambda x: dualadam.torch.clip_grad_norm_(x, 0.1),
    "our value": lambda x: dualadam.torch.clip_grad_value_(x, 0.3),
    "unscale": unscale,
    "by hand": lambda x: x.grad.data.div_(4).norm(),
    "assigned": lambda x: setattr(x, "grad", x.grad * 0.5),
    "zeroed": lambda x: torch.optim.SGD([x]).zero_grad(set_to_none=False),
    "zeroed foreach": lambda x: torch.optim.SGD([x], foreach=True).zero_grad(set_to_none=False),
    "cloned": lambda x: x.grad.clone().mul_(2).to_dense(),
    "copied": lambda x: copy.deepcopy(x.grad).to_dense(),
    "pickled": lambda x: pickle.loads(pickle.dumps(x.grad)),
    "moved nowhere": lambda x: (torch.nn.ParameterList([x]).cpu(), None)[1],
    "read": lambda x: x.grad.abs().max(),
    "view": lambda x: x.grad[4].zero_().clone(),
    "scaled by row": lambda x: x.grad.mul_(torch.arange(30)[:, None]).clone(),
    "assigned data": lambda x: setattr(x.grad, "data", x.grad.sign()),
}
TABLE_SIZED = {
    "assigned dense data": lambda x: setattr(x.grad, "data", x.grad.to_dense()),
    "numpy": lambda x: torch.tensor(x.grad.numpy()),
    "dlpack": lambda x: torch.from_dlpack(x.grad).clone(),
    "added to": lambda x: x.grad.add_(x.detach(), alpha=0.1).clone(),
    "clamped away from zero": lambda x: x.grad.clamp_(0.1, 0.2).clone(),
}


@pytest.mark.parametrize("name", AT_THE_BATCHS_COST | TABLE_SIZED)
def test_operations_on_the_gradient(name):
    operation, (ours, optimizer, plain) = (AT_THE_BATCHS_COST | TABLE_SIZED)[name], pair(lr=1)
    backward(LOOKUPS["three lookups"], ours, plain)
    torch.testing.assert_close(operation(ours), operation(plain))
    backward(rows(), ours, plain)  # and accumulation goes on
    optimizer.step()
    torch.testing.assert_close(ours, plain - plain.grad)
    assert counts(optimizer) == ((0, 1, 0) if name in TABLE_SIZED else (1, 0, 0))
    assert ("test_row_gradients.py" in optimizer.report()) == (name in TABLE_SIZED)


@pytest.mark.parametrize("ids", [IDS, IDS.repeat(50, 1)], ids=["few ids", "many ids"])
@pytest.mark.parametrize("form", ["rows", "padded", "mean bags", "sample weights"])
def test_clipping_one_table_sums_a_batch_of_any_size(form, ids):
    weights = torch.linspace(-1, 2, ids.numel(), dtype=torch.float64).view_as(ids)
    forms = {
        "rows": rows(ids),
        "padded": rows(ids, padding_idx=4),
        "mean bags": bag(ids, mode="mean"),
        "sample weights": bag(ids, mode="sum", per_sample_weights=weights),
    }
    ours, _optimizer, plain = pair()
    backward(forms[form], ours, plain)
    norms = [clip_grad_norm_(x, 0.1, foreach=True) for x in (ours, plain)]
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(ours.grad.to_dense(), plain.grad)


def test_a_gradients_data_can_be_given_to_another_tensor():
    (ours, _optimizer, plain), other = pair(), torch.zeros(30, 5, dtype=torch.float64)
    backward(rows(), ours, plain)
    other.data = ours.grad.data
    torch.testing.assert_close(other, plain.grad)


def test_the_old_way_to_dlpack_gives_its_values():
    ours, _optimizer, plain = pair()
    backward(rows(), ours, plain)
    taken = torch.from_dlpack(torch.utils.dlpack.to_dlpack(ours.grad))
    torch.testing.assert_close(taken, plain.grad)


def test_reading_the_gradient_moves_no_other_row():
    ours, optimizer, plain = pair(weight_decay=0.5)
    backward(rows(), ours)
    ours.grad.abs().max()
    optimizer.step()
    assert (ours != plain).any(1).nonzero().view(-1).tolist() == IDS.unique().tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_scaler_skips_a_step_that_overflows_only_in_the_sum(dtype):
    ours, optimizer, plain = pair(dtype=dtype)
    scaler = torch.GradScaler("cpu", init_scale=2.0**127)
    scaler.scale(rows()(ours).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (ours.equal(plain), scaler.get_scale()) == (True, 2.0**126)


@pytest.mark.parametrize("other", ["table", "dense"])
def test_shared_vectors_and_refilled_ids_do_not_reach_the_gradient(other):
    a, b, ids = table(4, 3), table(4, 3), torch.arange(4)
    _optimizer = LazyAdam([a, b], auto_sparse=True)
    upstream = torch.full((4, 3), 3.0)
    (a[ids] + (b[ids] if other == "table" else b.view(4, 3))).backward(upstream * 1)
    b.grad.mul_(2)
    functional.embedding(ids, a).backward(upstream)
    ids.zero_(), upstream.zero_()
    assert (a.grad.to_dense() == 6).all()


def test_vectors_that_nothing_shares_are_not_copied():
    ours, _optimizer, _ = pair()
    result, addresses = rows()(ours), []
    result.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    result.square().sum().backward()
    assert ours.grad.rows().vectors.data_ptr() == addresses[0]


def test_accumulated_memory_follows_the_distinct_rows():
    ours, _optimizer, plain = pair()
    for _ in range(100):
        backward(bag(), ours, plain)
        assert ours.grad.rows().ids.numel() <= 2 * IDS.numel()
    torch.testing.assert_close(ours.grad.to_dense(), plain.grad)


def test_autograd_grad_and_second_derivatives():
    ours, _optimizer, plain = pair()
    results = []
    for weight in (ours, plain):
        (first,) = torch.autograd.grad(rows()(weight).pow(3).sum(), weight)
        assert weight.grad is None
        (again,) = torch.autograd.grad(rows()(weight).pow(3).sum(), weight, create_graph=True)
        again.square().sum().backward()
        unused = torch.autograd.grad(
            torch.ones((), requires_grad=True) * 1, weight, materialize_grads=True
        )
        results.append((first.to_dense(), weight.grad.to_dense(), unused))
    torch.testing.assert_close(*results)


def test_a_hook_that_keeps_the_gradient_leaves_it_lazy():
    (ours, optimizer, plain), kept = pair(lr=1), []
    ours.register_hook(kept.append)
    backward(rows(), ours, plain)
    optimizer.step()
    torch.testing.assert_close(ours, plain - plain.grad)
    assert counts(optimizer) == (1, 0, 0)


def test_without_catch_up_the_result_is_that_of_sparse_layers():
    def run(auto):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Embedding(30, 4, sparse=not auto), torch.nn.Linear(4, 1)
        )
        optimizer = LazyAdam(model.parameters(), 0.1, auto_sparse=auto)
        for ids in torch.randint(30, (6, 5)):
            model.zero_grad()
            model(ids).square().sum().backward()
            assert model[0].weight.grad.is_sparse != auto
            optimizer.step()
        assert [type(x) for x in model[1].parameters()] == [torch.nn.Parameter] * 2
        return model.state_dict()

    assert_same(run(True), run(False))


def test_a_table_that_is_thawed_later_becomes_lazy():
    ours, optimizer, _ = pair()
    ours.requires_grad_(False)
    optimizer.step()
    assert type(ours) is torch.nn.Parameter
    ours.requires_grad_()
    for _ in range(3):
        optimizer.zero_grad()
        backward(rows(), ours)
        optimizer.step()
    assert counts(optimizer) == (2, 1, 0)


def aliasing_autograd_grad(layer):
    vectors = layer(torch.tensor([1, 2]))
    of_vectors, grad = torch.autograd.grad(vectors.square().sum(), [vectors, layer.weight])
    of_vectors.zero_()
    return grad


def aliasing_grad_outputs(layer):
    (grad,) = torch.autograd.grad(
        layer(torch.tensor([1, 2])), layer.weight, buffer := torch.ones(2, 3)
    )
    buffer.zero_()
    return grad


def aliasing_a_hook(layer):
    layer.weight.register_hook((kept := []).append)
    layer(torch.tensor([1, 2])).backward(buffer := torch.ones(2, 3))
    buffer.zero_()
    return kept[0]


def a_view_of_the_gradient(layer):
    layer(torch.tensor([1, 2])).sum().backward()
    view = layer.weight.grad.view(-1)
    layer.zero_grad(set_to_none=False)
    layer(torch.tensor([3])).sum().backward()
    view.mul_(2)
    return view.view(6, 3) + layer.weight.grad


@pytest.mark.parametrize(
    "use", [aliasing_autograd_grad, aliasing_grad_outputs, aliasing_a_hook, a_view_of_the_gradient]
)
def test_a_row_gradient_shares_memory_as_a_dense_one_does(use):
    ours, dense = (torch.nn.Embedding.from_pretrained(table(6, 3).detach(), False) for _ in "ab")
    _optimizer = LazyAdam(ours.parameters(), auto_sparse=True)
    torch.testing.assert_close(use(ours).to_dense(), use(dense))

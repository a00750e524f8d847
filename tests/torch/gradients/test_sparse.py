"""Everything between `backward()` and `step()`, against the equivalent dense computation."""

import copy
import math

import pytest
import torch
from torch.nn.functional import embedding

from dualadam.torch import LazyAdam, LazyMomentum, clip_grad_norm_, clip_grad_value_
from tests.conftest import run_python
from tests.support.cases import TOLERANCE
from tests.support.tensors import assert_same, error, sparse, table, twin


def mixed_gradients():
    """Parameters with sparse, dense, empty and missing gradients, and their dense twins."""
    params = [table(6, 3), table(4), table(5, 2), table(3, 3), table(2)]
    params[0].grad = sparse(params[0], [1, 4] + [2] * 50)
    params[1].grad = torch.tensor([1.0, -20, 3, 4])
    params[2].grad = sparse(params[2], [])
    params[3].grad = sparse(params[3], [[0, 0, 2], [1, 1, 2]])
    twins = [twin(param) for param in params]
    for param, other in zip(params[:-1], twins, strict=False):
        other.grad = param.grad.to_dense().clone()
    return params, twins


def assert_same_gradients(params, twins):
    assert [p.grad.is_sparse for p in params[:-1]] == [True, False, True, True]
    for param, other in zip(params[:-1], twins, strict=False):
        torch.testing.assert_close(param.grad.to_dense(), other.grad)


@pytest.mark.parametrize("norm_type", [2, 1, 3.5, math.inf, "inf", -math.inf])
@pytest.mark.parametrize("max_norm", [0.5, math.inf])
def test_clip_grad_norm(max_norm, norm_type):
    params, twins = mixed_gradients()
    expected = torch.nn.utils.clip_grad_norm_(twins, max_norm, norm_type)
    torch.testing.assert_close(clip_grad_norm_(iter(params), max_norm, norm_type), expected)
    assert_same_gradients(params, twins)


def test_clip_grad_value():
    params, twins = mixed_gradients()
    clip_grad_value_(params, 0.7), torch.nn.utils.clip_grad_value_(twins, 0.7)
    assert_same_gradients(params, twins)


def test_clipping_edge_cases():
    param = table(3, 1, dtype=torch.bfloat16)
    assert clip_grad_norm_(param, 1) == 0
    param.grad = sparse(param, [1] * 4096, torch.ones(4096, 1))
    assert clip_grad_norm_(param, 1) == 4096  # summed in bfloat16, this would be 256
    param.grad = grad = sparse(param, [1, 1], [[math.inf], [1]])
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(param, 1, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="max_norm"):
        clip_grad_norm_(param, -1)
    assert param.grad is grad


def test_torchs_own_clipping_works_after_opting_in():
    run_python("""
        import pytest, torch
        from dualadam.torch import enable_sparse_clipping
        from tests.torch.gradients.test_sparse import assert_same_gradients, mixed_gradients
        if torch.__version__ < "2.14":  # which has a norm for sparse tensors
            with pytest.raises(NotImplementedError):
                torch.nn.utils.clip_grad_norm_(mixed_gradients()[0], 1)
        enable_sparse_clipping(), enable_sparse_clipping()
        for norm_type in (1, 2, torch.inf):
            params, twins = mixed_gradients()
            norms = [torch.nn.utils.clip_grad_norm_(x, 0.5, norm_type) for x in (params, twins)]
            torch.testing.assert_close(*norms)
            assert_same_gradients(params, twins)
    """)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("copied", [False, True])
def test_refilling_the_id_buffer_leaves_the_gradient_alone(set_to_none, copied):
    param = torch.nn.Parameter(torch.zeros(10, 1), requires_grad=False)
    optimizer = LazyMomentum([param], lr=1, momentum=0)
    if copied:
        param, optimizer = copy.deepcopy((param, optimizer))
    param.requires_grad_()
    ids = torch.empty(2, dtype=torch.int64)
    for _ in range(2):
        for batch in ([1, 2], [7, 8]):
            (embedding(ids.copy_(torch.tensor(batch)), param, sparse=True) * 2).sum().backward()
        ids.zero_()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    assert param.flatten().tolist() == [0, -4, -4, 0, 0, 0, 0, -4, -4, 0]


@pytest.mark.parametrize("other", ["table", "dense", "unmanaged"])
def test_gradients_that_share_values_are_unscaled_once(other):
    a, b = table(4, 3), table(4, 3)
    optimizer, scaler = LazyAdam([a] if other == "unmanaged" else [a, b]), torch.GradScaler("cpu")
    ids = torch.arange(4)
    total = embedding(ids, a, sparse=True) + (
        b if other == "dense" else embedding(ids, b, sparse=True)
    )
    scaler.scale((total * torch.full((4, 3), 3.0)).sum()).backward()
    scaler.unscale_(optimizer)
    assert (a.grad.to_dense() == 3).all()
    assert (b.grad.to_dense() == (3 * scaler.get_scale() if other == "unmanaged" else 3)).all()


def test_values_are_copied_only_when_shared():
    param, addresses = table(4, 3), []
    _optimizer = LazyAdam([param])  # the hook goes when it does
    param.register_hook(lambda grad: addresses.append(grad._values().data_ptr()))
    (embedding(torch.arange(4), param, sparse=True) * torch.ones(4, 3)).sum().backward()
    assert param.grad._values().data_ptr() == addresses[0]

    param.grad, upstream = None, torch.ones(4, 3)
    embedding(torch.arange(4), param, sparse=True).backward(upstream)
    upstream.zero_()
    assert (param.grad.to_dense() == 1).all()


def test_accumulated_memory_follows_the_distinct_rows():
    param, dense = table(100, 3), table(100, 3)
    _optimizer = LazyAdam([param])
    generator, most = torch.Generator().manual_seed(0), 0
    for _ in range(256):
        ids = torch.randint(100, (64,), generator=generator)
        for weight in (param, dense):
            (embedding(ids, weight, sparse=weight is param) * ids[:, None]).sum().backward()
        most = max(most, param.grad._nnz())
    assert most <= 200
    assert_same(param.grad.to_dense(), dense.grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_skipped_steps_accumulation_and_clipping(dtype):
    def run(lazy):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(8, 4, sparse=lazy), torch.nn.Linear(4, 1))
        initial, params = twin(model[0].weight), list(model.parameters())
        optimizer = (
            LazyAdam(params, 0.1, eps_mode="torch") if lazy else torch.optim.Adam(params, 0.1)
        )
        scaler = torch.GradScaler("cpu", init_scale=64)
        for step in range(6):
            optimizer.zero_grad()
            for _ in range(3):
                with torch.autocast("cpu", dtype):
                    output = model(torch.cat([torch.arange(8), torch.randint(8, (8,))]))
                loss = output.float().square().mean() * (math.inf if step == 2 else 1)
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            (clip_grad_norm_ if lazy else torch.nn.utils.clip_grad_norm_)(params, 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert (optimizer.state[params[0]]["step"], scaler.get_scale()) == (5, 32)
        return params[0], initial

    assert error(run(True)[0], *run(False)) <= TOLERANCE


@pytest.mark.slow
def test_stock_clipping_scales_a_swapped_in_gradient_once():
    run_python("""
        import torch
        from dualadam.torch import LazySGD, enable_sparse_clipping
        enable_sparse_clipping()
        optimizer, ids = LazySGD([torch.zeros(1)], lr=1.0), torch.arange(2)
        a, b = (torch.zeros(2, 2, requires_grad=True) for _ in "ab")
        optimizer.param_groups[0]["params"] = [a, b]
        ((torch.nn.functional.embedding(ids, a, sparse=True) + b.view(2, 2)) * 3).sum().backward()
        torch.nn.utils.clip_grad_norm_([b, a], 8**0.5)
        optimizer.step()
        torch.testing.assert_close(torch.cat([a, b]), -torch.ones(4, 2))
    """)


def test_the_hook_outlives_a_swap_of_the_tensor():
    param, ids = table(4, 2), torch.tensor([1])
    optimizer = LazyMomentum([param], lr=0)
    torch.utils.swap_tensors(param, table(4, 2))
    for _ in range(2):
        optimizer.zero_grad()
        embedding(ids.fill_(1), param, sparse=True).backward(torch.ones(1, 2))
        optimizer.step()
    ids.fill_(2)
    assert param.grad.to_dense()[:, 0].tolist() == [0, 1, 0, 0]

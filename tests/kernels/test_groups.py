"""Like tables share launches and a history, and none of that shows in their results."""

import pytest
import torch

from dualadam.torch import LazyAdam, LazyMomentum
from tests.support.tensors import assert_same, sparse, table, train


def test_tables_with_their_own_rates_heights_and_batches(executor):
    large = 20_000 if executor.kernel != "triton" or executor.device == "cuda" else 200
    sizes = [(5, 300), (70_000, large), (1, 1), (40, 0), (300, large + 1), (9, 129)]

    def run(foreach):
        generator = torch.Generator().manual_seed(0)
        params = [table(rows, 3, device=executor.device) for rows, _ in sizes]
        groups = [{"params": [x], "lr": 0.01 * (1 + i)} for i, x in enumerate(params)]
        for param, (rows, count) in zip(params, sizes, strict=True):
            param.grad = sparse(param, (rows * torch.rand(count, generator=generator) ** 9).long())
        LazyAdam(groups, kernel=executor.kernel, foreach=foreach).step()
        return params

    assert_same(run(None), run(False))


@pytest.mark.parametrize("count", [2, 20_000])
@pytest.mark.parametrize("bad", [-1, 6])
def test_a_bad_id_is_blamed_on_its_own_table(bad, count):
    params = [table(6, 3) for _ in range(4)]
    for param, ids in zip(params, ([], [1] * count, [2] * count + [bad], [0]), strict=True):
        param.grad = sparse(param, ids)
    with pytest.raises(IndexError, match=f"parameter 2 of group 0 .* id {bad},"):
        LazyMomentum(params).step()
    assert_same(params, [table(6, 3)] * 4)


def test_launches_on_the_cpu_do_not_grow_with_the_tables(monkeypatch):
    from dualadam.kernels.cpu import executor, sorter

    launches, run = [], executor.on_threads
    for module in (executor, sorter):
        monkeypatch.setattr(module, "on_threads", lambda *x: (launches.append(x), run(*x))[1])

    def count(tables, **options):
        optimizer = LazyAdam([table(20, 3) for _ in range(tables)], catch_up=True, **options)
        train(optimizer, [0])
        launches.clear()
        train(optimizer, [1])
        return len(launches)

    assert 0 < count(1) == count(26) < count(2, foreach=False)


def test_many_tables_share_one_history():
    def allocated_bytes(tables):
        optimizer = LazyAdam([table(20, 3) for _ in range(tables)], catch_up=True)
        train(optimizer, range(3))
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
        events = profile.kineto_results.events()
        return sum(x.nbytes() for x in events if x.name() == "[memory]" and x.nbytes() > 10_000)

    assert 0 < allocated_bytes(50) == allocated_bytes(1)

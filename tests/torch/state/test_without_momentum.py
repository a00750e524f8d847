"""Adam with beta1=0 keeps no first moment, and still gives the result of torch's own."""

import copy

import pytest
import torch

from dualadam import parity
from dualadam.torch import LazyAdam, lazify
from tests.support.tensors import assert_same, counts, table, train, twin

BETAS = 0.0, 0.9


def new_pair(make=LazyAdam, device="cpu", **options):
    weight = torch.arange(120.0, dtype=torch.float64, device=device).view(40, 3).cos()
    layer = torch.nn.Embedding.from_pretrained(weight, freeze=False, sparse=make is LazyAdam)
    if make is LazyAdam:
        options |= {"eps_mode": "torch", "catch_up": True}
    return layer, make(layer.parameters(), 0.05, **{"betas": BETAS} | options)


def lazified(*arguments, **options):
    return lazify(torch.optim.Adam(*arguments, **options))


def run(layer, optimizer, first_betas, start=0, penalty=0):
    for step, beta1 in enumerate(first_betas, start):
        optimizer.param_groups[0]["betas"] = beta1, BETAS[1]
        optimizer.zero_grad()
        loss = layer(torch.tensor([step, 3 * step % 7], device=layer.weight.device)).square().sum()
        (loss + penalty * layer.weight.square().sum() if penalty else loss).backward()
        optimizer.step()
    return layer, optimizer


def assert_as_stock(layer, first_betas, penalty=0, **options):
    stock, _ = run(*new_pair(torch.optim.Adam, **options), first_betas, penalty=penalty)
    # With momentum, catch-up is a quadrature, which is good to 5e-6 of a move of at most 0.5.
    tolerance = 2.5e-6 if max(first_betas) > 1e-20 else 1e-12
    torch.testing.assert_close(layer.weight.cpu(), stock.weight, rtol=0, atol=tolerance)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(
    "decay",
    [{}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "decoupled_weight_decay": True}],
    ids=str,
)
def test_catch_up_gives_the_stock_result(executor, amsgrad, decay):
    pair = new_pair(device=executor.device, kernel=executor.kernel, amsgrad=amsgrad, **decay)
    layer, optimizer = run(*pair, [0.0] * 12)
    assert counts(optimizer) == (12, 0, 0)
    assert "exp_avg" not in optimizer.state[layer.weight]
    assert_as_stock(layer, [0.0] * 12, amsgrad=amsgrad, **decay)


def test_capturable_gives_the_stock_result(gpu):
    layer, optimizer = run(*new_pair(device=gpu, kernel="triton", capturable=True), [0.0] * 12)
    assert "exp_avg" not in optimizer.state[layer.weight]
    assert_as_stock(layer, [0.0] * 12)


def test_a_penalty_gives_the_stock_result():
    layer, _ = run(*new_pair(), [0.0] * 12, penalty=0.01)
    assert_as_stock(layer, [0.0] * 12, penalty=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "rowwise": True, "bias_correction": "row"}]
)
def test_a_tiny_beta1_takes_the_same_steps_and_keeps_the_moment(executor, options):
    lean = table(40, 3, device=executor.device)
    full = twin(lean)
    for param, beta1 in ((lean, 0.0), (full, 1e-30)):
        optimizer = LazyAdam([param], betas=(beta1, 0.9), kernel=executor.kernel, **options)
        train(optimizer, range(5))
        assert ("exp_avg" in optimizer.state[param]) == bool(beta1)
    assert_same(lean, full)


@pytest.mark.parametrize("first", [0.5, 1e-30])
def test_a_schedule_may_pass_through_zero(executor, first):
    schedule = [first, first, 0.0, 0.0, 0.0, 0.8, 0.8, 0.0, 0.5]
    layer, optimizer = run(*new_pair(device=executor.device, kernel=executor.kernel), schedule[:4])
    optimizer.load_state_dict(optimizer.state_dict())
    assert_as_stock(run(layer, optimizer, schedule[4:], start=4)[0], schedule)


def test_beta1_cannot_rise_after_steps_without_the_moment(tmp_path):
    layer, optimizer = run(*new_pair(), [0.0] * 3)
    with pytest.raises(ValueError, match="beta1 of 1e-30"):
        run(layer, optimizer, [0.5], start=3)
    with pytest.raises(ValueError, match="beta1 of 1e-30"):
        new_pair()[1].load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="beta1 of 1e-30"):
        parity.export_state(optimizer, layer.named_parameters(), tmp_path / "state")
    assert_as_stock(run(layer, optimizer, [0.0] * 3, start=3)[0], [0.0] * 6)


def test_beta1_may_rise_before_the_first_step():
    layer, optimizer = new_pair()
    layer(torch.tensor([0])).sum().backward()
    initial = optimizer.state_dict()
    initial["param_groups"][0]["betas"] = 0.5, 0.9
    optimizer.load_state_dict(initial)
    assert_as_stock(run(layer, optimizer, [0.5] * 4)[0], [0.5] * 4)


def test_deleting_the_moment_of_one_parameter_frees_it():
    layer, _ = new_pair()
    other = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    optimizer = LazyAdam([layer.weight, other], 0.05, eps_mode="torch", catch_up=True)
    layer.register_forward_hook(lambda _, ids, rows: rows + 0 * other.sum())
    schedule = [0.5, 0.0, 0.0, 0.0, 0.0]
    run(layer, optimizer, schedule[:3])
    del optimizer.state[layer.weight]["exp_avg"]
    assert_as_stock(run(layer, optimizer, schedule[3:], start=3)[0], schedule)
    assert ["exp_avg" in optimizer.state[x] for x in (layer.weight, other)] == [False, True]


def test_lazify_keeps_the_stock_state(any_size):
    schedule = [0.0, 0.0, 0.0]
    _, optimizer = run(*new_pair(lazified), schedule)
    _, stock = run(*new_pair(torch.optim.Adam), schedule)
    assert counts(optimizer)[0] == 3
    torch.testing.assert_close(optimizer.state_dict()["state"], stock.state_dict()["state"])


@pytest.mark.parametrize("receiver", [LazyAdam, lazified, torch.optim.Adam])
@pytest.mark.parametrize("sender", [LazyAdam, lazified])
def test_state_moves_through_a_neutral_file(sender, receiver, tmp_path, any_size):
    layer, optimizer = run(*new_pair(sender), [0.0] * 4)
    parity.export_state(optimizer, layer.named_parameters(), tmp_path / "state")
    other, fresh = new_pair(receiver, betas=(0.5, 0.5))
    other.load_state_dict(layer.state_dict())
    parity.import_state(fresh, other.named_parameters(), tmp_path / "state")
    assert_as_stock(run(other, fresh, [0.0] * 4, start=4)[0], [0.0] * 8)
    assert ("exp_avg" not in fresh.state[other.weight]) == (sender is receiver is LazyAdam)


@pytest.mark.parametrize("receiver", [LazyAdam, lazified])
def test_its_state_dict_resumes(receiver, any_size):
    layer, optimizer = run(*new_pair(), [0.0] * 4)
    other, fresh = new_pair(receiver, betas=(0.5, 0.5))
    other.load_state_dict(layer.state_dict())
    fresh.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_as_stock(run(other, fresh, [0.0] * 4, start=4)[0], [0.0] * 8)

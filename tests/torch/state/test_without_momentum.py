"""Adam with beta1=0 keeps no first moment, and still gives the result of torch's own."""

import copy
import functools

import pytest
import torch

from dualadam import parity
from dualadam.torch import LazyAdam
from tests.support.harness import Run, Setup, both_ways
from tests.support.setups import layer_of
from tests.support.tensors import assert_same, table, train, twin

BETAS = 0.0, 0.9


def new_run(way="sparse", device="cpu", penalty=0, **options):
    def loss(layer, ids):
        total = layer(ids).square().sum()
        return total + penalty * layer.weight.square().sum() if penalty else total

    weights = torch.arange(120.0, dtype=torch.float64, device=device).view(40, 3).cos()
    options = {"lr": 0.05, "betas": BETAS} | options
    setup = Setup(
        model=layer_of(weights),
        batch=lambda number: torch.tensor([number, 3 * number % 7], device=device),
        optimizer=functools.partial(torch.optim.Adam, **options),
        our_class=functools.partial(LazyAdam, eps_mode="torch", catch_up=True, **options),
        loss=loss,
    )
    return Run(setup, way)


def follow(run, first_betas):
    """Take one step with each of these values of beta1."""
    for beta1 in first_betas:
        run.optimizer.param_groups[0]["betas"] = beta1, BETAS[1]
        run.train(1)
    return run


def assert_as_stock(run, first_betas, **options):
    stock = follow(new_run("stock", **options), first_betas)
    # With momentum, catch-up is a quadrature, which is good to 5e-6 of a move of at most 0.5.
    tolerance = 2.5e-6 if max(first_betas) > 1e-20 else 1e-12
    torch.testing.assert_close(run.table.cpu(), stock.table, rtol=0, atol=tolerance)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(
    "decay",
    [{}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "decoupled_weight_decay": True}],
    ids=str,
)
def test_catch_up_gives_the_stock_result(executor, amsgrad, decay):
    run = new_run(device=executor.device, kernel=executor.kernel, amsgrad=amsgrad, **decay)
    follow(run, [0.0] * 12)
    assert run.counts == (12, 0, 0)
    assert "exp_avg" not in run.state
    assert_as_stock(run, [0.0] * 12, amsgrad=amsgrad, **decay)


def test_capturable_gives_the_stock_result(gpu):
    run = follow(new_run(device=gpu, kernel="triton", capturable=True), [0.0] * 12)
    assert run.counts[:2] == (12, 0)
    assert "exp_avg" not in run.state
    assert_as_stock(run, [0.0] * 12)


def test_a_penalty_gives_the_stock_result(any_size):
    run = follow(new_run(penalty=0.01, way="our class", auto_sparse=True), [0.0] * 12)
    assert run.counts[:2] == (12, 0)
    assert_as_stock(run, [0.0] * 12, penalty=0.01)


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
    run = follow(new_run(device=executor.device, kernel=executor.kernel), schedule[:4])
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    follow(run, schedule[4:])
    assert run.counts[:2] == (9, 0)
    assert_as_stock(run, schedule)


def test_beta1_cannot_rise_after_steps_without_the_moment(tmp_path):
    run = follow(new_run(), [0.0] * 3)
    with pytest.raises(ValueError, match="beta1 of 1e-30"):
        follow(run, [0.5])
    with pytest.raises(ValueError, match="beta1 of 1e-30"):
        new_run().optimizer.load_state_dict(run.optimizer.state_dict())
    with pytest.raises(ValueError, match="beta1 of 1e-30"):
        parity.export_state(run.optimizer, run.model.named_parameters(), tmp_path / "state")
    run.steps = 3  # The batch of the step that was refused comes again.
    assert_as_stock(follow(run, [0.0] * 3), [0.0] * 6)


def test_beta1_may_rise_before_the_first_step():
    run = new_run()
    run.model(torch.tensor([0])).sum().backward()
    initial = run.optimizer.state_dict()
    initial["param_groups"][0]["betas"] = 0.5, 0.9
    run.optimizer.load_state_dict(initial)
    assert_as_stock(follow(run, [0.5] * 4), [0.5] * 4)


def test_deleting_the_moment_of_one_parameter_frees_it():
    run = new_run()
    other = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    run.optimizer = LazyAdam([run.table, other], 0.05, eps_mode="torch", catch_up=True)
    run.model.register_forward_hook(lambda _, ids, rows: rows + 0 * other.sum())
    schedule = [0.5, 0.0, 0.0, 0.0, 0.0]
    follow(run, schedule[:3])
    del run.state["exp_avg"]
    assert_as_stock(follow(run, schedule[3:]), schedule)
    assert ["exp_avg" in run.optimizer.state[x] for x in (run.table, other)] == [False, True]


def test_lazify_keeps_the_stock_state(any_size):
    def program(run):
        return follow(run, [0.0, 0.0, 0.0]).optimizer.state_dict()["state"]

    both_ways(new_run("stock").setup, program, counts=(3,))


@pytest.mark.parametrize("receiver", ["sparse", "lazify", "stock"])
@pytest.mark.parametrize("sender", ["sparse", "lazify"])
def test_state_moves_through_a_neutral_file(sender, receiver, tmp_path, any_size):
    first = follow(new_run(sender), [0.0] * 4)
    assert first.counts == (4, 0, 0)
    parity.export_state(first.optimizer, first.model.named_parameters(), tmp_path / "state")
    second = new_run(receiver, betas=(0.5, 0.5))
    second.model.load_state_dict(first.model.state_dict())
    parity.import_state(second.optimizer, second.model.named_parameters(), tmp_path / "state")
    second.steps = 4
    assert_as_stock(follow(second, [0.0] * 4), [0.0] * 8)
    assert receiver == "stock" or second.counts[:2] == (4, 0)
    assert ("exp_avg" not in second.state) == (sender == receiver == "sparse")


@pytest.mark.parametrize("receiver", ["sparse", "lazify"])
def test_its_state_dict_resumes(receiver, any_size):
    first = follow(new_run(), [0.0] * 4)
    second = new_run(receiver, betas=(0.5, 0.5))
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    second.steps = 4
    follow(second, [0.0] * 4)
    assert second.counts[:2] == (4, 0)
    assert_as_stock(second, [0.0] * 8)

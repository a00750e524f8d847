"""Parameters and state that change under the optimizer, in ways that `torch.optim` takes."""

import gc
import weakref

import pytest
import torch
from torch import nn

from dualadam.torch import LazyAdam, LazyMomentum, lazify
from tests.support.cases import TOLERANCE
from tests.support.harness import Setup, both_ways
from tests.support.tensors import assert_same, counts, error, sparse, table, train


def test_tables_that_are_swapped_in_are_never_unscaled_twice():
    tables = nn.ModuleList(nn.Embedding(8, 2, sparse=True) for _ in range(2))
    optimizer = LazyMomentum(tables.parameters(), 1, 0)
    for place, layer in enumerate(tables):
        optimizer.param_groups[0]["params"][place] = layer.weight = nn.Parameter(torch.zeros(8, 2))

    def step(clears):
        clears.zero_grad()
        total = tables[0](torch.arange(8)) + tables[1](torch.arange(8))
        scaler = torch.GradScaler("cpu")
        scaler.scale((total * torch.full((8, 2), 3.0)).sum()).backward()
        scaler.step(optimizer)

    with pytest.raises(RuntimeError, match=r"Call `optimizer.zero_grad\(\)`"):
        step(clears=tables)
    step(clears=optimizer), step(clears=tables)
    assert [layer.weight.unique().tolist() for layer in tables] == [[-6], [-6]]


def test_param_groups_is_a_plain_attribute():
    for optimizer in (LazyAdam([table(4, 2)]), lazify(torch.optim.Adam([table(4, 2)]))):
        assert not hasattr(type(optimizer), "param_groups")
        assert type(vars(optimizer)["param_groups"]) is list


def test_a_parameter_that_leaves_is_current_plain_and_freed():
    old, expected = table(20, 3), table(20, 3)
    optimizer = LazyAdam([old], catch_up=True, eps_mode="torch")
    train(optimizer, range(5)), train(torch.optim.Adam([expected]), range(5), dense=True)
    slot = weakref.ref(optimizer.state.pop(old)["exp_avg"])
    optimizer.param_groups[0]["params"] = [table(20, 3)]
    train(optimizer, [0])
    assert (type(old), slot()) == (nn.Parameter, None)
    assert error(old, expected, table(20, 3)) <= TOLERANCE
    old = weakref.ref(old)
    assert old() is None


def test_a_parameter_that_refers_to_its_optimizer_is_freed():
    param = table(4, 2)
    param.optimizer = LazyAdam([param])
    train(param.optimizer, [0])
    param = weakref.ref(param)
    gc.collect()
    assert param() is None


def test_uninitialised_parameters(any_size):
    def program(run):
        run.optimizer.step()
        return run.train(3).model.state_dict()

    setup = Setup(
        model=lambda: nn.Sequential(nn.Embedding(50, 4), nn.LazyLinear(1)),
        batch=lambda number: torch.arange(3) + 3 * number,
        optimizer=lambda params: torch.optim.Adam(params, 0.1),
        loss=lambda model, ids: model(ids).square().sum(),
    )
    ours = both_ways(setup, program, counts=(3, 0))
    assert counts(ours.optimizer, 1)[:2] == (0, 3)


@pytest.mark.parametrize(
    "form", [torch.clone, torch.Tensor.to_sparse, lambda x: x[:1].expand(4, 2)]
)
def test_momentum_seeded_as_sgd_keeps_it(form):
    param = nn.Parameter(torch.zeros(4, 2))
    optimizer = LazyMomentum([param], 0.5, 0.5)
    optimizer.state[param]["momentum_buffer"] = form(torch.ones(4, 2))
    param.grad = torch.ones(4, 2)
    optimizer.step()
    assert (param == -0.75).all()


def grown(optimizer, names):
    """As Gaussian splatting does it. The float32 zeros promote whatever they join."""
    (old,) = optimizer.param_groups[0]["params"]
    state, grow = optimizer.state.pop(old), lambda x: torch.cat([x, torch.zeros(4, *x.shape[1:])])
    new = nn.Parameter(grow(old.detach()))
    state.update({name: grow(state[name]) for name in names})
    optimizer.param_groups[0]["params"], optimizer.state[new] = [new], state
    return new


@pytest.mark.parametrize(
    "options",
    [{"bias_correction": "row"}, {"state_dtype": torch.bfloat16}, {"catch_up": True}],
    ids=str,
)
def test_state_that_is_grown_by_hand(options):
    whole = table(24, 3)
    whole.data[20:] = 0
    optimizers = [LazyAdam([x], **options) for x in (nn.Parameter(whole.data[:20].clone()), whole)]
    for step in range(6):
        if step == 3:
            grown(optimizers[0], [x for x in optimizers[1].state[whole] if x != "step"])
        for optimizer in optimizers:
            (param,) = optimizer.param_groups[0]["params"]
            param.grad = sparse(param, [step, 4 * step + 1], seed=step)
            optimizer.step()
    torch.testing.assert_close(*(x.state_dict()["state"] for x in optimizers))
    torch.testing.assert_close(optimizers[0].param_groups[0]["params"][0], whole)


def test_a_slot_that_was_not_grown_is_named():
    optimizer = LazyAdam([table(20, 3)], bias_correction="row")
    train(optimizer, [0])
    grown(optimizer, ["exp_avg", "exp_avg_sq"])
    with pytest.raises(ValueError, match=r"Resize `optimizer.state\[param\]\['row_step'\]`"):
        train(optimizer, [1])


def test_a_model_that_is_cast_takes_its_state_along():
    param, expected = table(6, 3), table(6, 3, dtype=torch.float64)
    optimizer = LazyAdam([param])
    train(optimizer, [0]), optimizer.zero_grad()
    param.data = param.data.double()
    train(optimizer, [1]), train(LazyAdam([expected]), range(2))
    assert optimizer.state[param]["exp_avg"].dtype == torch.float64
    assert error(param, expected, table(6, 3)) <= TOLERANCE


@pytest.mark.parametrize(
    ("options", "kernel"),
    [({"fused": True}, "numba"), ({"fused": False}, "eager"), ({"foreach": False}, "numba")],
    ids=str,
)
def test_fused_and_foreach_choose_the_kernel(options, kernel):
    params, expected = ([table(6, 3, seed=seed) for seed in range(2)] for _ in range(2))
    optimizer = LazyAdam(params, **options)
    train(optimizer, range(2)), train(LazyAdam(expected, kernel=kernel), range(2))
    assert optimizer.kernel_used(params[0]) == kernel
    assert_same(params, expected)

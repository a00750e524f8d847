"""`catch_up=True` against torch's dense optimizers, with gradients that come from the model."""

import functools

import pytest
import torch

from dualadam.torch import (
    LazyAdagrad,
    LazyAdam,
    LazyAdamax,
    LazyAdamW,
    LazyMomentum,
    LazyQHM,
    LazyRMSprop,
)
from tests.support.harness import AtLeast, Run, Setup, both_ways
from tests.support.oracles import Textbook
from tests.support.setups import layer_of, random_ids
from tests.support.tensors import counts, error, sparse, table

ROWS = 60
TORCH_EPS = {"eps_mode": "torch"}
RULES = {
    "adam": (torch.optim.Adam, LazyAdam, {}, TORCH_EPS),
    "adamw": (torch.optim.AdamW, LazyAdamW, {"weight_decay": 0.1}, TORCH_EPS),
    "fast-beta2": (torch.optim.AdamW, LazyAdamW, {"betas": (0.9, 0.95)}, TORCH_EPS),
    "amsgrad": (torch.optim.Adam, LazyAdam, {"amsgrad": True}, TORCH_EPS),
    "adamax": (torch.optim.Adamax, LazyAdamax, {}, TORCH_EPS),
    "nesterov": (torch.optim.SGD, LazyMomentum, {"momentum": 0.9, "nesterov": True}, {}),
    "rmsprop": (
        torch.optim.RMSprop,
        LazyRMSprop,
        {"momentum": 0.9, "centered": True, "eps": 0.1},
        {},
    ),
}
# Columns whose gradients range from large to well below epsilon.
SCALES = torch.tensor([1, 1, 1e-3, 1e-7, 1e-8, 1e-9], dtype=torch.float64)


def zipf_batch(number):
    """The last ten rows are never seen, and others rest for hundreds of steps."""
    generator = torch.Generator().manual_seed(number)
    ids = (1 / torch.rand(2, 2, generator=generator)).long() % (ROWS - 10)
    return ids, generator


def scaled_loss(model, batch):
    ids, generator = batch
    weight = model.weight
    rows = model(ids.to(weight.device))
    target = 1 + torch.randn(rows.shape, generator=generator)
    return ((rows - target.to(weight)).square() * SCALES.to(weight)).sum()


def step_with(scaler):
    """A setup's `step`. If the scaler is enabled, one step in a hundred overflows."""

    def step(run):
        overflow = scaler.is_enabled() and run.steps % 100 == 50
        loss = run.loss(run.batch())
        run.optimizer.zero_grad()
        scaler.scale(loss * (torch.inf if overflow else 1)).backward()
        scaler.step(run.optimizer)
        scaler.update()

    return step


def setup_for(rule, dtype=torch.float64, kernel="numba", device="cpu", layer=torch.nn.Embedding):
    peer, ours, shared, own = RULES[rule]
    return Setup(
        model=layer_of(table(ROWS, 6, dtype=dtype, device=device), layer),
        batch=zipf_batch,
        optimizer=functools.partial(peer, lr=2e-3, **shared),
        our_class=functools.partial(ours, lr=2e-3, catch_up=True, kernel=kernel, **shared, **own),
        loss=scaled_loss,
        step=step_with(torch.GradScaler("cpu", enabled=False)),
        max_error=1e-5,
    )


def against(run, expected):
    """The error of the table as it would be saved."""
    return error(run.model.state_dict()["weight"], expected.table, table(ROWS, 6))


@pytest.mark.parametrize(("rule", "kernel"), [*((x, "numba") for x in RULES), ("adamw", "eager")])
@pytest.mark.slow
def test_a_thousand_steps_equal_the_dense_optimizers(rule, kernel):
    def trained(way, dtype):
        scaler = torch.GradScaler("cpu", init_scale=4)
        run = Run(setup_for(rule, dtype, kernel).but(step=step_with(scaler)), way)
        cycle = {"cycle_momentum": rule != "fast-beta2"}
        run.scheduler = torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 4e-3, 1001, **cycle)
        run.train(1000)
        assert way == "stock" or run.counts == (990, 0, 0)
        return run

    exact = trained("stock", torch.float64)
    assert against(trained("sparse", torch.float64), exact) <= 1e-5
    if kernel == "numba":
        rounding = against(trained("stock", torch.float32), exact)
        assert against(trained("sparse", torch.float32), exact) <= 10 * rounding


@pytest.mark.parametrize("rule", ["adamw", "amsgrad", "adamax", "nesterov", "rmsprop"])
def test_every_executor_catches_up(rule, executor):
    bag = torch.nn.EmbeddingBag
    ours = Run(setup_for(rule, kernel=executor.kernel, device=executor.device, layer=bag), "sparse")
    stock = Run(setup_for(rule, layer=bag), "stock")
    assert ours.train(25).counts == (25, 0, 0)
    assert against(ours, stock.train(25)) <= 1e-5


LARGE = 70_001  # the sweep takes several rows a step, and a flush takes several threads and parts


@pytest.mark.parametrize(
    ("rule", "kernel"), [("adamw", "numba"), ("adamw", "eager"), ("qhm", "numba")]
)
@pytest.mark.slow
def test_a_large_table_through_gaps_longer_than_the_history(rule, kernel):
    """Every row gets a gradient once. Rows fall into three classes, which the oracle follows."""
    options = {"weight_decay": 0.1, "decoupled_weight_decay": True}
    options |= {"momentum": 0.999, "nu": 0.7} if rule == "qhm" else TORCH_EPS
    initial, classes = table(3, 1, dtype=torch.float64).detach(), torch.arange(LARGE) % 3
    param, oracle = (
        torch.nn.Parameter(initial[classes]),
        Textbook(initial, rule.rstrip("w"), **options),
    )
    kind = LazyQHM if rule == "qhm" else LazyAdamW
    optimizer = kind([param], catch_up=True, kernel=kernel, **options)
    for step in range(4400):
        lr = optimizer.param_groups[0]["lr"] = 1e-3 * (1 + step % 7 / 7)
        # The last class is listed again after 4,298 steps, all at once.
        listed = {0: 0, 1: 1, 2: 2, 4300: 2}.get(step)
        ids = (classes == listed).nonzero().view(-1) if listed is not None else classes[:0]
        param.grad = sparse(param, ids, torch.full((len(ids), 1), 0.5))
        optimizer.step()
        oracle.step(None, [[0.5 * (row == listed)] for row in range(3)], lr)
    assert counts(optimizer) == (4400, 0, 0)
    assert error(param, torch.tensor(oracle.table)[classes], initial[classes]) <= 1e-5


def test_a_large_table_on_every_executor(executor):
    ids = random_ids(40, 10)
    options = {"catch_up": True, "kernel": executor.kernel, **TORCH_EPS}
    setup = Setup(
        model=lambda: torch.nn.Embedding(LARGE, 2, device=executor.device),
        batch=lambda number: (LARGE - 40 + ids(number)).to(executor.device),
        optimizer=functools.partial(torch.optim.AdamW, lr=0.1),
        our_class=functools.partial(LazyAdamW, lr=0.1, **options),
        loss=lambda model, ids: model(ids).square().sum(),
        steps=4,
        max_error=1e-5,
    )
    both_ways(setup, counts=(4, 0, 0), way="sparse")


@pytest.mark.parametrize(
    ("kind", "rule", "options"),
    [(LazyQHM, "qhm", {"momentum": 0.9, "nu": 0.7}), (LazyAdagrad, "adagrad", {"eps": 1e-7})],
    ids=["qhm", "adagrad"],
)
def test_rules_without_a_dense_peer_in_torch(kind, rule, options, executor):
    options |= {"weight_decay": 0.5, "decoupled_weight_decay": True}
    param = table(20, 3, dtype=torch.float64, device=executor.device)
    initial = param.detach().cpu().clone()
    oracle = Textbook(initial, rule, **options)
    optimizer = kind([param], 0.05, catch_up=True, kernel=executor.kernel, **options)
    for step in range(12):
        param.grad = sparse(param, [step, 3 * step % 5], seed=step)
        optimizer.step()
        oracle.step(None, param.grad.to_dense().cpu(), 0.05)
    assert error(param, oracle.table, initial) <= 1e-12


@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)], ids=str
)
def test_half_precision_follows_a_float32_run(dtype, limit):
    """The error is the rounding's: without bias, and no larger than that of dense steps."""

    def run(dtype, dense):
        param = torch.nn.Parameter(table(400, 32).detach().bfloat16().to(dtype))
        optimizer = LazyAdamW([param], catch_up=True, **TORCH_EPS)
        for step in range(200):
            ids = torch.randint(400, (16,), generator=torch.Generator().manual_seed(step))
            grad = sparse(param, ids.unique(), seed=step).bfloat16().to(dtype)
            param.grad = grad.to_dense() if dense else grad
            optimizer.step()
        return param.detach().float() - table(400, 32).detach().bfloat16()

    exact = run(torch.float32, dense=True)
    ours, dense = (run(dtype, dense) - exact for dense in (False, True))
    assert ours.norm() <= min(limit * exact.norm(), dense.norm())
    assert abs((ours * exact).sum()) <= limit / 10 * exact.square().sum()


def test_executors_round_alike_as_they_catch_up(executor):
    def run(kernel, device):
        param = table(9, 20, dtype=torch.bfloat16, device=device)
        optimizer = LazyMomentum([param], 2.0**-9, 0.5, catch_up=True, kernel=kernel)
        for step in range(5):
            param.grad = sparse(param, [step], torch.ones(1, 20))
            optimizer.step()
        return param.cpu()

    assert run(*executor).equal(run("eager", "cpu"))


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(
    ("dtype", "eps", "size"),
    [
        (torch.float32, torch.finfo(torch.float32).tiny, 1),
        (torch.float64, torch.finfo(torch.float64).tiny, 1),
        (torch.float32, 1e-25, 1e15),
        (torch.float32, 1e-8, 1e20),  # its square overflows
        (torch.float32, 1e-8, 1e30),  # and so does the second moment
    ],
    ids=str,
)
def test_extreme_numbers_give_the_dense_result(dtype, eps, size, amsgrad, executor):
    ours, dense = (table(6, 2, dtype=dtype, device=executor.device) for _ in range(2))
    options = {"lr": 0.01, "eps": eps, "amsgrad": amsgrad}
    lazy = LazyAdamW([ours], catch_up=True, kernel=executor.kernel, **TORCH_EPS, **options)
    stock = torch.optim.AdamW([dense], **options)
    for step in range(8):
        ours.grad = sparse(ours, [step % 3], [[size if step == 0 else 0.5, 1.0]])
        dense.grad = ours.grad.to_dense()
        lazy.step(), stock.step()
    assert error(ours, dense, table(6, 2)) <= 1e-5


@pytest.mark.parametrize("source", ["sparse", "stock"], ids=["from catch-up", "from dense"])
def test_resuming_keeps_the_accuracy(source):
    setup = setup_for("adamw")
    first = Run(setup, source).train(100)
    second = Run(setup, "sparse").train(7)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.steps = 100
    assert second.train(100).counts[:2] == (AtLeast(100), 0)
    assert against(second, Run(setup, "stock").train(200)) <= 1e-5


def test_rows_listed_without_a_lookup_are_caught_up_first():
    """As those of another rank are."""

    def program(run):
        run.train(30)
        grad = sparse(run.table, range(20))
        run.table.grad = grad.to_dense() if run.way == "stock" else grad
        run.optimizer.step()

    both_ways(setup_for("adamw"), program, counts=(31, 0, 0), way="sparse")


def test_epsilon_may_change():
    def program(run):
        for eps in (1e-8, 1e-1, 1e-4, 1e-9):
            run.optimizer.param_groups[0]["eps"] = eps
            run.train(10)

    both_ways(setup_for("adam"), program, counts=(40, 0), way="sparse")


def test_two_optimizers_take_turns_on_a_table():
    def program(run):
        first = run.optimizer
        second = type(first)(run.model.parameters(), 0.01)
        second.param_groups[0].update(first.defaults)
        for step in range(20):
            run.optimizer = second if step // 3 % 2 else first
            run.train(1)
        run.second = second  # If it were dropped, that would flush the table.

    both_ways(setup_for("adam"), program, counts=(11, 0), way="sparse")


def test_counting_steps_by_row_is_refused():
    with pytest.raises(ValueError, match="bias_correction"):
        LazyAdam([table(2, 2)], bias_correction="row", catch_up=True)

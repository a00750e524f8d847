"""Whatever a CUDA graph does with a lazified table, the run ends as it does without either."""

import functools
import pickle
import sys

import pytest
import torch
from torch import optim

from dualadam.torch import LazyAdamW
from tests.gpu.helpers import batch, captured, setup_on, warm_up, whole_error
from tests.support.cases import LR
from tests.support.harness import Run

pytestmark = pytest.mark.usefixtures("any_size")


@pytest.fixture(autouse=True)
def stock_steps_on_the_emulated_gpu(monkeypatch):
    for module in ("adam", "adamax"):
        name = "_get_capturable_supported_devices"
        monkeypatch.setitem(
            vars(sys.modules[f"torch.optim.{module}"]), name, lambda **_: ["cpu", "cuda"]
        )


def step(run):
    run.backward()
    torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)
    run.optimizer.step()


def warmed_up(gpu, way, make, kind="dense"):
    """A run after two steps. A graph reads fixed memory, so every batch is the one tensor `ids`."""
    ids = batch(0, gpu, samples=2)
    setup = setup_on(gpu, kind, torch.float64)
    run = Run(setup.but(batch=lambda _: ids, optimizer=make, our_class=make, step=step), way)
    run.ids = ids
    warm_up(gpu, lambda: run.train(2))
    return run


def repeat(run, gpu, function, between=lambda run, number: None, times=8):
    """Our side replays a graph of `function(run)`. Capturing does it once more than `times`."""
    again = functools.partial(function, run)
    if run.way == "stock":
        again()
    else:
        again = captured(gpu, again).replay
    for number in range(1, 1 + times):
        run.ids.copy_(batch(number, gpu, samples=2))
        run.seen.append(between(run, number))
        again()


def capturable(kind, **options):
    return functools.partial(kind, capturable=True, **options)


def compare(gpu, make, make_stock, kind="dense", way="lazify", function=step, **options):
    """Returns our counts from before the comparison, which flushes."""
    ours = warmed_up(gpu, way, make, kind)
    stock = warmed_up(gpu, "stock", make_stock, kind)
    repeat(ours, gpu, function, **options)
    counted = ours.counts
    repeat(stock, gpu, function, **options)
    assert whole_error(ours, stock) <= 1e-5
    torch.testing.assert_close(ours.seen, stock.seen, rtol=1e-6, atol=1e-6)
    return counted


@pytest.mark.parametrize(
    ("kind", "options", "model"),
    [
        (optim.AdamW, {"weight_decay": 0.5}, "dense"),
        (optim.Adam, {"weight_decay": 0.01}, "padded bags"),  # by replay
        (optim.Adamax, {}, "merged"),
    ],
    ids=["adamw", "l2", "adamax"],
)
def test_a_whole_step_follows_the_rate_and_stays_lazy(kind, options, model, gpu):
    def schedule(run, number):
        run.optimizer.param_groups[0]["lr"].fill_(LR * (1 + number % 3))

    def with_a_rate(make):
        return lambda params: make(params, lr=torch.tensor(LR, device=gpu), **options)

    ours = with_a_rate(capturable(kind))
    stock = with_a_rate(functools.partial(kind, foreach=False))
    assert compare(gpu, ours, stock, model, between=schedule) == (3, 0, 0)


@pytest.mark.slow
def test_the_sweep_keeps_rows_within_the_history(gpu):
    options = {"lr": 1e-4, "weight_decay": 0.01}
    stock = functools.partial(optim.Adam, **options)
    assert compare(gpu, capturable(optim.Adam, **options), stock, times=270) == (3, 0, 0)


def read(run, number):
    if number == 2:
        return pickle.loads(pickle.dumps(run.table.detach()))
    if number == 4:
        run.train(1)  # outside the graph
    with torch.no_grad():
        return run.model(run.ids * 0 + 5)


def keep_a_view(run, number):
    run.view = run.table.detach().view(-1) if number == 2 else getattr(run, "view", None)
    return None if run.view is None else run.view.clone()


def detach(run, number):
    if number == 3 and hasattr(run.optimizer, "detach"):
        run.optimizer.detach()
    return run.table.detach().clone()


@pytest.mark.parametrize(("between", "flushes"), [(read, 1), (keep_a_view, 8), (detach, None)])
def test_no_read_between_replays_sees_old_rows(between, flushes, gpu):
    counted = compare(gpu, capturable(optim.AdamW), optim.AdamW, between=between)
    assert flushes in (None, counted[2])


def test_our_own_class(gpu):
    options = {"eps_mode": "torch", "catch_up": True, "auto_sparse": True, "capturable": True}
    make = functools.partial(LazyAdamW, **options)
    assert compare(gpu, make, optim.AdamW, way="our class") == (3, 0, 0)


@pytest.mark.filterwarnings("ignore:dualadam leaves")
def test_a_step_that_torch_can_capture_with_no_option_is_left_to_it(gpu):
    stock = functools.partial(optim.SGD, lr=0.1, momentum=0.9)
    assert compare(gpu, stock, stock) == (2, 1, 0)


@pytest.mark.filterwarnings("ignore:dualadam leaves")
@pytest.mark.parametrize(("is_capturable", "kind"), [(False, "dense"), (True, "merged")])
def test_a_graph_of_the_backward_pass_alone(is_capturable, kind, gpu):
    def between(run, number):
        run.optimizer.step()

    make = functools.partial(optim.AdamW, capturable=is_capturable)
    counted = compare(gpu, make, optim.AdamW, kind, function=Run.backward, between=between)
    assert counted[0] == (10 if is_capturable else 2)


@pytest.mark.filterwarnings("ignore:dualadam leaves")
@pytest.mark.parametrize("is_capturable", [False, True])
def test_a_graph_that_only_predicts(is_capturable, gpu):
    results = {way: torch.zeros((), dtype=torch.float64, device=gpu) for way in ("lazify", "stock")}

    def predict(run):
        with torch.no_grad():
            results[run.way].copy_(run.model(run.ids * 0 + 1) + run.table.sum())

    def between(run, number):
        run.train(1)
        return results[run.way].clone()

    make = functools.partial(optim.AdamW, capturable=is_capturable)
    assert compare(gpu, make, optim.AdamW, function=predict, between=between)[0] >= 2

"""Under the default settings, a table takes the cheapest step, and leaves where it cannot gain."""

import contextlib
import statistics
import sys
from functools import partial

import pytest
import torch
from torch import nn, optim

from dualadam.torch import LazyAdamW, lazify
from tests.support.harness import AtLeast, Run, Setup, both_ways, squared_error
from tests.support.ledgers import FUSED, MIDDLING, constrained, is_plain
from tests.support.recorded import cause
from tests.support.setups import LARGE, LARGE_WEIGHTS, layer_of, random_ids, recurring
from tests.support.tensors import all_counts, assert_same, largest_allocation


def tables(heights, width, batch, optimizer=optim.Adam):
    return Setup(
        model=lambda: nn.ModuleList(nn.Embedding(x, width).double() for x in heights),
        batch=random_ids(min(heights), batch),
        optimizer=optimizer,
        table=lambda model: model[0].weight,
        loss=lambda model, ids: sum(squared_error(table, ids) for table in model),
        steps=40,
        max_error=1e-5,
    )


def test_the_price_is_that_of_the_form_that_the_optimizer_has():
    both_ways(tables((6040,), 64, 64), counts=(40, 0, 0))
    fused = both_ways(tables((6040,), 64, 64, FUSED), counts=(0, 40, 0))
    assert is_plain(fused.table)
    assert "too small" in cause(fused)


def test_tables_of_middling_size_are_lazy_under_default_adam():
    both_ways(tables((14_682, 8714), 64, 256), counts=(40, 0, 0), lines=(0, 1))


@pytest.mark.parametrize(("count", "rows"), [(6, 7000), (14, 5000)])
def test_tables_that_fit_the_cache_or_just_exceed_it_keep_the_fused_step(count, rows):
    ours = both_ways(tables((rows,) * count, 16, 64, FUSED).but(steps=3), counts=(0, 3, 0))
    assert is_plain(ours.table)


def test_repeats_of_one_id_do_not_make_a_batch_large():
    def batch(number):
        ids = random_ids(100_000, 90_000)(number)
        ids[200:] = 0
        return ids

    weights = LARGE_WEIGHTS.repeat(1, 2)
    both_ways(LARGE.but(model=layer_of(weights), batch=batch), counts=(6, 0, 0))


@pytest.mark.parametrize("ids", [9000, 15_000])
@pytest.mark.parametrize(("optimizer", "column"), [(optim.Adam, 1), (FUSED, 2)])
def test_a_batch_that_covers_the_table_makes_it_leave(optimizer, column, ids):
    setup = MIDDLING.but(batch=random_ids(10_000, ids), optimizer=optimizer, steps=20)
    ours = both_ways(setup, counts=(0, 20))
    assert all_counts(ours.optimizer)[column] == 20
    assert is_plain(ours.table)
    assert ("looks up 15,000 ids" if ids > 10_000 else "at its size and batch") in cause(ours)


def test_a_sparse_layer_under_sgd_leaves_after_one_step():
    setup = LARGE.but(model=layer_of(LARGE_WEIGHTS, sparse=True), optimizer=optim.SGD, steps=1)
    assert is_plain(both_ways(setup, counts=(0, 1)).table)


def test_a_lookup_of_more_ids_than_rows_gets_torchs_own_gradient_and_names_its_line():
    run = Run(MIDDLING.but(batch=lambda _: torch.arange(10_000)), "lazify").backward()
    assert type(run.table.grad) is torch.Tensor
    run.optimizer.step()
    assert "harness.py" in cause(run)


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_sparse_layer_under_sgd_is_left_alone(is_kept):
    def program(run):
        kept = run.table.detach().numpy() if is_kept else None
        run.train(10)
        assert largest_allocation(run.train) < LARGE_WEIGHTS.nbytes / 100
        del kept

    setup = LARGE.but(model=layer_of(LARGE_WEIGHTS, sparse=True), optimizer=optim.SGD, max_error=0)
    ours = both_ways(setup, program, counts=(0, 16, 0))
    assert is_plain(ours.table)
    assert "already keeps to its batch" in cause(ours)


@recurring
@pytest.mark.parametrize(("rows", "ids"), [(100_000, 4000), (40_000, 2000)])
def test_a_kept_view_does_not_make_a_sparse_stock_step_dense(rows, ids):
    setup = LARGE.but(
        model=layer_of(LARGE_WEIGHTS[:rows], sparse=True),
        batch=random_ids(rows, ids),
        optimizer=optim.Adagrad,
    )
    assert Run(setup, "lazify").train().counts == (6, 0, 0)
    run = Run(setup, "lazify")
    kept = run.table.detach().numpy()
    assert all_counts(run.train().optimizer) == (0, 0, 6, 0)
    assert_same(torch.from_numpy(kept), Run(setup, "stock").train().table.detach())


@recurring
@pytest.mark.parametrize("optimizer", [optim.Adam, FUSED])
def test_a_penalty_whose_gradient_is_read_after_each_step_makes_the_table_leave(optimizer):
    def step(run):
        run.optimizer.zero_grad()
        (run.loss(run.batch()) + 1e-4 * run.table.square().sum()).backward()
        run.optimizer.step()
        run.seen.append(run.table.grad.norm())

    setup = MIDDLING.but(step=step, optimizer=optimizer, steps=20)
    ours = both_ways(setup, counts=(AtLeast(1), AtLeast(15)))
    assert is_plain(ours.table)
    assert "`norm` at" in cause(ours)


@pytest.mark.parametrize("way", ["lazify", "our class"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_table_that_has_left_comes_back_once_the_cause_is_gone(way, set_to_none):
    def step(run):
        run.optimizer.zero_grad(set_to_none)
        run.loss(run.batch()).backward()
        run.optimizer.step()

    def program(run):
        for _ in range(30):
            constrained(run)
        assert is_plain(run.table)
        run.train(900)

    ours = partial(LazyAdamW, lr=0.01, eps_mode="torch", catch_up=True, auto_sparse=True)
    setup = MIDDLING.but(step=step, optimizer=partial(optim.AdamW, lr=0.01, fused=True))
    with pytest.warns(UserWarning, match="visits all .*`fmod_`") as seen:
        run = both_ways(setup.but(our_class=ours), program, counts=(AtLeast(100),), way=way)
    assert len(seen) == 1
    lazy, others, _ = run.counts
    assert run.train(5).counts[:2] == (lazy + 5, others)


@recurring
def test_the_waits_between_trials_double():
    run = Run(MIDDLING.but(optimizer=FUSED), "lazify")
    returns = []
    was_plain = False
    while len(returns) < 2 and run.steps < 4000:
        constrained(run)
        if was_plain and not is_plain(run.table):
            returns.append(run.steps)
        was_plain = is_plain(run.table)
    assert returns[1] > 2.5 * returns[0]
    assert run.counts[0] < run.steps / 50


@recurring
def test_a_table_that_has_left_takes_plain_lazy_steps_once_catch_up_is_off():
    setup = MIDDLING.but(our_class=partial(LazyAdamW, catch_up=True, auto_sparse=True))
    run = Run(setup, "our class")
    for _ in range(30):
        constrained(run)
    assert is_plain(run.table)
    run.optimizer.param_groups[0]["catch_up"] = False
    untouched = run.train(1).table[40:].detach().clone()
    assert_same(run.train(3).table[40:].detach(), untouched)


def test_a_table_that_grows_is_judged_again():
    layer = nn.Embedding(10, 16)
    optimizer = lazify(optim.SGD(layer.parameters(), weight_decay=0.1))
    for step in range(12):
        optimizer.zero_grad()
        if step == 3:
            layer.weight.data = torch.ones(500_000, 16)
        layer(torch.arange(3)).sum().backward()
        optimizer.step()
    assert all_counts(optimizer)[0] >= 7
    assert "500000" in optimizer.report()
    assert "small" not in optimizer.report()


@recurring
def test_the_same_program_takes_the_same_steps_with_any_number_of_threads():
    def outcome(threads):
        torch.set_num_threads(threads)
        run = Run(MIDDLING, "lazify")
        for number in range(60):
            constrained(run) if number > 20 else run.train(1)
        return all_counts(run.optimizer)

    usual = torch.get_num_threads()
    try:
        assert outcome(1) == outcome(3)
    finally:
        torch.set_num_threads(usual)


def test_a_table_on_our_dense_kernel_may_still_change_its_dtype():
    def program(run):
        run.train(20)
        run.optimizer.state.clear()
        run.model.bfloat16()
        with pytest.warns(match="bfloat16") if run.way != "stock" else contextlib.nullcontext():
            run.train(1)

    setup = MIDDLING.but(batch=random_ids(10_000, 15_000), max_error=None)
    assert all_counts(both_ways(setup, program, counts=(0, 21)).optimizer)[1:3] == (20, 1)


def our_calls(action):
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code))
    try:
        action()
    finally:
        sys.setprofile(None)
    return sum("dualadam" in code.co_filename.rpartition("tests")[2] for code in files)


def test_an_optimizer_with_no_table_makes_a_few_calls_whatever_its_size():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(50)))
    optimizer = lazify(optim.Adam(model.parameters()))
    model(torch.ones(4)).sum().backward()
    for _ in range(20):
        optimizer.step()
    assert 0 < our_calls(optimizer.step) <= 4
    assert our_calls(partial(optimizer.step, closure=None)) <= 4
    assert all_counts(optimizer) == (0, 0, 22, 0)

    table = nn.Embedding(100_000, 16)
    optimizer.add_param_group({"params": table.parameters()})
    for _ in range(3):
        optimizer.zero_grad()
        table(torch.arange(3)).sum().backward()
        optimizer.step()
    assert all_counts(optimizer, line=100)[0] == 2


@pytest.mark.parametrize("kind", [optim.AdamW, partial(optim.SGD, momentum=0.9)])
def test_a_schedule_of_the_betas_keeps_the_short_path(kind):
    def program(run):
        run.scheduler = optim.lr_scheduler.OneCycleLR(run.optimizer, 1e-2, total_steps=200)
        run.train(150)

    options = {"betas": (0.9, 0.95)} if kind is optim.AdamW else {}
    setup = LARGE.but(optimizer=partial(kind, **options))
    both_ways(setup, program, counts=(150, 0))

    def calls(count, cycles):
        run = Run(tables((20_000,) * count, 16, 8, kind), "lazify")
        schedule = optim.lr_scheduler.OneCycleLR
        run.scheduler = schedule(run.optimizer, 1e-2, 200, cycle_momentum=cycles)
        run.train(5)
        return statistics.median(our_calls(partial(run.train, 1)) for _ in range(21))

    calls(2, True)  # Reading new options has a fixed price, which a cache saves the next time.
    assert calls(6, True) - calls(3, True) == calls(6, False) - calls(3, False)

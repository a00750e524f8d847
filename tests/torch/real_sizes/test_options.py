"""At a real size, options may change in mid-run, by hand or under a scheduler."""

import functools
import gc
import warnings

import pytest
from torch import optim

from tests.support.harness import both_ways
from tests.support.setups import LARGE, large_under


def with_an_option_for_a_while(option, value, meanwhile=lambda run: None):
    def program(run):
        run.train(6)
        group = run.optimizer.param_groups[0]
        before = group[option]
        group[option] = value
        run.train(4)
        meanwhile(run)
        group[option] = before
        run.train(4)

    return program


@pytest.mark.parametrize(
    "change",
    [
        (functools.partial(optim.SGD, momentum=0.9), "dampening", 0.5),
        (optim.Adagrad, "lr_decay", 0.5),
        (optim.AdamW, "betas", (0.95, 0.5)),
        (optim.Adam, "weight_decay", 0.1),
    ],
    ids=lambda change: change[1],
)
def test_steps_stay_lazy_while_an_option_changes(change):
    kind, option, value = change
    both_ways(large_under(kind), with_an_option_for_a_while(option, value), counts=(14, 0))


def test_the_stock_step_takes_over_while_an_option_cannot_be_matched():
    def check(run):
        if run.way != "stock":
            assert run.optimizer.kernel_used(run.table) == "torch"
            assert "`eps` must be" in run.optimizer.report()

    setup = large_under(functools.partial(optim.Adagrad, initial_accumulator_value=0.1))
    with pytest.warns(UserWarning, match="leaves the .* to the stock step") as seen:
        # The first gradient afterwards is still dense.
        both_ways(setup, with_an_option_for_a_while("eps", 0.0, check), counts=(9, 5))
    assert len(seen) == 1


def test_a_scheduler_that_came_first_and_a_frozen_heap():
    def program(run):
        optimizer = run.train().optimizer
        run.scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        gc.freeze()
        try:
            run.lazify()
        finally:
            gc.unfreeze()
        assert run.optimizer is optimizer
        with warnings.catch_warnings(action="error"):
            run.train()

    both_ways(LARGE, program, counts=(6, 0), way="later")


def test_one_cycle_moves_the_betas_out_of_the_closed_forms_reach_and_back():
    def program(run):
        run.scheduler = optim.lr_scheduler.OneCycleLR(run.optimizer, 0.01, 20)
        run.train(20)

    setup = LARGE.but(optimizer=functools.partial(optim.AdamW, betas=(0.9, 0.95)))
    both_ways(setup, program, counts=(20, 0))


def test_a_decay_that_flips_the_weights_for_a_while():
    def program(run):
        run.train()
        for first_batch, decay in ((6, 150), (9, 0.01), (12, 120), (13, 0.01)):
            run.optimizer.param_groups[0]["weight_decay"] = decay
            run.steps = first_batch
            run.train(3)

    both_ways(LARGE, program, counts=(18, 0))

"""Moving averages and constraints beside an optimizer."""

import copy
from functools import partial

import pytest
import torch
from torch import optim
from torch.optim import swa_utils

from tests.support.harness import AtLeast, both_ways
from tests.support.recorded import ADAM, HABITS, MOSTLY_LAZY, RADAM, average_of_copies, with_habit

pytestmark = pytest.mark.usefixtures("always")


@pytest.mark.parametrize("setup", [ADAM, RADAM], ids=["Adam", "RAdam"])
@pytest.mark.parametrize("habit", HABITS.values(), ids=HABITS)
def test_a_habit_needs_no_flush_at_each_step(habit, setup):
    ours = both_ways(setup.but(steps=24), with_habit(habit), counts=(AtLeast(18),))
    assert ours.counts[2] <= 4


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "Adagrad"])
def test_a_habit_beside_a_fused_step(name):
    options = {"momentum": 0.9} if name == "SGD" else {}
    setup = ADAM.but(optimizer=partial(getattr(optim, name), lr=0.05, fused=True, **options))
    ours = both_ways(setup, with_habit(average_of_copies), counts=MOSTLY_LAZY)
    assert ours.counts[2] <= 3


@pytest.mark.parametrize("setup", [ADAM, RADAM], ids=["Adam", "RAdam"])
@pytest.mark.parametrize("by_conversion", [False, True])
def test_an_average_can_be_swapped(by_conversion, setup, monkeypatch):
    def program(run):
        average = swa_utils.AveragedModel(run.model)
        for number in range(24):
            average.update_parameters(run.train(1).model)
            run.optimizer.zero_grad()
            if number == 12 and by_conversion:
                average.double()
            elif number == 12:
                torch.utils.swap_tensors(run.table, average.module[0].weight)
        return list(average.parameters())

    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", by_conversion)
    both_ways(setup, program, counts=(AtLeast(14),))


def test_an_average_can_be_looked_up_while_it_is_behind():
    def program(run):
        average = swa_utils.AveragedModel(run.model)
        for number in range(24):
            average.update_parameters(run.train(1).model)
            with torch.no_grad():
                run.seen.append(average(torch.tensor([number, 59])))

    assert both_ways(RADAM, program, counts=(AtLeast(18),)).counts[2] <= 4


def test_the_rule_takes_over_again_once_a_habit_has_gone():
    def program(run):
        with_habit(HABITS["clamp_"])(run)
        run.train(1030).backward()
        with torch.profiler.profile() as profile:
            run.optimizer.step()
        stock_updates = sum(x.name == "aten::addcdiv_" for x in profile.events())
        assert stock_updates == (3 if run.way == "stock" else 2)

    both_ways(ADAM.but(optimizer=partial(optim.Adam, lr=1e-3)), program, counts=(AtLeast(1035),))


@pytest.mark.parametrize("setup", [ADAM, RADAM], ids=["Adam", "RAdam"])
def test_a_constrained_run_that_is_resumed_ends_as_the_stock_one(setup):
    """A flush and a new optimizer change the rounding, and nothing else."""

    def program(run):
        constrained = with_habit(HABITS["unit rows"])
        constrained(run)
        saved = copy.deepcopy(run.optimizer.state_dict())
        run.optimizer = setup.optimizer(run.model.parameters())
        run.optimizer.load_state_dict(saved)
        run.lazify()
        constrained(run)

    both_ways(setup, program, counts=MOSTLY_LAZY)

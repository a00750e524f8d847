"""Other projects' optimizers, averages and constraints, whose steps are recorded."""

import random

import numpy as np
import pytest
import torch

from benchmarks import optimizer_zoo, torch_accuracy
from benchmarks.recorded_programs import PROGRAMS, Job
from tests.conftest import run_python
from tests.support.harness import Run
from tests.support.setups import WITH_A_HEAD

pytestmark = pytest.mark.stacks
ALL_PROGRAMS = """
import numpy, random, sys, torch
from benchmarks.recorded_programs import PROGRAMS, Job
torch.set_default_dtype(torch.float64)
results = {}
for name, program in PROGRAMS.items():
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)
    results[name] = [x.detach().clone() for x in program(Job(2000, 8, 64, 40), lambda: None)]
torch.save(results, sys.argv[1])
"""


def test_unedited_programs_are_lazy_and_end_on_the_stock_weights(tmp_path):
    run_python("-c", ALL_PROGRAMS, tmp_path / "stock")
    under_run = "-m", "dualadam", "run", "-c", ALL_PROGRAMS, tmp_path / "ours"
    summary = run_python(*under_run, DUALADAM="always").stderr
    ours = torch.load(tmp_path / "ours")
    assert list(ours) == list(PROGRAMS)
    torch.testing.assert_close(ours, torch.load(tmp_path / "stock"), rtol=1e-7, atol=1e-7)
    tables = torch_accuracy.counts_in(summary, Job(2000, 8, 64, 40))
    assert len(tables) == 11, summary  # Those of one name and one optimizer class share a line.
    for lazy, *others in tables:
        assert lazy > 5 * sum(others), summary


@pytest.mark.parametrize("name", ["fastai's collab_learner", "Adam and torch_ema"])
def test_two_ranks_that_clip_accumulate_and_reload_end_on_the_stock_weights(name, monkeypatch):
    monkeypatch.setenv("DUALADAM", "always")
    job = Job(2000, 8, 64, 40, is_eventful=True)
    ranks = torch_accuracy.on_two_ranks(name, job)
    assert torch_accuracy.difference(torch_accuracy.alone(name, job, is_lazy=False), ranks) < 1e-12
    assert torch_accuracy.lazy_share(ranks[0], job) > 0.8


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("always")
@pytest.mark.parametrize(
    ("library", "fewest_lazy"), [("torch", 11), ("timm", 13), ("pytorch_optimizer", 50)]
)
def test_every_optimizer_of_a_library_gives_the_stock_result(library, fewest_lazy):
    import pykeen.models  # noqa: F401  Its import fails once two optimizer classes share a name.

    def trained(setup, way):
        random.seed(0)
        np.random.seed(0)
        return Run(setup, way).train()

    lazy = []
    for name, make in optimizer_zoo.classes(library).items():
        setup = WITH_A_HEAD.but(optimizer=make, steps=24)
        try:
            stock = trained(setup, "stock")
        except Exception:  # It needs a closure, a model or groups of its own.
            continue
        ours = trained(setup, "lazify")
        lazy_steps, _, flushes = ours.counts
        lazy += [name] * (lazy_steps >= 16 and flushes < 6)
        weights = (list(run.model.parameters()) for run in (ours, stock))
        torch.testing.assert_close(*weights, rtol=1e-6, atol=1e-7, equal_nan=True, msg=name)
    assert len(lazy) >= fewest_lazy, lazy

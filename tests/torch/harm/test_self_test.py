"""A failure of ours means the stock step and one warning, and the self-test finds a wrong step."""

import functools
import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from dualadam.kernels.cpu import executor, job
from dualadam.torch import LazyAdam, lazify
from dualadam.torch.core import lookup
from dualadam.torch.engine import self_test
from tests.support.tensors import assert_same
from tests.torch.harm.programs import ALL, Training, stock

pytestmark = pytest.mark.usefixtures("any_size")
Cpu = executor.CpuExecutor


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(self_test, "_verdicts", {})
    monkeypatch.setattr("dualadam.notices._reported", set())


def fail(*args, **kwargs):
    raise RuntimeError("LLVM IR parsing error")


def without_catch_up(patch):
    patch.setattr(Cpu, "catch_up", lambda *_: None)


def without_flush(patch):
    original = Cpu.catch_up

    def catch_up(self, idle_steps, refreshes):
        original(self, idle_steps, [x for x in refreshes if not isinstance(x[1], range)])

    patch.setattr(Cpu, "catch_up", catch_up)


def with_a_larger_step(patch):
    original = Cpu.prepare

    def prepare(self, launch):
        for update in launch.updates:
            *rest, step_size = update.coefficients.update
            update.coefficients = update.coefficients._replace(update=(*rest, 1.01 * step_size))
        return original(self, launch)

    patch.setattr(Cpu, "prepare", prepare)


FAULTS = {
    "no catch-up": (without_catch_up, "SelfTestError"),
    "no flush": (without_flush, "SelfTestError"),
    "a step that is 1% too large": (with_a_larger_step, "SelfTestError"),
    "no kernel compiles": (lambda patch: patch.setattr(executor, "worker", fail), "LLVM"),
    "the lookup raises": (lambda patch: patch.setattr(lookup, "look_up", fail), "LLVM"),
}


def warnings_of(action):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        result = action()
    return result, [str(x.message) for x in seen if "dualadam" in str(x.message)]


@pytest.mark.parametrize(("plant", "named"), FAULTS.values(), ids=FAULTS)
def test_a_fault_gives_the_stock_bits_and_one_warning(plant, named, monkeypatch):
    plant(monkeypatch)
    training, said = warnings_of(lambda: Training().train(6))
    assert len(said) == 1
    assert named in said[0]
    assert named in training.optimizer.report()
    assert training.counts == (0, 6, 0)
    assert type(training.table) is nn.Parameter
    assert_same(training.table, Training(stock).train(6).table)


@pytest.mark.parametrize(("plant", "named"), FAULTS.values(), ids=FAULTS)
def test_under_always_a_fault_raises(plant, named, monkeypatch, always):
    plant(monkeypatch)
    with pytest.raises(RuntimeError) as raised:
        Training().train()
    assert named in repr(raised.value)


def test_a_failure_in_mid_run_loses_no_step(monkeypatch):
    training = Training().train()
    monkeypatch.setattr(Cpu, "prepare", fail)
    _, said = warnings_of(training.train)
    assert (len(said), training.counts[:2]) == (1, (3, 3))
    torch.testing.assert_close(training.table, Training(stock).train(6).table, rtol=0, atol=1e-6)


def test_the_programs_own_error_in_a_lookup_is_no_failure_of_ours():
    training = Training().train()
    with pytest.raises(IndexError, match="index out of range"):
        training.model(ALL + 1)
    assert training.train().counts[:2] == (6, 0)


KINDS = {
    "closed form": lambda params: lazify(optim.Adam(params)),
    "replay": lambda params: lazify(optim.Adam(params, weight_decay=0.1)),
    "our own class": functools.partial(LazyAdam, catch_up=True, auto_sparse=True),
}


@pytest.mark.parametrize("penalty", [0, 0.1])
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_a_flush_compiles_nothing(make, penalty, monkeypatch):
    job.worker.cache_clear()
    training = Training(stock, make)
    training.train(1, lambda ids: (training.loss(ids) + penalised(training, penalty)).backward())
    assert training.counts == (1, 0, 0)
    monkeypatch.setattr(job, "compile_function", fail)
    penalised(training, penalty)
    assert training.table.detach().clone().isfinite().all()


def penalised(training, factor):
    return factor and factor * training.table.square().sum()


def test_it_changes_neither_the_random_state_nor_a_bit_nor_calls_a_hook():
    steps = []

    def run():
        training = Training()
        with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
            training.train()
        return training.table.detach().clone(), torch.get_rng_state()

    with_self_test, without = run(), run()
    assert (len(self_test._verdicts), len(steps)) == (1, 6)
    assert_same(with_self_test, without)


def test_it_runs_once_under_a_schedule_and_again_for_another_option():
    training = Training()
    schedule = optim.lr_scheduler.OneCycleLR(training.optimizer, 0.1, total_steps=9)
    for _ in range(4):
        training.train(1)
        schedule.step()
    assert len(self_test._verdicts) == 1
    training.optimizer.param_groups[0]["maximize"] = True
    training.train(1)
    assert len(self_test._verdicts) == 2


@pytest.mark.parametrize("mode", [torch.inference_mode, functools.partial(torch.autocast, "cpu")])
def test_it_passes_whatever_mode_the_step_is_taken_in(mode, always):
    training = Training().backward()
    with mode():
        training.optimizer.step()
    assert training.counts == (1, 0, 0)

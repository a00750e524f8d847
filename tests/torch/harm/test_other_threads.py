"""An operation that another thread began on a plain tensor keeps that tensor's memory."""

import contextlib
import functools
import operator
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dualadam.torch
from tests.support.harness import Run
from tests.support.recorded import RADAM
from tests.support.setups import WITH_A_HEAD, falls_back

pytestmark = [pytest.mark.usefixtures("always"), falls_back]
each_setup = pytest.mark.parametrize("setup", [WITH_A_HEAD, RADAM], ids=["Adam", "RAdam"])
PLAIN_FOR_NOW = {
    "weights": lambda run: run.model.state_dict()["0.weight"],
    "slot": lambda run: run.optimizer.state_dict()["state"][0]["exp_avg"],
}
each_tensor = pytest.mark.parametrize("hand_out", PLAIN_FOR_NOW.values(), ids=PLAIN_FOR_NOW)


@contextlib.contextmanager
def held_in_a_native_call(argument):
    """Another thread is within one call on `argument`, and runs no Python until the block ends."""
    started, ends = queue.SimpleQueue(), queue.SimpleQueue()

    def call():
        steps = map(operator.call, [functools.partial(started.put, None), ends.get])
        # Both steps give None, so `next` takes both, with `argument` as its default.
        return next(filter(None, steps), argument)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(call)
        started.get(timeout=30)
        try:
            yield
        finally:
            ends.put(None)


def lazy_steps_in(run, steps):
    before = run.counts[0]
    return run.train(steps).counts[0] - before


@each_setup
@each_tensor
def test_an_operation_on_a_state_dict_ends_well(setup, hand_out):
    """torch first converts the zeros to the tensor's dtype, and so takes its address late."""
    run, started = Run(setup, "lazify").train(10), threading.Event()
    tensor = hand_out(run)
    zeros = torch.zeros(1, dtype=torch.half).expand(50_000, *tensor.shape)

    def read():
        started.set()
        return tensor + zeros

    with ThreadPoolExecutor(1) as pool:
        total = pool.submit(read)
        assert started.wait(30)
        run.train(1)
    assert total.exception() is None


@each_setup
@each_tensor
def test_no_step_is_lazy_for_as_long_as_the_call_lasts(setup, hand_out):
    run = Run(setup, "lazify").train(10)
    with held_in_a_native_call(hand_out(run)):
        assert lazy_steps_in(run, 3) == 0
        assert "another thread is in the middle of an operation" in run.optimizer.report()
    assert lazy_steps_in(run, 3) == 3
    torch.testing.assert_close(run.table, Run(setup, "stock").train(16).table, rtol=0, atol=1e-5)


def test_a_call_on_a_slot_that_was_never_tracked_counts_too():
    run = Run(WITH_A_HEAD, "stock").train(3)
    dualadam.torch.lazify(run.optimizer)
    with held_in_a_native_call(run.optimizer.state[run.table]["exp_avg"]):
        assert lazy_steps_in(run, 2) == 0
    assert lazy_steps_in(run, 2) == 2


@each_setup
def test_a_thread_that_is_busy_with_another_tensor_costs_no_lazy_step(setup):
    run = Run(setup, "lazify").train(10)
    with held_in_a_native_call(torch.ones(1)):
        kept = run.model.state_dict()
        assert lazy_steps_in(run, 3) == 3
    assert kept["0.weight"].equal(run.table)

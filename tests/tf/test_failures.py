"""A Keras step is whole or absent."""

import itertools
import signal

import numpy as np
import pytest
import tensorflow as tf

from dualadam.tf import LazyAdam
from dualadam.tf.core.namespace import Namespace
from tests.tf.helpers import assert_same, compiled, slices, snapshot, variable


def start():
    variables, optimizer = [variable(6, 2), variable(3), variable(6, 2)], LazyAdam()
    optimizer.build(variables)
    grads = [slices([1, 1], tf.ones((2, 2))), tf.ones(3), slices([4], tf.ones((1, 2)))]

    def step():
        optimizer.apply(grads, variables)

    return step, lambda: snapshot(*variables, optimizer)


def before_nth_root(number, action, monkeypatch):
    """Each variable's update takes one square root of a matrix."""
    calls = itertools.count()

    def sqrt(x):
        is_chosen = x.shape.rank == 2 and next(calls) == number
        return tf.sqrt(action(x) if is_chosen else x)

    monkeypatch.setattr(Namespace, "sqrt", sqrt)


# TensorFlow's allocator may wait ten seconds before it gives up, so these are the extremes only.
@pytest.mark.parametrize(("mode", "number"), [("eager", 2), ("graph", 0), ("graph", 2)])
def test_running_out_of_memory_changes_nothing(number, mode, monkeypatch):
    def exhaust(x):
        size = tf.cast(tf.reduce_max(x) * 0, tf.int64) + 2**45  # known only as the step runs
        return x + tf.reduce_max(tf.random.uniform([size]))

    (step, state), before = start(), start()[1]()
    before_nth_root(number, exhaust, monkeypatch)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        compiled(step, mode)()
    assert_same(state(), before)


def test_a_signal_handler_sees_a_whole_step(monkeypatch):
    (step, state), (undisturbed, expected), seen = start(), start(), []
    undisturbed()
    before_nth_root(1, lambda x: (signal.raise_signal(signal.SIGTERM), x)[1], monkeypatch)
    original = signal.signal(signal.SIGTERM, lambda *_: seen.extend(state()))
    try:
        step()
    finally:
        signal.signal(signal.SIGTERM, original)
    assert_same(seen, expected())
    assert np.asarray(seen[3]) == 1

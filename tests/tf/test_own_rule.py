"""A rule that the package has never heard of runs in Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dualadam.tf import optimizer_for
from tests.support import own_formulas
from tests.support.own_rule import BETA, DECAY, IDS, INITIAL, LR, RowAdam, dense_result
from tests.tf.helpers import assert_same, compiled, fit, model


def test_it_is_caught_up(mode):
    layer = keras.layers.Embedding(12, 5, weights=[INITIAL], dtype="float64")
    optimizer = optimizer_for(RowAdam)(LR, beta1=BETA, weight_decay=DECAY, catch_up=True)
    optimizer.attach(layer)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(ids) ** 2)
        optimizer.apply(tape.gradient(loss, layer.weights))

    for _ in map(compiled(step, mode), tf.constant(IDS)[:, None]):
        assert "lazy" in optimizer.report()
    np.testing.assert_allclose(layer.get_weights()[0], dense_result(), atol=1e-12)


def trainer(rule, **options):
    """A function that takes some steps in one mode, and returns the table."""
    layer = keras.layers.Embedding(12, 5, weights=[INITIAL], dtype="float64")
    optimizer = optimizer_for(rule)(LR, **options)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(ids) ** 2)
        optimizer.apply(tape.gradient(loss, layer.weights))

    def train(mode, steps=IDS):
        optimizer.build(layer.weights)
        if optimizer.catch_up:
            optimizer.attach(layer)
        run = compiled(step, mode)
        for ids in steps:
            run(tf.constant([ids]))
        return layer.get_weights()[0]

    return train


@pytest.mark.parametrize("options", own_formulas.SCHEDULED_OPTIONS, ids=str)
def test_augmented_assignments_and_all_functions_of_debias(mode, options):
    actual = trainer(own_formulas.Scheduled, **options)(mode)
    np.testing.assert_allclose(actual, own_formulas.scheduled_result(**options), rtol=0, atol=1e-12)


def test_an_optimizer_keeps_the_constants_that_it_was_made_with(mode):
    rule, change = own_formulas.rule_with_constants()
    running, unused = (trainer(rule, catch_up=True) for _ in range(2))
    running("graph", IDS[:3])
    change(0.8)
    newer = trainer(rule, catch_up=True)
    change(0.7)
    for actual, value in ((running(mode, IDS[3:]), 0.9), (unused(mode), 0.9), (newer(mode), 0.8)):
        expected = own_formulas.result_with_constants(value)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)


def test_a_keras_file_resumes(tmp_path):
    fit(made := model(optimizer_for(RowAdam)(beta1=BETA, clipnorm=1.0)))
    made.save(tmp_path / "model.keras")
    assert_same(fit(keras.saving.load_model(tmp_path / "model.keras")), fit(made))


def test_an_unknown_option_is_refused():
    with pytest.raises(ValueError, match="beta_1"):
        optimizer_for(RowAdam)(beta_1=0.5)

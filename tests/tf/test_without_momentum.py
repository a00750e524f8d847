"""Adam with beta_1=0 keeps no first moment, and opens the state of one that does."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dualadam import parity
from dualadam.tf import LazyAdam, LossScaleOptimizer, lazify
from tests.support.cases import ADAM, LR, TOLERANCE
from tests.support.oracles import Textbook, relative_error, textbook_result
from tests.tf.helpers import ROWS, assert_same, fit, model, slices, snapshot

TINY = 1e-30  # It takes the steps of zero, and keeps the first moment.
TRACE = parity.Trace.generate(12, 3, 8, ids=5, vary_lr=False)


def table_sized(optimizer):
    return sum(tuple(x.shape) == (ROWS, 3) for x in optimizer.variables)


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "rowwise": True}, {"eps_mode": "torch"}])
def test_it_matches_the_textbook(mode, options):
    case = ADAM.but(betas=(0.0, 0.9), **options)
    actual = parity.replay(TRACE, parity.keras_optimizer(case.keras, mode=mode))
    expected = textbook_result(TRACE, "adam", LR, **case.options)
    assert relative_error(actual, expected, TRACE.table) <= TOLERANCE


OPTIMIZERS = {
    "plain": lambda beta: LazyAdam(beta_1=beta),
    "scaled": lambda beta: LossScaleOptimizer(LazyAdam(beta_1=beta)),
    "accumulating": lambda beta: LazyAdam(beta_1=beta, gradient_accumulation_steps=4),
}


@pytest.mark.parametrize("saved_beta", [0.0, TINY])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_state_with_or_without_the_moment_resumes(kind, saved_beta, tmp_path):
    fit(saved := model(OPTIMIZERS[kind](saved_beta)))
    saved.save_weights(tmp_path / "saved.weights.h5")
    tf.train.Checkpoint(model=saved, optimizer=saved.optimizer).write(tmp_path / "checkpoint")
    expected = fit(saved, seed=1)
    for is_checkpoint in (False, True):
        made = model(OPTIMIZERS[kind](0.0))
        made.optimizer.build(made.trainable_variables)
        if is_checkpoint:
            checkpoint = tf.train.Checkpoint(model=made, optimizer=made.optimizer)
            checkpoint.read(tmp_path / "checkpoint").assert_consumed()
        else:
            made.load_weights(tmp_path / "saved.weights.h5")
        assert_same(fit(made, seed=1), expected)
        assert table_sized(made.optimizer) == table_sized(saved.optimizer) - bool(saved_beta)


def test_a_keras_file_and_a_list_of_weights_resume(tmp_path):
    fit(lean := model(LazyAdam(beta_1=0.0)))
    fit(full := model(LazyAdam(beta_1=TINY)))
    lean.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    lean.optimizer.set_weights(snapshot(full.optimizer))
    expected = fit(full, seed=1)
    assert_same(fit(lean, seed=1), expected)
    assert_same(fit(loaded, seed=1), expected)


def test_an_optimizer_with_momentum_refuses_state_without_it(tmp_path):
    fit(lean := model(LazyAdam(beta_1=0.0)))
    lean.save_weights(tmp_path / "saved.weights.h5")
    fit(made := model(LazyAdam()))
    with pytest.raises(ValueError, match="options that saved it"):
        made.load_weights(tmp_path / "saved.weights.h5")


def test_a_model_that_was_frozen_after_training_loads(tmp_path):
    weights = fit(made := model(LazyAdam(beta_1=0.0)))
    made.layers[0].trainable = False
    made.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        assert_same(keras.saving.load_model(tmp_path / "model.keras").get_weights(), weights)


def test_beta_1_may_pass_through_zero_but_not_start_there():
    table, optimizer = keras.Variable(TRACE.table), LazyAdam(LR, 0.5, 0.9, 1e-8)
    oracle = Textbook(TRACE.table)
    for beta, (ids, values, _) in zip([0.5, 0, 0, 0.8] * 2, TRACE.steps, strict=True):
        optimizer.beta_1, oracle.options["betas"] = beta, (beta, 0.9)
        optimizer.apply([slices(ids, values)], [table])
        oracle.step(ids, values, LR)
    assert relative_error(table.numpy(), oracle.table, TRACE.table) <= TOLERANCE

    lean = LazyAdam(beta_1=0.0)
    lean.apply([slices(ids, values)], [table])
    lean.beta_1 = 0.5
    with pytest.raises(ValueError, match="beta1 of 1e-30"):
        lean.apply([slices(ids, values)], [table])


MAKERS = {
    "ours": lambda: LazyAdam(LR, 0.0, 0.9),
    "lazified": lambda: lazify(keras.optimizers.Adam(LR, 0.0, 0.9)),
}


@pytest.mark.parametrize("receiver", MAKERS)
@pytest.mark.parametrize("sender", MAKERS)
def test_state_moves_through_a_neutral_file(sender, receiver, tmp_path, any_keras_size):
    table, first, second = keras.Variable(TRACE.table), MAKERS[sender](), MAKERS[receiver]()
    oracle = Textbook(TRACE.table, betas=(0.0, 0.9), eps=1e-7)
    grads = np.random.default_rng(0).normal(size=(2, *table.shape)).astype("float32")
    first.apply([tf.constant(grads[0])], [table])
    parity.export_state(first, {"table": table}, tmp_path / "state")
    second.build([table])
    parity.import_state(second, {"table": table}, tmp_path / "state")
    second.apply([tf.constant(grads[1])], [table])
    for grad in grads:
        oracle.step(None, grad, LR)
    assert relative_error(table.numpy(), oracle.table, TRACE.table) <= TOLERANCE
    assert sum(x.shape == table.shape for x in second.variables) == 1 + (receiver == "lazified")

"""The optimizers for Keras 2. `test_stacks.py` runs them beside Addons itself."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import dualadam.tf
from dualadam import parity
from dualadam.tf.legacy import LazyAdam, LazyFtrl, LazyRMSprop, LazySGD
from tests.conftest import ROOT, run_python
from tests.support.cases import CASES, LR, TOLERANCE, cases
from tests.support.oracles import Textbook, relative_error, textbook_result
from tests.tf.helpers import assert_same, compiled, data, slices, worst_error

LEGACY, STOCK = "dualadam.tf.legacy", tf_keras.optimizers.legacy


def table(*shape, dtype="float32"):
    return tf.Variable(tf.cast(np.random.default_rng(0).normal(0, 0.02, shape), dtype))


def model(optimizer, **embedding):
    tf_keras.utils.set_random_seed(0)
    layers = (
        tf_keras.layers.Embedding(40, 3, input_length=4, **embedding),
        tf_keras.layers.Flatten(),
    )
    made = tf_keras.Sequential([*layers, tf_keras.layers.Dense(1)])
    made.compile(optimizer, "mse")
    return made


def fit(made, seed=0):
    made.fit(*data(seed=seed), batch_size=8, shuffle=False, verbose=0)
    return made.get_weights()


def stepper(optimizer, weights):
    @tf.function
    def step(grad):
        optimizer.apply_gradients([(grad, weights)])

    return step


@cases()
def test_matches_the_textbook(case):
    trace = parity.Trace.generate(30, 5, 10, ids=40)
    backend = parity.keras_optimizer(lambda: case.keras(LEGACY), mode="graph")
    expected = textbook_result(trace, case.rule, LR, **case.options)
    assert relative_error(parity.replay(trace, backend), expected, trace.table) <= TOLERANCE


@pytest.mark.parametrize(
    ("stock", "lazy", "options"),
    [
        (STOCK.Adam, LazyAdam, {"amsgrad": True, "beta_2": 0.5, "decay": 0.3}),
        (STOCK.Adam, LazyAdam, {"clipvalue": 0.5, "clipnorm": 1.0, "epsilon": 0.1}),
        (STOCK.Adam, LazyAdam, {"global_clipnorm": 1.0, "epsilon": 0.1}),
        (STOCK.RMSprop, LazyRMSprop, {"epsilon": 0.1}),
        (STOCK.RMSprop, LazyRMSprop, {"epsilon": 0.1, "momentum": 0.5, "centered": True}),
        (STOCK.Ftrl, LazyFtrl, {"l1_regularization_strength": 0.5, "beta": 0.3}),
    ],
)
def test_repeated_ids_give_the_result_of_keras_2_on_their_sum(stock, lazy, options):
    random, ids = np.random.default_rng(0), [*range(9), 3, 3]
    steps = [parity.Step(ids, random.normal(0.3, 1, (11, 5))) for _ in range(8)]
    schedule = tf_keras.optimizers.schedules.CosineDecay(0.05, 20)
    parity.assert_parity(
        parity.Trace(table(9, 5).numpy(), steps),
        parity.keras_optimizer(lambda: stock(schedule, **options), dense=True),
        parity.keras_optimizer(lambda: lazy(schedule, **options)),
    )


def test_hyperparameters_are_live(mode):
    weights, beta_2 = table(4, 2), tf.Variable(0.75)
    optimizer, initial = LazyAdam(0.125, 0.5, lambda: beta_2, 1e-8), weights.numpy()
    oracle = Textbook(initial, betas=(0.5, 0.75))

    def step(scale):
        optimizer.minimize(lambda: scale * tf.reduce_sum(tf.gather(weights, [1, 1, 3])), [weights])

    step = compiled(step, mode)
    for scale, lr, betas in [(1, 0.125, (0.5, 0.75)), (-3, 0.25, (0.25, 0.5)), (2, 0.5, (0, 0.5))]:
        optimizer.lr, optimizer.beta_1 = lr, float(betas[0])
        beta_2.assign(betas[1])
        step(tf.constant(float(scale)))
        oracle.options["betas"] = betas
        oracle.step([1, 1, 3], np.full((3, 2), scale), lr)
    assert relative_error(weights, oracle.table, initial) <= TOLERANCE
    np.testing.assert_allclose(optimizer.get_slot(weights, "m")[1], oracle.state[1]["m"], 1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_half_precision_table_has_full_slots_and_moves_by_small_steps(dtype):
    weights, optimizer = tf.Variable(tf.ones((2, 512), dtype)), LazyAdam(1e-4)
    grad = slices([1], tf.ones((1, 512), dtype))
    step = stepper(optimizer, weights)
    for _ in range(300):
        step(grad)
    assert optimizer.get_slot(weights, "v").dtype == tf.float32
    assert weights.numpy().astype("float64").mean(1) == pytest.approx([1, 0.97], abs=2e-3)


@pytest.mark.parametrize("name", ["amsgrad-all-per-row", "rmsprop-centered-momentum"])
@pytest.mark.parametrize("file", ["model.h5", "checkpoint"])
def test_resuming(file, name, tmp_path):
    made, path = model(CASES[name].keras(LEGACY, decay=0.1)), str(tmp_path / file)
    fit(made)
    if file == "checkpoint":
        resumed = model(CASES[name].keras(LEGACY, decay=0.1))
        tf.train.Checkpoint(resumed).read(tf.train.Checkpoint(made).write(path))
    else:
        made.save(path)
        resumed = tf_keras.models.load_model(path)
    assert_same(fit(resumed, 1), fit(made, 1))


def test_addons_config():
    config = json.loads((ROOT / "tests/data/addons/config.json").read_text())
    assert LazyAdam.from_config(dict(config)).get_config().items() >= config.items()


def test_loss_scaling_skips_an_overflow():
    weights = table(4, 1)
    optimizer, before = tf_keras.mixed_precision.LossScaleOptimizer(LazyAdam(1.0)), weights.numpy()
    step = stepper(optimizer, weights)
    step(slices([1, 1], [[np.inf], [1]]))
    assert_same([weights], [before])
    step(slices([1, 1], tf.ones((2, 1))))
    second_step = 0.1 / 0.19 * (0.001999 / 0.001) ** 0.5  # Keras 2 counts the skipped one
    assert (before - weights).numpy().ravel() == pytest.approx([0, second_step, 0, 0], abs=1e-4)


@pytest.mark.usefixtures("any_keras_size")
@pytest.mark.parametrize("factor", [0, 0.02])
def test_a_regularizer_gives_no_dense_gradient(factor):
    """A factor of zero is as none. Any other moves every row, as it does under Addons."""
    options = {"learning_rate": 0.05, "epsilon": 0.01}
    ours = model(LazyAdam(**options), embeddings_regularizer=tf_keras.regularizers.L2(factor))
    regularizer = (lambda x: factor * tf.reduce_sum(x * x)) if factor else None
    expected = model(
        (STOCK.Adam if factor else LazyAdam)(**options), embeddings_regularizer=regularizer
    )
    initial = ours.get_weights()
    assert worst_error(fit(ours), fit(expected), initial) <= TOLERANCE
    assert ("takes one pass" if factor else "lazy") in ours.optimizer.report()


def test_catch_up():
    options = {"learning_rate": 0.05, "epsilon": 0.01, "beta_1": 0.90625, "beta_2": 0.9375}
    ours, dense = model(LazyAdam(**options, catch_up=True)), model(STOCK.Adam(**options))
    initial = ours.get_weights()
    assert worst_error(fit(ours), fit(dense), initial) <= TOLERANCE
    assert "lazy" in ours.optimizer.report()
    ours.optimizer.beta_1 = 0.5
    with pytest.raises(tf.errors.InvalidArgumentError, match="`beta_1` cannot change"):
        fit(ours)


def test_a_subclass_has_its_hooks_called(mode):
    class Halving(LazyAdam):
        def _resource_apply_dense(self, grad, var):
            with tf.control_dependencies([var.assign(var / 2)]):
                return super()._resource_apply_dense(grad, var)

        def _resource_apply_sparse(self, grad, var, indices):
            with tf.control_dependencies([var.assign(var / 4)]):
                return super()._resource_apply_sparse(grad, var, indices)

    optimizer, (bias, words) = Halving(0.125), (tf.Variable(tf.ones((2, 1))) for _ in range(2))
    pairs = [(tf.ones((2, 1)), bias), (slices([1, 1], tf.ones((2, 1))), words)]

    def step():
        optimizer.apply_gradients(pairs)

    compiled(step, mode)()
    np.testing.assert_allclose([bias[:, 0], words[:, 0]], [[0.375, 0.375], [0.25, 0.125]], 1e-5)
    with pytest.raises(ValueError, match="cannot have catch_up"):
        Halving(catch_up=True).apply_gradients(pairs[:1])


def test_refusals():
    with pytest.raises(ValueError, match="`beta_1`"):
        LazyAdam(beta_1=1.0)
    weights, optimizer = table(4, 1), LazyAdam()
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        optimizer.apply_gradients([(slices([1, 4], tf.ones((2, 1))), weights)])
    assert_same([weights, optimizer.iterations], [table(4, 1), np.int64(0)])


def test_each_keras_names_the_import_that_it_needs():
    with pytest.raises(ValueError, match=r"import it from `dualadam\.tf\.legacy`"):
        model(dualadam.tf.LazyAdam())
    with pytest.raises(ValueError, match=r"import it from `dualadam\.tf`"):
        keras.Sequential([keras.layers.Dense(1)]).compile(LazyAdam(), "mse")
    with pytest.raises(TypeError, match=r"import it from `dualadam\.tf`"):
        LazyAdam().apply_gradients([(tf.ones(1), keras.Variable([1.0]))])


@pytest.mark.slow
def test_it_needs_no_keras_3():
    run_python("from dualadam.tf.legacy import LazyAdam; LazyAdam()", KERAS_BACKEND="numpy")


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_rmsprop_refuses_a_momentum_that_it_has_no_slot_for(mode):
    weights, optimizer = table(4, 2), LazyRMSprop()

    def step(grad):
        optimizer.apply_gradients([(grad, weights)])

    step = compiled(step, mode)
    step(tf.ones((4, 2)))
    before, optimizer.momentum = weights.numpy(), 0.5
    with pytest.raises(tf.errors.InvalidArgumentError, match="`momentum` was zero"):
        step(tf.ones((4, 2)))
    np.testing.assert_array_equal(weights, before)


def test_an_id_out_of_range_under_xla_raises_at_the_next_call():
    optimizer, table = LazyAdam(), tf.Variable(tf.zeros((6, 2)))

    @tf.function(jit_compile=True)
    def step(ids):
        optimizer.apply_gradients([(tf.IndexedSlices(tf.ones((1, 2)), ids), table)])

    step(tf.constant([5])), step(tf.constant([6]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="id_out_of_range"):
        step(tf.constant([5]))


def test_sgd_takes_a_momentum_and_keeps_it_in_a_file(tmp_path):
    ours, stock = model(LazySGD(0.05, 0.5)), model(STOCK.SGD(0.05, 0.5))
    initial = fit(ours), fit(stock)
    tf.train.Checkpoint(resumed := model(LazySGD.from_config(ours.optimizer.get_config()))).read(
        tf.train.Checkpoint(ours).write(str(tmp_path / "step"))
    )
    assert worst_error(fit(resumed, 1), fit(stock, 1), initial[1]) <= TOLERANCE

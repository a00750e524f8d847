"""`lazify` gives what the stock optimizer gives on the same model, in both versions of Keras."""

import copy
import gc
import pickle
import warnings
import weakref
from typing import Any, NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import dualadam.tf
import dualadam.tf.legacy
from tests.conftest import run_python
from tests.tf.helpers import ROWS, data, fit, stored, traced_step, worst_error
from tests.tf.test_catch_up import BETAS

pytestmark = pytest.mark.usefixtures("any_keras_size")
ADAM = {"epsilon": 1e-2, **BETAS}


class Version(NamedTuple):
    keras: Any
    optimizers: Any
    lazify: Any

    def model(self, optimizer, mode="graph", **embedding):
        self.keras.utils.set_random_seed(0)
        layers = self.keras.layers
        ids = self.keras.Input((4,), dtype="int32")
        vectors = layers.Embedding(ROWS, 3, name="words", **embedding)(ids)
        made = self.keras.Model(ids, layers.Dense(1)(layers.Flatten()(vectors)))
        made.compile(optimizer, "mse", run_eagerly=mode == "eager", jit_compile=mode == "xla")
        return made

    def pair(self, name="Adam", options=ADAM, rate=0.05, **rest):
        """A lazified model and a stock one."""
        stock = getattr(self.optimizers, name)
        return [self.model(f(stock(rate, **options)), **rest) for f in (self.lazify, lambda x: x)]

    def assert_close(self, actual, expected):
        assert worst_error(actual, expected, self.model("sgd").get_weights()) <= 1e-5


KERAS_3 = Version(keras, keras.optimizers, dualadam.tf.lazify)
KERAS_2 = Version(tf_keras, tf_keras.optimizers, dualadam.tf.legacy.lazify)
LEGACY = KERAS_2._replace(optimizers=tf_keras.optimizers.legacy)
VERSIONS = {"keras 3": KERAS_3, "keras 2": KERAS_2, "legacy": LEGACY}


def versions(*names):
    return pytest.mark.parametrize("version", [VERSIONS[x] for x in names], ids=names)


everywhere = versions(*VERSIONS)


def step_of_the_table(made):
    (line,) = (x for x in made.optimizer.report().splitlines() if x.startswith("words/"))
    return line.partition(")")[2].strip()


def assert_fits_as_stock(version, ours, stock, step="lazy"):
    version.assert_close(fit(ours, epochs=2), fit(stock, epochs=2))
    assert step_of_the_table(ours).startswith(step)


STOCK = {
    "Adam": ("Adam", ADAM),
    "amsgrad": ("Adam", {"amsgrad": True, "epsilon": 1e-2, "beta_1": 0.90625, "beta_2": 0.75}),
    "AdamW": ("AdamW", {"weight_decay": 0.2, **ADAM}),
    "Adamax": ("Adamax", ADAM),
    "Adagrad": ("Adagrad", {"epsilon": 0.05, "weight_decay": 0.2}),
    "RMSprop": ("RMSprop", {"epsilon": 1e-2}),
    "centered": ("RMSprop", {"epsilon": 1e-2, "momentum": 0.5, "centered": True}),
    "SGD": ("SGD", {"weight_decay": 0.2}),
    "momentum": ("SGD", {"momentum": 0.875}),
    "nesterov": ("SGD", {"momentum": 0.875, "nesterov": True, "weight_decay": 0.2}),
    "Adadelta": ("Adadelta", {"epsilon": 1e-2, "rho": 0.75, "weight_decay": 0.2}),
    "Nadam": ("Nadam", {"weight_decay": 0.2, **ADAM}),
    "Ftrl": ("Ftrl", {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.1}),
    "shrinkage": ("Ftrl", {"l2_shrinkage_regularization_strength": 0.1, "beta": 0.5}),
    "Lion": ("Lion", {"weight_decay": 0.2}),
    "clipnorm": ("Adam", {"clipnorm": 0.5, **ADAM}),
    "clipvalue": ("Adam", {"clipvalue": 0.05, **ADAM}),
    "global_clipnorm": ("Adam", {"global_clipnorm": 0.5, **ADAM}),
}


@pytest.mark.slow
@versions("keras 3", "keras 2")
@pytest.mark.parametrize("case", STOCK)
def test_the_stock_result_on_repeated_ids(case, version):
    if (case, version) == ("Nadam", KERAS_2):
        pytest.skip("`lazify` refuses it")
    schedule = version.optimizers.schedules.CosineDecay(0.05, 20)
    assert_fits_as_stock(version, *version.pair(*STOCK[case], schedule))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["amsgrad", "clipnorm", "global_clipnorm"])
def test_the_legacy_adam_of_keras_2(case):
    assert_fits_as_stock(LEGACY, *LEGACY.pair("Adam", {**STOCK[case][1], "decay": 0.1}))


@everywhere
def test_rows_fall_behind_unseen(version, mode):
    ours, stock = version.pair(mode=mode)
    for made in (ours, stock):
        for seed in range(8):
            made.train_on_batch(*data(3, seed))
    assert np.abs(stored(ours.weights[0]) - stock.weights[0].numpy()).max() > 1e-2
    np.testing.assert_allclose(ours(data()[0]), stock(data()[0]), atol=1e-5)
    state = [x.optimizer.variables for x in (ours, stock)]
    for actual, expected in zip(*(x() if callable(x) else x for x in state), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-4, atol=1e-7)
    version.assert_close(ours.get_weights(), stock.get_weights())


@pytest.mark.slow
@everywhere
def test_it_can_begin_in_the_middle_of_a_run(version):
    ours, stock = (version.model(version.optimizers.Adam(0.05, **ADAM)) for _ in range(2))
    for made in (ours, stock):
        fit(made, seed=1, validation_data=data()), made.predict(data()[0], verbose=0)
    assert version.lazify(ours.optimizer) is ours.optimizer
    assert_fits_as_stock(version, ours, stock)
    np.testing.assert_allclose(*(x.evaluate(*data(), verbose=0) for x in (ours, stock)), 1e-5)


@pytest.mark.slow
@everywhere
def test_callbacks_and_validation_see_the_stock_run(version):
    def run(made):
        callbacks, seen = version.keras.callbacks, []

        def predict(*_):
            seen.append(made.predict(data(seed=3)[0], verbose=0))

        each = [
            callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
            callbacks.LambdaCallback(on_epoch_end=predict),
            callbacks.EarlyStopping("val_loss", patience=9, mode="max", restore_best_weights=True),
        ]
        weights = fit(made, epochs=3, validation_data=data(seed=2), callbacks=each)
        return weights, seen, made.history.history["val_loss"]

    (ours, *rest), (stock, *expected) = map(run, models := version.pair())
    version.assert_close(ours, stock)
    for actual, wanted in zip(rest, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5)
    assert step_of_the_table(models[0]) == "lazy"


@versions("keras 3", "keras 2")
def test_an_unbuilt_model_and_a_schedule_that_cannot_be_saved(version):
    class WarmUp(version.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01 * tf.cast(step + 1, tf.float32)

    def run(convert):
        version.keras.utils.set_random_seed(0)
        layers = version.keras.layers
        words = layers.Embedding(ROWS, 3, name="words")
        made = version.keras.Sequential([words, layers.GlobalAveragePooling1D(), layers.Dense(1)])
        made.compile(convert(version.optimizers.Adam(WarmUp(), **ADAM), made), "mse")
        return fit(made), made.optimizer

    (ours, optimizer), (stock, _) = run(version.lazify), run(lambda optimizer, _: optimizer)
    np.testing.assert_allclose(ours[0], stock[0], atol=1e-6)
    assert "lazy" in optimizer.report()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "option"),
    [
        (KERAS_3, {"use_ema": True}),
        (KERAS_2, {"use_ema": True}),
        (KERAS_3, {"gradient_accumulation_steps": 2}),
    ],
    ids=["EMA", "EMA in Keras 2", "accumulation"],
)
def test_what_cannot_be_lazy_is_left_to_the_stock_step(version, option):
    with pytest.warns(UserWarning, match=next(iter(option))):
        assert_fits_as_stock(version, *version.pair("Adam", ADAM | option), step="stock")


@pytest.mark.slow
@everywhere
def test_mixed_float16_with_the_wrapper_that_compile_adds(version):
    version.keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        with warnings.catch_warnings(action="ignore"):
            ours, stock = map(fit, models := version.pair())
    finally:
        version.keras.mixed_precision.set_global_policy("float32")
    assert worst_error(ours, stock, version.model("sgd").get_weights()) <= 2.0**-9  # one rounding
    assert step_of_the_table(models[0]) == "lazy"
    assert not hasattr(models[1].optimizer, "report")


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("factors", [(0, 0.02), (0.01, 0.02), (0, 0)], ids=["L2", "L1L2", "zero"])
def test_a_regularizer_needs_no_dense_gradient(factors, version):
    regularizers = version.keras.regularizers
    regularizer = regularizers.L1L2(*factors) if factors[0] else regularizers.L2(factors[1])
    ours, stock = version.pair(embeddings_regularizer=regularizer)
    assert_fits_as_stock(version, ours, stock, step="dense" if any(factors) else "lazy")
    assert ("one pass" in step_of_the_table(ours)) == any(factors)
    np.testing.assert_allclose(*(x.history.history["loss"] for x in (ours, stock)), 1e-5)


@everywhere
def test_the_gradient_of_a_regularizer_is_whole_for_anyone_else(version):
    made, _ = version.pair(embeddings_regularizer=version.keras.regularizers.L1L2(0.25, 0.5))
    table = made.weights[0]

    @tf.function
    def gradient():
        with tf.GradientTape() as tape:
            loss = 3 * tf.add_n(made.losses) + tf.reduce_sum(made.layers[1](tf.constant([2, 2])))
        return tf.convert_to_tensor(tape.gradient(loss, table))

    expected = 3 * (0.25 * np.sign(table.numpy()) + table.numpy())
    expected[2] += 2
    np.testing.assert_allclose(gradient(), expected, rtol=1e-6)


@pytest.mark.slow
@everywhere
def test_a_loop_of_ones_own_needs_no_model(version):
    def run(convert):
        made, optimizer = version.model("sgd"), convert(version.optimizers.Adam(0.05, **ADAM))
        step = traced_step(made, optimizer)
        for seed in range(8):
            step(*data(3, seed))
        return made.get_weights()

    with warnings.catch_warnings(action="ignore"):
        version.assert_close(run(version.lazify), run(lambda x: x))


def reloaded(version, made, folder):
    made.save(path := str(folder / ("model.h5" if version is LEGACY else "model.keras")))
    return version.keras.models.load_model(path)


def cloned(version, made, folder):
    clone = version.keras.models.clone_model(made)
    clone.set_weights(made.get_weights())
    clone.compile_from_config(made.get_compile_config())
    return clone


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize(
    ("version", "again"),
    [
        *(pytest.param(x, reloaded, id=f"loaded in {name}") for name, x in VERSIONS.items()),
        pytest.param(KERAS_3, cloned, id="cloned"),
        pytest.param(KERAS_3, lambda _, x, __: pickle.loads(pickle.dumps(x)), id="pickled"),
        pytest.param(KERAS_3, lambda _, x, __: copy.deepcopy(x), id="copied"),
    ],
)
def test_training_goes_on_in_a_copy(version, again, tmp_path):
    models = version.pair()
    for made in models:
        fit(made, seed=1)
    assert_fits_as_stock(version, *(again(version, made, tmp_path) for made in models))


@pytest.mark.slow
@everywhere
def test_a_stock_optimizer_resumes_from_a_checkpoint_in_mid_run(version, tmp_path):
    (ours, stock), (_, resumed) = version.pair(), version.pair()
    for made in (ours, stock, resumed):
        for seed in range(8 if made is not resumed else 1):
            made.train_on_batch(*data(3, seed))
    path = tf.train.Checkpoint(model=ours).write(str(tmp_path / "step"))
    tf.train.Checkpoint(model=resumed).read(path).assert_consumed()
    version.assert_close(fit(resumed), fit(stock))


@pytest.mark.slow
@everywhere
def test_nothing_keeps_a_table_alive(version):
    made = version.model(version.lazify(version.optimizers.Adam(beta_1=0.75)))
    fit(made)
    table = weakref.ref(made.weights[0].handle)
    del made
    version.keras.backend.clear_session(), gc.collect(), gc.collect()
    assert table() is None


def test_a_small_table_is_left_to_the_stock_step(monkeypatch):
    monkeypatch.undo()
    assert_fits_as_stock(KERAS_3, *KERAS_3.pair(), step="stock  it is too small")


@pytest.mark.parametrize(
    ("lazify", "stock"),
    [
        (dualadam.tf.lazify, keras.optimizers.Adafactor),
        (dualadam.tf.legacy.lazify, tf_keras.optimizers.Nadam),
        (dualadam.tf.lazify, dualadam.tf.LazyAdam),
        (dualadam.tf.lazify, tf_keras.optimizers.Adam),
        (dualadam.tf.legacy.lazify, keras.optimizers.Adam),
    ],
)
def test_an_optimizer_that_it_cannot_match_is_refused(lazify, stock):
    optimizer = stock()
    with pytest.raises(TypeError, match=rf"cannot match \S+\.{stock.__name__}\b"):
        lazify(optimizer)
    assert type(optimizer) is stock


SCRIPT = """
import sys, numpy as np, {keras} as keras
keras.utils.set_random_seed(0)
layers = keras.layers.Embedding(40_000, 8, name="words"), keras.layers.Dense(1)
model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
model.compile("adam", "mse")
assert type(model.optimizer) is keras.optimizers.Adam
ids, initial = np.random.default_rng(0).zipf(1.2, 400) % 40_000, model.get_weights()[0]
model.fit(ids, ids % 2.0, verbose=0, shuffle=False)
np.save(sys.argv[1], model.get_weights()[0] - initial)
"""


@pytest.mark.slow
@pytest.mark.parametrize("module", ["keras", "tf_keras"])
def test_run(module, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT.format(keras=module))
    run_python(script, tmp_path / "stock.npy")
    # The summary must appear even so.
    script.write_text(f"{script.read_text()}import dualadam; dualadam.uninstall()")
    printed = run_python("-m", "dualadam", "run", script, tmp_path / "ours.npy").stderr
    assert "1 of 1 tables of Adam were lazy" in printed
    ours, stock = (np.load(tmp_path / f"{name}.npy") for name in ("ours", "stock"))
    assert np.abs(ours - stock).max() <= 2e-5 * np.abs(stock).max()

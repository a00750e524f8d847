"""Where dualadam is not sure of a stock step, or cannot run at all, the stock step runs."""

import functools
import signal
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

from dualadam import notices
from dualadam.tf import lazify, self_test
from dualadam.tf.core.gated_step import GatedStep
from tests.conftest import run_python
from tests.tf.helpers import ROWS, assert_same, data, fit, worst_error
from tests.tf.test_lazify import (
    ADAM,
    KERAS_3,
    LEGACY,
    assert_fits_as_stock,
    step_of_the_table,
    versions,
)

pytestmark = pytest.mark.usefixtures("any_size")


@pytest.fixture(autouse=True)
def _heard_anew(monkeypatch):
    monkeypatch.setattr(notices, "_reported", set())
    monkeypatch.setattr(self_test, "_passed", set())


def doubling(method):
    @functools.wraps(method)
    def twice(*args, **kwargs):
        method(*args, **kwargs)
        method(*args, **kwargs)

    return twice


@versions("keras 3", "keras 2")
@pytest.mark.parametrize("name", ["update_step", "_apply_weight_decay"])
@pytest.mark.parametrize("owner", ["instance", "class", "base"])
def test_a_patched_step(version, name, owner, monkeypatch):
    ours, stock = models = version.pair("AdamW", ADAM | {"weight_decay": 0.2})
    defining = next(x for x in version.optimizers.AdamW.__mro__ if name in vars(x))
    owners = {"instance": [x.optimizer for x in models], "class": [version.optimizers.AdamW]}
    for each in owners.get(owner, [defining]):
        monkeypatch.setattr(each, name, doubling(getattr(each, name)))
    with pytest.warns(UserWarning, match="only the unpatched steps"):
        assert_same(fit(ours), fit(stock))


def test_an_option_that_a_new_keras_adds(monkeypatch):
    def initialise(self, *args, cautious=False, **kwargs):
        original(self, *args, **kwargs)
        self.cautious = cautious

    original = keras.optimizers.Adamax.__init__
    monkeypatch.setattr(keras.optimizers.Adamax, "__init__", initialise)
    for cautious in (False, True):
        ours, stock = (KERAS_3.model(keras.optimizers.Adamax(cautious=cautious)) for _ in "ab")
        lazify(ours.optimizer)
        if cautious:
            with pytest.warns(UserWarning, match="does not know the option `cautious`"):
                assert_same(fit(ours), fit(stock))
        else:
            assert_fits_as_stock(KERAS_3, ours, stock)


@versions("keras 3", "keras 2")
def test_the_self_test_finds_a_formula_that_has_changed(version, monkeypatch):
    """The step's own methods are Keras's, and a function that they call is not what it was."""
    owner = keras.src.backend.ops.numpy if hasattr(keras.src.backend, "ops") else keras.src.ops
    monkeypatch.setattr(owner if version is KERAS_3 else tf.compat.v2, "sqrt", tf.abs)
    ours, stock = version.pair()
    with pytest.warns(RuntimeWarning, match="in a self-test, the weights differed") as heard:
        assert_same(fit(ours), fit(stock))
    assert sum("dualadam" in str(x.message) for x in heard) == 1
    assert step_of_the_table(ours).startswith("stock  dualadam has failed")


@versions("keras 3", "keras 2", "legacy")
@pytest.mark.parametrize(
    "part", ["table.Table.allow_catch_up", "catch_up.with_sweep", "rows.Rows.look_up"]
)
def test_a_failure_of_ours_gives_the_stock_result_with_one_warning(
    version, part, mode, monkeypatch
):
    monkeypatch.setattr(f"dualadam.tf.core.{part}", lambda *_: 1 / 0)
    ours, stock = version.pair(mode=mode)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as heard:
        version.assert_close(fit(ours), fit(stock))
    assert sum("dualadam" in str(x.message) for x in heard) == 1


@versions("keras 3", "keras 2")
def test_an_id_past_the_table_under_xla_trains_on_as_stock_does(version):
    ours, stock = version.pair(mode="xla")
    ids, targets = data(8)
    ids[0, 0] = ROWS
    with pytest.warns(UserWarning, match="id out of range"):  # noqa: PT031
        for made in (ours, stock) * 4:
            made.train_on_batch(ids, targets)
    assert step_of_the_table(ours) == "lazy"
    version.assert_close(ours.get_weights(), stock.get_weights())


def test_a_table_whose_columns_are_gathered_has_a_cause():
    class Centres(keras.layers.Layer):
        def build(self, shape):
            self.centres = self.add_weight(shape=(3, ROWS), name="centres")

        def call(self, ids):
            return tf.reduce_sum(tf.gather(self.centres, ids, axis=1), (0, 2))[:, None]

    made = keras.Sequential([keras.Input((4,), dtype="int32"), Centres()])
    made.compile(lazify(keras.optimizers.Adam()), "mse")
    fit(made)
    assert made.optimizer.report().endswith("stock  no lookup of its rows was seen")


@pytest.mark.slow
@versions("keras 3", "keras 2")
@pytest.mark.parametrize("name", ["Adam", "Adamax", "Nadam"])
def test_the_default_betas_in_float64(version, name):
    """Keras rounds them to float32 for the bias correction, which moves its steps by 6e-6."""
    if name == "Nadam" and version is not KERAS_3:
        pytest.skip("`lazify` refuses it")

    def run(convert):
        version.keras.utils.set_random_seed(0)
        table = version.keras.layers.Embedding(ROWS, 1, dtype="float64")
        made = version.keras.Sequential([version.keras.Input((4,), dtype="int32"), table])
        initial, optimizer = made.get_weights(), convert(getattr(version.optimizers, name)(2.0**-7))

        @tf.function
        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((made(ids) - 1) ** 2)
            optimizer.apply_gradients(
                zip(tape.gradient(loss, made.weights), made.weights, strict=True)
            )

        for seed in range(40):
            step(data(2, seed)[0])
        return made.get_weights(), initial

    assert worst_error(run(version.lazify)[0], *run(lambda x: x)) <= 1e-6


GRAPH_MODE = """
import numpy as np, tensorflow as tf, tf_keras as keras
tf.compat.v1.disable_eager_execution()
keras.utils.set_random_seed(0)
table = keras.layers.Embedding(100_000, 8, input_length=1, embeddings_regularizer="l2")
model = keras.Sequential([table, keras.layers.Flatten(), keras.layers.Dense(1)])
model.compile("adam", "mse")
print(model.fit(np.arange(64), np.ones(64), verbose=0, shuffle=False).history["loss"])
"""


@pytest.mark.slow
def test_the_graph_mode_of_tensorflow_1():
    ours = run_python("-m", "dualadam", "run", "-c", GRAPH_MODE, TF_USE_LEGACY_KERAS=1)
    assert ours.stdout == run_python(GRAPH_MODE, TF_USE_LEGACY_KERAS=1).stdout
    assert "dualadam: nothing was lazy, since TensorFlow 1's graph mode" in ours.stderr


@pytest.mark.slow
def test_keras_on_another_backend_is_named():
    pytest.importorskip("torch")
    printed = run_python(
        "-m", "dualadam", "run", "-c", "import keras", KERAS_BACKEND="torch"
    ).stderr
    assert "dualadam: nothing of Keras was lazy, since it runs on torch" in printed


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_callback_that_moves_the_betas_of_the_legacy_adam(mode):
    def run(made):
        def move(batch, logs):
            made.optimizer.beta_1 = (0.90625, 0.5, 0.75)[batch // 2]

        return fit(
            made, epochs=2, callbacks=[LEGACY.keras.callbacks.LambdaCallback(on_batch_begin=move)]
        )

    with warnings.catch_warnings(action="ignore"):
        LEGACY.assert_close(*map(run, LEGACY.pair(mode=mode)))


@versions("keras 2")
def test_a_variable_of_any_shape(version):
    def run(convert):
        variable = tf.Variable([1.0], shape=tf.TensorShape(None))
        convert(version.optimizers.Adam(0.5)).apply_gradients([(tf.ones(1), variable)])
        return [variable.numpy()]

    assert_same(run(version.lazify), run(lambda x: x))


@pytest.mark.filterwarnings("ignore:Each step visits")
def test_a_table_that_is_exempt_from_decay_under_an_optimizer_with_no_slots():
    def run(convert):
        keras.utils.set_random_seed(0)
        ids = keras.Input((4,), dtype="int32")
        first, second = (keras.layers.Embedding(ROWS, 1) for _ in "ab")
        made = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(first(ids) + second(ids)))
        optimizer = keras.optimizers.SGD(0.5, weight_decay=0.5)
        optimizer.exclude_from_weight_decay(first.weights)
        made.compile(convert(optimizer), "mse")
        return fit(made, epochs=2)

    np.testing.assert_allclose(run(lazify), run(lambda x: x), atol=1e-5)


def test_what_a_signal_handler_raises_is_not_taken_for_a_failure(monkeypatch):
    def expire(*_):
        raise TimeoutError

    def signalling(*args):
        result = step(*args)
        signal.raise_signal(signal.SIGUSR1)
        return result

    ours, stock = KERAS_3.pair(mode="eager")
    step, earlier = GatedStep.__call__, signal.signal(signal.SIGUSR1, expire)
    monkeypatch.setattr(GatedStep, "__call__", signalling)
    try:
        with pytest.raises(TimeoutError):
            ours.train_on_batch(*data(3))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    stock.train_on_batch(*data(3))
    KERAS_3.assert_close(ours.get_weights()[:1], stock.get_weights()[:1])


@pytest.mark.slow
def test_eager_steps_whose_options_keep_changing_are_not_traced_for_ever():
    ours, stock = KERAS_3.pair("AdamW", mode="eager")
    with pytest.warns(UserWarning, match="change too often"):  # noqa: PT031
        for seed in range(20):
            for made in (ours, stock):
                made.optimizer.weight_decay = 0.01 * (seed + 1)
                made.train_on_batch(*data(3, seed))
    KERAS_3.assert_close(ours.get_weights(), stock.get_weights())


def test_ids_that_are_a_tuple():
    def run(convert):
        table, optimizer = (
            keras.Variable(np.ones((5, 2), "float32")),
            convert(keras.optimizers.Adam()),
        )
        for ids in ((0, 2), (1, 4)):
            optimizer.apply([tf.IndexedSlices(tf.ones((2, 2)), ids, (5, 2))], [table])
        return table.numpy()

    np.testing.assert_allclose(run(lazify), run(lambda x: x), atol=1e-6)

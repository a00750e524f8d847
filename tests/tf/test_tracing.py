"""Under `run`, a program is traced as often as without it, and each of its graphs stays right."""

import functools
import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import dualadam
from tests.conftest import run_python
from tests.tf.helpers import ROWS, compiled, data, fit, stored, traced_step
from tests.tf.test_lazify import ADAM, KERAS_2, KERAS_3, everywhere, step_of_the_table, versions

pytestmark = pytest.mark.usefixtures("any_keras_size")
ALL_IDS = np.arange(ROWS, dtype="int32").reshape(-1, 4)


@pytest.fixture
def with_and_without():
    """Gives a program's result under `install()`, and then the stock one."""

    def run(program):
        dualadam.uninstall()
        expected = program(False)
        dualadam.install()
        return program(True), expected

    yield run
    dualadam.uninstall()


def adam(version):
    return version.optimizers.Adam(0.05, **ADAM)


def is_behind(made):
    memory = stored(made.weights[0])
    return np.abs(memory - made.weights[0].numpy()).max() > 1e-3


def counting_model(version, traces, words=None, dropout=0.0):
    layers = version.keras.layers

    class Head(layers.Dense):
        def call(self, x):
            traces.append(self.name)  # Python runs this only while a graph is traced.
            return super().call(x)

    ids = version.keras.Input((4,), dtype="int32")
    vectors = (words or layers.Embedding(ROWS, 3, name="words"))(ids)
    hidden = layers.Dropout(dropout)(layers.Flatten()(vectors))
    made = version.keras.Model(ids, Head(1, name="head")(hidden))
    made.compile(adam(version), "mse", jit_compile=False)
    return made


@everywhere
def test_a_seeded_model_with_dropout(version, with_and_without):
    def program(is_ours):
        version.keras.utils.set_random_seed(0)
        made = counting_model(version, traces := [], dropout=0.5)
        fit(made, validation_data=data(seed=1), epochs=2)
        made.predict(ALL_IDS, verbose=0)
        weights = fit(made, seed=2)
        assert not is_ours or step_of_the_table(made) == "lazy"
        return weights, len(traces)

    (ours, our_traces), (stock, stock_traces) = with_and_without(program)
    version.assert_close(ours, stock)
    assert our_traces == stock_traces


@pytest.mark.slow
@everywhere
def test_two_models_that_share_a_table_and_take_turns(version, with_and_without):
    def program(is_ours):
        version.keras.utils.set_random_seed(0)
        words, traces, seen = version.keras.layers.Embedding(ROWS, 3, name="words"), [], []
        models = [counting_model(version, traces, words) for _ in range(2)]
        for seed in range(12):
            made = models[seed // 2 % 2]
            made.train_on_batch(*data(3, seed))
            if seed % 3 == 0:
                seen.append(models[0].predict_on_batch(ALL_IDS))
        assert not is_ours or [step_of_the_table(x) for x in models] == ["lazy"] * 2
        return np.concatenate([*seen, *words.get_weights()], None), len(traces)

    (ours, our_traces), (stock, stock_traces) = with_and_without(program)
    np.testing.assert_allclose(ours, stock, atol=1e-5)
    assert our_traces == stock_traces


@everywhere
@pytest.mark.parametrize("is_xla", [False, True], ids=["graph", "xla"])
def test_a_loop_under_tf_function_needs_no_edit(version, is_xla, with_and_without):
    def program(is_ours):
        made, optimizer = version.model("sgd"), adam(version)
        step = tf.function(traced_step(made, optimizer).python_function, jit_compile=is_xla)
        for seed in range(8):
            step(*data(3, seed))
        assert is_behind(made) == is_ours
        return made.get_weights(), step.experimental_get_tracing_count()

    (ours, our_traces), (stock, stock_traces) = with_and_without(program)
    version.assert_close(ours, stock)
    assert our_traces == stock_traces


def reading_whole(made, step):
    return lambda x, y: (step(x, y), tf.reduce_sum(made.weights[0] ** 2))[1]


def reading_whole_in_a_loop(made, step):
    def loop(x, y):
        def body(count, total):
            total += tf.reduce_sum(made.weights[0] ** 2)
            step(x, y)
            return count + 1, total

        return tf.while_loop(lambda count, _: count < 3, body, (0, 0.0))[1]

    return loop


def calling_an_earlier_function(made, step):
    (earlier := tf.function(lambda: tf.reduce_sum(made(ALL_IDS))))()
    return lambda x, y: (step(x, y), earlier())[1]


@versions("keras 3", "keras 2")
@pytest.mark.parametrize(
    "wrap", [reading_whole, reading_whole_in_a_loop, calling_an_earlier_function]
)
def test_a_function_that_both_steps_and_reads_plainly(version, wrap, with_and_without):
    def program(is_ours):
        made = version.model("sgd")
        step = traced_step(made, adam(version))
        both = tf.function(wrap(made, step), autograph=False)
        seen = []
        with warnings.catch_warnings(record=True, action="always") as caught:
            for seed in range(9):
                if seed % 3 < 2:
                    step(*data(3, seed))
                    assert seed < 3 or is_behind(made) == is_ours
                else:
                    seen += [step(*data(3, seed)) or both(*data(3, seed + 1))]
        assert sum("also uses it whole" in str(x.message) for x in caught) == is_ours
        return seen

    np.testing.assert_allclose(*with_and_without(program), rtol=1e-5)


@versions("keras 3", "keras 2")
@pytest.mark.parametrize("moment", ["before lazify", "before the optimizer", "in training"])
def test_a_dataset_that_reads_the_table(version, moment, with_and_without):
    start = 4 if moment == "in training" else 0

    def program(is_ours):
        if moment == "before lazify":
            dualadam.uninstall()
        made, seen = version.model("sgd"), []
        with warnings.catch_warnings(record=True, action="always") as caught:
            for seed in range(8):
                if seed == start:
                    pipeline = tf.data.Dataset.from_tensors(ALL_IDS).map(made.layers[1])
                if seed == 0:
                    optimizer = version.lazify(adam(version)) if is_ours else adam(version)
                    step = traced_step(made, optimizer)
                step(*data(3, seed))
                seen += list(pipeline) if seed >= start else []
        assert sum("`tf.data` pipeline" in str(x.message) for x in caught) == is_ours
        return seen

    np.testing.assert_allclose(*with_and_without(program), atol=1e-5)
    gc.collect()  # or its pipelines would keep the next test's table dense


@versions("keras 3", "keras 2")
def test_a_training_step_can_be_exported(version, with_and_without, tmp_path):
    def program(is_ours):
        made, optimizer, module = version.model("sgd"), adam(version), tf.Module()
        module.step = traced_step(made, optimizer)
        module.read = tf.function(lambda: made(ALL_IDS))
        for seed in range(4):
            module.step(*data(3, seed))
        concrete = module.step.get_concrete_function(*data(3))
        module.kept = list(concrete.variables)
        assert len(concrete.captured_inputs) == len([*made.weights, *optimizer.variables]) + (
            version is KERAS_2
        )
        module.read()
        tf.saved_model.save(module, str(tmp_path / str(is_ours)))
        loaded = tf.saved_model.load(str(tmp_path / str(is_ours)))
        loaded.step(*data(3, 4))
        return loaded.read()

    np.testing.assert_allclose(*with_and_without(program), atol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Each step visits")
@versions("keras 3", "keras 2")
def test_a_step_that_waits_for_python_to_read_the_table(version, with_and_without):
    def program(is_ours):
        made, seen = version.model("sgd"), []
        step = traced_step(made, adam(version))

        def read(x):
            reader = threading.Thread(target=lambda: seen.append(made.get_weights()[0]))
            reader.start(), reader.join()
            return x

        waiting = tf.function(
            lambda x, y: step(tf.reshape(tf.numpy_function(read, [x], x.dtype), (3, 4)), y)
        )
        for seed in range(8):
            (waiting if seed > 3 else step)(*data(3, seed))
        return [*seen, made.get_weights()[0]]

    np.testing.assert_allclose(*with_and_without(program), atol=1e-5)


def test_the_tensorboard_callback_of_keras_2(with_and_without, monkeypatch, tmp_path):
    # Only this needs the package `tensorboard`.
    monkeypatch.setattr(tf.compat.v2.summary, "scalar", lambda *args, **kwargs: None, raising=False)

    def program(is_ours):
        board = KERAS_2.keras.callbacks.TensorBoard(str(tmp_path))
        return fit(KERAS_2.model(adam(KERAS_2)), callbacks=[board])

    KERAS_2.assert_close(*with_and_without(program))


@versions("keras 3", "keras 2")
def test_a_dataset_that_is_made_while_the_table_is_detached(version):
    def run(convert):
        made, optimizer = version.model("sgd"), convert(adam(version))
        step = traced_step(made, optimizer)
        step(*data(3))
        getattr(optimizer, "detach", tuple)()
        pipeline = tf.data.Dataset.from_tensors(ALL_IDS).map(made.layers[1])
        step(*data(3, seed=1))
        return list(pipeline)

    with pytest.warns(UserWarning, match="pipeline reads it"):
        np.testing.assert_allclose(run(version.lazify), run(lambda x: x), atol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Each step visits")
@versions("keras 3", "keras 2")
def test_threads_that_read_during_training_and_after_it(version):
    def run(made):
        with ThreadPoolExecutor(4) as pool:
            for seed in range(30):
                made.train_on_batch(*data(3, seed))
                if seed == 9:
                    reads = (made.get_weights, *[lambda: [made.layers[1](np.arange(ROWS))]] * 15)
                    seen = [x[0] for x in pool.map(lambda read: read(), reads[::-1] + reads)]
                if seed > 19:
                    pool.submit(made.get_weights)
        return [*seen, made.get_weights()[0]]

    np.testing.assert_allclose(*map(run, version.pair()), atol=1e-5)


@pytest.mark.filterwarnings("ignore:Each step visits")
@versions("keras 3", "keras 2")
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_lookup_that_is_vectorized_keeps_its_gradient(version, mode, with_and_without):
    def program(is_ours):
        made, optimizer = version.model("sgd"), adam(version)
        # In a graph, TensorFlow itself loses the gradient of a function that it has vectorized.
        inner = compiled(made.layers[1], "graph" if mode == "eager" else "eager")

        def step(ids, look_up):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((look_up(ids) - 1) ** 2)
            table = made.weights[0]
            optimizer.apply_gradients([(tape.gradient(loss, table), table)])

        step = compiled(step, mode)
        optimizer.build(made.weights[:1])
        for seed in range(6):
            ids = tf.constant(data(3, seed)[0])
            step(ids[0], inner)
            step(ids, functools.partial(tf.vectorized_map, inner))
        return made.get_weights()[0]

    np.testing.assert_allclose(*with_and_without(program), atol=1e-5)


@everywhere
def test_loops_over_a_dataset_within_a_function(version, with_and_without):
    def program(is_ours):
        made, optimizer = version.model("sgd"), adam(version)
        batches = tf.data.Dataset.from_tensor_slices(data()).batch(4)
        step = traced_step(made, optimizer)
        step(*data(4))

        @tf.function
        def train():
            for x, y in batches:
                step(x, y)

        @tf.function
        def evaluate():
            total = 0.0
            for x, _ in batches:
                total += tf.reduce_sum(made(x))
            return total

        seen = []
        for _ in range(2):
            train()
            seen.append(evaluate())
            train()
            seen.append(
                batches.reduce(0.0, lambda total, batch: total + tf.reduce_sum(made(batch[0])))
            )
        batches.reduce(0, lambda count, batch: step(*batch) or count)
        train()
        assert is_behind(made) == is_ours
        return np.concatenate([seen, made.get_weights()[0]], None)

    np.testing.assert_allclose(*with_and_without(program), rtol=1e-5, atol=1e-5)


MIRRORED = """
import sys, numpy as np, tensorflow as tf, {keras} as keras
two = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
keras.utils.set_random_seed(0)
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    layers = keras.layers.Embedding(50_000, 32), keras.layers.Flatten(), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    model.compile(keras.optimizers.AdamW(0.01, 0.1, epsilon=1e-3), "mse")
ids = np.random.default_rng(0).zipf(1.2, (96, 3)) % 50_000
model.fit(ids, ids[:, 0] % 2.0, 8, epochs=2, validation_split=0.25, verbose=0, shuffle=False)
table = getattr(model.weights[0], "_value", model.weights[0])
np.save(sys.argv[1], [copy.numpy() for copy in table.values])
"""


@pytest.mark.slow
@pytest.mark.parametrize("module", ["keras", "tf_keras"])
def test_a_mirrored_table(module, tmp_path, monkeypatch):
    monkeypatch.delenv("DUALADAM")
    script = "-c", MIRRORED.format(keras=module)
    run_python(*script, tmp_path / "stock.npy")
    printed = run_python("-m", "dualadam", "run", *script, tmp_path / "ours.npy").stderr
    assert "1 of 1 tables of AdamW were lazy" in printed
    ours, stock = (np.load(tmp_path / f"{name}.npy") for name in ("ours", "stock"))
    assert np.array_equal(*ours)
    np.testing.assert_allclose(ours, stock, atol=1e-5)


WITHIN = {
    "a loop": lambda words, ids: tf.map_fn(words, ids, fn_output_signature=tf.float32),
    "a branch": lambda words, ids: tf.cond(ids[0, 0] > 3, lambda: words(ids), lambda: -words(ids)),
    "one branch": lambda words, ids: tf.cond(
        ids[0, 0] > 3, lambda: words(ids), lambda: tf.ones((3, 4, 3))
    ),
    "a function": lambda words, ids: tf.function(words)(ids),
    "recompute_grad": lambda words, ids: tf.recompute_grad(lambda x: x * words(ids))(tf.ones(())),
}


@pytest.mark.filterwarnings("ignore:Each step visits")
@pytest.mark.parametrize("look_up", WITHIN.values(), ids=WITHIN)
def test_a_gradient_is_as_sparse_as_without_us(look_up, with_and_without):
    """That decides whether Keras 3 sums a repeated id's vectors before it squares them."""

    def program(is_ours):
        made, optimizer = KERAS_3.model("sgd"), adam(KERAS_3)
        optimizer.build(tables := made.weights[:1])

        @tf.function
        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((look_up(made.layers[1], ids) - 1) ** 2)
            optimizer.apply(tape.gradient(loss, tables), tables)

        for seed in range(6):
            step(data(3, seed)[0])
        return made.get_weights()[0]

    np.testing.assert_allclose(*with_and_without(program), atol=1e-5)

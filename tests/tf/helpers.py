import keras
import numpy as np
import tensorflow as tf

from tests.support.oracles import relative_error

ROWS = 40


def compiled(function, mode):
    return function if mode == "eager" else tf.function(function, jit_compile=mode == "xla")


def variable(*shape, dtype="float32", name=None):
    return keras.Variable(np.random.default_rng(0).normal(0, 0.02, shape), dtype=dtype, name=name)


def slices(ids, values):
    return tf.IndexedSlices(tf.convert_to_tensor(values), tf.constant(ids, tf.int64))


def model(optimizer, mode="graph", rows=ROWS, steps_per_execution=1, **embedding):
    keras.utils.set_random_seed(0)
    made = keras.Sequential(
        [
            keras.Input((4,), dtype="int32"),
            keras.layers.Embedding(rows, 3, **embedding),
            keras.layers.Flatten(),
            keras.layers.Dense(1),
        ]
    )
    return compile_for(made, optimizer, mode, steps_per_execution=steps_per_execution)


def compile_for(made, optimizer, mode, **options):
    made.compile(
        optimizer, "mse", run_eagerly=mode == "eager", jit_compile=mode == "xla", **options
    )
    return made


def data(count=44, seed=0):
    """Ids with many repeats, none above 29, and targets. In eights, the last batch is short."""
    random = np.random.default_rng(seed)
    ids = (30 * random.random((count, 4)) ** 2).astype("int32")
    return ids, random.normal(2, 1, (count, 1)).astype("float32")


def fit(made, seed=0, **options):
    made.fit(*data(seed=seed), **{"batch_size": 8, "shuffle": False, "verbose": 0} | options)
    return made.get_weights()


def traced_step(made, optimizer):
    """The step of a loop that the user has written, under `tf.function`."""

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((made(x) - y) ** 2)
        variables = made.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    return step


def worst_error(actual, expected, initial):
    return max(map(relative_error, actual, expected, initial))


def assert_same(actual, expected):
    assert [np.asarray(x).tobytes() for x in actual] == [np.asarray(x).tobytes() for x in expected]


def snapshot(*owners):
    return [x.numpy() for owner in owners for x in getattr(owner, "variables", [owner])]


def stored(table):
    """What is in a variable's memory, past whatever follows its reads."""
    handle = vars(getattr(table, "_value", table))["_handle"]
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=table.dtype).numpy()


class Squares(keras.regularizers.Regularizer):
    """A regularizer that dualadam knows nothing of, so its gradient is dense."""

    def __call__(self, x):
        return tf.nn.l2_loss(x)

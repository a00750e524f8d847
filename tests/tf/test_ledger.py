"""At real sizes, a table takes the step that its prices favour, and the result stays the same."""

import numpy as np
import pytest
import tensorflow as tf

from tests.tf.helpers import worst_error
from tests.tf.test_lazify import ADAM, KERAS_2, KERAS_3, LEGACY, step_of_the_table, versions

pytestmark = pytest.mark.slow
ROWS, WIDTH = 30_000, 32


class Loop:
    """Its step is traced once, for batches of any size."""

    def __init__(self, version, is_lazy, is_xla=False, name="Adam", options=ADAM):
        version.keras.utils.set_random_seed(0)
        table = version.keras.layers.Embedding(ROWS, WIDTH, name="words")
        ids = version.keras.Input((), dtype="int32")
        self.model = version.keras.Model(ids, table(ids))
        self.initial = self.model.get_weights()
        optimizer = getattr(version.optimizers, name)(2.0**-9, **options)
        self.optimizer = version.lazify(optimizer) if is_lazy else optimizer
        self.step = tf.function(self._step, [tf.TensorSpec([None], tf.int32)], jit_compile=is_xla)
        self.random = np.random.default_rng(0)

    def _step(self, ids):
        variables = self.model.weights
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((self.model(ids) - 1) ** 2)
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    def train(self, steps, batch, then=lambda loop: None):
        for _ in range(steps):
            self.step(self.random.integers(ROWS, size=batch).astype("int32"))
            then(self)

    def assert_like(self, stock):
        weights = self.model.get_weights(), stock.model.get_weights()
        assert worst_error(*weights, self.initial) <= 1e-5
        assert (
            self.step.experimental_get_tracing_count()
            == stock.step.experimental_get_tracing_count()
        )


def train(loops, *arguments):
    for loop in loops:
        loop.train(*arguments)
    return step_of_the_table(loops[0])


@pytest.mark.parametrize(
    ("version", "is_xla", "other"),
    [
        (KERAS_3, False, "dense"),
        (KERAS_3, True, "stock"),
        (KERAS_2, False, "dense"),
        (KERAS_2, True, "stock"),
        (LEGACY, True, "stock"),
    ],
    ids=["keras 3", "keras 3, xla", "keras 2", "keras 2, xla", "legacy, xla"],
)
def test_a_table_leaves_while_its_batches_cover_it(version, is_xla, other):
    loops = ours, stock = [Loop(version, is_lazy, is_xla) for is_lazy in (True, False)]
    assert train(loops, 3, 16) == "lazy"
    assert train(loops, 12, ROWS) == f"{other}  at its size and batch, a lazy step is no faster"
    ours.assert_like(stock)


@versions("keras 3", "keras 2")
def test_it_leaves_while_it_is_read_after_each_step_and_comes_back(version):
    options = ADAM | {"weight_decay": 0.125}
    loops = ours, stock = [Loop(version, x, False, "AdamW", options) for x in (True, False)]
    assert "is read so often" in train(loops, 8, 16, lambda loop: loop.model.get_weights())
    for _ in range(40):
        if train(loops, 50, 16) == "lazy":
            break
    assert train(loops, 20, 16) == "lazy"
    ours.assert_like(stock)


@pytest.mark.parametrize(
    ("version", "name"), [(KERAS_3, "SGD"), (KERAS_2, "Adagrad")], ids=["SGD", "Adagrad"]
)
def test_a_stock_step_that_is_sparse_is_left_alone(version, name):
    loops = ours, stock = [Loop(version, x, False, name, {}) for x in (True, False)]
    assert train(loops, 3, 16) == "stock  the stock step already keeps to its batch"
    ours.assert_like(stock)

"""Under catch-up, every read of a table gives the dense optimizer's result."""

import copy
import functools
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import dualadam
from dualadam.tf import LazyAdamW
from tests.tf.helpers import assert_same, compiled, data, fit, stored, worst_error
from tests.tf.test_catch_up import BETAS, DenseAdamW, assert_close, halfway, pair

ROWS, OPTIONS = 60, {"learning_rate": 0.05, "weight_decay": 0.1, "epsilon": 1e-2, **BETAS}
pytestmark = pytest.mark.usefixtures("any_keras_size")
not_lazy = pytest.mark.filterwarnings("ignore:Each step visits")


class Net(keras.Model):
    """An Embedding, and a table and a bias that no layer looks up."""

    def __init__(self, words=None):
        super().__init__()
        random = np.random.default_rng(0)
        self.words = words or keras.layers.Embedding(ROWS, 4)
        self.words.build((None,))
        self.out = self.add_weight(shape=(ROWS, 4), name="out")
        self.bias = self.add_weight(shape=(ROWS,), name="bias")
        self.built = True
        self.set_weights([random.normal(0, 0.5, x.shape) for x in self.weights])


class Run:
    def __init__(self, lazy, mode="eager", words=None):
        self.net, self.mode, self.steps = Net(words), mode if lazy else "eager", 0
        self.initial = self.net.get_weights()
        self.optimizer = LazyAdamW(**OPTIONS, catch_up=True) if lazy else DenseAdamW(**OPTIONS)
        self.optimizer.attach(self.net) if lazy else self.optimizer.build(self.net.weights)

    def stepper(self, read):
        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((read(self.net, ids) - 1) ** 2)
            variables = self.net.trainable_variables
            pairs = zip(tape.gradient(loss, variables), variables, strict=True)
            self.optimizer.apply_gradients([x for x in pairs if x[0] is not None])

        return compiled(step, self.mode)

    def train(self, *steppers, steps=6):
        for _ in range(steps):
            for step in steppers:
                self.steps += 1
                step(tf.constant(np.random.default_rng(self.steps).integers(ROWS, size=4)))
        return self

    def error(self, dense):
        triples = zip(self.net.get_weights(), dense.net.get_weights(), self.initial, strict=True)
        moved = [x for x in triples if (x[1] != x[2]).any() or (x[0] != x[2]).any()]
        return worst_error(*zip(*moved, strict=True))

    def stale_rows(self, variable):
        """How many rows of the variable's own memory differ from what a read gives."""
        return int((stored(variable) != variable.numpy()).reshape(ROWS, -1).any(1).sum())


def sampled(loss):
    def read(net, ids):
        noise = (ids * 7 + 1) % ROWS, tf.ones((4, 1)), tf.ones(4)
        labels, hidden = (ids[:, None] * 3) % ROWS, net.words(ids)
        return loss(net.out, net.bias, labels, hidden, 4, ROWS, sampled_values=noise)

    return read


def sparse_ids(ids):
    return tf.SparseTensor([[0, 0], [0, 1], [1, 0], [1, 1]], ids, (2, 2))


def layer_call(net, ids):
    return net.words(ids)


def tied(net, ids):
    return net.words(ids) @ keras.ops.transpose(net.words.embeddings)


LOOKUPS = {
    "nce_loss": sampled(tf.nn.nce_loss),
    "sampled_softmax_loss": sampled(tf.nn.sampled_softmax_loss),
    "embedding_lookup": lambda net, ids: tf.nn.embedding_lookup(net.words.embeddings, ids),
    "gather": lambda net, ids: tf.gather(net.out, ids) * tf.gather(net.out.value, ids // 2),
    "take": lambda net, ids: keras.ops.take(net.out, ids - ROWS, axis=0),
    "ragged ids": lambda net, ids: net.words(tf.RaggedTensor.from_row_lengths(ids, [1, 3])).values,
    "sparse ids": lambda net, ids: net.words(sparse_ids(ids)),
    "in a branch": lambda net, ids: tf.cond(ids[0] > 9, *[lambda: net.words(ids)] * 2),
}
WHOLE = {
    "tied": tied,
    "arithmetic": lambda net, ids: tf.gather(net.words.embeddings * 2, ids),
    "matmul": lambda net, ids: tf.matmul(tf.one_hot(ids, ROWS), net.words.embeddings.value),
    "slice": lambda net, ids: net.words.embeddings[3:9] + net.words.embeddings.value[:6],
    "gather_nd": lambda net, ids: tf.gather_nd(net.words.embeddings.value, ids[:, None]),
}


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("read", LOOKUPS.values(), ids=LOOKUPS)
def test_a_lookup_is_right_and_lazy(read, mode):
    ours, dense = (x.train(x.stepper(read)) for x in (Run(True, mode), Run(False)))
    assert sum(map(ours.stale_rows, ours.net.weights)) > ROWS / 2
    assert ours.error(dense) <= 1e-5


@pytest.mark.slow
def test_nce_under_xla():
    read = LOOKUPS["nce_loss"]
    ours, dense = (x.train(x.stepper(read)) for x in (Run(True, "xla"), Run(False)))
    assert min(map(ours.stale_rows, ours.net.weights)) > 10
    assert ours.error(dense) <= 1e-5


@not_lazy
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("read", WHOLE.values(), ids=WHOLE)
def test_steps_that_read_the_table_whole_between_lazy_ones(read, mode):
    ours, dense = (
        x.train(x.stepper(layer_call), x.stepper(read), steps=3)
        for x in (Run(True, mode), Run(False))
    )
    assert ours.error(dense) <= 1e-5


def test_steps_that_leave_a_table_out(mode):
    """Keras does not touch a variable without a gradient, though the step count goes on."""

    def other(net, ids):
        return tf.gather(net.out, ids)

    ours, dense = Run(True, mode), Run(False)
    other(ours.net, [0])  # or the first step's graph would not expect that table to fall behind
    for run in (ours, dense):
        first, second = run.stepper(layer_call), run.stepper(other)
        run.train(first, first, second, steps=3)
    assert ours.error(dense) <= 1e-5


def test_a_table_without_a_gradient_is_not_written_at_every_step(monkeypatch):
    run, written = Run(True), []
    run.train(step := run.stepper(layer_call), steps=1)
    for name, size in (("AssignVariableOp", "value"), ("ResourceScatterUpdate", "indices")):

        def spy(op=getattr(tf.raw_ops, name), size=size, **inputs):  # noqa: B008
            written.append(inputs[size].shape[:1])
            op(**inputs)

        monkeypatch.setattr(tf.raw_ops, name, spy)
    run.train(step)
    assert written
    assert [ROWS] not in written


@pytest.mark.slow
def test_freezing_and_unfreezing_in_fit():
    ours, dense = pair()
    for made in (ours, dense):
        for seed, trainable in enumerate((True, False, True)):
            made.layers[0].trainable = trainable
            made.compile(made.optimizer, "mse", jit_compile=False)
            for batch in range(3):
                made.train_on_batch(*data(3, 3 * seed + batch))
    assert_close(ours.get_weights(), dense.get_weights())


@pytest.mark.parametrize("tie_weights", [False, True])
@pytest.mark.skipif(not hasattr(keras.layers, "ReversibleEmbedding"), reason="it is newer")
def test_reversible_embedding(tie_weights):
    def read(net, ids):
        return net.words(net.words(ids), reverse=True)

    ours, dense = (
        Run(lazy, "graph", keras.layers.ReversibleEmbedding(ROWS, 4, tie_weights))
        for lazy in (1, 0)
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        ours.train(ours.stepper(read)), dense.train(dense.stepper(read))
    assert sum("tied weights" in str(x.message) for x in caught) == tie_weights
    assert (ours.stale_rows(ours.net.words.embeddings) > 0) != tie_weights
    assert ours.error(dense) <= 1e-5


@pytest.mark.stacks
@pytest.mark.parametrize("kind", ["dense", "ragged", "sparse"])
def test_embed_reduce_of_keras_rs(kind):
    from keras_rs.layers import EmbedReduce

    def read(net, ids):
        ragged = tf.RaggedTensor.from_row_lengths(ids, [1, 3])
        bags = {"dense": tf.reshape(ids, (2, 2)), "ragged": ragged, "sparse": sparse_ids(ids)}
        return net.words(bags[kind])

    ours, dense = (Run(lazy, "graph", EmbedReduce(ROWS, 4)) for lazy in (True, False))
    ours.train(ours.stepper(read)), dense.train(dense.stepper(read))
    assert ours.stale_rows(ours.net.words.embeddings) > ROWS / 2
    assert ours.error(dense) <= 1e-5


def halve(net):
    net.words.embeddings.assign(net.words.embeddings * 0.5)


@pytest.mark.parametrize("traced", [False, True])
def test_a_write_lands_on_current_rows(traced):
    ours, dense = Run(True), Run(False)
    for run in (ours, dense):
        table, step = run.net.words.embeddings, run.stepper(layer_call)
        run.train(step)
        compiled(functools.partial(halve, run.net), "graph" if traced else "eager")()
        run.train(step)
        table.value.scatter_nd_update([[7]], tf.ones((1, 4)))
        run.train(step)
    assert ours.error(dense) <= 1e-5


def test_a_function_that_was_traced_before_attaching_finds_the_table_current():
    ours, dense, ids = Run(False), Run(False), tf.range(ROWS)
    early = tf.function(lambda: ours.net.words(ids))
    early()
    ours.optimizer = LazyAdamW(**OPTIONS, catch_up=True)
    ours.optimizer.attach(ours.net)
    for _ in range(2):
        ours.train(ours.stepper(layer_call)), dense.train(dense.stepper(layer_call))
        assert "lazy" in ours.optimizer.report()
        np.testing.assert_allclose(early(), dense.net.words(ids), atol=1e-6)
    ours.train(ours.stepper(layer_call)), dense.train(dense.stepper(layer_call))
    assert ours.stale_rows(ours.net.words.embeddings) > ROWS / 2
    assert ours.error(dense) <= 1e-5


def test_reads_through_the_handle_and_as_an_argument():
    run, dense, ids = Run(True), Run(False), tf.range(ROWS)
    table, rows = run.net.words.embeddings, tf.function(lambda x: tf.gather(x, ids))

    def raw():
        return tf.raw_ops.ResourceGather(resource=table.handle, indices=ids, dtype=tf.float32)

    for read in (raw, tf.function(raw), lambda: rows(table), lambda: rows(table.value)):
        for _ in range(2):  # the second time, a function has been traced already
            run.train(run.stepper(layer_call)), dense.train(dense.stepper(layer_call))
            np.testing.assert_allclose(read(), dense.net.words.embeddings, atol=1e-5)


def test_detach_leaves_the_model_plain_and_current():
    ours, dense = Run(True, "graph"), Run(False)
    step = ours.stepper(layer_call)
    ours.train(step), dense.train(dense.stepper(layer_call))
    assert_same([copy.deepcopy(ours.net.words.embeddings)], [ours.net.words.embeddings])
    ours.optimizer.detach()
    assert [type(x) for x in ours.net.weights] == [keras.Variable] * 3
    assert type(ours.net.out.value) is type(tf.Variable(0))
    ours.train(step), dense.train(dense.stepper(layer_call))
    assert ours.stale_rows(ours.net.words.embeddings) > ROWS / 2
    assert ours.error(dense) <= 1e-5


def test_after_uninstall_a_step_that_xla_has_compiled_leaves_no_row_behind():
    ours, dense = Run(True, "xla"), Run(False)
    ours.train(step := ours.stepper(layer_call)), dualadam.uninstall(), ours.train(step)
    assert ours.error(dense.train(dense.stepper(layer_call), steps=12)) <= 1e-5


def test_within_a_branch_it_leaves_no_row_behind():
    def stepper(run):
        inner = run.stepper(layer_call)
        branch = lambda ids: tf.cond(ids[0] >= 0, lambda: (inner(ids), 0)[1], lambda: 0)  # noqa: E731
        return tf.function(branch, jit_compile=True)

    ours, dense = Run(True, "graph"), Run(False, "graph")
    ours.train(step := stepper(ours)), dualadam.uninstall(), ours.train(step)
    dense.train(step := dense.stepper(layer_call)), dense.train(step)
    assert ours.error(dense) <= 1e-5


@pytest.mark.slow
def test_lora_and_a_stock_optimizer_afterwards():
    results = []
    for made in halfway(*pair()):
        made.compile(keras.optimizers.SGD(0.1), "mse")
        made.train_on_batch(*data(3))
        keras.utils.set_random_seed(0)
        made.layers[0].enable_lora(2)
        made.compile(keras.optimizers.SGD(0.1), "mse")
        before = made.layers[0](np.arange(40))
        fit(made)
        results.append(made.layers[0](np.arange(40)))
        assert np.abs(results[-1] - before).max() > 1e-3
    np.testing.assert_allclose(*results, atol=1e-5)


def test_one_tower_exports_with_current_rows_and_without_the_optimizer(tmp_path):
    (ours, dense), ids = halfway(*pair()), keras.Input((), dtype="int32")
    keras.Model(ids, ours.layers[0](ids)).export(tmp_path / "tower", verbose=False)
    served = tf.saved_model.load(tmp_path / "tower")
    np.testing.assert_allclose(served.serve(tf.range(40)), dense.get_weights()[0], atol=1e-6)
    assert len(served.serve.concrete_functions[0].captured_inputs) == 1


def test_a_checkpoint_of_the_weights_alone(tmp_path):
    ours, dense = halfway(*pair())
    paths = [tf.train.Checkpoint(w=x.weights[0]).write(tmp_path / x.name) for x in (ours, dense)]
    halfway(ours, dense)
    for made, path in zip((ours, dense), paths, strict=True):
        tf.train.Checkpoint(w=made.weights[0]).read(path)
    assert_close(*(x.get_weights() for x in halfway(ours, dense)))

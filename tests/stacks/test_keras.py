"""Inside the libraries that build on Keras, and beside Addons."""

import re

import numpy as np
import pytest

from benchmarks.libraries import IN_KERAS
from tests.conftest import run_python


@pytest.mark.stacks
def test_only_the_import_changes_and_addons_files_resume(tmp_path):
    for part in ("with_addons", "without_addons"):
        run_python("-m", "tests.stacks.addons_worker", part, tmp_path, TF_USE_LEGACY_KERAS=1)


@pytest.mark.stacks
@pytest.mark.parametrize("script", IN_KERAS)
def test_an_unedited_script_gives_the_stock_result(script, tmp_path):
    # With ReLU, the last bit of a weight can switch a unit off, after which no two runs compare.
    options = "--rows 100000 --steps 20 --activation tanh --with-initial --save"
    command = f"-m examples.libraries.{script} {options}"

    def run(*launcher):
        printed = run_python(*launcher, *command.split(), tmp_path / "run").stderr
        return *np.load(tmp_path / "run.npz").values(), printed

    expected, initial, _ = run()
    ours, _, printed = run("-m", "dualadam", "run")
    # DeepCTR's regularizers move every row.
    step = "dense  its regularizer takes one pass" if "deepctr" in script else "lazy"
    assert re.search(rf"\(100000, \d\d\) +{step}", printed), printed
    # Stock Adam computes `1 - 0.999**step` in float32, so its step size is no more exact than this.
    rounding = 2.0**-24 / 1e-3
    assert np.linalg.norm(ours - expected) <= rounding * np.linalg.norm(expected - initial)


@pytest.mark.stacks
def test_the_wrappers_of_addons():
    """Around our optimizer, each gives what it gives around Addons' own."""
    code = """
        import numpy as np, tensorflow as tf, tensorflow_addons as tfa
        from dualadam.tf.legacy import LazyAdam
        from tests.tf.test_legacy import fit, model
        wrappers = tfa.optimizers.Lookahead, tfa.optimizers.MovingAverage, tfa.optimizers.SWA
        makers = [lambda kind, wrap=wrap: wrap(kind(0.01)) for wrap in wrappers]
        makers.append(lambda kind: tfa.optimizers.extend_with_decoupled_weight_decay(kind)(0.1))

        class Theirs(tfa.optimizers.LazyAdam):  # Addons' own class refuses what the last passes it.
            def _resource_apply_sparse(self, grad, var, indices, apply_state=None):
                return super()._resource_apply_sparse(grad, var, indices)

        for make in makers:
            ours, theirs = (fit(model(make(x))) for x in (LazyAdam, Theirs))
            np.testing.assert_allclose(ours[0], theirs[0], atol=1e-6)

        table = tf.Variable(tf.ones((2, 1)))
        decaying = tfa.optimizers.extend_with_decoupled_weight_decay(LazyAdam)
        optimizer = decaying(0.5, learning_rate=0.01)
        optimizer.apply_gradients([(tf.IndexedSlices(tf.ones((1, 1)), tf.constant([1])), table)])
        np.testing.assert_allclose(table[:, 0], [1, 0.49], atol=1e-6)
    """
    run_python(code, TF_USE_LEGACY_KERAS=1)


RETRIEVAL = """
import sys, numpy as np, tensorflow as tf, tensorflow_recommenders as tfrs
tf.keras.utils.set_random_seed(0)
users, movies = (tf.keras.layers.Embedding(rows, 32) for rows in (50_000, 20_000))
candidates = tf.data.Dataset.range(20_000).batch(4096).map(movies)

class Towers(tfrs.Model):
    def __init__(self):
        super().__init__()
        self.users, self.movies = users, movies
        self.task = tfrs.tasks.Retrieval(metrics=tfrs.metrics.FactorizedTopK(candidates))

    def compute_loss(self, batch, training=False):
        return self.task(users(batch[0]), movies(batch[1]), compute_metrics=not training)

ids = np.random.default_rng(0).zipf(1.2, (2, 640)) % 20_000
pairs = tf.data.Dataset.from_tensor_slices(tuple(ids)).batch(64)
model = Towers()
model.compile(optimizer=tf.keras.optimizers.Adam(0.01, epsilon=1e-3))
history = model.fit(pairs, validation_data=pairs.take(1), epochs=2, verbose=0).history
vectors = np.concatenate(list(candidates))
np.savez(sys.argv[1], history["loss"], history["val_loss"], vectors, *users.get_weights())
"""


@pytest.mark.stacks
def test_retrieval_with_candidates_from_a_dataset(tmp_path):
    """As in Recommenders' tutorial. Only the table that the dataset reads must stay current."""
    run_python("-c", RETRIEVAL, tmp_path / "stock", TF_USE_LEGACY_KERAS=1)
    launcher = "-m", "dualadam", "run", "-c", RETRIEVAL
    printed = run_python(*launcher, tmp_path / "ours", TF_USE_LEGACY_KERAS=1).stderr
    assert re.search(r"\(50000, 32\) +lazy", printed), printed
    assert re.search(r"\(20000, 32\) +stock +a `tf.data` pipeline reads it", printed), printed
    ours, stock = (np.load(tmp_path / f"{name}.npz").values() for name in ("ours", "stock"))
    for actual, expected in zip(ours, stock, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)

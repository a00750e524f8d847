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
    command = f"-m examples.libraries.{script} --rows 100000 --steps 20 --with-initial --save"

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
        for make in makers:
            ours, theirs = (fit(model(make(x))) for x in (LazyAdam, tfa.optimizers.LazyAdam))
            np.testing.assert_allclose(ours[0], theirs[0], atol=1e-6)

        table = tf.Variable(tf.ones((2, 1)))
        decaying = tfa.optimizers.extend_with_decoupled_weight_decay(LazyAdam)
        optimizer = decaying(0.5, learning_rate=0.01)
        optimizer.apply_gradients([(tf.IndexedSlices(tf.ones((1, 1)), tf.constant([1])), table)])
        np.testing.assert_allclose(table[:, 0], [1, 0.49], atol=1e-6)
    """
    run_python(code, TF_USE_LEGACY_KERAS=1)

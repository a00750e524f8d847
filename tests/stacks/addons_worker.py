"""A TensorFlow Recommenders model under Addons and under us. Needs TF_USE_LEGACY_KERAS=1."""

import sys

import numpy as np
import tensorflow as tf

(CPU,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(CPU, [tf.config.LogicalDeviceConfiguration()] * 2)

import tensorflow_recommenders as tfrs

from dualadam.tf import legacy
from tests.support.cases import TOLERANCE
from tests.support.oracles import relative_error

OPTIONS = {"learning_rate": 0.05, "epsilon": 1e-3, "decay": 0.01}


class TwoTowers(tfrs.Model):
    def __init__(self):
        super().__init__()
        self.users, self.items = tower(0), tower(1)
        self.task = tfrs.tasks.Retrieval()

    def compute_loss(self, pairs, training=False):
        return self.task(self.users(pairs[:, 0]), self.items(pairs[:, 1]), compute_metrics=False)


def tower(seed):
    layers = tf.keras.layers
    made = tf.keras.Sequential(
        [tf.keras.Input(()), layers.Embedding(200, 8), layers.Dense(4, use_bias=False)]
    )
    random = np.random.default_rng(seed)
    made.set_weights([random.normal(0, 0.3, x.shape) for x in made.weights])
    return made


def batches(seed):
    return (200 * np.random.default_rng(seed).random((96, 2)) ** 2).astype("int64")


def built(make, mode="graph"):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]) if mode == "mirrored" else None
    with (strategy or tf.distribute.get_strategy()).scope():
        made = TwoTowers()
        made.compile(make(**OPTIONS), jit_compile=mode == "xla")
    return made


def fit(made, seed=0):
    made.fit(tf.data.Dataset.from_tensor_slices(batches(seed)).batch(16), verbose=0)
    return made.get_weights()


def fit_tower(made, seed):
    made.fit(batches(seed)[:, 0], np.ones((96, 4)), 16, shuffle=False, verbose=0)
    return made.get_weights()


def assert_close(actual, expected, initial):
    assert max(map(relative_error, actual, expected, initial)) <= TOLERANCE


def with_addons(folder):
    import tensorflow_addons as tfa

    initial = TwoTowers().get_weights()
    for mode in ("graph", "xla", "mirrored"):
        ours, theirs = (built(x.LazyAdam, mode) for x in (legacy, tfa.optimizers))
        assert_close(fit(ours), fit(theirs), initial)

    theirs = built(tfa.optimizers.LazyAdam)
    fit(theirs), theirs.optimizer.beta_1.assign(0.5)
    tf.train.Checkpoint(theirs).write(f"{folder}/checkpoint")
    np.savez(f"{folder}/checkpoint.npz", *fit(theirs, 1))
    (single := tower(0)).compile(tfa.optimizers.LazyAdam(**OPTIONS), "mse")
    fit_tower(single, 0), single.save(f"{folder}/model.h5")
    np.savez(f"{folder}/model.npz", *fit_tower(single, 1))


def without_addons(folder):
    ours, initial = built(legacy.LazyAdam), TwoTowers().get_weights()
    status = tf.train.Checkpoint(ours).read(f"{folder}/checkpoint")
    assert_close(fit(ours, 1), np.load(f"{folder}/checkpoint.npz").values(), initial)
    status.assert_consumed()
    single = tf.keras.models.load_model(f"{folder}/model.h5")
    assert type(single.optimizer) is legacy.LazyAdam
    assert_close(fit_tower(single, 1), np.load(f"{folder}/model.npz").values(), initial)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])

"""One process of the TensorFlow tests. It checks itself against one replica on the whole batch."""

import os
import pathlib
import signal
import sys

import keras
import numpy as np
import tensorflow as tf

from dualadam.tf import LazyAdam, LazyMomentum, LossScaleOptimizer
from tests.support.cases import TOLERANCE
from tests.tf.helpers import assert_same, data, fit, model, variable, worst_error
from tests.tf.test_catch_up import DenseAdamW

OPTIONS = {"learning_rate": 0.1, "epsilon": 1e-2, "global_clipnorm": 1.0, "weight_decay": 0.1}


def copies(strategy, variables):
    per_variable = (strategy.experimental_local_results(x.value) for x in variables)
    return [[x.numpy() for x in replica] for replica in zip(*per_variable, strict=True)]


def mirrored():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for make in (
        lambda: LazyAdam(**OPTIONS),
        lambda: LazyAdam(**OPTIONS, gradient_accumulation_steps=2, rowwise=True),
        lambda: LazyAdam(**OPTIONS, use_ema=True, ema_overwrite_frequency=2),
        lambda: LossScaleOptimizer(LazyAdam(**OPTIONS, bias_correction="row")),
    ):
        with strategy.scope():
            made = model(make())
        initial = made.get_weights()
        assert worst_error(fit(made), fit(model(make())), initial) <= TOLERANCE
        assert_same(made.get_weights()[0][30:], initial[0][30:])
        assert_same(*copies(strategy, made.variables + made.optimizer.variables))

    with strategy.scope():
        made = model(LazyAdam(**OPTIONS, catch_up=True))
    made.optimizer.attach(made)
    assert worst_error(fit(made), fit(model(DenseAdamW(**OPTIONS))), initial) <= TOLERANCE
    assert_same(*copies(strategy, made.variables))

    for wrapper in (LossScaleOptimizer, keras.optimizers.LossScaleOptimizer):
        with strategy.scope():
            table, optimizer = variable(4, 1), wrapper(LazyMomentum(1, 0), initial_scale=4.0)
            optimizer.build([table])
        check_overflow(strategy, table, optimizer)


def check_overflow(strategy, table, optimizer):
    """An overflow on the second replica alone skips the step on both."""

    def step(second):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        values = tf.where(tf.equal(replica, 1), second, 1.0) * tf.ones((1, 1))
        optimizer.apply([tf.IndexedSlices(values, tf.constant([2]), tf.constant([4, 1]))], [table])

    run, before = tf.function(lambda x: strategy.run(step, (x,))), table.numpy()
    run(tf.constant(np.inf))
    for replica in copies(strategy, [table]):
        assert_same(replica, [before])
    run(tf.constant(3.0))
    for (after,) in copies(strategy, [table]):
        np.testing.assert_allclose((after - before).ravel(), [0, 0, -2, 0], atol=1e-6)


def custom_step(made, optimizer, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((made(x) - y) ** 2) / 8
    optimizer.apply(tape.gradient(loss, made.trainable_variables), made.trainable_variables)


def expected_weights():
    made, optimizer = model("sgd"), LazyAdam(**OPTIONS)
    initial = made.get_weights()
    for step in range(6):
        custom_step(made, optimizer, *data(8, seed=step))
    return made.get_weights(), initial


def multi_worker():
    """Trains to step 6 from the last checkpoint. Worker 1 dies at step DIE_AT."""
    options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=30)
    strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    worker, folder = strategy.cluster_resolver.task_id, pathlib.Path(sys.argv[2])
    with strategy.scope():
        made, optimizer = model("sgd"), LazyAdam(**OPTIONS)
        optimizer.build(made.trainable_variables)
        table, scaled = variable(4, 1), LossScaleOptimizer(LazyMomentum(1, 0), initial_scale=4.0)
        scaled.build([table])
    check_overflow(strategy, table, scaled)
    checkpoint = tf.train.Checkpoint(model=made, optimizer=optimizer)
    checkpoint.restore(tf.train.latest_checkpoint(folder / "0"))
    run = tf.function(lambda *xy: strategy.run(lambda *xy: custom_step(made, optimizer, *xy), xy))
    done = int(optimizer.iterations.numpy())
    for step in range(done, 6):
        if (str(step), worker) == (os.environ.get("DIE_AT"), 1):
            os.kill(os.getpid(), signal.SIGKILL)
        cut = 0 if step == 1 else 3  # uneven shares, and once an empty one
        run(*(np.split(x, [cut])[worker] for x in data(8, seed=step)))
        if step == 2:
            checkpoint.save(folder / str(worker) / "step")
    assert worst_error(made.get_weights(), *expected_weights()) <= TOLERANCE
    np.savez(folder / f"final-{worker}.npz", done, *made.get_weights())


class Sharded(tf.Module):
    """The same model with its table in row shards, which Keras layers cannot hold."""

    def __init__(self, weights):
        def initializer(shape, dtype, partition_shape, partition_offset):
            return tf.slice(weights[0], partition_offset, partition_shape)

        self.a_table = tf.Variable(
            lambda **part: initializer(None, None, **part), shape=(40, 3), dtype=tf.float32
        )
        self.b_kernel, self.c_bias = map(tf.Variable, weights[1:])

    def __call__(self, ids):
        rows = tf.nn.embedding_lookup(self.a_table, ids)
        return tf.reshape(rows, (-1, 12)) @ self.b_kernel + self.c_bias


def parameter_servers():
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type != "chief":
        tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id).join()
    expected, initial = expected_weights()
    partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(200, max_shards=2)
    strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        made, optimizer = Sharded(initial), LazyAdam(**OPTIONS)
        optimizer.build(made.trainable_variables)
    shards = made.a_table.variables
    assert len({shard.device for shard in shards}) == 2
    assert [x.value.device for x in optimizer.variables[2:6:2]] == [x.device for x in shards]

    @tf.function
    def run(*xy):
        strategy.run(lambda *xy: custom_step(made, optimizer, *xy), xy)

    for step in range(6):
        coordinator.schedule(run, tuple(map(tf.constant, data(8, seed=step))))
        coordinator.join()
    weights = [tf.concat(shards, 0).numpy(), made.b_kernel.numpy(), made.c_bias.numpy()]
    assert worst_error(weights, expected, initial) <= TOLERANCE
    assert_same(weights[0][30:], initial[0][30:])


if __name__ == "__main__":
    globals()[sys.argv[1]]()

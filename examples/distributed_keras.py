"""`fit` under MirroredStrategy: on every GPU, or else on two halves of the CPU."""

import keras
import numpy as np
import tensorflow as tf

from dualadam.tf import LazyAdam


def main() -> None:
    devices = None
    if not tf.config.list_physical_devices("GPU"):
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        devices = ["CPU:0", "CPU:1"]

    with tf.distribute.MirroredStrategy(devices).scope():
        layers = keras.layers.Embedding(1_000_000, 16), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
        model.compile(LazyAdam(0.02, global_clipnorm=1.0), "mse")

    ids = np.random.default_rng(0).zipf(1.2, 50_000) % 1_000_000
    history = model.fit(ids, ids % 5.0, batch_size=512, epochs=4, verbose=0)
    for epoch, loss in enumerate(history.history["loss"], start=1):
        print(f"epoch {epoch}  loss {loss:.3f}")


if __name__ == "__main__":
    main()

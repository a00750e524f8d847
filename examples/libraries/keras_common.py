"""The harness of the scripts for Keras."""

import argparse
import time
from typing import Any

import numpy as np
import tensorflow as tf

from examples.libraries.experiment import BaseExperiment


class Experiment(BaseExperiment):
    def __init__(self, keras: Any, steps: int = 100, rows: int = 1_000_000) -> None:
        """`keras` is the module of either version."""
        parser = argparse.ArgumentParser()
        parser.add_argument("--activation", default="relu", help="that of DeepCTR's hidden layers")
        super().__init__(parser, steps, rows)
        self._keras = keras
        keras.utils.set_random_seed(0)

    def fit(self, model: Any, x: dict[str, np.ndarray], y: np.ndarray | None, batch: int) -> None:
        initial, ends = model.get_weights() if self.options.with_initial else [], []
        watch = self._keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
        )
        options = tf.data.Options()
        options.autotune.enabled = False  # its thread can hold up the end of `fit` for seconds
        data = tf.data.Dataset.from_tensor_slices(x if y is None else (x, y)).batch(batch)
        history = model.fit(data.with_options(options), verbose=0, callbacks=[watch]).history
        self.print_figures(ends, time.perf_counter() - ends[-1], {"loss": history["loss"][-1]})
        if self.file:
            flat = (np.concatenate([[], *map(np.ravel, x)]) for x in (model.get_weights(), initial))
            np.savez(self.file, *flat)

"""The measurements behind the ledger's prices for Keras, which `dualadam.tf.core.prices` holds."""

import importlib
import os
import statistics
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from benchmarks.harness import Record, keep_freed_memory, timed

WIDTH = 32
_random = np.random.default_rng(0)


class _Loop:
    """A step that is little more than its lookups and its optimizer."""

    def __init__(
        self, version: str, name: str, is_xla: bool, kind: str, rows: int, tables: int = 1
    ) -> None:
        """`kind` is "lazy", "dense", "stock", or "none" for a step that only finds gradients."""
        keras = importlib.import_module(version)
        self._layers = [keras.layers.Embedding(rows, WIDTH) for _ in range(tables)]
        for layer in self._layers:
            layer.build((None,))
        self._variables = [layer.embeddings for layer in self._layers]
        self._kind = kind
        self.optimizer = getattr(keras.optimizers, name)()
        if kind in ("lazy", "dense"):
            package = "dualadam.tf" if version == "keras" else "dualadam.tf.legacy"
            importlib.import_module(package).lazify(self.optimizer)
        self._step = tf.function(self._take_step, jit_compile=is_xla)

    def _take_step(self, ids: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.add_n([tf.reduce_sum(layer(ids) ** 2) for layer in self._layers])
        grads = tape.gradient(loss, self._variables)
        if self._kind != "none":
            self.optimizer.apply_gradients(zip(grads, self._variables, strict=True))
        return loss

    def microseconds(self, entries: int, among: int, then: Callable[[], object] = tuple) -> float:
        def step() -> float:
            ids = tf.constant(_random.integers(among, size=entries))
            return timed(lambda: (self._step(ids), then()))

        step()
        if self._kind == "dense":  # A table that a dataset reads keeps its gate closed.
            tf.data.Dataset.range(1).map(lambda x: [layer(x) for layer in self._layers])
        return 1e6 * statistics.median([step() for _ in range(30)])


def _record(version: str, name: str, is_xla: bool) -> Record:
    def loop(kind: str, rows: int, tables: int = 1) -> _Loop:
        return _Loop(version, name, is_xla, kind, rows, tables)

    def for_each_element(kind: str, rows: int) -> float:
        return 1e3 * (loop(kind, rows).microseconds(16, rows) - bare) / (rows * WIDTH)

    bare = loop("none", 100).microseconds(16, 100)
    one, eight = (loop("lazy", 1000, tables).microseconds(16, 1000) for tables in (1, 8))
    lazy = loop("lazy", 200_000)
    few = lazy.microseconds(16, 200_000)
    repeated = lazy.microseconds(8192, 16)
    distinct = lazy.microseconds(8192, 200_000)
    without = loop("none", 100).microseconds(8192, 16)
    flushed = lazy.microseconds(16, 200_000, lazy.optimizer.flush)
    return {
        "version": version,
        "optimizer": name,
        "mode": "xla" if is_xla else "graph",
        "stock ns": for_each_element("stock", 100_000),
        "large": for_each_element("stock", 400_000),
        "dense µs": loop("dense", 100).microseconds(16, 100) - bare,
        "dense ns": for_each_element("dense", 100_000),
        "dense, large": for_each_element("dense", 400_000),
        "lazy µs": one - bare,
        "a further table": (eight - one) / 7,
        "at 200,000 rows": few - bare,
        "entry ns": 1e3 * ((repeated - without) - (few - bare)) / (8192 * WIDTH),
        "row ns": 1e3 * (distinct - repeated) / (8192 * WIDTH),
        "flush ns": 1e3 * (flushed - few) / (200_000 * WIDTH),
    }


def keras_prices() -> Iterator[Record]:
    """What each part of a step adds: in microseconds, or in nanoseconds for each element of the
    table or of the batch. A large table has 51 MB."""
    os.environ["DUALADAM"] = "always"
    warnings.filterwarnings("ignore", "Each step visits")
    keep_freed_memory()
    for version in ("keras", "tf_keras"):
        for name in ("Adam", "RMSprop", "Lion"):
            for is_xla in (False, True):
                yield _record(version, name, is_xla)

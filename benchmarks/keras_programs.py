"""Small Keras programs, in either version, for comparing steps with and without `lazify`."""

import dataclasses
import importlib
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.harness import Record, draw_ids

TURN = 20  # steps that a program takes in one turn, so that it meets its own caches


@dataclasses.dataclass(frozen=True)
class Case:
    rows: int
    width: int
    ids: int  # for each table, in one step
    optimizer: str = "Adam"
    version: str = "keras"  # or "tf_keras", or "legacy" for the older optimizers of that
    mode: str = "graph"  # or "eager" or "xla"
    tables: int = 1
    pattern: str = "uniform"
    # "fit"; "loop" under `tf.function`; "shared", for two models that share their tables and take
    # turns; "predict", which alternates with steps; "evaluate", after a few steps; "tied" weights.
    program: str = "fit"

    def describe(self) -> Record:
        size = f"{self.tables} x {self.rows:,} x {self.width}"
        names = "version", "optimizer", "mode", "program", "pattern", "ids"
        return {"tables": size, **{name: getattr(self, name) for name in names}}


LISTED = (
    Case(100, 8, 256),
    Case(6040, 64, 256, tables=2),
    Case(20_000, 16, 512, tables=8),
    Case(50_000, 32, 256, version="tf_keras"),
    Case(500_000, 32, 256, program="loop"),
    Case(500_000, 32, 256, program="loop", version="tf_keras"),
    Case(500_000, 32, 256, "AdamW", mode="xla"),
    Case(200_000, 32, 256, version="legacy", mode="xla"),
    Case(200_000, 32, 256, mode="eager"),
    Case(10_000, 32, 256, mode="eager"),
    Case(4096, 128, 6144),
    Case(4096, 128, 6144, version="tf_keras", pattern="zipf"),
    Case(4096, 128, 6144, mode="xla"),
    Case(4096, 128, 6144, version="tf_keras", mode="xla"),
    Case(50_000, 32, 64, program="shared"),
    Case(50_000, 32, 64, program="predict"),
    Case(50_000, 32, 1024, program="evaluate"),
    Case(20_000, 32, 64, program="tied"),
    Case(200_000, 32, 256, "SGD"),
    Case(200_000, 32, 256, "Adagrad", version="tf_keras"),
    Case(100_000, 32, 256, "RMSprop", version="tf_keras", mode="xla"),
    *(Case(100_000, 32, 256, name) for name in ("Ftrl", "Lion", "Nadam", "Adadelta")),
)


def drawn(count: int, seed: int) -> list[Case]:
    """So that the prices are not fitted to a list."""
    choose = random.Random(seed).choice
    optimizers = "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop", "SGD", "Ftrl", "Lion"
    cases = [
        Case(
            choose((3000, 10_000, 30_000, 100_000)),
            choose((8, 32, 64)),
            choose((64, 1024, 8192)),
            choose(optimizers),
            choose(("keras", "tf_keras")),
            choose(("graph", "graph", "xla")),
            choose((1, 1, 3)),
            choose(("uniform", "zipf")),
        )
        for _ in range(count)
    ]
    # XLA cannot compile Keras 3's own Adadelta on a sparse gradient.
    return [x for x in cases if (x.version, x.optimizer, x.mode) != ("keras", "Adadelta", "xla")]


def _of_any_size(*batch: tf.Tensor) -> tuple[tf.Tensor, ...]:
    return tuple(tf.compat.v1.placeholder_with_default(x, [None, x.shape[1]]) for x in batch)


class Program:
    """`turn` takes `TURN` steps, and returns the mean time of one."""

    def __init__(self, case: Case, is_lazy: bool) -> None:
        self.case = case
        self._is_lazy = is_lazy
        self._keras = importlib.import_module("keras" if case.version == "keras" else "tf_keras")
        layers = self._keras.layers
        self._tables = [layers.Embedding(case.rows, case.width) for _ in range(case.tables)]
        self.models = [self._model() for _ in range(2 if case.program == "shared" else 1)]
        self._traced_step = tf.function(self._step, jit_compile=case.mode == "xla")
        if case.program == "evaluate":
            self._fit(*self._batches(3))

    def _model(self) -> Any:
        keras = self._keras
        case = self.case
        ids = keras.Input((case.tables,), dtype="int32")
        vectors = [table(ids[:, number]) for number, table in enumerate(self._tables)]
        hidden = keras.layers.Concatenate()(vectors) if case.tables > 1 else vectors[0]
        if case.program == "tied":
            table = self._tables[0]
            scores = keras.layers.Lambda(lambda x: tf.matmul(x, table.embeddings, False, True))
            hidden = scores(hidden)[:, :8]
        model = keras.Model(ids, keras.layers.Dense(1)(hidden))
        modes = {"run_eagerly": case.mode == "eager", "jit_compile": case.mode == "xla"}
        model.compile(self._optimizer(), "mse", **modes)
        return model

    def _optimizer(self) -> Any:
        version = self.case.version
        classes = self._keras.optimizers.legacy if version == "legacy" else self._keras.optimizers
        optimizer = getattr(classes, self.case.optimizer)()
        if not self._is_lazy:
            return optimizer
        package = "dualadam.tf" if version == "keras" else "dualadam.tf.legacy"
        return importlib.import_module(package).lazify(optimizer)

    def _batches(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        case = self.case
        ids = draw_ids(case.pattern, case.rows, count * case.ids * case.tables).astype("int32")
        return ids.reshape(count, case.ids, case.tables), np.ones((count, case.ids, 1), "float32")

    def _step(self, ids: tf.Tensor, targets: tf.Tensor) -> None:
        (model,) = self.models
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(ids) - targets) ** 2)
        variables = model.trainable_variables
        model.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    def _fit(self, ids: np.ndarray, targets: np.ndarray) -> float:
        """Setting `fit` up takes longer than its steps, so only those count."""
        ends: list[float] = []
        watch = self._keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
        )
        options = tf.data.Options()
        options.autotune.enabled = False  # Its thread can hold up the end of `fit` for seconds.
        # As with arrays, the graph does not know the size of a batch.
        batches = tf.data.Dataset.from_tensor_slices((ids, targets)).map(_of_any_size)
        data = batches.with_options(options)
        self.models[0].fit(data, verbose=0, callbacks=[watch])
        return float(np.diff(ends).mean())

    def _one_batch(self) -> Callable[[np.ndarray, np.ndarray], object]:
        first = self.models[0]
        programs: dict[str, Callable[[np.ndarray, np.ndarray], object]] = {
            "loop": self._traced_step,
            "shared": lambda *batch: [model.train_on_batch(*batch) for model in self.models],
            "predict": lambda x, y: (first.train_on_batch(x, y), first.predict_on_batch(x)),
            "evaluate": lambda x, _: first.predict_on_batch(x),
        }
        return programs[self.case.program]

    def turn(self) -> float:
        if self.case.program in ("fit", "tied"):
            return self._fit(*self._batches(TURN + 1))
        take = self._one_batch()
        ids, targets = self._batches(TURN)
        start = time.perf_counter()
        for batch in zip(ids, targets, strict=True):
            take(*batch)
        return (time.perf_counter() - start) / TURN

    def kinds_of_step(self) -> str:
        lines = self.models[0].optimizer.report().splitlines()
        kinds = (x.partition(")")[2].split()[0] for x in lines if "/embeddings" in x)
        return ", ".join(sorted(set(kinds)))

"""Keras on the CPU: the same programs with and without `lazify`, which must never be slower."""

import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Record, keep_freed_memory
from benchmarks.keras_programs import LISTED, Case, Program, drawn


def compare(case: Case, seconds: float = 4) -> Record:
    programs = [Program(case, is_lazy=False), Program(case, is_lazy=True)]
    for program in programs * 2:
        program.turn()
    turns: list[np.ndarray] = []
    deadline = time.perf_counter() + seconds
    while len(turns) < 5 or time.perf_counter() < deadline:
        times = np.empty(2)
        for number in np.roll(range(2), len(turns)):
            times[number] = programs[number].turn()
        turns.append(times)
    stock, ours = np.stack(turns).T
    return {
        **case.describe(),
        "steps": programs[1].kinds_of_step(),
        "stock ms": 1e3 * float(np.median(stock)),
        "ratio": float(np.median(ours / stock)),
        "of totals": float(ours.sum() / stock.sum()),
    }


def keras_paired() -> Iterator[Record]:
    """Whole steps under `lazify`, over the stock optimizer's, in turns of twenty steps. The ratio
    is the median turn's. The variable SEED draws other random cases."""
    warnings.filterwarnings("ignore", "Each step visits")
    keep_freed_memory()
    return map(compare, [*LISTED, *drawn(10, seed=int(os.environ.get("SEED", 0)))])


_SCRIPT = """
import gc, time, numpy as np, tensorflow as tf, {version} as keras
tf.function(lambda x: x + 1)(tf.ones(()))  # TensorFlow's own first use is the same on both sides.
ids = np.random.default_rng(0).integers({rows}, size=(3, 256, 1))
gc.collect()  # or a full collection, which the imports have made due, would strike one side alone
start = time.perf_counter()
layers = keras.layers.Embedding({rows}, 32), keras.layers.Flatten(), keras.layers.Dense(1)
model = keras.Sequential([keras.Input((1,), dtype="int64"), *layers])
model.compile("adam", "mse", jit_compile={is_xla})
for batch in ids:
    model.train_on_batch(batch, batch % 2.0)
model.get_weights()
print(time.perf_counter() - start)
"""


def _seconds(script: str, *launcher: str) -> float:
    command = [sys.executable, *launcher, "-c", script]
    # An installed package has its bytecode, which here the first run writes.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.run(command, capture_output=True, check=True, env=environment).stdout)


def keras_startup() -> Iterator[Record]:
    """From making a model through three steps and a flush, in a fresh process: the seconds that
    `run` adds. Each figure is the median of three pairs."""
    cases = (100, False), (100_000, False), (100_000, True)
    for version in ("keras", "tf_keras"):
        for rows, is_xla in cases:
            script = _SCRIPT.format(version=version, rows=rows, is_xla=is_xla)
            pairs = [
                (_seconds(script), _seconds(script, "-m", "dualadam", "run")) for _ in range(3)
            ]
            yield {
                "version": version,
                "rows": rows,
                "mode": "xla" if is_xla else "graph",
                "stock s": statistics.median(stock for stock, _ in pairs),
                "added s": statistics.median(ours - stock for stock, ours in pairs),
            }

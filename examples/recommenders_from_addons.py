"""A TensorFlow Recommenders two-tower model, moved from Addons by changing one import.

    pip install tf-keras tensorflow-recommenders tfa-nightly
    python -m examples.recommenders_from_addons

Given a pair of words from Python's bundled documentation, the model retrieves the next word.
"""

import argparse
import os
import re
import time
import zlib
from pydoc_data.topics import topics

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # Recommenders and Addons are built on Keras 2
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs
from tensorflow_addons.optimizers import LazyAdam as AddonsLazyAdam

from dualadam.tf.legacy import LazyAdam  # the one line

QUERIES, WIDTH, BATCH, HELD_OUT = 1_000_000, 64, 512, 4096


def read_pairs() -> np.ndarray:
    """For each place in the text, the hash of two words, and the number of the next."""
    words = re.findall(r"[a-z]+", " ".join(topics.values()).lower())
    queries = [
        zlib.crc32(" ".join(words[i : i + 2]).encode()) % QUERIES for i in range(len(words) - 2)
    ]
    pairs = np.column_stack([queries, np.unique(words, return_inverse=True)[1][2:]])
    return np.random.default_rng(0).permutation(pairs)


class TwoTowers(tfrs.Model):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.queries, self.words = (
            tf.keras.layers.Embedding(
                rows, WIDTH, tf.keras.initializers.RandomUniform(seed=seed), name=name
            )
            for seed, (name, rows) in enumerate([("queries", QUERIES), ("words", words)])
        )
        every_word = tf.data.Dataset.range(words).batch(words).map(lambda x: (x, self.words(x)))
        candidates = tfrs.layers.factorized_top_k.Streaming(k=100).index_from_dataset(every_word)
        self.task = tfrs.tasks.Retrieval(
            metrics=tfrs.metrics.FactorizedTopK(candidates, ks=(10, 100))
        )

    def compute_loss(self, pairs: tf.Tensor, training: bool = False) -> tf.Tensor:
        towers = self.queries(pairs[:, 0]), self.words(pairs[:, 1])
        return self.task(*towers, candidate_ids=pairs[:, 1], compute_metrics=not training)


def run(name: str, optimizer: tf.keras.optimizers.legacy.Optimizer, epochs: int) -> str:
    pairs = read_pairs()
    held_out, training = (
        tf.data.Dataset.from_tensor_slices(x).batch(BATCH) for x in np.split(pairs, [HELD_OUT])
    )
    model = TwoTowers(int(pairs[:, 1].max()) + 1)
    model.compile(optimizer)
    model.fit(training.take(1), verbose=0)  # tracing is not timed
    start = time.perf_counter()
    model.fit(training, epochs=epochs, verbose=2)
    seconds = time.perf_counter() - start
    top_10, top_100, loss, *_ = model.evaluate(held_out, verbose=0)
    return f"{name:<10}{loss:>10.3f}{top_10:>8.4f}{top_100:>9.4f}{seconds:>9.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    epochs, ours = parser.parse_args().epochs, LazyAdam(0.01)
    lines = run("Addons", AddonsLazyAdam(0.01), epochs), run("dualadam", ours, epochs)
    print(f"\n{'':<10}      loss  top 10  top 100  seconds", *lines, "", ours.report(), sep="\n")


if __name__ == "__main__":
    main()

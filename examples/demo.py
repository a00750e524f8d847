"""Train one embedding model in PyTorch and in Keras, from the same weights and batches.

The model reads a few words of Python's bundled documentation and guesses their topic. As in
fastText, words and word pairs are hashed into a large table, of which a batch uses little.
"""

import os
import re
import statistics
import time
import zlib
from collections.abc import Callable
from pydoc_data.topics import topics

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # compare like with like

import keras
import numpy as np
import torch
from tqdm import tqdm

import dualadam.tf
import dualadam.torch

ROWS, WIDTH, WINDOW, BATCH, STEPS = 1_000_000, 32, 8, 512, 300
LR, EPS = 0.01, 1e-7
Step = Callable[[np.ndarray, np.ndarray], float]


def read_examples() -> tuple[np.ndarray, np.ndarray]:
    """For each window of words, the rows of its words and word pairs, and its topic."""
    windows, labels = [], []
    for label, text in enumerate(topics.values()):
        words = re.findall(r"\w+", text.lower())
        for start in range(0, len(words) - WINDOW, 2):
            window = words[start : start + WINDOW]
            grams = window + [" ".join(window[i : i + 2]) for i in range(WINDOW - 1)]
            windows.append([zlib.crc32(gram.encode()) % ROWS for gram in grams])
            labels.append(label)
    return np.array(windows), np.array(labels)


def torch_run(weights: list[np.ndarray], lazy: bool) -> tuple[Step, torch.Tensor, list]:
    table, kernel = (torch.nn.Parameter(torch.tensor(x)) for x in weights)
    if lazy:
        optimizers = [dualadam.torch.LazyAdam([table, kernel], LR, eps=EPS)]
    else:  # SparseAdam refuses dense parameters
        optimizers = [
            torch.optim.SparseAdam([table], LR, eps=EPS),
            torch.optim.Adam([kernel], LR, eps=EPS),
        ]

    def step(ids: np.ndarray, labels: np.ndarray) -> float:
        vectors = torch.nn.functional.embedding(torch.from_numpy(ids), table, sparse=True)
        loss = torch.nn.functional.cross_entropy(vectors.mean(1) @ kernel, torch.from_numpy(labels))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return step, table, optimizers


def keras_run(weights: list[np.ndarray], lazy: bool) -> tuple[Step, keras.Model]:
    model = keras.Sequential(
        [
            keras.Input((2 * WINDOW - 1,), dtype="int64"),
            keras.layers.Embedding(ROWS, WIDTH),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(len(topics), use_bias=False),
        ]
    )
    model.set_weights(weights)
    optimizer = (dualadam.tf.LazyAdam if lazy else keras.optimizers.Adam)(LR, epsilon=EPS)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def step(ids: np.ndarray, labels: np.ndarray) -> float:
        model.reset_metrics()
        return float(model.train_on_batch(ids, labels))

    return step, model


def train(name: str, step: Step, batches: list[tuple[np.ndarray, np.ndarray]]) -> str:
    losses, times = [], []
    for batch in tqdm(batches, f"{name:<18}", unit="step"):
        start = time.perf_counter()
        losses.append(step(*batch))
        times.append(time.perf_counter() - start)
    milliseconds = 1e3 * statistics.median(times)
    return f"{name:<18}{len(batches):>6}{losses[0]:>12.4f}{losses[-1]:>11.4f}{milliseconds:>10.2f}"


def main() -> None:
    ids, labels = read_examples()
    random = np.random.default_rng(0)
    batches = [(ids[rows], labels[rows]) for rows in random.integers(len(ids), size=(STEPS, BATCH))]
    shapes = (ROWS, WIDTH), (WIDTH, len(topics))
    weights = [0.05 * random.standard_normal(shape, np.float32) for shape in shapes]
    print(f"{len(ids):,} snippets, {len(topics)} topics, a {ROWS:,} x {WIDTH} table\n")

    torch_step, table, (optimizer,) = torch_run(weights, lazy=True)
    keras_step, model = keras_run(weights, lazy=True)
    lines = [
        train("dualadam, PyTorch", torch_step, batches),
        train("SparseAdam", torch_run(weights, lazy=False)[0], batches),
        train("dualadam, Keras", keras_step, batches),
        train("Keras Adam", keras_run(weights, lazy=False)[0], batches[:20]),  # too slow for more
    ]
    print(f"\n{'':<18} steps  first loss  last loss   ms/step", *lines, sep="\n")

    ours = table.detach().numpy()
    gap, moved = (np.abs(ours - other).max() for other in (model.get_weights()[0], weights[0]))
    print(f"\nPyTorch ran the {optimizer.kernel_used(table)} kernel; Keras ran scatter ops.")
    print(f"The two tables differ by at most {gap:.1e}, after moving by up to {moved:.2f}.")


if __name__ == "__main__":
    main()

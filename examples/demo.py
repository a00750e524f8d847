"""Train one stock model with dense and lazy optimizers, from the same weights and batches.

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
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # compare like with like

import keras
import numpy as np
import torch
from tqdm import tqdm

import dualadam.tf
import dualadam.torch

ROWS, WIDTH, WINDOW, BATCH, STEPS = 1_000_000, 32, 8, 512, 150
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


def torch_run(weights: list[np.ndarray], make: Callable) -> tuple[Step, torch.Tensor, Any]:
    """A stock model. Only the optimizer that `make` returns differs between the runs."""
    model = torch.nn.Sequential(
        torch.nn.EmbeddingBag(ROWS, WIDTH, mode="mean"), torch.nn.Linear(WIDTH, len(topics), False)
    )
    model.load_state_dict(
        {"0.weight": torch.tensor(weights[0]), "1.weight": torch.tensor(weights[1].T)}
    )
    optimizer = make(model.named_parameters())

    def step(ids: np.ndarray, labels: np.ndarray) -> float:
        loss = torch.nn.functional.cross_entropy(model(torch.tensor(ids)), torch.tensor(labels))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, model[0].weight, optimizer


def adam(params: Any) -> torch.optim.Adam:
    return torch.optim.Adam(params, LR, eps=EPS, fused=True)


def lazy_adam(params: Any) -> dualadam.torch.LazyAdam:
    return dualadam.torch.LazyAdam(params, LR, eps=EPS, auto_sparse=True)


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

    stock_step, stock, _ = torch_run(weights, adam)
    one_line_step, one_line, optimizer = torch_run(
        weights, lambda x: dualadam.torch.lazify(adam(x))
    )
    lazy_step, lazy, _ = torch_run(weights, lazy_adam)
    keras_step, model = keras_run(weights, lazy=True)
    lines = [
        train("torch's fused Adam", stock_step, batches),
        train("lazify(that Adam)", one_line_step, batches),
        train("LazyAdam, PyTorch", lazy_step, batches),
        train("LazyAdam, Keras", keras_step, batches),
        train("Keras's Adam", keras_run(weights, lazy=False)[0], batches[:20]),  # too slow for more
    ]
    print(f"\n{'':<18} steps  first loss  last loss   ms/step", *lines, sep="\n")
    print(f"\n{optimizer.report()}\n")

    stock, one_line, lazy = (table.detach().numpy() for table in (stock, one_line, lazy))
    print(f"Weights moved by up to {abs(stock - weights[0]).max():.2f}. The largest difference:")
    print(f"  {abs(one_line - stock).max():.1e} between lazify and torch's Adam")
    print(
        f"  {abs(lazy - model.get_weights()[0]).max():.1e} between LazyAdam in PyTorch and in Keras"
    )


if __name__ == "__main__":
    main()

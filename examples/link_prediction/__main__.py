"""Link prediction with ComplEx: tune each optimizer's learning rate, and compare them."""

import argparse
import importlib
import pathlib
import tarfile
import time
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from examples.link_prediction import triples
from examples.link_prediction.complex_model import BATCH, NEGATIVES, RANK, filtered_mrr

NAMES = "dense Adam", "SparseAdam", "LazyAdam", "catch-up", "row-wise bfloat16", "Keras LazyAdam"


class Result(NamedTuple):
    valid_mrr: float
    lr: float
    curve: list[tuple[float, float]]  # seconds of training, and the validation MRR then
    weights: list[np.ndarray]


def train(name: str, lr: float, epochs: int, splits: dict, sizes: list[int]) -> Result:
    """Every run has the same initial weights and batches, and a rate that falls linearly."""
    random = np.random.default_rng(0)
    weights = [
        scale * random.standard_normal((size, 2 * RANK), np.float32)
        for size, scale in zip(sizes, (0.01, 0.1), strict=True)
    ]
    module = "with_keras" if "Keras" in name else "with_torch"
    trainer = importlib.import_module(f"{__package__}.{module}").Trainer(name, weights)
    per_epoch = -(-len(splits["train"]) // BATCH)
    steps, seconds, curve = epochs * per_epoch, 0.0, []
    for step in (bar := tqdm(range(steps), f"{name}, lr {lr}")):
        if step % per_epoch == 0:
            batches = np.resize(random.permutation(splits["train"]), (per_epoch, BATCH, 3))
        heads, relations, tails = batches[step % per_epoch].T.copy()
        entities = np.concatenate([heads, tails, random.integers(sizes[0], size=NEGATIVES)])
        start = time.perf_counter()
        trainer.step(entities, relations, lr * (1 - step / steps))
        seconds += time.perf_counter() - start
        if (step + 1) * 4 // steps > step * 4 // steps:  # four times in a run
            curve.append((seconds, filtered_mrr(splits, "valid", trainer.weights())))
            bar.set_postfix(valid_mrr=curve[-1][1])
    return Result(curve[-1][1], lr, curve, trainer.weights())


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.link_prediction", description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="a folder or tar file, such as WN18RR's")
    parser.add_argument("--optimizers", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rates", nargs="+", type=float, default=[0.02, 0.04, 0.08, 0.16])
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--plot", type=pathlib.Path, default="link_prediction.png")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        splits, *sizes = triples.read(arguments.data)
    except (OSError, ValueError, tarfile.TarError) as error:
        parser.error(str(error))

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "seconds of training", "ylabel": "validation MRR"})
    lines = ["| optimizer | lr | validation MRR | test MRR | seconds |", "|---" * 5 + "|"]
    for name in arguments.optimizers:
        results = (train(name, lr, arguments.epochs, splits, sizes) for lr in arguments.rates)
        best = max(results, key=lambda result: result.valid_mrr)
        test_mrr, seconds = filtered_mrr(splits, "test", best.weights), best.curve[-1][0]
        lines.append(
            f"| {name} | {best.lr} | {best.valid_mrr:.4f} | {test_mrr:.4f} | {seconds:.0f} |"
        )
        axes.plot(*zip(*best.curve, strict=True), marker="o", label=name)
    axes.legend()
    figure.savefig(arguments.plot)
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()

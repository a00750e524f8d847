"""PyTorch on the CPU: how close recorded steps end to the stock weights, at full size."""

import ctypes
import multiprocessing
import random
import re
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import dualadam
from benchmarks.harness import M_MMAP_MAX, Record, keep_freed_memory
from benchmarks.recorded_programs import PROGRAMS, Job, chosen_programs, has_ddp
from dualadam import summary

_SPAWN = multiprocessing.get_context("spawn")


class Outcome(NamedTuple):
    tensors: list[np.ndarray]
    summary: str


def _train(name: str, job: Job, is_lazy: bool) -> Outcome:
    warnings.simplefilter("ignore")
    keep_freed_memory()
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)  # Fresh pages would take most of the stock time.
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    if is_lazy:
        dualadam.install()
    tensors = [x.detach().clone().numpy() for x in PROGRAMS[name](job, lambda: None)]
    return Outcome(tensors, "\n".join(summary.of_this_process().lines()))


def _train_as_rank(name: str, job: Job, rank: int, store: Path) -> Outcome:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=2)
    outcome = _train(name, job, is_lazy=True)
    dist.destroy_process_group()
    return outcome


def alone(name: str, job: Job, is_lazy: bool) -> Outcome:
    with ProcessPoolExecutor(1, _SPAWN) as process:
        return process.submit(_train, name, job, is_lazy).result()


def on_two_ranks(name: str, job: Job) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, _SPAWN) as processes:
        store = Path(folder, "store")
        ranks = [processes.submit(_train_as_rank, name, job, rank, store) for rank in range(2)]
        return [rank.result() for rank in ranks]


def difference(stock: Outcome, ours: list[Outcome]) -> float:
    pairs = (pair for each in ours for pair in zip(stock.tensors, each.tensors, strict=True))
    return float(np.max([np.abs(expected - found).max() for expected, found in pairs]))


def counts_in(summary: str, job: Job) -> list[list[int]]:
    """The lazy, dense and stock steps and the flushes, from each line about the large table."""
    # fastai adds a row to it.
    shape = rf"\(shape \((?:{job.rows}|{job.rows + 1}), {job.width}\)\)"
    lines = re.findall(rf"{shape}(?:, in \d+ optimizers)? +(\d+) +(\d+) +(\d+) +(\d+)", summary)
    return [list(map(int, line)) for line in lines]


def lazy_share(outcome: Outcome, job: Job) -> float:
    """Of the steps of the large table."""
    lazy, dense, stock, _ = np.sum(counts_in(outcome.summary, job), axis=0)
    return float(lazy / (lazy + dense + stock))


def recorded_accuracy() -> Iterator[Record]:
    """The programs of `recorded` in float64, with clipping, accumulation and a checkpoint halfway:
    the largest difference from the stock weights and averages after 500 steps. The stock side is
    one process. Ours is one process, and then two ranks of DDP that share each batch."""
    job = Job(is_eventful=True)
    for name in chosen_programs():
        stock = alone(name, job, is_lazy=False)
        ours = alone(name, job, is_lazy=True)
        ranks = on_two_ranks(name, job) if has_ddp(name) else None
        yield {
            "program": name,
            "difference": difference(stock, [ours]),
            "share of lazy steps": lazy_share(ours, job),
            "difference on two ranks": ranks and difference(stock, ranks),
            "share of lazy steps on two ranks": ranks and lazy_share(ranks[0], job),
        }

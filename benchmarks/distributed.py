"""Exchanging gradients between two ranks over gloo."""

import itertools
import os
import pathlib
import tempfile
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from benchmarks.harness import Record, alternate, draw_ids, timed
from dualadam.torch import LazyAdam, data_parallel


def training(wrap, rows: int):
    model = torch.nn.Sequential(torch.nn.Embedding(rows, 64, sparse=True), torch.nn.Linear(64, 1))
    wrapped, optimizer = wrap(model), LazyAdam(model.parameters())

    def run(pattern: str, count: int) -> float:
        ids = torch.from_numpy((draw_ids(pattern, rows, 2 * count))[dist.get_rank() :: 2].copy())
        optimizer.zero_grad()
        dist.barrier()
        return timed(lambda: (wrapped(ids).sum().backward(), optimizer.step()))

    return run


def rank_main(rank: int, store: str, results) -> None:
    torch.set_num_threads(max(os.cpu_count() // 2, 1))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    sides = (
        training(data_parallel, 1_000_000),
        training(torch.nn.parallel.DistributedDataParallel, 1_000_000),
        training(data_parallel, 100_000),
    )
    for case in itertools.product(("uniform", "zipf"), (256, 8192, 65_536)):
        runs = {side: lambda side=side, case=case: side(*case) for side in sides}
        ours, theirs, small = (x[0] for x in alternate(runs, seconds=0, least=21).values())
        if rank == 0:
            record = {"pattern": case[0], "ids per rank": case[1], "ms": ours, "DDP ms": theirs}
            record["speedup"] = theirs.median / ours.median
            results.put(record | {"over 100,000 rows": ours.median / small.median})
    dist.destroy_process_group()


def exchange() -> Iterator[Record]:
    """A training step under `data_parallel` against DDP's own sparse path (1,000,000 x 64)."""
    if os.uname().sysname == "Linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(rank_main, (str(pathlib.Path(folder, "store")), results), nprocs=2)
    while not results.empty():
        yield results.get()

"""PyTorch on the CPU: dense parameters, and the first step."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch

from benchmarks.harness import Record, alternate, summarize, timed
from dualadam.torch import LazyAdam


def dense() -> Iterator[Record]:
    """`step()` on 100 dense parameters. The ratios are our time over `torch.optim.Adam`'s."""
    for shape in ((64,), (128, 128), (1024, 512)):
        makers = LazyAdam, torch.optim.Adam, functools.partial(torch.optim.Adam, fused=True)
        runs = {}
        for make in makers:
            params = [torch.nn.Parameter(torch.randn(shape)) for _ in range(100)]
            for param in params:
                param.grad = torch.randn(shape)
            runs[make] = functools.partial(timed, make(params).step)
        ours, default, fused = (x[0] for x in alternate(runs, seconds=2).values())
        yield {
            "shape": " x ".join(map(str, shape)),
            "ms": ours,
            "over default": ours.median / default.median,
            "over fused": ours.median / fused.median,
        }


FIRST_STEP = """
import time, torch
from dualadam.torch import LazyAdam
table = torch.nn.Embedding(100_000, 64, sparse=True)
optimizer = LazyAdam(table.parameters())
table(torch.randint(100_000, (8192,))).sum().backward()
start = time.perf_counter()
optimizer.step()
print(time.perf_counter() - start)
"""


def startup() -> Iterator[Record]:
    """The first `step()` in a new process, including the import of numba."""
    times: dict[str, list[float]] = {"cold": [], "warm": []}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            for samples in times.values():
                env = os.environ | {"NUMBA_CACHE_DIR": cache}
                samples.append(
                    float(subprocess.check_output([sys.executable, "-c", FIRST_STEP], env=env))
                )
    for cache, samples in times.items():
        yield {"kernel cache": cache, "ms": summarize(samples)}

"""PyTorch on a CUDA device. This needs only torch, Triton and NumPy."""

import itertools
from collections.abc import Iterator

import torch

from benchmarks.harness import PATTERNS, Record, alternate
from benchmarks.torch_training import Training, copy_bandwidth, moved_bytes, new_table
from dualadam.torch import LazyAdam


def kernel_milliseconds(training: Training, pattern: str, count: int, repeats: int = 10) -> float:
    """The device's time in our two kernels, without the sort and the launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            training.on(pattern, count)()
    ours = (x for x in profile.key_averages() if x.key in ("update_sparse", "sum_blocks"))
    return sum(event.device_time_total for event in ours) / repeats / 1e3


def gpu() -> Iterator[Record]:
    """LazyAdam's `step()` against SparseAdam's and dense fused Adam's (2,000,000 rows)."""
    rows, bandwidth = 2_000_000, copy_bandwidth("cuda")
    for width in (16, 37, 64, 128):
        table = new_table(rows, width, "cuda")
        contenders = (
            Training(LazyAdam, table, kernel="triton"),
            Training(torch.optim.SparseAdam, table),
            Training(torch.optim.Adam, table, sparse=False, fused=True),
        )
        for count, pattern in itertools.product((256, 8192, 65_536, 262_144), PATTERNS):
            times = alternate({x: x.on(pattern, count) for x in contenders}, seconds=0.5)
            ours, sparse, dense = (x[0] for x in times.values())
            kernel = kernel_milliseconds(contenders[0], pattern, count)
            floor = moved_bytes(pattern, rows, width, count) / bandwidth
            yield {
                "card": torch.cuda.get_device_name(),
                "width": width,
                "ids": count,
                "pattern": pattern,
                "step ms": ours,
                "speedup over SparseAdam": sparse.median / ours.median,
                "over dense fused": dense.median / ours.median,
                "kernel, % of copy bandwidth": 100 * floor / kernel if kernel else None,
            }

"""PyTorch on the CPU: dense parameters, FBGEMM, and the first step."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch

from benchmarks.harness import Record, alternate, draw_ids, summarize, timed
from benchmarks.torch_training import new_table
from dualadam.torch import LazyAdagrad, LazyAdam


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


def fbgemm() -> Iterator[Record]:
    """LazyAdagrad's backward pass and step against FBGEMM's fused backward (2,000,000 rows)."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    rows = 2_000_000
    for width, rowwise in itertools.product((64, 128), (False, True)):
        theirs = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
            optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD
            if rowwise
            else tbe.OptimType.EXACT_ADAGRAD,
        )
        ours = torch.nn.Embedding.from_pretrained(new_table(rows, width), False, sparse=True)
        optimizer = LazyAdagrad(ours.parameters(), rowwise=rowwise)

        def run(lookup, step, pattern, count, bag):
            ids = torch.from_numpy(draw_ids(pattern, rows, count))
            output = lookup(ids, torch.arange(0, count + 1, bag))
            loss = (output @ torch.ones(output.size(1))).sum()
            return timed(lambda: (loss.backward(), step()))

        def our_lookup(ids, offsets, table=ours.weight):
            table.grad = None
            if len(offsets) > len(ids):
                return torch.nn.functional.embedding(ids, table, sparse=True)
            options = {"mode": "sum", "sparse": True, "include_last_offset": True}
            return torch.nn.functional.embedding_bag(ids, table, offsets, **options)

        for case in itertools.product(("uniform", "zipf"), (8192, 65_536), (1, 16)):
            sides = (our_lookup, optimizer.step), (theirs, lambda: None)
            runs = {side: functools.partial(run, *side, *case) for side in sides}
            (our_time,), (their_time,) = alternate(runs, seconds=0.5).values()
            yield {
                "width": width,
                "rowwise": str(rowwise),
                **dict(zip(("pattern", "ids", "ids per bag"), case, strict=True)),
                "ms": our_time,
                "FBGEMM ms": their_time,
                "speedup": their_time.median / our_time.median,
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

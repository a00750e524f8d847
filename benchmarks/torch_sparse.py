"""PyTorch on the CPU, with sparse gradients."""

import itertools
from collections.abc import Iterator

import torch

from benchmarks.harness import PATTERNS, Record, alternate
from benchmarks.torch_training import (
    Training,
    copy_bandwidth,
    moved_bytes,
    new_table,
    peak_megabytes,
)
from dualadam.torch import LazyAdam, LazyAdamW

TABLES = [*itertools.product((100_000, 2_000_000), (16, 37, 64, 128)), (10**7, 16), (10**7, 64)]
COUNTS = 256, 8192, 65_536, 262_144


def versus_sparse_adam(ours: Training, theirs: Training, pattern: str, count: int) -> Record:
    times = alternate({x: x.on(pattern, count) for x in (ours, theirs)}, seconds=0.5)
    peaks = []
    ours.optimizer.detach()  # drops its scratch memory, so that this counts
    for training in (ours, theirs):
        training.backward(training.draw(pattern, count))
        peaks.append(peak_megabytes(training.optimizer.step))
    return {
        "ids": count,
        "pattern": pattern,
        "step ms": times[ours][0],
        "SparseAdam ms": times[theirs][0],
        "speedup": times[theirs][0].median / times[ours][0].median,
        "whole-step speedup": times[theirs][1].median / times[ours][1].median,
        "extra MB": peaks[0],
        "SparseAdam MB": peaks[1],
    }


def sparse() -> Iterator[Record]:
    """LazyAdam's `step()` against SparseAdam's, and against the floor that memory sets."""
    for rows, width in TABLES:
        bandwidth, table = copy_bandwidth(), new_table(rows, width)
        ours, theirs = Training(LazyAdam, table), Training(torch.optim.SparseAdam, table)
        for count, pattern in itertools.product(COUNTS, PATTERNS):
            record = versus_sparse_adam(ours, theirs, pattern, count)
            floor = moved_bytes(pattern, rows, width, count) / bandwidth
            over_floor = record["step ms"].median / floor
            yield {"rows": rows, "width": width, **record, "copy GB/s": bandwidth / 1e6} | {
                "times the floor": over_floor
            }
        del table, ours, theirs


def tables() -> Iterator[Record]:
    """One model with 26 tables of 100,000 x 64. The ids are per table."""
    many = [new_table(100_000, 64) for _ in range(26)]
    ours, theirs = Training(LazyAdam, *many), Training(torch.optim.SparseAdam, *many)
    for count, pattern in itertools.product((256, 8192), PATTERNS):
        yield versus_sparse_adam(ours, theirs, pattern, count)


def scaling() -> Iterator[Record]:
    """`step()` with ten times the rows, and with ten times the ids (width 64, uniform)."""
    small, large = (Training(LazyAdam, new_table(rows, 64)) for rows in (10**6, 10**7))
    for count in (2621, 26_214):
        runs = (
            small.on("uniform", count),
            large.on("uniform", count),
            small.on("uniform", 10 * count),
        )
        base, rows, ids = (x[0] for x in alternate(dict(enumerate(runs)), seconds=2).values())
        yield {
            "ids": count,
            "1,000,000 rows, ms": base,
            "10x rows": rows.median / base.median,
            "10x ids": ids.median / base.median,
        }


def options() -> Iterator[Record]:
    """Each memory option's `step()` time over plain float32's (2,000,000 rows, uniform ids)."""
    variants = {
        "bfloat16 table": (torch.bfloat16, {}),
        "float16 table": (torch.float16, {}),
        "bfloat16 state": (torch.float32, {"state_dtype": torch.bfloat16}),
        "rowwise": (torch.float32, {"rowwise": True}),
        "row step counts": (torch.float32, {"bias_correction": "row"}),
        "rowwise, all bfloat16": (torch.bfloat16, {"rowwise": True, "state_dtype": torch.bfloat16}),
    }
    for width in (64, 128):
        table = new_table(2_000_000, width)
        plain = Training(LazyAdam, table)
        for name, (dtype, chosen) in variants.items():
            other, record = Training(LazyAdam, table.to(dtype), **chosen), {}
            for count in (65_536, 262_144):
                times = alternate({x: x.on("uniform", count) for x in (plain, other)}, least=15)
                record[f"{count:,} ids"] = times[other][0].median / times[plain][0].median
            (state,) = other.optimizer.state.values()
            share = sum(x.nbytes for x in state.values() if torch.is_tensor(x)) / (2 * table.nbytes)
            yield {"width": width, "option": name, **record, "% of SparseAdam's state": 100 * share}
            del other, state


def guard() -> Iterator[Record]:
    """A whole training step with the hook against aliased gradients, over one without it."""
    table = new_table(2_000_000, 64)
    guarded, bare = Training(LazyAdam, table), Training(LazyAdam, table)
    bare.lookups[0].weight._post_accumulate_grad_hooks.clear()
    for count in COUNTS:
        times = alternate({x: x.on("uniform", count) for x in (guarded, bare)}, seconds=3)
        yield {
            "ids": count,
            "ms": times[guarded][1],
            "ratio": times[guarded][1].median / times[bare][1].median,
        }


def catch_up() -> Iterator[Record]:
    """A whole training step of LazyAdamW with catch_up=True (2,000,000 x 64, 8,192 ids)."""
    table = new_table(2_000_000, 64)
    caught = Training(LazyAdamW, table.clone(), eps_mode="torch", catch_up=True)
    plain = Training(LazyAdamW, table)
    dense = Training(torch.optim.AdamW, table, sparse=False, fused=True)
    for pattern in ("uniform", "zipf"):
        for _ in range(500):  # so that rows have momentum and gaps of every length
            caught.on(pattern, 8192)()
        lazy_times = alternate({x: x.on(pattern, 8192) for x in (caught, plain)}, seconds=3)
        dense_times = alternate({x: x.on(pattern, 8192) for x in (caught, dense)})
        yield {
            "pattern": pattern,
            "ms": lazy_times[caught][1],
            "over plain lazy": lazy_times[caught][1].median / lazy_times[plain][1].median,
            "dense fused ms": dense_times[dense][1],
            "speedup over dense": dense_times[dense][1].median / dense_times[caught][1].median,
        }

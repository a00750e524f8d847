"""PyTorch on the CPU: what each further table or parameter costs."""

import functools
import tracemalloc
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.harness import Record, alternate, timed
from benchmarks.torch_training import Training, new_table
from dualadam.torch import LazyAdam, LazyAdamW


def grouping() -> Iterator[Record]:
    """`step()` on 26 tables of 100,000 rows, over one table with all their rows and ids."""
    for width in (32, 64):
        many = Training(LazyAdam, *(new_table(100_000, width) for _ in range(26)))
        merged = Training(LazyAdam, new_table(2_600_000, width))
        for count in (32, 256):
            runs = {many: many.on("uniform", count), merged: merged.on("uniform", 26 * count)}
            times = alternate(runs, seconds=3)
            yield {
                "width": width,
                "ids per table": count,
                "ms": times[many][0],
                "merged ms": times[merged][0],
                "ratio": times[many][0].median / times[merged][0].median,
            }


def many() -> Iterator[Record]:
    """Many tables of 100 x 8 with catch_up=True and 4 ids each. All figures are per table."""
    Training(LazyAdamW, new_table(100, 8), catch_up=True).on("uniform", 4)()  # loads the kernels
    for count in (26, 260, 2600):
        training = Training(torch.optim.SGD, *(new_table(100, 8) for _ in range(count)))
        make = functools.partial(LazyAdamW, list(training.lookups.parameters()), catch_up=True)
        construction = min(timed(make) for _ in range(3))
        training.optimizer = make()
        run = training.on("uniform", 4)
        tracemalloc.start()  # it sees Python's objects, and not tensors
        run(), run()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        later = alternate({"step": run})["step"][0].median
        saved = training.optimizer.state_dict()
        loading = min(timed(make().load_state_dict, saved) for _ in range(3))
        firsts = []
        for _ in range(3):
            training.optimizer = make()
            firsts.append(run()[0])
        seconds = {"construction": construction, "first step": np.min(firsts), "loading": loading}
        yield {
            "tables": count,
            **{f"{name}, µs": 1e6 * float(x) / count for name, x in seconds.items()},
            "later steps, µs": 1e3 * later / count,
            "kB of Python objects": held / count / 1e3,
        }


def wrapper() -> Iterator[Record]:
    """`step()` with 256 ids under torch's own step wrapper, over that with our stand-in for it."""

    class Wrapped(LazyAdam):
        def step(self) -> None:  # torch wraps a subclass's own `step`
            super().step()

    table = new_table(2_000_000, 64)
    ours, torchs = Training(LazyAdam, table), Training(Wrapped, table)
    times = alternate({x: x.on("uniform", 256) for x in (ours, torchs)}, seconds=3)
    yield {"ms": times[ours][0], "ratio": times[torchs][0].median / times[ours][0].median}

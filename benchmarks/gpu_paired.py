"""PyTorch on a CUDA device: the same programs with and without `lazify`.

The host queues a turn's steps without waiting, unless the program itself waits. So a step takes
the longer of the host's time and the device's, as it does in training.
"""

import contextlib
import dataclasses
import gc
import os
import time
import warnings
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks.harness import Record
from benchmarks.programs import GROCERY, Case, Program, drawn
from dualadam.torch import lazify

DEVICE = "cuda"
STEPS = 20  # in one turn
# Under replay, rows stay behind for up to 256 steps, so earlier steps put work off.
WARM_UP_STEPS = 260
TURNS = 6
CASES = [
    # From tiny to huge, under the default Adam and the fused one.
    GROCERY,
    *(Case((rows,), 64, 4096) for rows in (250_000, 500_000, 1_000_000, 2_000_000, 8_000_000)),
    *(Case((rows,), 64, 4096, form="fused") for rows in (500_000, 1_000_000, 2_000_000, 8_000_000)),
    # Other optimizers.
    Case((2_000_000,), 64, 4096, "SGD"),
    Case((8_000_000,), 64, 4096, "SGD"),
    Case((2_000_000,), 64, 4096, "Adagrad"),
    Case((2_000_000,), 64, 4096, "Adam with L2"),
    Case((4_000_000,), 64, 4096, "RAdam"),
    # Many tables.
    Case((100_000,) * 26, 32, 2048),
    Case((1_000_000,) * 26, 32, 2048, pattern="zipf"),
    Case((1_000_000,) * 26, 32, 2048, form="fused", pattern="zipf"),
    # Large batches.
    Case((2_000_000,), 64, 262_144),
    Case((1_000_000,), 64, 262_144, form="fused"),
    Case((2_000_000,), 64, 131_072, pattern="zipf"),
    # Sparse layers.
    Case((2_000_000,), 64, 256, "SparseAdam", sparse=True),
    Case((2_000_000,), 64, 65_536, "SparseAdam", sparse=True),
    Case((2_000_000,), 64, 8192, "SGD", sparse=True),
    Case((2_000_000,), 64, 8192, "Adagrad", sparse=True),
    # Habits.
    *(Case((rows,), 64, 4096, habit="logged loss") for rows in (500_000, 2_000_000)),
    *(Case((rows,), 64, 4096, habit="deep model") for rows in (1_000_000, 2_000_000)),
    *(Case((rows,), 64, 4096, habit="clipping") for rows in (500_000, 2_000_000)),
    Case((2_000_000,), 64, 4096, "AdamW (0.9, 0.95)", habit="OneCycleLR"),
    Case((2_000_000,), 64, 4096, habit="constraint"),
    Case((2_000_000,), 64, 4096, habit="L2 penalty"),
    Case((250_000,), 768, 64, habit="tied weights"),
]


class _Turn(NamedTuple):
    """The milliseconds for each step."""

    total: float  # until the device is done
    host: float  # until the host has queued its work


def _switched(way: str) -> contextlib.AbstractContextManager[object]:
    return mock.patch.dict(os.environ, DUALADAM="always" if way == "always" else "")


def _turn(program: Program, batches: list[list[torch.Tensor]]) -> _Turn:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for batch in batches:
        program.step(batch)
    queued = time.perf_counter()
    torch.cuda.synchronize()
    done = time.perf_counter()
    return _Turn(1e3 * (done - start) / len(batches), 1e3 * (queued - start) / len(batches))


def _warmed_up(case: Case, way: str, batches: list[list[torch.Tensor]]) -> Program:
    with _switched(way):
        program = Program(case, (lambda _: None) if way == "stock" else lazify)
        _turn(program, batches[:STEPS] if way == "stock" else batches)
    return program


def compare(case: Case) -> Record:
    batches = [case.draw() for _ in range(WARM_UP_STEPS)]
    programs = {way: _warmed_up(case, way, batches) for way in ("stock", "ours", "always")}
    turns: dict[str, list[_Turn]] = {way: [] for way in programs}
    for turn in range(TURNS):
        batches = [case.draw() for _ in range(STEPS)]
        for way in np.roll(list(programs), turn):
            with _switched(way):
                turns[way].append(_turn(programs[way], batches))
    stock, ours, always = (np.array([x.total for x in turns[way]]) for way in programs)
    return {
        **case.describe(),
        "steps": programs["ours"].kinds_of_step(),
        "stock ms": float(np.median(stock)),
        "ratio": float(np.median(ours / stock)),
        "of totals": float(ours.sum() / stock.sum()),
        "if always lazy": float(np.median(always / stock)),
        "stock host ms": float(np.median([x.host for x in turns["stock"]])),
        "lazy host ms": float(np.median([x.host for x in turns["always"]])),
    }


def gpu_paired() -> Iterator[Record]:
    """Whole steps under `lazify`, over the stock optimizer's, in the median turn of twenty steps.
    The last ratio is under DUALADAM=always. The variable SEED draws other random cases."""
    warnings.filterwarnings("ignore", "dualadam|Sparse invariant")
    for case in [*CASES, *drawn(8, seed=int(os.environ.get("SEED", 0)), scale=30)]:
        yield compare(dataclasses.replace(case, device=DEVICE))
        gc.collect()

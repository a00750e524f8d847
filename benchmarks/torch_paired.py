"""PyTorch on the CPU: the same programs with and without `lazify`, which must never be slower."""

import collections
import ctypes
import gc
import os
import pathlib
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator

from benchmarks.harness import Record, timed
from benchmarks.programs import LISTED, Case, Program, drawn
from dualadam.torch import lazify

_M_MMAP_THRESHOLD = -3


def _cases() -> list[Case]:
    """The variable SEED draws other random cases."""
    warnings.filterwarnings("ignore", "dualadam")
    return [*LISTED, *drawn(16, seed=int(os.environ.get("SEED", 0)))]


def _as_it_is(optimizer: object) -> None:
    pass


def _in_turns(programs: list[Program], seconds: float, least: int) -> list[list[float]]:
    """The time of each step of each program. They get the same batches, and swap their order."""
    times: list[list[float]] = [[] for _ in programs]
    turns = list(zip(programs, times, strict=True))
    deadline = time.perf_counter() + seconds
    while len(times[0]) < least or time.perf_counter() < deadline:
        # An epoch of twenty steps at a time, so that each program meets its own caches.
        batches = [programs[0].case.draw() for _ in range(20)]
        for program, own in turns:
            own += (timed(program.step, batch) for batch in batches)
        turns.reverse()
    return times


def _kinds_of_step(program: Program) -> str:
    """Those that the tables have mostly taken."""
    kinds: collections.Counter[str] = collections.Counter()
    for line in program.optimizer.report().splitlines()[1 : 1 + len(program.tables)]:
        counts = list(map(int, re.findall(r" (\d+)", line.partition("))")[2])[:3]))
        kinds[("lazy", "dense", "stock")[counts.index(max(counts))]] += 1
    return ", ".join(kinds)


def compare(case: Case, seconds: float = 3) -> Record:
    stock = Program(case, _as_it_is)
    ours = Program(case, lazify)
    _in_turns([stock, ours], seconds / 4, least=20)
    theirs, own = _in_turns([stock, ours], seconds, least=40)
    return {
        **case.describe(),
        "steps": _kinds_of_step(ours),
        "stock ms": 1e3 * statistics.mean(theirs),
        "ms": 1e3 * statistics.mean(own),
        "ratio": sum(own) / sum(theirs),
        "of medians": statistics.median(own) / statistics.median(theirs),
    }


def paired() -> Iterator[Record]:
    """Whole steps under `lazify`, over the stock optimizer's. The time is the mean after a warm-up,
    so that it includes each new trial of a table that has left."""
    return map(compare, _cases())


def _megabytes(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def _peak(case: Case, convert: Callable[..., object]) -> float:
    batches = [case.draw() for _ in range(22)]
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = _megabytes("VmRSS")
    program = Program(case, convert)
    for batch in batches:
        program.step(batch)
    return _megabytes("VmHWM") - before


def paired_memory() -> Iterator[Record]:
    """The peak of resident memory from making the model through 22 steps, over the stock one. Cases
    under 10 MB are left out, since the heap's noise would hide them. Linux only."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**15)  # so that freed tensors leave the process
    for case in _cases():
        _peak(case, lazify)  # This compiles the kernels.
        stock = _peak(case, _as_it_is)
        if stock >= 10:
            ours = _peak(case, lazify)
            yield {**case.describe(), "stock MB": stock, "MB": ours, "ratio": ours / stock}

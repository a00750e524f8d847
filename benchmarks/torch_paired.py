"""PyTorch on the CPU: the same programs with and without `lazify`, which must never be slower."""

import ctypes
import functools
import gc
import multiprocessing
import os
import pathlib
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.harness import M_MMAP_THRESHOLD, Record, alternate, keep_freed_memory, timed
from benchmarks.programs import GROCERY, LISTED, MOVIELENS, SPARSE_ADAM, Case, Program, drawn
from dualadam.torch import lazify

_EPOCH = 20  # steps that a program takes in one turn, so that it meets its own caches
_DOUBTFUL = 1.03  # A case with a higher ratio is measured for longer.
_MORE_ROUNDS = 2


def _cases() -> list[Case]:
    """The variable SEED draws other random cases."""
    warnings.filterwarnings("ignore", "dualadam|Sparse invariant")
    return [*LISTED, *drawn(16, seed=int(os.environ.get("SEED", 0)))]


def _as_it_is(optimizer: object) -> None:
    pass


def _in_turns(programs: list[Program], seconds: float, least: int) -> np.ndarray:
    """Each step's time, by turn and program. All get the same batches, in a changing order."""
    turns: list[np.ndarray] = []
    deadline = time.perf_counter() + seconds
    while len(turns) < least or time.perf_counter() < deadline:
        batches = [programs[0].case.draw() for _ in range(_EPOCH)]
        times = np.empty((len(programs), _EPOCH))
        for number in np.roll(range(len(programs)), len(turns)):
            times[number] = [timed(programs[number].step, batch) for batch in batches]
        turns.append(times)
    return np.stack(turns)


def _of_fresh_pairs(case: Case, seconds: float) -> tuple[list[np.ndarray], Program]:
    """The turns of as many pairs of programs as fit the time, and our last program.

    Where a program's tensors happen to lie in memory can change its speed by over a quarter.
    """
    turns = []
    deadline = time.perf_counter() + seconds
    while not turns or time.perf_counter() < deadline:
        programs = [Program(case, _as_it_is), Program(case, lazify)]
        _in_turns(programs, seconds / 24, least=3)
        turns.append(_in_turns(programs, seconds / 8, least=3))
    return turns, programs[1]


def compare(case: Case, seconds: float = 4) -> Record:
    turns, program = _of_fresh_pairs(case, seconds)
    stock, ours = np.concatenate(turns).mean(2).T
    if np.median(ours / stock) > _DOUBTFUL:
        for _ in range(_MORE_ROUNDS):
            turns += _of_fresh_pairs(case, seconds)[0]
        stock, ours = np.concatenate(turns).mean(2).T
    return {
        **case.describe(),
        "steps": program.kinds_of_step(),
        "stock ms": 1e3 * float(np.median(stock)),
        "ratio": float(np.median(ours / stock)),
        "of totals": float(ours.sum() / stock.sum()),
    }


def paired() -> Iterator[Record]:
    """Whole steps under `lazify`, over the stock optimizer's, in turns of twenty steps. The ratio
    is the median turn's. That of the totals has the rare trials of a table that has left, and more
    noise."""
    keep_freed_memory()
    return map(compare, _cases())


@functools.cache
def _program_of(case: Case, is_lazy: bool) -> Program:
    return Program(case, lazify if is_lazy else _as_it_is)


def _turn(case: Case, is_lazy: bool) -> float:
    program = _program_of(case, is_lazy)
    return float(np.mean([timed(program.step, case.draw()) for _ in range(_EPOCH)]))


def _turn_in(process: ProcessPoolExecutor, case: Case, is_lazy: bool) -> float:
    time.sleep(0.05)  # The other process's threads spin for a while after their work.
    return process.submit(_turn, case, is_lazy).result()


def real_sizes() -> Iterator[Record]:
    """Whole steps at the sizes of two public data sets, and of SparseAdam. The two sides take
    turns, but each has a process of its own with the allocator at its defaults, as a script has."""
    spawn = multiprocessing.get_context("spawn")
    for case in (MOVIELENS, GROCERY, SPARSE_ADAM):
        with ProcessPoolExecutor(1, spawn) as theirs, ProcessPoolExecutor(1, spawn) as own:
            turns = {
                "stock": functools.partial(_turn_in, theirs, case, False),
                "ours": functools.partial(_turn_in, own, case, True),
            }
            (stock,), (ours,) = alternate(turns, seconds=8).values()
        speedup = stock.median / ours.median
        yield {**case.describe(), "stock ms": stock, "ms": ours, "speedup": speedup}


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
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**15)  # so that freed tensors leave the process
    for case in _cases():
        _peak(case, lazify)  # This compiles the kernels.
        stock = _peak(case, _as_it_is)
        if stock >= 10:
            ours = _peak(case, lazify)
            yield {**case.describe(), "stock MB": stock, "MB": ours, "ratio": ours / stock}

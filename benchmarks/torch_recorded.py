"""PyTorch on the CPU: optimizers, averages and constraints whose steps are recorded."""

import multiprocessing
import re
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection

import numpy as np
import torch

import dualadam
from benchmarks import optimizer_zoo
from benchmarks.harness import Record, draw_ids, keep_freed_memory, timed
from benchmarks.recorded_programs import PROGRAMS, Job, chosen_programs
from dualadam.torch import lazify

_OURS_PER_TURN = 50  # steps, for each two of the stock side
_WARM_UP = 48  # steps, within which a table that cannot gain has left
_DOUBTFUL = 1.02  # a ratio
_MORE_PAIRS = 4


def _serve(name: str, is_lazy: bool, pipe: Connection) -> None:
    """Take as many steps as are asked for, and answer with their times and whether it has ended."""
    warnings.simplefilter("ignore")
    if is_lazy:
        dualadam.install()
    times: list[float] = []
    wanted = pipe.recv()
    started: float | None = None

    def after_step() -> None:
        nonlocal wanted, started
        if started:  # The time up to the end of the first step is mostly for loading.
            times.append(time.perf_counter() - started)
        if len(times) == wanted:
            pipe.send((times, False))
            times.clear()
            wanted = pipe.recv()
        started = time.perf_counter()

    for tensor in PROGRAMS[name](Job(), after_step):
        tensor.detach().sum()  # This flushes it.
    pipe.send(([*times, time.perf_counter() - started], True))


def _in_turns(name: str) -> tuple[list[float], list[float]]:
    spawn = multiprocessing.get_context("spawn")
    sides = []
    for is_lazy in (False, True):
        near, far = spawn.Pipe()
        process = spawn.Process(target=_serve, args=(name, is_lazy, far))
        process.start()
        far.close()
        sides.append((process, near, []))
    has_ended = False
    while not has_ended:
        for (_, pipe, all_times), steps in zip(sides, (2, _OURS_PER_TURN), strict=True):
            time.sleep(0.05)  # The other process's threads spin for a while after their work.
            pipe.send(steps)
            times, has_ended = pipe.recv()
            all_times += times
    for process, _, _ in sides:
        process.kill()
    return sides[0][2], sides[1][2]


def recorded() -> Iterator[Record]:
    """Unedited programs under `install()`, on 1,000,000 x 32 with 4,096 Zipf ids. Our time is the
    mean of 500 whole steps, with compiling and the final flush. The stock side takes two steps for
    each fifty of ours, in turns, in a process of its own. Its time is their median."""
    for name in chosen_programs():
        stock, ours = _in_turns(name)
        stock_step = 1e3 * float(np.median(stock))
        our_step = 1e3 * sum(ours) / len(ours)
        speedup = stock_step / our_step
        yield {"program": name, "stock ms": stock_step, "ms": our_step, "speedup": speedup}


class _Trainee:
    def __init__(self, make: optimizer_zoo.Make, is_lazy: bool) -> None:
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(100_000, 32)
        self.optimizer = make(self.table.parameters())
        if is_lazy:
            lazify(self.optimizer)

    def train(self, steps: int) -> None:
        for _ in range(steps):
            ids = torch.from_numpy(draw_ids("zipf", 100_000, 512))
            self.optimizer.zero_grad()
            (self.table(ids) - 1).square().mean().backward()
            self.optimizer.step()


def _turns_beside(stock: _Trainee, make: optimizer_zoo.Make) -> tuple[list[float], _Trainee]:
    ours = _Trainee(make, is_lazy=True)
    ours.train(_WARM_UP)
    return [timed(ours.train, 4) / timed(stock.train, 4) for _ in range(15)], ours


def _ratio(make: optimizer_zoo.Make) -> tuple[float, bool] | None:
    """Our time over the stock time, and whether the table is lazy. None if it does not train."""
    try:
        stock = _Trainee(make, is_lazy=False)
        is_too_slow = timed(stock.train, 2) > 0.4
        stock.train(0 if is_too_slow else _WARM_UP - 2)
    except Exception:  # It needs a closure, a model, or more memory than a table's size.
        return None
    if is_too_slow:
        return None
    turns, ours = _turns_beside(stock, make)
    # Where its tensors happen to lie can slow either side down, and fresh pairs even that out.
    for _ in range(_MORE_PAIRS if np.median(turns) > _DOUBTFUL else 0):
        stock = _Trainee(make, is_lazy=False)
        stock.train(_WARM_UP)
        more, ours = _turns_beside(stock, make)
        turns += more
    lazy, dense, left = map(int, re.findall(r" (\d+)", ours.optimizer.report().split("))")[1])[:3])
    return float(np.median(turns)), lazy > dense + left


def recorded_zoo() -> Iterator[Record]:
    """Each optimizer class of a library at its defaults, on 100,000 x 32 with 512 Zipf ids. A ratio
    is the time under `lazify` over the stock time, in the median of 15 turns of four steps.
    Above 1.02, the turns of four more pairs of models join those. Optimizers that do not train such
    a table, or take over 0.2 s a step, are left out."""
    warnings.simplefilter("ignore")
    keep_freed_memory()
    for library in ("torch", "timm", "pytorch_optimizer"):
        found = {name: _ratio(make) for name, make in optimizer_zoo.classes(library).items()}
        results = {name: result for name, result in found.items() if result}
        lazy = [ratio for ratio, is_lazy in results.values() if is_lazy]
        slowest = max(results, key=lambda name: results[name][0])
        yield {
            "library": library,
            "optimizers": len(results),
            "lazy": len(lazy),
            "median ratio of those": float(np.median(lazy)),
            "largest ratio of all": results[slowest][0],
            "which is that of": slowest,
        }

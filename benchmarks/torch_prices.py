"""PyTorch on the CPU: measuring the rates that the ledger's prices are made of.

Each is the difference between two timings that differ in only that respect, over the difference in
size. `dualadam.torch.core.prices.CPU` holds the rates that the ledger uses.
"""

import dataclasses
import os
import statistics
from collections.abc import Callable, Iterator

import torch

from benchmarks.harness import Record, keep_freed_memory, timed
from benchmarks.programs import Case, Program
from dualadam.torch import lazify
from dualadam.torch.core.prices import CPU


def _microseconds(action: Callable[[], float], rounds: int = 200) -> float:
    times = [action() for _ in range(2 * rounds)]
    return 1e6 * statistics.median(times[rounds:])


def _whole_step(case: Case, rounds: int = 200) -> float:
    program = Program(case, lazify)
    return _microseconds(lambda: timed(program.step, case.draw()), rounds)


def _passes(case: Case, rounds: int = 200) -> float:
    """Forward and backward with no step, and with no gradient for the tables."""
    program = Program(dataclasses.replace(case, habit=""), lambda _: None)
    program.tables = [
        lambda ids, table=table: table.weight.detach().index_select(0, ids).requires_grad_()
        for table in program.tables
    ]
    return _microseconds(lambda: timed(lambda x: program.loss(x).backward(), case.draw()), rounds)


def _added(case: Case, rounds: int = 200) -> float:
    """What lazy tables add to those passes."""
    return _whole_step(case, rounds) - _passes(case, rounds)


def _stock_step(rows: int, fused: bool, params: int = 1) -> float:
    tables = [torch.zeros((rows, 64), requires_grad=True) for _ in range(params)]
    for table in tables:
        table.grad = torch.ones_like(table)
    optimizer = torch.optim.Adam(tables, fused=fused)
    return _microseconds(lambda: timed(optimizer.step), 20)


def _dense_gradient(width: int, ids: int) -> float:
    """Torch's own backward pass of a lookup in a tiny table."""
    arguments = torch.ones(ids, width), torch.randint(16, (ids,)), 16, -1, False
    return _microseconds(lambda: timed(torch.ops.aten.embedding_dense_backward, *arguments), 50)


def _sparse_step(ids: int) -> float:
    """That of SGD, which is one operator."""
    program = Program(Case((100_000,), 16, ids, "SGD", sparse=True), lambda _: None)
    program.step(program.case.draw())
    return _microseconds(lambda: timed(program.optimizer.step), 50)


def _flush(rows: int) -> float:
    """After steps that have given every row some momentum."""
    program = Program(Case((rows,), 64, 16), lazify)
    program.step([torch.arange(rows)])

    def flush() -> float:
        program.step(program.case.draw())
        return timed(program.optimizer.flush)

    return _microseconds(flush, 10)


def _call() -> float:
    case = Case((100_000,), 16, 1)
    times = []
    for convert in (lambda _: None, lazify):
        program = Program(case, convert)
        program.step(case.draw())
        table = program.tables[0].weight
        with torch.no_grad():
            times.append(_microseconds(lambda table=table: timed(table.transpose, 0, 1)))
    return times[1] - times[0]


def _decision() -> float:
    """A step after which the table has heard of something new, over a steady one."""
    case = Case((100,), 16, 1)
    program = Program(case, lazify)

    def step() -> float:
        program.optimizer.flush()
        return timed(program.step, case.draw())

    return _microseconds(step) - _whole_step(case)


def _recorded_step(operators: int) -> float:
    """Of a tiny table whose optimizer calls so many."""

    class Own(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self) -> None:
            (table,) = self.param_groups[0]["params"]
            table.add_(table.grad, alpha=-1e-3)
            for _ in range(operators - 1):
                table.mul_(0.999)

    program = Program(Case((1000,), 16, 1), lambda _: None)
    program.optimizer = lazify(Own(program.params, {}))
    return _microseconds(lambda: timed(program.step, program.case.draw())) - _passes(program.case)


def _measured() -> dict[str, float]:
    megabytes = 256 / 1e6  # of a row of 64 elements
    rates = {
        "cached": (_stock_step(16_000, True) - _stock_step(1, True)) / (7 * 16_000 * megabytes),
        "uncached": _stock_step(100_000, True) / (7 * 100_000 * megabytes),
        "fresh": _microseconds(lambda: timed(torch.zeros, 2**24), 5) / (4 * 2**24 / 1e6),
        "operator": (_stock_step(1, False, 21) - _stock_step(1, False)) / (20 * 8),
    }
    # Adam has three buffers. Nearly all of these ids are distinct, and half of the hot ones are.
    distinct = _added(Case((500_000,), 64, 8192), 100)
    hot = _added(Case((500_000,), 64, 8192, pattern="hot"), 100)
    rates["row"] = (distinct - hot) / (4096 * 3 * megabytes)
    wide = _added(Case((16,), 256, 8192), 50)
    narrow = _added(Case((16,), 16, 8192), 50)
    rates["entry"] = (wide - narrow) / (8192 * 240 * 4 / 1e6)
    one = _added(Case((1000,), 16, 1))
    rates["sorted_id"] = (narrow - one) / 8192 - rates["entry"] * 64 / 1e6
    torchs = _dense_gradient(16, 8192)
    rates["gradient_entry"] = (_dense_gradient(256, 8192) - torchs) / (8192 * 240 * 4 / 1e6)
    rates["gradient_id"] = torchs / 8192 - rates["gradient_entry"] * 64 / 1e6
    rates["sparse_id"] = (_sparse_step(8192) - _sparse_step(1)) / 8192
    rates["flushed"] = (_flush(50_000) - _flush(16)) / (50_000 * megabytes)
    per_table = (_added(Case((1000,) * 11, 16, 1)) - one) / 10
    rates["optimizer"] = one - per_table - _microseconds(lambda: timed(_idle_step))
    rates["lazy_step + lookup"] = per_table
    replaying = _added(Case((100_000,), 64, 64, "Adam with L2"), 300)
    rates["replayed"] = (replaying - _added(Case((100_000,), 64, 64))) / (100_000 * megabytes)
    rates["call"] = _call()
    compiled = [_added(Case((1000,) * x, 16, 1, habit="compiled")) for x in (1, 11)]
    rates["compiled_lookup"] = (compiled[1] - compiled[0]) / 10 - per_table
    rates["decision"] = _decision()
    of_two = _recorded_step(2)
    rates["recorded_operator"] = (_recorded_step(12) - of_two) / 10
    rates["optimizer + recorded_step"] = of_two - 2 * rates["recorded_operator"]
    return rates


_idle = torch.optim.Adam([torch.zeros(1, requires_grad=True)])


def _idle_step() -> None:
    """What torch's own wrappers take, with or without us."""
    _idle.zero_grad()
    _idle.step()


def prices() -> Iterator[Record]:
    """The CPU's rates in microseconds, as measured now and as the ledger has them."""
    os.environ["DUALADAM"] = "always"
    keep_freed_memory()
    for name, measured in _measured().items():
        listed = sum(getattr(CPU, part) for part in name.split(" + "))
        yield {"rate": name, "measured": measured, "in the ledger": float(listed)}

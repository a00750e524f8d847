"""PyTorch on the CPU: dense parameters, and the first step."""

import compileall
import functools
import pathlib
import subprocess
import sys
from collections.abc import Callable, Iterator

import torch

import dualadam
from benchmarks.harness import Record, alternate, timed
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


# torch imports its compiler with the first optimizer, which takes seconds with or without us.
FIRST_STEPS = """
import time, torch, torch._dynamo
start = time.perf_counter()
{install}
model = {model}
optimizer = torch.optim.Adam(model.parameters())
for batch in {batches}:
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
print(time.perf_counter() - start)
"""
BY_HAND = """
import threading, time, torch
{before}
start = time.perf_counter()
{install}
model = torch.nn.Embedding(400_000, 16)
for batch in torch.randint(400_000, (4, {ids})):
    model.zero_grad()
    model(batch).sum().backward()
    model.weight.data.mul_(0.99).sub_(model.weight.grad)
print(time.perf_counter() - start)
"""
# torch imports `torch.distributed.tensor` at the first operator on such a class, as on a table.
SUBCLASS = """
import time, torch
class Heard(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        return torch.ones(1)
start = time.perf_counter()
torch.ones(1).as_subclass({kind}).neg()
print(time.perf_counter() - start)
"""
# The tables take the stock step, so nothing makes up for the cost of each new optimizer.
NEW_OPTIMIZERS = """
import time, torch
{install}
model = torch.nn.ModuleList(torch.nn.Embedding(20_000, 64, sparse=True) for _ in range(2))
for number in range(110):
    if number == 10:
        start = time.perf_counter()
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.zero_grad()
    sum(table(torch.arange(128)).sum() for table in model).backward()
    optimizer.step()
print((time.perf_counter() - start) / 100)
"""
SCRIPTS = {
    "a lazy table": functools.partial(
        FIRST_STEPS.format,
        model="torch.nn.Embedding(20_000, 64)",
        batches="torch.randint(20_000, (3, 256))",
    ),
    "a lazy table, stepped by hand": functools.partial(BY_HAND.format, ids=256, before=""),
    # A larger batch needs more kernels, and another thread keeps the garbage collector on.
    "the same, with 4,096 ids and another thread": functools.partial(
        BY_HAND.format,
        ids=4096,
        before="threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
    ),
    "no table": functools.partial(
        FIRST_STEPS.format, model="torch.nn.Linear(1024, 1024)", batches="torch.ones(3, 4, 1024)"
    ),
    "each further optimizer, with two tables": NEW_OPTIMIZERS.format,
}


def startup() -> Iterator[Record]:
    """What `install()` adds to a new process, through its first steps. With a lazy table, that is
    mostly importing LLVM and compiling the kernels. The last rows show torch's own part of a
    recorded table's start-up, and the second start of Python that the command adds."""
    compileall.compile_dir(pathlib.Path(dualadam.__file__).parent, quiet=1)  # as pip does
    compileall.compile_dir(pathlib.Path(dualadam.__file__).parent / "kernels", quiet=1)
    for name, script in SCRIPTS.items():
        installing = script(install="import dualadam; dualadam.install()")
        yield _added(name, _timing_itself(script(install="")), _timing_itself(installing))
    yield _added(
        "any class with __torch_dispatch__, without dualadam",
        _timing_itself(SUBCLASS.format(kind="torch.Tensor")),
        _timing_itself(SUBCLASS.format(kind="Heard")),
    )
    yield _added(
        "the command, on an empty script",
        _whole_process("-c", "pass"),
        _whole_process("-m", "dualadam", "run", "-c", "pass"),
    )


def _added(name: str, before: Callable[[], float], after: Callable[[], float]) -> Record:
    (stock,), (ours,) = alternate({"stock": before, "ours": after}, least=5).values()
    return {"script": name, "stock ms": stock, "ms": ours, "added ms": ours.median - stock.median}


def _python(*arguments: str) -> bytes:
    return subprocess.check_output([sys.executable, *arguments], stderr=subprocess.DEVNULL)


def _timing_itself(code: str) -> Callable[[], float]:
    return lambda: float(_python("-c", code))


def _whole_process(*arguments: str) -> Callable[[], float]:
    return lambda: timed(_python, *arguments)

"""PyTorch on the CPU: the other rules, visible rows, and state in files."""

import functools
import pathlib
import tempfile
from collections.abc import Iterator

import torch

import dualadam.torch
from benchmarks.harness import Record, alternate, anonymous_megabytes, summarize, timed
from benchmarks.torch_training import Training, new_table
from dualadam.torch import LazyAdam, restrict_grad_

SPLAT_WIDTHS = 3, 3, 4, 1, 3, 45  # position, scale, rotation, opacity, and two for colour


def rules() -> Iterator[Record]:
    """Each rule's `step()` time over LazyAdam's (2,000,000 x 64, uniform ids)."""
    table = new_table(2_000_000, 64)
    adam = Training(LazyAdam, table)
    for name, options in (
        ("LazySGD", {}),
        ("LazyRMSprop", {}),
        ("LazyRMSprop", {"rowwise": True}),
        ("LazyRMSprop", {"momentum": 0.9}),
        ("LazyRMSprop", {"momentum": 0.9, "centered": True}),
        ("LazyFtrl", {"l1": 1e-3}),
        ("LazyLion", {}),
    ):
        other = Training(getattr(dualadam.torch, name), table.clone(), **options)
        record = {"rule": " ".join([name, *options])}
        for count in (256, 8192, 65_536):
            times = alternate({x: x.on("uniform", count) for x in (adam, other)}, least=15)
            record[f"{count:,} ids"] = times[other][0].median / times[adam][0].median
        yield record
        del other


def restrict() -> Iterator[Record]:
    """`restrict_grad_` and `step()` with a random tenth of 1,000,000 rows visible, against fused
    dense Adam."""

    def contender(make, widths: tuple[int, ...]):
        params = [torch.nn.Parameter(new_table(10**6, width)) for width in widths]
        grads, optimizer = [torch.randn_like(x) for x in params], make(params)

        def step(visible: torch.Tensor) -> None:
            if make is LazyAdam:
                restrict_grad_(params, visible)
            optimizer.step()

        def run() -> float:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            return timed(step, torch.rand(10**6) < 0.1)

        return run

    for widths in ((64,), (16,), SPLAT_WIDTHS):
        makers = LazyAdam, functools.partial(torch.optim.Adam, fused=True)
        (ours,), (theirs,) = alternate({x: contender(x, widths) for x in makers}, 3).values()
        yield {
            "widths": ", ".join(map(str, widths)),
            "ms": ours,
            "fused Adam ms": theirs,
            "speedup": theirs.median / ours.median,
        }


def state_dir() -> Iterator[Record]:
    """300 steps of LazyAdam on a file-backed table of 10,000,000 x 64, with 8,192 Zipf ids. The
    memory is the whole process's, at its highest after any step."""
    with tempfile.TemporaryDirectory() as folder:
        table = torch.from_file(str(pathlib.Path(folder, "table")), shared=True, size=10**7 * 64)
        training = Training(LazyAdam, table.view(-1, 64), state_dir=folder)
        before, step = anonymous_megabytes(), training.on("zipf", 8192)
        times, memory = zip(*((step()[1], anonymous_megabytes()) for _ in range(300)), strict=True)
        yield {"ms": summarize(times), "anonymous MB": max(memory), "before a step": before}

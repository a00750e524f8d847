"""PyTorch on the CPU: `lazify` on unmodified models, against the fused AdamW that it replaces."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import nn

from benchmarks.harness import Record, alternate, draw_ids, summarize, timed
from dualadam.torch import lazify as make_lazy


def looked_up(rows: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Embedding(rows, width), nn.Linear(width, 1))


def tied(rows: int, width: int) -> nn.Module:
    model = nn.Sequential(nn.Embedding(rows, width), nn.Linear(width, rows, bias=False))
    model[1].weight = model[0].weight
    return model


class NoTables(nn.Sequential):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__(*(nn.Linear(width, width) for _ in range(layers)))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return super().forward(ids[:, None].expand(-1, self[0].in_features) / 1e6)


def compare(model: nn.Module, draw: Callable[[], torch.Tensor], in_a_row: int = 0) -> Record:
    """Whole training steps: clearing the gradients, forward, backward and `step()`."""

    def contender(model: nn.Module, convert: Callable) -> Callable[[], float]:
        optimizer = convert(torch.optim.AdamW(model.parameters(), fused=True))

        def step(ids: torch.Tensor) -> None:
            optimizer.zero_grad()
            model(ids).square().mean().backward()
            optimizer.step()

        return lambda: timed(step, draw())

    warnings.filterwarnings("ignore", "dualadam visits all")
    runs = {
        "ours": contender(copy.deepcopy(model), make_lazy),
        "stock": contender(model, lambda x: x),
    }
    for _ in range(in_a_row or 10):  # so that rows have momentum, and gaps of every length
        runs["ours"]()
    (ours,), (stock,) = alternate(runs, seconds=3).values()
    record = {"ms": ours, "fused AdamW ms": stock}
    if in_a_row:  # as in training. Above, a dense step empties the caches before each of ours
        record["ms in a row"] = summarize([runs["ours"]() for _ in range(in_a_row)])
    return record


def ids_from(pattern: str, rows: int, count: int) -> torch.Tensor:
    return torch.from_numpy(draw_ids(pattern, rows, count))


def lazify() -> Iterator[Record]:
    """A whole training step of an unmodified 2,000,000 x 64 model with 8,192 ids."""
    for pattern in ("uniform", "zipf"):
        draw = functools.partial(ids_from, pattern, 2_000_000, 8192)
        record = compare(looked_up(2_000_000, 64), draw, in_a_row=500)
        dense = record["fused AdamW ms"].median
        yield {
            "pattern": pattern,
            **record,
            "speedup, alternating": dense / record["ms"].median,
            "speedup, in a row": dense / record["ms in a row"].median,
        }


def no_gain() -> Iterator[Record]:
    """A whole training step where `lazify` can gain little or nothing, over fused AdamW's."""
    cases = [
        *(
            ("small table", looked_up, rows, 64, 256)
            for rows in (100, 4000, 16_000, 25_000, 50_000)
        ),
        *(("large batch", looked_up, 30_000, 64, count) for count in (2000, 4000, 5000, 60_000)),
        ("tied weights", tied, 1000, 64, 64),
        ("tied weights", tied, 30_000, 64, 64),
        ("no tables", NoTables, 4, 32, 64),
        ("no tables", NoTables, 8, 1024, 64),
    ]
    for name, build, rows, width, count in cases:
        record = compare(build(rows, width), functools.partial(ids_from, "uniform", rows, count))
        ratio = record["ms"].median / record["fused AdamW ms"].median
        shape = f"{rows:,} x {width}" + (f" x {width}" if build is NoTables else "")
        yield {"model": name, "shape": shape, "batch": count, **record, "ratio": ratio}

"""PyTorch on the CPU: `lazify` on unmodified models, against the fused AdamW that it replaces."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn import functional

from benchmarks.harness import Record, alternate, draw_ids, summarize, timed
from dualadam.torch import lazify as make_lazy


def looked_up(rows: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Embedding(rows, width), nn.Linear(width, 1))


def _contender(
    model: nn.Module, convert: Callable, draw: Callable[[], torch.Tensor], compiles: bool = False
) -> Callable[[], float]:
    optimizer = convert(torch.optim.AdamW(model.parameters(), fused=True))

    def loss(ids: torch.Tensor) -> torch.Tensor:
        return model(ids).square().mean()

    forward = torch.compile(loss, fullgraph=True) if compiles else loss

    def step(ids: torch.Tensor) -> None:
        optimizer.zero_grad()
        forward(ids).backward()
        optimizer.step()

    return lambda: timed(step, draw())


def compare(model: nn.Module, draw: Callable[[], torch.Tensor], in_a_row: int = 0) -> Record:
    """Whole training steps: clearing the gradients, forward, backward and `step()`."""
    warnings.filterwarnings("ignore", "dualadam visits all")
    runs = {
        "ours": _contender(copy.deepcopy(model), make_lazy, draw),
        "stock": _contender(model, lambda x: x, draw),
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


class Gpt(nn.Module):
    """An untied model whose every block also looks up a table of its own, inside the loop."""

    def __init__(self, rows: int = 50_000, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(depth))
        self.blocks = nn.ModuleList(_Block(width) for _ in range(depth))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden = 0
        for table, block in zip(self.tables, self.blocks, strict=True):
            hidden = block(hidden + table(ids.view(-1, 64)))
        return hidden


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        row = hidden.shape[-1:]
        heads = self.heads(functional.rms_norm(hidden, row))[:, None].chunk(3, -1)
        hidden = hidden + self.mix(
            functional.scaled_dot_product_attention(*heads, is_causal=True)[:, 0]
        )
        return hidden + self.down(self.up(functional.rms_norm(hidden, row)).relu().square())


def compiled() -> Iterator[Record]:
    """A whole training step under `torch.compile(fullgraph=True)` and `lazify`, against each of the
    two alone. The optimizer is fused AdamW, and ids are Zipf."""
    cases = {
        "2,000,000 x 64, 8,192 ids": (functools.partial(looked_up, 2_000_000, 64), 2_000_000, 8192),
        "a small GPT, 2,048 tokens": (Gpt, 50_000, 2048),
    }
    for name, (build, rows, count) in cases.items():
        draw = functools.partial(ids_from, "zipf", rows, count)
        both, eager = (_contender(build(), make_lazy, draw, x) for x in (True, False))
        times = alternate({"both": both, "lazify alone": eager}, seconds=4)
        # On its own, since a dense step empties the caches.
        times |= alternate({"compile alone": _contender(build(), lambda x: x, draw, True)})
        yield {"model": name, **{f"{side} ms": timing for side, (timing,) in times.items()}}

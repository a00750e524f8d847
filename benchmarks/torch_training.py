"""A training step on embedding tables, for the PyTorch suites."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.harness import alternate, draw_ids, timed


def new_table(rows: int, width: int, device: str = "cpu") -> torch.Tensor:
    return torch.empty(rows, width, device=device).uniform_(-0.05, 0.05)


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def copy_bandwidth(device: str = "cpu") -> float:
    """Bytes read and written per millisecond by a copy far larger than the caches."""
    source, target = (torch.ones(2**27, device=device) for _ in range(2))

    def copy() -> float:
        return timed(lambda: (target.copy_(source), clock(target.device)))

    return 2 * source.nbytes / alternate({"copy": copy})["copy"][0].median


def moved_bytes(pattern: str, rows: int, width: int, count: int) -> int:
    """What Adam must move: the gradient, and each distinct row's three vectors in and out."""
    return 4 * width * (count + 6 * len(set(draw_ids(pattern, rows, count))))


def peak_megabytes(function: Callable[[], Any]) -> float:
    """The most memory that `function` holds at once from torch's allocator."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0)) / 1e6


class Training:
    """An optimizer on lookups. Contenders may share tables, since each draws its own ids."""

    def __init__(
        self, make: Callable[..., Any], *tables: torch.Tensor, sparse: bool = True, **options: Any
    ) -> None:
        self.lookups = torch.nn.ModuleList(
            torch.nn.Embedding.from_pretrained(table, freeze=False, sparse=sparse)
            for table in tables
        )
        self.optimizer = make(self.lookups.parameters(), **options)
        self.head = torch.randn_like(tables[0][0])

    def draw(self, pattern: str, count: int) -> list[torch.Tensor]:
        drawn = (draw_ids(pattern, lookup.num_embeddings, count) for lookup in self.lookups)
        return [torch.from_numpy(ids).to(self.head.device) for ids in drawn]

    def backward(self, batch: list[torch.Tensor]) -> None:
        self.optimizer.zero_grad()
        pairs = zip(self.lookups, batch, strict=True)
        torch.stack([(lookup(ids) @ self.head).sum() for lookup, ids in pairs]).sum().backward()

    def on(self, pattern: str, count: int) -> Callable[[], tuple[float, float]]:
        """A contender that returns the time of `step()`, and of the whole training step."""

        def run() -> tuple[float, float]:
            batch, device = self.draw(pattern, count), self.head.device
            start = clock(device)
            self.backward(batch)
            middle = clock(device)
            self.optimizer.step()
            stop = clock(device)
            return stop - middle, stop - start

        return run

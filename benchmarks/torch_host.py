"""PyTorch on the CPU: the time that is spent in Python, where the kernels have little to do."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator

import torch
from torch import nn

from benchmarks.harness import Record, alternate, timed
from dualadam.torch import lazify

TABLES, ROWS, WIDTH = 26, 100_000, 16


class Layers:
    """Stock layers. With no optimizer they have `sparse=True`, and a step ends after backward."""

    def __init__(self, ids: int, has_optimizer: bool, clips: bool = False) -> None:
        self.ids, self.clips = ids, clips
        self.layers = [nn.Embedding(ROWS, WIDTH, sparse=not has_optimizer) for _ in range(TABLES)]
        self.params = [layer.weight for layer in self.layers]
        self.head = torch.randn(TABLES * WIDTH)
        stock = torch.optim.AdamW(self.params)
        self.zero_grad = stock.zero_grad
        self.optimizer = lazify(stock) if has_optimizer else None

    def step(self, batch: list[torch.Tensor]) -> None:
        self.zero_grad()
        vectors = [layer(ids) for layer, ids in zip(self.layers, batch, strict=True)]
        (torch.cat(vectors, 1) @ self.head).sum().backward()
        if self.clips:
            nn.utils.clip_grad_norm_(self.params, 1.0)
        if self.optimizer:
            self.optimizer.step()

    def next_step(self) -> Callable[[], None]:
        return functools.partial(self.step, list(torch.randint(ROWS, (TABLES, self.ids))))

    def time(self) -> float:
        return timed(self.next_step())


def python_calls(action: Callable[[], None]) -> int:
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    action()
    sys.setprofile(None)
    return events.count("call")


def host() -> Iterator[Record]:
    """Lazified AdamW on 26 stock layers of 100,000 x 16, over their bare sparse passes."""
    for ids, clips in itertools.product((64, 128), (False, True)):
        bare, ours = Layers(ids, has_optimizer=False), Layers(ids, True, clips)
        times = alternate({"bare": bare.time, "ours": ours.time}, seconds=4)
        yield {
            "ids per table": ids,
            "clipping": "yes" if clips else "no",
            "bare ms": times["bare"][0],
            "ms": times["ours"][0],
            "ratio": times["ours"][0].median / times["bare"][0].median,
            "Python calls per table": round(python_calls(ours.next_step()) / TABLES),
        }


def self_test() -> Iterator[Record]:
    """The self-test for float32 rows of 32 elements: at first, and with its kernels compiled."""
    from dualadam.parity.self_tests import OPTIMIZERS
    from dualadam.torch.engine import self_test as tested

    for name, options in OPTIMIZERS.items():
        table = torch.zeros((1, 32), requires_grad=True)
        optimizer = getattr(torch.optim, name)([table], **options)

        def run(optimizer: torch.optim.Optimizer = optimizer, table: torch.Tensor = table) -> float:
            tested._verdicts.clear()
            return timed(tested.verdict_for, optimizer, optimizer.param_groups[0], table)

        first = 1e3 * run()
        yield {"optimizer": name, "first, ms": first, "ms": alternate({"later": run})["later"][0]}

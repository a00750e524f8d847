"""Small training programs, each described by a `Case`, to compare `lazify` with stock torch."""

import dataclasses
import functools
import math
import random
import re
import types
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.harness import draw_ids

OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], dict[str, object]]] = {
    "Adam": (torch.optim.Adam, {}),
    "AdamW": (torch.optim.AdamW, {}),
    "AdamW (0.9, 0.95)": (torch.optim.AdamW, {"betas": (0.9, 0.95)}),
    "Adam with L2": (torch.optim.Adam, {"weight_decay": 1e-5}),
    "Adamax": (torch.optim.Adamax, {}),
    "Adagrad": (torch.optim.Adagrad, {}),
    "RMSprop": (torch.optim.RMSprop, {}),
    "SGD": (torch.optim.SGD, {}),
    "SGD with momentum": (torch.optim.SGD, {"momentum": 0.9}),
    "SparseAdam": (torch.optim.SparseAdam, {}),
    "RAdam": (torch.optim.RAdam, {}),
}
_WITHOUT_FUSED = "Adamax", "RMSprop"
_STEPS_PER_EPOCH = 20
_LAYERS = 40  # of a deep model


@dataclasses.dataclass(frozen=True)
class Case:
    heights: tuple[int, ...]  # of its tables
    width: int
    batch: int
    optimizer: str = "Adam"
    form: str = "default"  # or "foreach" or "fused"
    pattern: str = "uniform"  # see `draw_ids`
    sparse: bool = False
    habit: str = ""  # what else the program does. `Program` has the code for each
    device: str = "cpu"

    def describe(self) -> dict[str, str | int]:
        heights = [f"{height:,}" for height in self.heights]
        if len(set(heights)) == 1 and len(heights) > 1:
            heights = [f"{len(heights)} of {heights[0]}"]
        form = "" if self.form == "default" else self.form
        notes = [self.habit, "sparse=True" * self.sparse, self.pattern.removeprefix("uniform")]
        return {
            "tables": f"{' and '.join(heights)} x {self.width}" if heights else "none",
            "ids": self.batch,
            "optimizer": f"{form} {self.optimizer}".strip(),
            "program": ", ".join(filter(None, notes)),
        }

    def draw(self) -> list[Tensor]:
        """One batch, with ids for each table."""
        ids = (draw_ids(self.pattern, height, self.batch) for height in self.heights)
        return [torch.from_numpy(x).to(self.device) for x in ids]


def _copy_of(function: Callable[..., Tensor]) -> types.FunctionType:
    """torch.compile keeps its graphs by code object, and each program must have its own."""
    return types.FunctionType(function.__code__.replace(), function.__globals__)


class Program:
    """A model that scores the product of its first table's vectors and the sum of the others'."""

    def __init__(self, case: Case, convert: Callable[[torch.optim.Optimizer], object]) -> None:
        torch.manual_seed(0)
        self.case = case
        with torch.device(case.device):
            self.tables = [nn.Embedding(x, case.width, sparse=case.sparse) for x in case.heights]
            self.head = None if case.heights else nn.Linear(case.width, case.width)
            layers = _LAYERS if case.habit == "deep model" else 0
            self.tower = nn.Sequential(*(nn.Linear(case.width, case.width) for _ in range(layers)))
        self.params = list(nn.ModuleList([*self.tables, self.head, self.tower]).parameters())
        kind, options = OPTIMIZERS[case.optimizer]
        if case.form != "default":
            options = options | {case.form: True}
        self.optimizer = kind(self.params, lr=1e-3, **options)
        convert(self.optimizer)
        self.steps = 0
        self.scheduler = None
        if case.habit == "OneCycleLR":
            self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 1e-2, 20_000)
        self.kept = self.tables[0].weight.detach().numpy() if case.habit == "kept view" else None
        self.forward = self.loss
        if case.habit == "compiled":
            self.forward = torch.compile(_copy_of(Program.loss).__get__(self))
        elif case.habit == "checkpoint":
            self.forward = functools.partial(checkpoint, self.loss, use_reentrant=False)

    def loss(self, batch: list[Tensor]) -> Tensor:
        if self.head:
            inputs = torch.ones(self.case.batch, self.case.width, device=self.case.device)
            return self.head(inputs).square().mean()
        first, *others = (table(ids) for table, ids in zip(self.tables, batch, strict=True))
        if self.case.habit == "tied weights":
            return (first @ self.tables[0].weight.T).logsumexp(1).mean()
        if self.case.habit == "deep model":
            first = self.tower(first)
        loss = (first * sum(others, start=1)).sum(1).square().mean()
        if self.case.habit.startswith("L2 penalty"):
            return loss + 1e-6 * self.tables[0].weight.square().sum()
        return loss

    def step(self, batch: list[Tensor]) -> None:
        """A whole step, and whatever the program does after it."""
        self.optimizer.zero_grad()
        loss = self.forward(batch)
        loss.backward()
        with torch.no_grad():
            if self.case.habit == "clipping":
                nn.utils.clip_grad_norm_(self.params, 1.0)
            if self.case.habit == "decay by hand":
                for param in self.params:
                    param.grad.add_(param, alpha=1e-4)
            self.optimizer.step()
            self.steps += 1
            if self.case.habit == "logged loss":
                loss.item()
            self._after_step(batch)

    def kinds_of_step(self) -> str:
        """Those that the tables have mostly taken, under `lazify`."""
        kinds = []
        for line in self.optimizer.report().splitlines()[1 : 1 + len(self.tables)]:
            counts = list(map(int, re.findall(r" (\d+)", line.partition("))")[2])[:3]))
            kinds.append(("lazy", "dense", "stock")[counts.index(max(counts))])
        return ", ".join(dict.fromkeys(kinds))

    def _after_step(self, batch: list[Tensor]) -> None:
        habit = self.case.habit
        if self.scheduler:
            self.scheduler.step()
        elif habit == "constraint":
            self.tables[0].weight.clamp_(-3, 3)
        elif habit.endswith("logged norm"):
            self.tables[0].weight.grad.norm().item()
        elif habit == "logged median":
            self.tables[0].weight.grad.flatten()[::1000].median().item()
        elif habit == "single rows":
            for one in batch[0].split(1):
                self.tables[0](one)
        elif habit == "evaluation" and not self.steps % _STEPS_PER_EPOCH:
            users, items = self.tables
            for user in torch.arange(1000, device=self.case.device).split(1):
                (users(user) @ items.weight.T).topk(10)


MOVIELENS = Case((6040, 3706), 64, 256)  # MovieLens-1M
GROCERY = Case((14_682, 8714), 64, 256)  # Amazon Grocery
SPARSE_ADAM = Case((1_000_000,), 64, 8192, "SparseAdam", sparse=True)
LISTED = [
    # Sizes that public data sets have.
    MOVIELENS,
    GROCERY,
    Case((14_682, 8714), 64, 256, form="foreach"),
    Case((14_682, 8714), 64, 256, form="fused"),
    Case((943, 1682), 32, 1024),
    Case((22_364, 12_102), 64, 512, habit="evaluation"),
    Case((22_364, 12_102), 64, 512, form="fused", habit="evaluation"),
    # From tiny to huge, and from one table to a hundred.
    Case((), 32, 64),
    Case((), 1000, 64, form="fused"),  # At 1,024, its tensors collide in the cache by chance.
    Case((100,), 16, 32),
    Case((100,), 16, 32, "SGD"),
    Case((2_000_000,), 32, 8192, pattern="zipf"),
    Case((16_200,) * 6, 16, 512, form="fused"),
    Case((10_000,) * 14, 16, 64, form="fused"),  # These just exceed the cache.
    Case((20_000,) * 8, 16, 64, "SGD"),
    Case((1000,) * 100, 16, 128),
    Case((20_000,) * 100, 8, 128, form="fused"),
    # Batches that cover the table.
    Case((14_541,) * 2, 200, 35_000, "SGD"),
    Case((14_541,) * 2, 200, 35_000),
    Case((40_943,), 200, 22_000, "Adagrad"),
    Case((30_000,), 64, 20_000, form="fused"),
    Case((100_000,), 64, 25_600, pattern="hot"),
    # Sparse layers.
    Case((200_000,) * 8, 16, 128, "SGD", sparse=True),
    Case((1_000_000,), 16, 256, "SGD", sparse=True, habit="kept view"),
    Case((1_000_000,), 64, 8192, "SGD", sparse=True),
    Case((200_000,) * 8, 16, 128, "Adagrad", sparse=True),
    Case((1_000_000,), 16, 256, "Adagrad", sparse=True, habit="kept view"),
    Case((100_000,), 16, 1800, "Adagrad", sparse=True, habit="kept view"),
    SPARSE_ADAM,
    Case((100,), 16, 32, "SparseAdam", sparse=True),
    # Habits.
    Case((70_000,), 24, 256, "AdamW (0.9, 0.95)", habit="OneCycleLR"),
    Case((70_000,), 24, 256, habit="clipping"),
    Case((70_000,), 24, 256, "SGD", habit="decay by hand"),
    Case((70_000,), 24, 256, form="fused", habit="constraint"),
    Case((140_000,), 24, 256, form="fused", habit="constraint"),
    Case((140_000,), 24, 256, habit="constraint"),
    Case((600_000,), 24, 256, form="fused", habit="constraint"),
    Case((70_000,), 24, 256, form="fused", habit="L2 penalty"),
    Case((70_000,), 24, 256, habit="L2 penalty, logged norm"),
    Case((70_000,), 24, 256, "SGD", habit="logged median"),
    Case((70_000,), 24, 1024, form="fused", habit="single rows"),
    Case((70_000,), 24, 256, "Adam with L2", form="fused"),
    Case((70_000,), 24, 256, "RAdam"),
    Case((1000,), 64, 64, habit="tied weights"),
    Case((30_000,), 64, 64, form="fused", habit="tied weights"),
    Case((16_200,) * 6, 16, 512, form="fused", habit="compiled"),
    Case((60_000,), 16, 2282, form="fused", habit="compiled"),
    Case((14_682, 8714), 64, 256, habit="compiled"),
    Case((16_200,) * 6, 16, 512, form="fused", habit="checkpoint"),
    Case((6040, 3706), 64, 256, habit="checkpoint"),
    Case((14_682, 8714), 64, 256, habit="checkpoint"),
]


def drawn(count: int, seed: int, scale: int = 1) -> Iterator[Case]:
    """Random cases, so that the prices are not fitted to a list. `scale` enlarges the tables."""
    choose = random.Random(seed)

    def between(low: int, high: int) -> int:
        return int(math.exp(choose.uniform(math.log(low), math.log(high))))

    while count:
        optimizer = choose.choice([x for x in OPTIMIZERS if x not in ("SparseAdam", "RAdam")])
        forms = ["default", "foreach"] + ["fused"] * 2 * (optimizer not in _WITHOUT_FUSED)
        case = Case(
            heights=(scale * between(300, 300_000),) * between(1, 30),
            width=choose.choice((4, 16, 32, 64, 128)),
            batch=between(16, 16_000),
            optimizer=optimizer,
            form=choose.choice(forms),
            pattern=choose.choice(("uniform", "zipf")),
            habit=choose.choice(("", "", "", "clipping")),
        )
        if (np.sum(case.heights) + len(case.heights) * case.batch) * case.width <= scale * 2e7:
            count -= 1
            yield case

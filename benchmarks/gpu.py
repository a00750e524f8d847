"""PyTorch on a CUDA device. This needs only torch, Triton and NumPy.

Times come from events on the device's stream, and the host waits only at the end. So a step that
the host cannot queue fast enough takes the host's time, as it would in training. Steps cycle
through several batches, so that no step finds the rows of the one before in the L2 cache.
"""

import functools
import gc
import itertools
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks.harness import Record, Timing, draw_ids, summarize
from benchmarks.torch_training import copy_bandwidth, new_table
from dualadam.torch import EmbeddingBags, LazyAdam, lazify

DEVICE = "cuda"
BATCHES, WARM_UP, STEPS = 8, 4, 40
# Tables, their rows and width, and the ids for each. NVIDIA's recsys-examples publishes the first.
ANCHOR = 10, 1_677_721, 128, 104_857
SMALL_TABLES = (26, 100_000, 32, 128), (26, 100_000, 32, 2048)
ONE_TABLE = [(1, 8_000_000, width, ids) for width in (16, 37, 128) for ids in (8192, 1_048_576)]
LAZIFIED = (1, 250_037, 384, 4096), (1, 8_000_000, 64, 8192), (26, 400_000, 32, 2048)


class Trainer:
    """Tables with an optimizer. They are merged in one `EmbeddingBags`, or are stock layers."""

    def __init__(self, shape: Any, make: Any, layers: str, pattern: str = "zipf") -> None:
        tables, rows, width, count = shape
        if layers == "merged":
            self.model: Any = EmbeddingBags([rows] * tables, width, device=DEVICE)
        else:
            weights = (new_table(rows, width, DEVICE) for _ in range(tables))
            self.model = torch.nn.ModuleList(
                torch.nn.Embedding.from_pretrained(x, freeze=False, sparse=layers == "sparse")
                for x in weights
            )
        self.optimizer = make(self.model.parameters())
        drawn = (draw_ids(pattern, rows, tables * count) for _ in range(BATCHES))
        self.batches = [torch.from_numpy(x).view(count, tables).to(DEVICE) for x in drawn]
        merged = isinstance(self.model, EmbeddingBags)
        shapes = [(count, tables, width)] if merged else [(count, width)] * tables
        self.upstream = [torch.randn(x, device=DEVICE) for x in shapes]

    def forward(self, ids: torch.Tensor) -> list[torch.Tensor]:
        self.optimizer.zero_grad()
        if isinstance(self.model, EmbeddingBags):
            return [self.model(ids)]
        return [layer(x) for layer, x in zip(self.model, ids.T.contiguous(), strict=True)]

    def step(self, ids: torch.Tensor, mark: Callable[[], None] = lambda: None) -> None:
        outputs = self.forward(ids)
        # A gradient that we still held would be copied. A model's is new at each step.
        loss = _Loss.apply([x.clone() for x in self.upstream], *outputs)
        del outputs
        mark()
        loss.backward()
        mark()
        self.optimizer.step()

    def times(self) -> dict[str, Timing]:
        marks = on_the_stream(self.step, self.batches)
        spans = {"whole": (0, 3), "backward and update": (1, 3), "update": (2, 3)}
        return {name: between(marks, *span) for name, span in spans.items()}

    def replay_time(self) -> Timing:
        ids = self.batches[0].clone()
        graph = capture(functools.partial(self.step, ids))
        marks = on_the_stream(lambda batch, _: (ids.copy_(batch), graph.replay()), self.batches)
        return between(marks, 0, 1)

    def moved_bytes(self) -> int:
        """What Adam must move: the gradient, and each distinct row's three vectors in and out."""
        distinct = sum(len(column.unique()) for column in self.batches[0].T)
        return 4 * self.upstream[0].size(-1) * (self.batches[0].numel() + 6 * distinct)


class _Loss(torch.autograd.Function):
    """Stands for the rest of a model: its backward pass hands over gradients, at no cost."""

    @staticmethod
    def forward(ctx: Any, gradients: list[torch.Tensor], *outputs: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None
        return None, *gradients


def on_the_stream(step: Callable[..., Any], batches: list[torch.Tensor]) -> list[list[Any]]:
    """For each step: an event before it, one for each call of `mark`, and one after it."""
    marks: list[list[Any]] = []

    def mark() -> None:
        marks[-1].append(torch.cuda.Event(enable_timing=True))
        marks[-1][-1].record()

    for batch in itertools.islice(itertools.cycle(batches), WARM_UP + STEPS):
        marks.append([])
        mark(), step(batch, mark), mark()
    torch.cuda.synchronize()
    return marks[WARM_UP:]


def between(marks: list[list[Any]], start: int, stop: int) -> Timing:
    return summarize([events[start].elapsed_time(events[stop]) / 1e3 for events in marks])


def capture(function: Callable[[], None]) -> Any:
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph


def each_case(measure: Callable[..., Record], cases: Iterable[Any]) -> Iterator[Record]:
    """A case that fails, as for lack of memory, does not stop the others."""
    failures = 0
    for shape, *more in cases:
        try:
            name = "{} of {:,} x {}; {:,} ids each".format(*shape)
            yield {"tables": name, **measure(shape, *more)}
        except Exception:
            failures += 1
            print(f"\nThe case {shape, *more} failed:\n{traceback.format_exc()}", flush=True)
        gc.collect()
    if failures:
        raise RuntimeError(f"{failures} cases failed.")


def _against_sparse_adam(shape: Any, layers: str, pattern: str) -> Record:
    trainer = Trainer(shape, functools.partial(LazyAdam, kernel="triton"), layers, pattern)
    ours, moved = trainer.times(), trainer.moved_bytes()
    del trainer
    gc.collect()
    theirs = Trainer(shape, torch.optim.SparseAdam, "sparse", pattern).times()
    return {
        "layers": layers,
        "pattern": pattern,
        **{f"{name} ms": time for name, time in ours.items()},
        "speedup": theirs["backward and update"].median / ours["backward and update"].median,
        "update, % of copy bandwidth": 100 * moved / _bandwidth() / ours["update"].median,
    }


@functools.cache
def _bandwidth() -> float:
    return copy_bandwidth(DEVICE)


def gpu_anchor() -> Iterator[Record]:
    """LazyAdam on the case that NVIDIA publishes. The speedup is that of backward and update, over
    SparseAdam's."""
    cases = [(ANCHOR, layers, "zipf") for layers in ("merged", "sparse")]
    return each_case(_against_sparse_adam, cases)


def gpu() -> Iterator[Record]:
    """LazyAdam on one table. The speedup is that of backward and update, over SparseAdam's."""
    cases = itertools.product(ONE_TABLE, ["sparse"], ("uniform", "zipf", "hot"))
    return each_case(_against_sparse_adam, cases)


def gpu_graph() -> Iterator[Record]:
    """A whole step on small tables, where the host's time counts, and its replay as a graph."""

    def measure(shape: Any, layers: str) -> Record:
        plain = Trainer(shape, LazyAdam, layers).times()["whole"]
        replay = Trainer(shape, functools.partial(LazyAdam, capturable=True), layers).replay_time()
        theirs = Trainer(shape, torch.optim.SparseAdam, "sparse").times()["whole"]
        return {
            "layers": layers,
            "SparseAdam ms": theirs,
            "LazyAdam ms": plain,
            "replay ms": replay,
        }

    return each_case(measure, itertools.product(SMALL_TABLES, ("merged", "sparse")))


def gpu_lazify() -> Iterator[Record]:
    """A whole step of unmodified layers under `lazify`, which is lazy here whatever its ledger
    says, and with fused dense AdamW. The GPU's prices can be fitted to this."""

    def measure(shape: Any) -> Record:
        dense = Trainer(shape, functools.partial(torch.optim.AdamW, fused=True), "dense").times()
        with mock.patch.dict(os.environ, DUALADAM="always"):
            lazy = Trainer(shape, lambda params: lazify(torch.optim.AdamW(params)), "dense").times()
        dense_ms, lazy_ms = dense["whole"], lazy["whole"]
        return {"AdamW ms": dense_ms, "lazify ms": lazy_ms, "speedup": dense_ms[0] / lazy_ms[0]}

    return each_case(measure, zip(LAZIFIED))

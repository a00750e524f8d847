"""PyTorch on the CPU: whole training steps on the shapes of real models."""

import functools
from collections.abc import Callable, Iterator

import torch

from benchmarks.harness import Record, alternate
from benchmarks.models import MODELS, Contender, Fbgemm, Leaves, Merged, Model, Stock
from benchmarks.torch_training import copy_bandwidth, peak_megabytes
from dualadam.torch import LazyAdagrad, LazyAdam, lazify


def _peak(contender: Contender) -> float:
    """The memory that a step takes besides tables and state, with what we keep between steps."""
    if hasattr(contender.optimizer, "detach"):
        contender.optimizer.detach()
    contender.lookups.zero_grad()
    return peak_megabytes(functools.partial(contender.step, contender.draw()))


def _race(**contenders: Contender) -> tuple[Record, Callable[[str, str], float]]:
    times = {name: x[0] for name, x in alternate(contenders, seconds=1.5, least=15).items()}
    record = {f"{name} ms": timing for name, timing in times.items()}
    record["MB, in that order"] = " / ".join(f"{_peak(x):.1f}" for x in contenders.values())
    return record, lambda ours, theirs: times[theirs].median / times[ours].median


def _moved_bytes(model: Model, rowwise: bool) -> int:
    """The ids, the pooled vectors and their gradient, and each distinct row with its state.

    A lookup reads a row. A step reads it and its state, and writes both.
    """
    total = 0
    for tables in model.groups:
        ids, lengths = tables.draw()
        row = 4 * tables.width
        state = 4 if rowwise else row
        distinct = sum(len(set(x)) for x in ids)
        total += 8 * int(lengths.sum()) + 2 * row * lengths.size + distinct * (3 * row + 2 * state)
    return total


def fbgemm() -> Iterator[Record]:
    """A whole step of LazyAdagrad against FBGEMM: on `EmbeddingBags`, and on a stock layer for each
    table under `auto_sparse`. The bound is the speedup of lookups and steps that took no time.
    The floor is the dense part's time, and that of copying the bytes that must move."""
    bandwidth = copy_bandwidth()
    for rowwise in (True, False):
        adagrad = functools.partial(LazyAdagrad, rowwise=rowwise)
        for name, model in MODELS.items():
            record, speedup = _race(
                FBGEMM=Contender(model, functools.partial(Fbgemm, rowwise=rowwise)),
                bags=Contender(model, Merged, adagrad),
                layers=Contender(model, Stock, functools.partial(adagrad, auto_sparse=True)),
            )
            (alone,) = alternate({"dense part": Contender(model, Leaves)}, 0.3)["dense part"]
            floor = alone.median + _moved_bytes(model, rowwise) / bandwidth
            ratios = {
                "speedup": speedup("bags", "FBGEMM"),
                "of layers": speedup("layers", "FBGEMM"),
                "bound": record["FBGEMM ms"].median / alone.median,
                "times the floor": record["bags ms"].median / floor,
            }
            yield {"Adagrad": "row-wise" if rowwise else "plain", "model": name, **record, **ratios}


def layers() -> Iterator[Record]:
    """A whole step on 26 stock layers, over their bare forward and backward pass with
    `sparse=True`. The optimizer is row-wise LazyAdagrad, or a lazified AdamW."""
    sparse = functools.partial(Stock, sparse=True)
    adagrad = functools.partial(LazyAdagrad, rowwise=True)
    automatic = functools.partial(adagrad, auto_sparse=True)
    for name in ("26 tables, batch 128", "26 tables"):
        model = MODELS[name]
        contenders = {
            "bare": Contender(model, sparse),
            "sparse=True": Contender(model, sparse, adagrad),
            "auto_sparse": Contender(model, Stock, automatic),
            "compiled": Contender(model, Stock, automatic, compiles=True),
            "lazify": Contender(model, Stock, lambda x: lazify(torch.optim.AdamW(x))),
            "FBGEMM": Contender(model, functools.partial(Fbgemm, rowwise=True)),
        }
        times = {side: x[0] for side, x in alternate(contenders, seconds=3).items()}
        bare = times.pop("bare")
        yield {"model": name, "bare ms": bare} | {
            k: x.median / bare.median for k, x in times.items()
        }


def models() -> Iterator[Record]:
    """A whole step of LazyAdam on `EmbeddingBags`, against SparseAdam and against fused dense AdamW
    on stock layers."""
    for name, model in MODELS.items():
        ours = Contender(model, Merged, LazyAdam)
        sparse = Contender(model, functools.partial(Stock, sparse=True), torch.optim.SparseAdam)
        record, speedup = _race(bags=ours, SparseAdam=sparse)
        del sparse
        # On its own, since a dense step empties the caches, and takes seconds to repeat.
        dense = Contender(model, Stock, functools.partial(torch.optim.AdamW, fused=True))
        (slow,) = alternate({"dense": dense}, seconds=0, least=5)["dense"]
        yield {
            "model": name,
            **record,
            "speedup": speedup("bags", "SparseAdam"),
            "AdamW ms": slow,
            "AdamW MB": _peak(dense),
            "over AdamW": slow.median / record["bags ms"].median,
        }
        del ours, dense


def bag_memory() -> Iterator[Record]:
    """The memory of the backward pass and the step, beyond the pooled gradient, in bytes an id. It
    includes what the lookup saved for them, and the optimizer's scratch."""
    model = MODELS["8 tables, bags of 20"]
    (tables,) = model.groups
    bags = tables.samples * len(tables.heights)
    for name, form in (("EmbeddingBags", Merged), ("stock layers", Stock)):
        contender = Contender(model, form, functools.partial(LazyAdam, auto_sparse=form is Stock))
        contender()
        (lookup,), (batch,) = contender.lookups, contender.draw()
        pooled = torch.ones(tables.samples, len(tables.heights), tables.width)
        contender.optimizer.zero_grad()
        contender.optimizer.detach()
        contender.optimizer.zero_grad()

        def step(lookup=lookup, batch=batch, pooled=pooled, optimizer=contender.optimizer) -> None:
            loss = (lookup(*batch).view(-1) @ pooled.view(-1)).sum()
            loss.backward()
            optimizer.step()

        beyond = 1e6 * peak_megabytes(step) - pooled.nbytes
        yield {"lookup": name, "bytes an id": beyond / (bags * tables.bag)}

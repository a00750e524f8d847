"""Summing a gradient as a step of gradient ascent at a rate of one. See `kernels.sums`."""

import functools

import torch
import triton
import triton.language as tl

from dualadam import spec
from dualadam.kernels.contract import cuda, records
from dualadam.kernels.contract.executor import Launch, Operand, Update
from dualadam.kernels.contract.gradient import Gradient, Sums
from dualadam.kernels.contract.layout import describe, dtype_name
from dualadam.kernels.gpu.executor import TritonExecutor
from dualadam.kernels.gpu.launch import launcher
from dualadam.kernels.gpu.tables import BLOCK, NO_ROW

_executor = functools.cache(TritonExecutor)


def _adding(gradient: Gradient, target: torch.Tensor) -> Update:
    plan, coefficients = _ascent(dtype_name(target.dtype))
    operand = Operand([target], plan, *describe(plan, [target], 1, gradient.vectors.dtype))
    return Update(operand, gradient, coefficients, 0)


@functools.cache
def _ascent(dtype: str) -> tuple[spec.Plan, spec.Coefficients]:
    rule = spec.SGD(maximize=True)
    plan = rule.plan(dtype, 2)
    return plan, rule.coefficients(plan, 1.0, 1)


def add_to(gradient: Gradient, dense: torch.Tensor) -> None:
    update = _adding(gradient, dense)
    _executor(update.operand.plan, update.operand.layout).prepare(Launch([update]))()


def summed(gradient: Gradient, rows: int) -> Sums:
    """Sort as for a table of `rows`, and then add each id's vectors to the row of its rank."""
    ids, vectors, _, _ = gradient
    assert ids is not None
    size = min(ids.numel(), rows)
    device = ids.device
    sums = vectors.new_zeros((size, *vectors.shape[1:]), dtype=gradient.sum_dtype)
    distinct = ids.new_empty(size)
    count = ids.new_empty(())
    update = _adding(gradient, sums)
    update.operand.rows = rows
    executor = _executor(update.operand.plan, update.operand.layout)
    with cuda.selected(device):
        launch = Launch([update])
        described = records.of_launch(launch, BLOCK.value)
        batch = executor.upload(described, launch)
        keys, order = executor.sort(batch)
        changes = keys[1:].ne(keys[:-1]).cumsum(0)
        ranks = torch.empty_like(keys)
        rank = launcher(rank_keys, device, keys.itemsize)
        sizes = described.entries, rows, size
        rank((described.entries // BLOCK.value, 1), keys, changes, ranks, distinct, count, *sizes)
        executor.ready_to_update(batch, ranks, order)()
    return Sums(Gradient(distinct, sums), count)


@triton.jit
def rank_keys(
    keys: tl.tensor,  # sorted. Padding comes last, as `rows`
    changes: tl.tensor,  # for each key but the first, how many smaller keys there are
    ranks: tl.tensor,
    distinct: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,  # of `distinct`
    KEY_BYTES: tl.constexpr,
) -> None:
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key, rank = tl.load(keys + entry), tl.load(changes + entry - 1, mask=entry > 0, other=0)
    tl.store(ranks + entry, tl.where(key < rows, rank, rows).to(ranks.dtype.element_ty))
    is_first = key != tl.load(keys + entry - 1, mask=entry > 0, other=-1)
    tl.store(distinct + rank, key.to(tl.int64), mask=is_first & (key < rows))

    found = tl.load(changes + entries - 2) + (tl.load(keys + entries - 1) < rows).to(tl.int64)
    filler = tl.where(found > 0, tl.load(keys).to(tl.int64), NO_ROW)
    tl.store(distinct + entry, filler, mask=(entry >= found) & (entry < size))
    if tl.program_id(0) == 0:
        tl.store(count, found)

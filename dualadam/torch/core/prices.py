"""The prices that a table's ledger goes by, for each kind of device.

A step over a whole table is priced by the bytes that it moves. A lazy one costs a fixed time in
Python, and more for each id. The prices of a CPU are those that `python -m benchmarks prices` has
measured, and use nothing of the machine at hand, so that a run ends on the same bits with any
number of threads. No GPU has been measured, so its prices lean towards the stock step.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualadam.kernels.contract import cuda
from dualadam.ledger import Batch, Prices
from dualadam.spec.replay import Replay
from dualadam.torch.core.groups import Settings


class StockEffort(NamedTuple):
    """What a stock step does to one parameter."""

    arrays: int  # how often it reads or writes a tensor of the parameter's size
    operators: int  # how many it calls
    sparse_operators: int | None  # the same for a sparse gradient, if it then keeps to the batch


class Effort(NamedTuple):
    """What a step has to do under one group's options."""

    slots: int
    replays: bool  # whether catch-up takes each missed step, for lack of a closed form
    stock: StockEffort | None  # None for our own classes
    is_recorded: bool = False  # whether our step is the stock one's operators, and no rule
    # If so, the arrays that the stock step would save on those, by fusing or by working in place.
    saved_arrays: int = 0


_ARRAYS_PER_NEW_TENSOR = 3  # what one costs besides those that its operator reads and writes


def arrays_of_fused_step(slots: int) -> int:
    """It reads the gradient, and reads and writes the weight and each slot."""
    return 1 + 2 * (1 + slots)


def arrays_saved_in_place(in_place: int, others: int) -> int:
    """What to take off the arrays of a stock step, for so many operators in place and others.

    The rates are those of Adam's mix of the two, and overprice a step that makes no new tensor.
    Writing to memory that has just been read costs only half an array.
    """
    return max(in_place // 2 - others * _ARRAYS_PER_NEW_TENSOR, 0)


def effort_of(settings: Settings, stock: StockEffort | None) -> Effort:
    return Effort(len(settings.rule.moments()), isinstance(settings.idle_steps, Replay), stock)


_ARRAYS_OF_ADAM = 18
# That of Adam at its defaults, for where the optimizer is not known.
USUAL_EFFORT = Effort(
    2, False, StockEffort(arrays=_ARRAYS_OF_ADAM, operators=8, sparse_operators=None)
)
# The same as a recorded step, until a table's own record tells more.
RECORDED_EFFORT = USUAL_EFFORT._replace(replays=True, is_recorded=True)


class Rates(NamedTuple):
    """The prices of one kind of device, in microseconds."""

    # For each megabyte.
    cached: float  # moved, if the optimizer's parameters, gradients and slots fit the cache
    uncached: float  # moved, if they are far larger
    fresh: float  # allocated, if the allocator gets the pages from the system
    row: float  # of the weight and its slots, in the distinct rows of a lazy step
    entry: float  # of the vectors of a lazy step
    gradient_entry: float  # of the same vectors, as torch adds them to a dense gradient
    flushed: float  # of the weight, in a flush
    replayed: float  # of the weight, for each step that catch-up replays
    # For each id.
    sorted_id: float
    gradient_id: float  # in torch's dense gradient
    sparse_id: float  # in each operator of a stock step on a sparse gradient
    # On the host.
    operator: float  # of a stock step
    optimizer: float  # once for all the tables that take one of our steps
    dense_step: float
    lazy_step: float
    recorded_step: float
    recorded_operator: float
    lookup: float
    compiled_lookup: float
    call: float
    decision: float
    comeback: float


CPU = Rates(
    cached=7.5,
    uncached=15,
    fresh=300,
    row=120,
    entry=125,
    gradient_entry=20,
    flushed=250,
    replayed=40,
    sorted_id=0.01,
    gradient_id=0.055,
    sparse_id=0.02,
    operator=3,
    optimizer=150,
    dense_step=25,  # The host does as much for it as for a lazy step.
    lazy_step=25,
    recorded_step=500,
    recorded_operator=80,
    lookup=35,
    compiled_lookup=60,
    call=14,
    decision=500,
    comeback=2000,
)
_CACHE = 32 * 2**20  # in bytes
_FEWEST_FRESH = 32 * 2**20  # glibc gives each block of this many bytes back to the system
_LEAST_SAVING = 25  # Fewer microseconds are within the error of the prices, and not worth a trial.
_STEPS_TO_RESUME = 4  # before a recorded table has found all its tensors, and has a formula
_FASTEST_GPU = 8000  # in gigabytes a second, for a GPU that does not tell its bandwidth


@functools.cache
def _of_gpu(gigabytes_per_second: float) -> Rates:
    """The stock step is taken to run at the peak bandwidth, and ours at a fraction of that."""
    megabyte = 1e3 / gigabytes_per_second
    return Rates(
        cached=megabyte,
        uncached=megabyte,
        fresh=0,
        row=8 * megabyte,
        entry=4 * megabyte,
        gradient_entry=megabyte,
        flushed=16 * megabyte,
        replayed=8 * megabyte,
        sorted_id=0.001,
        gradient_id=0,
        sparse_id=0,
        operator=5,
        # Half of this is for the stock step's first millisecond, which overlaps the host's work.
        optimizer=2000,
        dense_step=30,
        lazy_step=100,
        recorded_step=4 * CPU.recorded_step,
        recorded_operator=2 * CPU.recorded_operator,
        lookup=150,
        compiled_lookup=CPU.compiled_lookup,
        call=CPU.call,
        decision=2 * CPU.decision,
        comeback=2 * CPU.comeback,
    )


def _rates_of(device: torch.device) -> Rates:
    if not cuda.is_gpu(device):
        return CPU
    return _of_gpu(cuda.gigabytes_per_second(device) or _FASTEST_GPU)


def of_table(param: Tensor, effort: Effort, share: float, all_bytes: int) -> Prices:
    """`share` is its part of the optimizer's fixed price. `all_bytes` counts all the parameters."""
    rates = _rates_of(param.device)
    row_bytes = math.prod(param.shape[1:]) * param.element_size()
    # Recording has a high fixed price, so it must win even where a larger cache holds the table.
    misses = 0 if effort.is_recorded else _share_of_misses(all_bytes * (2 + effort.slots))
    return _prices(bytes_of(param), row_bytes, misses, rates, effort, share)


def _share_of_misses(working_set: int) -> float:
    """Tensors that just exceed the cache still mostly hit it. At twice its size, they all miss."""
    excess = working_set / _CACHE - 1
    return min(max(excess, 0), 1)


def bytes_of(param: Tensor) -> int:
    """Unlike `nbytes`, this takes a sparse parameter too."""
    return param.numel() * param.element_size()


@functools.lru_cache(maxsize=1024)
def _prices(
    size: int, row_bytes: int, misses: float, rates: Rates, effort: Effort, share: float
) -> Prices:
    megabytes = size / 1e6
    array = megabytes * ((1 - misses) * rates.cached + misses * rates.uncached)
    fresh = megabytes * rates.fresh if size >= _FEWEST_FRESH else 0
    buffers = 1 + effort.slots
    fixed = share * rates.optimizer
    vector = max(row_bytes, 64) / 1e6  # memory moves in whole cache lines

    stock_step = sparse_step = math.inf
    sparse_entry = 0.0
    stock = effort.stock
    if stock:
        stock_step = stock.operators * rates.operator
        stock_step += (stock.arrays - effort.saved_arrays) * array
    if stock and stock.sparse_operators:
        sparse_step = stock.sparse_operators * rates.operator
        sparse_entry = stock.sparse_operators * (rates.sparse_id + vector * rates.gradient_entry)
    replay = megabytes * rates.replayed if effort.replays else 0
    prices = Prices(
        stock_step=stock_step,
        sparse_step=sparse_step,
        sparse_entry=sparse_entry,
        dense_step=fixed + rates.dense_step + arrays_of_fused_step(effort.slots) * array,
        gradient=2 * rates.operator + array + fresh,
        gradient_entry=rates.gradient_id + vector * rates.gradient_entry,
        lazy_step=fixed + rates.lazy_step + replay,
        entry=rates.sorted_id + vector * rates.entry,
        row=buffers * vector * rates.row,
        lookup=rates.lookup,
        compiled_lookup=rates.compiled_lookup,
        call=rates.call,
        flush=megabytes * rates.flushed,
        decision=rates.decision,
        comeback=rates.comeback,
        resumption=2 * rates.decision,  # for the full step, and for the first lazy one
    )
    if not (stock and effort.is_recorded):
        return prices
    recording = rates.recorded_step + stock.operators * rates.recorded_operator
    # Replay does at most the arithmetic of the stock step, and the batch's rows take that step
    # itself. Settled rows are priced too, since training may come to use all of them.
    length = stock.arrays / _ARRAYS_OF_ADAM
    return prices._replace(
        dense_step=math.inf,
        lazy_step=fixed + recording + length * replay,
        row=prices.row + stock.arrays * vector * rates.uncached,
        decision=recording,
        comeback=rates.comeback + _STEPS_TO_RESUME * recording,
        resumption=_STEPS_TO_RESUME * recording,
    )


def are_small(
    params: Sequence[Tensor], efforts: Sequence[Effort], ignores_costs: bool
) -> list[bool]:
    """Whether each parameter of an optimizer is better left alone, whatever its batch."""
    if ignores_costs:
        return [not param.numel() for param in params]
    all_bytes = sum(map(bytes_of, params))
    savings = [_best_saving(*pair, all_bytes) for pair in zip(params, efforts, strict=True)]
    gaining = [(param, saving) for param, saving in zip(params, savings, strict=True) if saving > 0]
    price = max((_rates_of(param.device).optimizer for param, _ in gaining), default=0)
    is_enough = sum(saving for _, saving in gaining) > price
    return [saving <= 0 or not is_enough for saving in savings]


def _best_saving(param: Tensor, effort: Effort, all_bytes: int) -> float:
    """For a step with one id, before the optimizer's fixed price."""
    prices = of_table(param, effort, share=0, all_bytes=all_bytes)
    batch = Batch(1, 1, is_sparse=False)
    by_dense_step = prices.stock_step - prices.dense_step if effort.stock else 0
    saving = max(by_dense_step, 0) + max(prices.gain(batch), 0)
    return saving if saving > _LEAST_SAVING else 0

"""When a lazy step is faster than a dense one: a small model for each kind of device.

A dense step moves the whole table through memory. A lazy one costs a fixed time in Python, and more
for each element that it touches. The model uses nothing of the machine at hand, so that a run takes
the same steps, and ends on the same bits, on every rank and with any number of threads.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dualadam.kernels.contract import cuda

# The host's time that lazy steps add to a training step: see the benchmark `no_gain`.
MICROSECONDS_PER_OPTIMIZER = 950
MICROSECONDS_PER_TABLE = 160
# Adam's dense step clears and writes a gradient, reads four float32 arrays, and writes three.
_BYTES_PER_ELEMENT = 36


class _Device(NamedTuple):
    gigabytes_per_second: float  # of a dense step
    # A lazy step's cost for an element of the batch, in elements of a dense step. On a GPU it is
    # left out, since the host cannot tell how many of the ids are padding.
    per_batch_element: int | None

    def microseconds(self, param: Tensor) -> float:
        return param.numel() * _BYTES_PER_ELEMENT / (1e3 * self.gigabytes_per_second)


# The first is measured, on tables that fit the cache. The second assumes a modest GPU.
_CPU = _Device(58, 6)
_GPU = _Device(500, None)


def _device(param: Tensor) -> _Device:
    return _GPU if cuda.is_gpu(param.device) else _CPU


def are_small(params: Sequence[Tensor], ignores_costs: bool) -> list[bool]:
    """Whether each parameter of an optimizer is better off with dense steps, for any batch."""
    if ignores_costs:
        return [not param.numel() for param in params]
    times = [_device(param).microseconds(param) for param in params]
    enough = sum(x for x in times if x >= MICROSECONDS_PER_TABLE) >= MICROSECONDS_PER_OPTIMIZER
    return [x < MICROSECONDS_PER_TABLE or not enough for x in times]


def most_ids(param: Tensor) -> int | None:
    """The largest batch for which a lazy step is the faster one. None if there is no limit."""
    device = _device(param)
    if device.per_batch_element is None or not param.numel():
        return None
    share_left = 1 - MICROSECONDS_PER_TABLE / device.microseconds(param)
    return int(len(param) * share_left / device.per_batch_element)

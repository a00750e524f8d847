"""Summing a gradient outside a step: for clipping, accumulation and the exchange between ranks.

On a GPU this runs on the Triton kernel. torch's own ops would wait for the device to learn the
number of distinct ids, and would then add a hot id's vectors one by one.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Sequence
from types import ModuleType

import torch

from dualadam import notices
from dualadam.kernels import choice
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.gradient import Gradient, Sums

# For one gradient with fewer ids, torch's ops take about as long, and need no compiling.
_FEWEST_FOR_CPU_KERNEL = 512
_failed: set[torch.device] = set()


def summed(gradient: Gradient, rows: int) -> Sums:
    """The same gradient, of a table with this many rows, with each id's vectors added up."""
    kernel = _gpu_kernel_for(gradient)
    if kernel:
        with _or_torch_ops(gradient):
            return kernel.summed(gradient, rows)  # type: ignore[no-any-return]
    return Sums(gradient.touched().summed(), None)


def all_summed(gradients: Sequence[Gradient], heights: Sequence[int]) -> list[Gradient]:
    """`summed` for gradients whose vectors have one device, one dtype and one shape.

    On the CPU, that is one job. Its results share their memory, but no element of it.
    """
    vectors = gradients[0].vectors
    ids = gradients[0].ids
    assert ids is not None
    is_little_work = len(gradients) == 1 and ids.numel() < _FEWEST_FOR_CPU_KERNEL
    if not is_little_work and _suits_cpu_kernel(vectors):
        with _or_torch_ops(gradients[0]):
            return _load("cpu").summed(gradients, heights)  # type: ignore[no-any-return]
    return [summed(*pair).gradient for pair in zip(gradients, heights, strict=True)]


def _suits_cpu_kernel(vectors: torch.Tensor) -> bool:
    device = vectors.device
    if not vectors.is_cpu or cuda.is_gpu(device) or device in _failed:
        return False
    has_elements = all(vectors.shape[1:])
    return has_elements and vectors.dtype in choice.FLOATS and choice.can_load("numba", device)


def can_shrink(entries: int, rows: int, device: torch.device) -> bool:
    """Whether `summed` could save memory. On a GPU, it must leave room for the worst case."""
    return entries > rows or not cuda.is_gpu(device)


def add_to(gradient: Gradient, dense: torch.Tensor) -> torch.Tensor:
    """Add `gradient` to `dense`, which has the table's shape, in place."""
    exact = dense.dtype == gradient.sum_dtype
    kernel = _gpu_kernel_for(gradient) if exact and dense.is_contiguous() else None
    if kernel:
        with _or_torch_ops(gradient):
            kernel.add_to(gradient, dense)  # its one write is its last launch
            torch.autograd.graph.increment_version(dense)
            return dense
    gradient = gradient.touched()
    as_is = exact and dense.is_cpu and gradient.source is None and gradient.scale is None
    ids, vectors, _, _ = gradient if as_is else gradient.summed()
    assert ids is not None
    return dense.index_add_(0, ids.view(-1), vectors.to(dense.dtype))


@contextlib.contextmanager
def _or_torch_ops(gradient: Gradient) -> Iterator[None]:
    """If the kernel fails, go on after the block, and leave this device's sums to torch's ops."""
    try:
        yield
    except (torch.OutOfMemoryError, IndexError):
        raise  # these say nothing against the kernel
    except Exception as error:
        notices.report_failure(error, fallback="sums gradients with slower torch ops")
        _failed.add(gradient.vectors.device)


def _gpu_kernel_for(gradient: Gradient) -> ModuleType | None:
    ids, vectors, _, _ = gradient
    if not cuda.is_gpu(vectors.device) or vectors.device in _failed:
        return None
    if vectors.dtype not in choice.FLOATS:
        return None
    assert ids is not None
    has_work = ids.numel() and vectors.numel()
    needs_autograd = vectors.requires_grad and torch.is_grad_enabled()
    # The optimizer says so if Triton cannot run.
    is_ready = has_work and not needs_autograd and choice.can_load("triton", vectors.device)
    return _load("gpu") if is_ready else None


@functools.cache
def _load(folder: str) -> ModuleType:
    return importlib.import_module(f"dualadam.kernels.{folder}.sums")

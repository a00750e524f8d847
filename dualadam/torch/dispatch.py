"""Choosing an executor for a table, and checking its ids."""

import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch

from dualadam import spec
from dualadam.kernels.layout import Apply, UnsupportedError, describe
from dualadam.torch import eager

KERNELS = ("auto", "triton", "numba", "eager")
_FUSED = {"cpu": "numba", "cuda": "triton"}


class Executor(NamedTuple):
    name: str
    apply: Apply
    # The least and greatest id. None where finding out would stall the device: that kernel
    # skips ids outside the table.
    id_range: Callable[[torch.Tensor], Sequence[int]] | None


def load(kernel: str, device: torch.device) -> ModuleType:
    """The fused kernel of that name. Raises `UnsupportedError` if it cannot run on `device`."""
    try:
        module = importlib.import_module(
            "dualadam.kernels.cpu" if kernel == "numba" else "dualadam.kernels.gpu"
        )
    except (ImportError, OSError) as error:
        raise UnsupportedError(
            f"{kernel} cannot be imported ({error}); run `pip install {kernel}`"
        ) from error
    if kernel == "numba":
        if device.type != "cpu":
            raise UnsupportedError(f"it serves CPU tensors, and this one is on {device}")
        return module
    if device.type != "cuda" and not (module.INTERPRETED and device.type == "cpu"):
        raise UnsupportedError(f"it serves CUDA tensors, and this one is on {device}")
    try:
        module.check_device(device)
    except Exception as error:  # no C compiler, an old card: Triton has no one type for these
        raise UnsupportedError(f"Triton cannot launch on {device} ({error})") from error
    return module


def choose(
    kernel: str,
    plan: spec.Plan,
    buffers: Sequence[torch.Tensor],
    sparse_dim: int | None,
    grad_dtype: torch.dtype,
    scalars: int,
) -> Executor:
    """The executor that `kernel` stands for here, ready to run."""
    device = buffers[0].device
    name = _FUSED.get(device.type, "eager") if kernel == "auto" else kernel
    if name != "eager":
        try:
            module = load(name, device)
            layout = describe(plan, buffers, sparse_dim, grad_dtype)
            if name == "numba":
                return Executor(name, module.launcher(plan, layout, scalars), module.id_range)
            id_range = _id_range if device.type == "cpu" else None
            return Executor(name, module.launcher(plan, layout), id_range)
        except UnsupportedError as error:
            problem = f"The {name} kernel cannot run: {error}."
            if kernel != "auto":
                raise RuntimeError(f'{problem} Or pass kernel="auto".') from error
            _warn_once(
                f'{problem} dualadam uses slower torch ops; pass kernel="eager" to accept that.'
            )
    return Executor("eager", eager.launcher(plan, sparse_dim), _id_range)


def _id_range(ids: torch.Tensor) -> Sequence[int]:
    return [int(bound) for bound in ids.aminmax()]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)

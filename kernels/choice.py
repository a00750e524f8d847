"""Which executor serves a table."""

import functools
import importlib
from types import ModuleType
from typing import NamedTuple

import torch

from dualadam import notices
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.executor import Executor, UnsupportedError
from dualadam.kernels.contract.layout import Layout
from dualadam.kernels.eager import EagerExecutor, bags
from dualadam.spec import Plan, checks

KERNELS = ("auto", "triton", "numba", "eager")
FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
_PACKAGES = {"numba": "dualadam.kernels.cpu", "triton": "dualadam.kernels.gpu"}


class Kernel(NamedTuple):
    """How a group's steps run."""

    name: str  # as `choose` takes it
    grouped: bool  # whether like parameters share a launch
    capturable: bool


def kernel_from_options(
    name: str, fused: bool | None, foreach: bool | None, capturable: bool
) -> Kernel:
    """What an optimizer's `kernel`, `fused`, `foreach` and `capturable` ask for together."""
    checks.choice("kernel", name, KERNELS)
    for option, value in (("fused", fused), ("foreach", foreach)):
        checks.choice(option, value, (None, True, False))
    if fused is not None:
        names_a_fused_kernel = name != "eager"
        if name == "auto":
            name = "fused" if fused else "eager"
        elif bool(fused) != names_a_fused_kernel:
            raise ValueError(f"fused={fused} contradicts kernel={name!r}. Pass only one of them.")
    if foreach and name == "eager":
        raise ValueError(
            "foreach=True needs a fused kernel, since dualadam's torch ops take one parameter at a "
            "time. Leave `fused` and `kernel` at their defaults."
        )
    if capturable and name in ("numba", "eager"):
        raise ValueError(
            "capturable=True needs the Triton kernel. Leave `fused` and `kernel` at their defaults."
        )
    grouped = foreach is None or bool(foreach)
    return Kernel("triton" if capturable else name, grouped, capturable)


def load(kernel: str, device: torch.device) -> type[Executor]:
    """The executor of that name. Raises `UnsupportedError` if it cannot run on `device`."""
    if kernel == "eager":
        return EagerExecutor
    try:
        package = importlib.import_module(_PACKAGES[kernel])
    except (ImportError, OSError) as error:
        # Triton from PyPI would overwrite the one that comes with torch for ROCm.
        fix = "install the one for your torch"
        if kernel == "numba":
            fix = "run `pip install llvmlite`"
        raise UnsupportedError(f"it cannot be imported ({error}); {fix}") from error
    executor: type[Executor] = package.executor_for(device)
    return executor


@functools.cache
def can_load(kernel: str, device: torch.device) -> bool:
    try:
        load(kernel, device)
    except UnsupportedError:
        return False
    return True


def choose(kernel: str, plan: Plan, layout: Layout, fix: str | None = None) -> Executor:
    """The executor for one of `KERNELS`, or for "fused": the device's fused kernel, or an error.

    `fix` says how not to insist on that kernel, if it was another option that asked for it.
    """
    name = _fused_kernel(layout.device) if kernel in ("auto", "fused") else kernel
    if (kernel, name) == ("fused", "eager"):
        raise RuntimeError(f"There is no fused kernel for {layout.device}. Leave `fused` at None.")
    try:
        return load(name, layout.device)(plan, layout)
    except UnsupportedError as error:
        problem = f"The {name} kernel cannot run: {error}."
        if kernel != "auto":
            usual = "leave `fused` at None" if kernel == "fused" else 'pass kernel="auto"'
            raise RuntimeError(f"{problem} Or {fix or usual}.") from error
        _warn_once(f'{problem} dualadam uses slower torch ops; pass kernel="eager" to accept that.')
    return EagerExecutor(plan, layout)


def _fused_kernel(device: torch.device) -> str:
    if cuda.is_gpu(device):
        return "triton"
    return "numba" if device.type == "cpu" else "eager"


def for_bags(weight: torch.Tensor) -> ModuleType:
    """The module whose `locate` and `look_up` serve this weight of `EmbeddingBags`."""
    fits = weight.dtype in FLOATS and _fused_kernel(weight.device) == "numba"
    return _cpu_bags() if fits and weight.stride(1) == 1 else bags


@functools.cache
def _cpu_bags() -> ModuleType:
    try:
        load("numba", torch.device("cpu"))
    except UnsupportedError as error:
        _warn_once(f"The numba kernel cannot run: {error}. dualadam uses slower torch ops.")
        return bags
    return importlib.import_module("dualadam.kernels.cpu.bags")


@functools.cache
def _warn_once(message: str) -> None:
    notices.warn(message, RuntimeWarning)

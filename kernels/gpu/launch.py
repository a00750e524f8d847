"""Launching a Triton kernel at little cost to the host, and getting its records to the device."""

import functools
from array import array
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from dualadam.kernels.contract import cuda

INTERPRETED = bool(triton.knobs.runtime.interpret)
# Triton specialises on integers that are small, one, or multiples of 16. This is none of those.
_ANY_INTEGER = 2**40 + 1
_WORDS_PER_LAUNCH = 320  # A kernel may have at most 4 KB of arguments.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}  # options that keep `device_assert`


class Launcher:
    """One variant of a kernel, on one device.

    At each launch, Triton works out from the arguments which variant they need, which takes longer
    than the launch. This asks once. So later tensors must have the dtypes of the first ones, and
    start at multiples of 16 bytes, as new memory does. Integers arrive as int64.
    """

    def __init__(self, kernel: "triton.JITFunction", *constants: object, **options: object) -> None:
        # Without fused multiply-adds, results do not depend on how the compiler pairs operations.
        self._options = {"enable_fp_fusion": False, **options}
        self._kernel = kernel
        self._constants = constants
        self._compiled: triton.compiler.CompiledKernel | None = None

    def ready(self, grid: tuple[int, int], *arguments: object) -> Callable[[], None]:
        """Compile and load, if need be. The result launches."""
        if INTERPRETED:
            return functools.partial(self._kernel[grid], *arguments, *self._constants)
        if self._compiled is None:
            generic = *map(_generic, arguments), *self._constants
            self._compiled = self._kernel.warmup(*generic, grid=grid, **self._options)
        return functools.partial(self._compiled[(*grid, 1)], *arguments, *self._constants)

    def __call__(self, grid: tuple[int, int], *arguments: object) -> None:
        self.ready(grid, *arguments)()


def _generic(argument: object) -> object:
    if isinstance(argument, tuple):
        return tuple(map(_generic, argument))
    return _ANY_INTEGER if isinstance(argument, int) else argument


@functools.cache
def launcher(
    kernel: "triton.JITFunction", device: torch.device, *constants: object, **options: object
) -> Launcher:
    """A shared launcher. Where the tensors' dtypes vary, one of the constants must say how."""
    return Launcher(kernel, *constants, **options)


@triton.jit
def write_words(target: tl.tensor, start: tl.tensor, words: "tl.tuple") -> None:
    for i in tl.static_range(len(words)):
        tl.store(target + start + i, words[i])


def to_device(words: "array[int]", device: torch.device, for_a_graph: bool) -> torch.Tensor:
    """`words` in new memory on `device`.

    A CUDA graph would repeat a copy from the host at each replay, when that memory holds something
    else. It keeps the arguments of its kernels, so for a graph the words travel as those.
    """
    if not for_a_graph:
        return cuda.upload(torch.frombuffer(words, dtype=torch.int64), device)
    padded = (*words, *[0] * (-len(words) % _WORDS_PER_LAUNCH))
    target = torch.empty(len(padded), dtype=torch.int64, device=device)
    for start in range(0, len(padded), _WORDS_PER_LAUNCH):
        part = padded[start : start + _WORDS_PER_LAUNCH]
        launcher(write_words, device)((1, 1), target, start, part)
    return target


@triton.jit
def _probe(target: tl.tensor) -> None:
    tl.atomic_xchg(target, 1, sem="relaxed")  # Catch-up needs this, and GPUs before Volta lack it.


@functools.cache
def try_launching(device: torch.device) -> None:
    with cuda.selected(device):
        Launcher(_probe)((1, 1), torch.empty(1, dtype=torch.int32, device=device))

"""What dualadam asks of CUDA itself, besides Triton's launches.

The host does not wait for a GPU. Callers reach these functions through the
module, so that the tests' emulated GPU can stand in for them.
"""

import contextlib
from collections.abc import Sequence

import torch


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def gigabytes_per_second(device: torch.device) -> float | None:
    """The peak bandwidth of a GPU's memory, if this release of torch tells it."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    kilohertz = getattr(properties, "memory_clock_rate", 0)
    bits = getattr(properties, "memory_bus_width", 0)
    return 2 * kilohertz * bits / 8e6 or None  # the bus moves data twice in each cycle


def selected(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device's current stream, whatever device a tensor is on."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a CPU tensor to `device`. Through pinned memory, CUDA does that without waiting."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def is_capturing() -> bool:
    """Whether work is being recorded in a CUDA graph, and not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def current_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.current_stream(device)


def record_use(tensors: Sequence[torch.Tensor | None]) -> None:
    """Keep these tensors' memory from being reused until the current stream is done with it."""
    on_a_gpu = [x for x in tensors if x is not None and is_gpu(x.device)]
    if not on_a_gpu:
        return
    stream = current_stream(on_a_gpu[0].device)
    for tensor in on_a_gpu:
        tensor.record_stream(stream)

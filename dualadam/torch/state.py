"""A parameter's state: making it and checking it."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Mapping
from typing import Any

import torch

from dualadam import spec
from dualadam.kernels.layout import dtype_name

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25


def plan_for(rule: spec.Rule, param: torch.Tensor, label: str) -> spec.Plan:
    """The plan for `param`, if it is a tensor that can be updated in place."""
    if hasattr(param, "device_mesh"):
        raise TypeError(
            f"The {label} is a DTensor, which lazy optimizers do not take. Keep the tables out of "
            "the sharded module, and give the sharded parameters a torch optimizer."
        )
    if param.layout != torch.strided:
        raise TypeError(
            f"The {label} has layout {param.layout}. Parameters must be dense, though their "
            "gradients may be sparse; call `.to_dense()` on it."
        )
    return rule.plan(dtype_name(param.dtype), param.dim())


def new_state(rule: spec.Rule, plan: spec.Plan, param: torch.Tensor) -> dict[str, Any]:
    slots = {
        slot.name: allocate(slot, param).fill_(rule.initial_value(slot)) for slot in plan.slots
    }
    return {"step": 0, **slots}


def step_tensor(step: int, device: torch.device | str = "cpu") -> torch.Tensor:
    """A step count as torch's optimizers keep it, but exact beyond 2^24."""
    with torch.inference_mode(False):
        return torch.full((), step, dtype=torch.float64, device=device)


def usable_state(
    rule: spec.Rule, plan: spec.Plan, param: torch.Tensor, state: Mapping[str, Any], label: str
) -> dict[str, Any]:
    """The entries that `state` needs, added or replaced, before a step. `state` is not changed.

    The kernels write through raw pointers, so nothing may be other than they expect.
    """
    if _overlaps_itself(param):
        raise ValueError(f"The {label} is expanded, so its elements share memory. Clone it.")
    if "step" not in state and not any(slot.name in state for slot in plan.slots):
        return new_state(rule, plan, param)
    if "step" not in state and rule.debias:  # other rules, like torch's SGD, need no count
        raise ValueError(
            f"The state of the {label} has no `step`. Set it to the number of steps that made "
            "that state, or delete the entry to start afresh."
        )
    converted = {}
    for slot in plan.slots:
        tensor, shape = state.get(slot.name), slot.shape(param.shape)
        if not isinstance(tensor, torch.Tensor) or tensor.dim() != len(shape):
            raise ValueError(
                f"The state of the {label} has no `{slot.name}` of shape {shape}. If an option "
                "that shapes the state was changed after the first step, make a new optimizer, "
                "and load this one's `state_dict()` into it."
            )
        if tensor.shape != shape:
            raise ValueError(
                f"The {label} was resized after its state was made: `{slot.name}` has shape "
                f"{tuple(tensor.shape)}, not {shape}. Resize `optimizer.state[param]"
                f"[{slot.name!r}]` in the same way, or delete that state to start afresh."
            )
        if tensor.device != param.device:
            raise ValueError(
                f"`{slot.name}` of the {label} is on {tensor.device}, not {param.device}. After "
                "moving a model, run `optimizer.load_state_dict(optimizer.state_dict())`."
            )
        # `torch.cat` with float32 zeros promotes a slot, and SGD's buffer may be sparse.
        if dtype_name(tensor.dtype) != slot.dtype or tensor.is_sparse or _overlaps_itself(tensor):
            converted[slot.name] = allocate(slot, param).copy_(tensor.detach().to_dense())
    return converted


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return bool(tensor.numel()) and any(size > 1 and not stride for size, stride in dimensions)


def allocate(slot: spec.Slot, param: torch.Tensor) -> torch.Tensor:
    """Uninitialised memory for one slot."""
    dtype = getattr(torch, slot.dtype)
    if slot.per_row:
        tensor = torch.empty(slot.shape(param.shape), dtype=dtype, device=param.device)
    else:
        tensor = torch.empty_like(param, dtype=dtype)
    _advise(tensor, _MADV_HUGEPAGE)  # this must come before the memory is first written
    return tensor


def move_to_huge_pages(param: torch.Tensor) -> None:
    """For a table that has been written already. Its address and its values stay."""
    if param.is_contiguous():
        _advise(param, _MADV_COLLAPSE)


@functools.cache
def keep_batches_on_the_heap() -> None:
    """Spare each step the page faults of its looked-up rows and their gradient.

    glibc returns freed memory to Linux, but keeps twice the largest block, up to 32 MB, that it has
    seen freed. This frees such a block untouched, as any large temporary would.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def _advise(tensor: torch.Tensor, advice: int) -> None:
    """Rows are visited at random, so with small pages nearly each one misses the TLB.

    This is only advice: where Linux cannot follow it, nothing changes.
    """
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = tensor.data_ptr() + tensor.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)

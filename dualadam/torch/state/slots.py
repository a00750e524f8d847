"""A parameter's state: making it and checking it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dualadam import pages, spec
from dualadam.kernels.contract.layout import dtype_name
from dualadam.spec.rules.adam import KEEP_FIRST_MOMENT
from dualadam.torch._private import dtensors
from dualadam.torch.state.files import Folder, copy_rows, folder_of

State = dict[str, Any]


class UnfitStateError(ValueError):
    """The program has left a parameter or its state in a form that our step cannot take."""


def plan_for(rule: spec.Rule, param: Tensor, label: str) -> spec.Plan:
    """The plan for `param`, if it is a tensor that can be updated in place."""
    if param.layout != torch.strided:
        raise TypeError(
            f"The {label} has layout {param.layout}. Parameters must be dense, though their "
            "gradients may be sparse; call `.to_dense()` on it."
        )
    plan = rule.plan(dtype_name(param.dtype), param.dim())
    if dtensors.is_dtensor(param):
        dtensors.check_placements(param, label, plan.elementwise)
    return plan


def new_state(
    rule: spec.Rule, plan: spec.Plan, param: Tensor, folder: Folder | None = None
) -> State:
    return {x.name: filled(x, param, rule.initial_value(x), folder) for x in plan.slots}


def step_tensor(step: int, device: torch.device | str = "cpu") -> Tensor:
    """A step count as torch's optimizers keep it, but exact beyond 2^24."""
    with torch.inference_mode(False):
        return torch.full((), step, dtype=torch.float64, device=device)


def usable_state(
    rule: spec.Rule, plan: spec.Plan, param: Tensor, state: State, label: str, folder: Folder | None
) -> State:
    """The entries that `state` needs, added or replaced, before a step. `state` is not changed.

    The kernels write through raw pointers, so nothing may be other than they expect.
    """
    if _overlaps_itself(param):
        raise UnfitStateError(f"The {label} is expanded, so its elements share memory. Clone it.")
    has_slots = any(slot.name in state for slot in plan.slots)
    if not has_slots and ("step" not in state or rule.makes_slots_late):
        return new_state(rule, plan, param, folder)
    if "step" not in state and rule.needs_step_count:
        raise UnfitStateError(
            f"The state of the {label} has no `step`. Set it to the number of steps that made "
            "that state, or delete the entry to start afresh."
        )
    converted = {}
    for slot in plan.slots:
        tensor = state.get(slot.name)
        shape = slot.shape(param.shape)
        if tensor is None and can_start_late(rule, slot, state, label):
            converted[slot.name] = filled(slot, param, 0, folder)
            continue
        if not isinstance(tensor, Tensor) or tensor.dim() != len(shape):
            raise UnfitStateError(
                f"The state of the {label} has no `{slot.name}` of shape {shape}. If an option "
                "that shapes the state was changed after the first step, make a new optimizer, "
                "and load this one's `state_dict()` into it."
            )
        if tensor.shape != shape:
            raise UnfitStateError(
                f"The {label} was resized after its state was made: `{slot.name}` has shape "
                f"{tuple(tensor.shape)}, not {shape}. Resize `optimizer.state[param]"
                f"[{slot.name!r}]` in the same way, or delete that state to start afresh. "
                "`optimizer.resize` changes a parameter together with its state."
            )
        if tensor.device != param.device:
            raise UnfitStateError(
                f"`{slot.name}` of the {label} is on {tensor.device}, not {param.device}. After "
                "moving a model, run `optimizer.load_state_dict(optimizer.state_dict())`."
            )
        # `torch.cat` with float32 zeros promotes a slot, and SGD's buffer may be sparse.
        has_other_dtype = dtype_name(tensor.dtype) != slot.dtype
        has_other_form = has_other_dtype or tensor.is_sparse or _overlaps_itself(tensor)
        if has_other_form or (tensor.numel() and folder_of(tensor) is not folder):
            converted[slot.name] = copied(slot, param, tensor, folder)
    return converted


def can_start_late(rule: spec.Rule, slot: spec.Slot, state: Mapping[str, Any], label: str) -> bool:
    """Whether this missing slot is Adam's first moment, and zeros are right for it.

    After a step without it, it would have to hold each row's last gradient, so this raises.
    """
    is_first_moment = type(rule) is spec.Adam and slot.name == "exp_avg"
    if not (is_first_moment and "exp_avg_sq" in state and "step" in state):
        return False
    if int(state["step"]):
        raise ValueError(f"The state of the {label} has no `exp_avg`. {KEEP_FIRST_MOMENT}")
    return True


def _overlaps_itself(tensor: Tensor) -> bool:
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return bool(tensor.numel()) and any(size > 1 and not stride for size, stride in dimensions)


def allocate(slot: spec.Slot, param: Tensor, folder: Folder | None) -> Tensor:
    """Memory for one slot. It is uninitialised, unless it is in a file."""
    dtype = getattr(torch, slot.dtype)
    # For a slot in a file, torch works out only the shape and the strides.
    device = "meta" if folder and param.numel() else param.device
    if slot.per_row:
        tensor = torch.empty(slot.shape(param.shape), dtype=dtype, device=device)
    else:
        tensor = torch.empty_like(param, dtype=dtype, device=device)
    if folder and device == "meta":
        if not param.is_cpu:
            raise ValueError(
                f"`state_dir` serves parameters on the CPU, and one is on {param.device}. Put "
                "that one in a group with state_dir=None."
            )
        return folder.zeros(tensor)
    if tensor.is_cpu:
        pages.make_huge(tensor.data_ptr(), tensor.nbytes, pages.BEFORE_FIRST_WRITE)
    return tensor


def filled(slot: spec.Slot, param: Tensor, value: float, folder: Folder | None) -> Tensor:
    tensor = allocate(slot, param, folder)
    if not folder:
        return tensor.fill_(value)
    if value:
        copy_rows(tensor, tensor.new_full((), value).expand_as(tensor))
    return tensor


def copied(slot: spec.Slot, param: Tensor, source: Tensor, folder: Folder | None) -> Tensor:
    tensor = allocate(slot, param, folder)
    # SGD's buffer for a sparse gradient is sparse.
    copy_rows(tensor, source.detach().to_dense())
    return tensor


def move_to_huge_pages(param: Tensor) -> None:
    """Spare lazy steps their TLB misses. The table's address and values stay."""
    if param.is_cpu and param.is_contiguous():
        pages.make_huge(param.data_ptr(), param.nbytes, pages.AFTER_WRITING)

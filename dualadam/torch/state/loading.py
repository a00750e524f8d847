"""Converting a parameter's saved state, ours or one of torch's, to suit an optimizer."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from dualadam import spec
from dualadam.kernels.contract.layout import dtype_name
from dualadam.torch._private import dtensors
from dualadam.torch.state.files import Folder
from dualadam.torch.state.slots import State, can_start_late, copied, new_state, plan_for


def convert_state(
    rule: spec.Rule,
    param: torch.Tensor,
    saved: Mapping[str, Any],
    label: str,
    folder: Folder | None,
) -> State:
    """A copy of `saved` as `rule` stores it. It may come from one of torch's optimizers."""
    if not rule.unread_moments <= saved.keys():
        rule = rule.without_unread_moments()
    plan = plan_for(rule, param, label)
    stand_ins = {moment.name: moment.starts_from for moment in rule.moments()}
    # torch's SGD keeps no count, but its buffer shows that the first step is past.
    state: State = {"step": int(saved.get("step", "momentum_buffer" in saved))}
    if "row_step" in saved and not plan.debias:
        raise ValueError(
            f"The saved state of the {label} counts steps per row. Load it into an optimizer "
            'with bias_correction="row".'
        )
    for slot in plan.slots:
        source = saved.get(slot.name)
        shape = slot.shape(param.shape)
        stand_in = stand_ins.get(slot.name)
        if source is None and stand_in:
            source = saved.get(stand_in)
        if source is None and rule.makes_slots_late and saved.keys() <= {"step", slot.name}:
            continue
        if source is None and can_start_late(rule, slot, saved, label):
            continue
        if source is None:
            fix = 'bias_correction="global"' if slot.name == "row_step" else "the same rule"
            raise ValueError(
                f"The saved state of the {label} has no `{slot.name}`, only {sorted(saved)}. "
                f"Load it into an optimizer with {fix}."
            )
        if slot.per_row and source.shape == param.shape != shape:
            source = source.detach().flatten(1).mean(1, dtype=getattr(torch, slot.dtype))
        if source.shape != shape:
            rowwise = source.shape == param.shape[:1]
            raise ValueError(
                f"The saved `{slot.name}` of the {label} has shape {tuple(source.shape)}, not "
                f"{shape}. Load it into an optimizer "
                + ("with rowwise=True." if rowwise else "whose parameters have the saved shapes.")
            )
        state[slot.name] = _copy_for(param, slot, source, folder)
    # An option may have switched a slot off for now, and users keep entries of their own.
    for name, value in saved.items():
        if name not in state:
            state[name] = _kept(name, value, param, folder)
    return state


def _copy_for(
    param: torch.Tensor, slot: spec.Slot, source: torch.Tensor, folder: Folder | None
) -> torch.Tensor:
    """A new slot with the values of `source`, sharded as `param` is."""
    own = copied(slot, dtensors.local(param), dtensors.own_part(source, param), folder)
    return dtensors.split_like(param, own)


def _kept(name: str, value: object, param: torch.Tensor, folder: Folder | None) -> object:
    """A copy of an entry that the rule does not use. One with a slot's shape is kept as a slot."""
    shapes = param.shape, param.shape[:1]
    if not (isinstance(value, torch.Tensor) and value.dim() and value.shape in shapes):
        return copy.deepcopy(value)
    slot = spec.Slot(name, dtype_name(value.dtype), per_row=value.shape != param.shape)
    return _copy_for(param, slot, value, folder)


def initial_state(rule: spec.Rule, param: torch.Tensor, folder: Folder | None) -> State:
    """The state of a parameter that has taken no step."""
    slots = new_state(rule, plan_for(rule, param, "parameter"), dtensors.local(param), folder)
    return {"step": 0} | {name: dtensors.split_like(param, x) for name, x in slots.items()}

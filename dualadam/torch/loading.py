"""Converting a saved state dict, ours or one of torch's, to suit an optimizer."""

from collections.abc import Mapping
from typing import Any

import torch

from dualadam import spec
from dualadam.torch import dtensors, groups, roster, state_files
from dualadam.torch.state import copied, plan_for, step_tensor

_NOT_LOADED = ("kernel", "auto_sparse", "state_dir", *spec.STORAGE_OPTIONS)
_TORCH_ONLY = ("foreach", "fused", "capturable", "differentiable")
_OTHER_RULE = (
    "The state dict has it, so load that into an optimizer of the rule that saved it. For SGD with "
    "momentum, that is LazyMomentum"
)


def convert(
    optimizer: torch.optim.Optimizer, rule_type: type[spec.Rule], saved: dict[str, Any]
) -> tuple[list[dict[str, Any]], dict[torch.Tensor, dict[str, Any]]]:
    """The groups and the state that `optimizer` should take from `saved`. It is not changed."""
    pair = saved["param_groups"], optimizer.param_groups
    saved_sizes, sizes = ([len(group["params"]) for group in side] for side in pair)
    if saved_sizes != sizes:
        raise ValueError(
            f"The saved param groups hold {saved_sizes} parameters, and this optimizer's hold "
            f"{sizes}. Build it from the same parameters, in the same groups."
        )
    merged_groups, state = [], {}
    for number, (saved_group, group) in enumerate(zip(*pair, strict=True)):
        merged = {x: group[x] for x in (*optimizer.defaults, "capturable") if x in group}
        merged |= {
            name: value
            for name, value in saved_group.items()
            if name not in _TORCH_ONLY and not (name in _NOT_LOADED and name in group)
        }
        rule = groups.check_group(rule_type, merged, type(optimizer).__name__, _OTHER_RULE)
        folder = state_files.folder_at(merged["state_dir"])
        for index, (param, saved_as) in enumerate(
            zip(group["params"], saved_group["params"], strict=True)
        ):
            entry = saved["state"].get(saved_as, {})
            if any(value is not None for value in entry.values()):  # SGD may hold a buffer of None
                label = f"parameter {roster.name(group, number, index)}"
                state[param] = _convert_state(rule, param, entry, label, folder)
                if (capturable := merged.get("capturable")) or merged["auto_sparse"]:
                    device = param.device if capturable else "cpu"
                    state[param]["step"] = step_tensor(state[param]["step"], device)
        merged_groups.append(merged)
    return merged_groups, state


def _convert_state(
    rule: spec.Rule, param: torch.Tensor, saved: Mapping[str, Any], label: str, folder: Any
) -> dict[str, Any]:
    """A copy of `saved` as `rule` stores it. It may come from one of torch's optimizers."""
    plan = plan_for(rule, param, label)
    stand_ins = {moment.name: moment.starts_from for moment in rule.moments()}
    state: dict[str, Any] = {"step": int(saved.get("step", 0))}  # SGD keeps no count
    if "row_step" in saved and not plan.debias:
        raise ValueError(
            f"The saved state of the {label} counts steps per row. Load it into an optimizer "
            'with bias_correction="row".'
        )
    for slot in plan.slots:
        source, shape = saved.get(slot.name), slot.shape(param.shape)
        if source is None and (stand_in := stand_ins.get(slot.name)):
            source = saved.get(stand_in)
        if (
            source is None
            and isinstance(rule, spec.Momentum)
            and saved.keys() <= {"step", slot.name}
        ):
            continue  # its momentum has been zero so far
        if source is None:
            cure = 'bias_correction="global"' if slot.name == "row_step" else "the same rule"
            raise ValueError(
                f"The saved state of the {label} has no `{slot.name}`, only {sorted(saved)}. "
                f"Load it into an optimizer with {cure}."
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
        own = copied(slot, dtensors.local(param), dtensors.own_part(source, param), folder)
        state[slot.name] = dtensors.split_like(param, own)
    return state

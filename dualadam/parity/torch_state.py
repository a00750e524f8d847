"""Reading and replacing the state of a torch optimizer, whether it is ours or a stock one."""

from typing import Any

from dualadam.parity.torch_glue import from_numpy, to_numpy  # first, for its error without torch

# isort: split
import torch

from dualadam import spec
from dualadam.parity import conversion
from dualadam.parity.records import TableState
from dualadam.torch.base import LazyOptimizer
from dualadam.torch.core import groups
from dualadam.torch.engine import stock, stock_code
from dualadam.torch.state.slots import can_start_late, new_state, plan_for

IS_TORCH = True
Group = dict[str, Any]


def _stock_class(optimizer: Any) -> Any:
    """None for one of ours."""
    if isinstance(optimizer, LazyOptimizer):
        return None
    is_optimizer = isinstance(optimizer, torch.optim.Optimizer)
    if not (kind := is_optimizer and stock_code.class_with_step_of(type(optimizer))):
        raise TypeError(
            f"The state of {type(optimizer).__name__} cannot move. That takes one of dualadam's "
            "optimizers, or torch's Adam, AdamW, Adamax, Adagrad, RMSprop or SGD."
        )
    return kind


def rule_type(optimizer: Any) -> Any:
    kind = _stock_class(optimizer)
    return stock.MATCHES[kind].rule_type if kind else optimizer.rule_type


def strangers(optimizer: Any, named: dict[str, torch.Tensor]) -> list[str]:
    """The names of those that it does not train."""
    own = {id(param) for group in optimizer.param_groups for param in group["params"]}
    return [name for name, param in named.items() if id(param) not in own]


def _settings(optimizer: Any, group: Group) -> groups.Settings:
    if kind := _stock_class(optimizer):
        group = stock.as_our_options(kind, optimizer.defaults, group) | {"capturable": False}
    return groups.read(rule_type(optimizer), group)


def snapshot(optimizer: Any, named: dict[str, torch.Tensor]) -> dict[str, TableState]:
    saved, states = optimizer.state_dict(), {}
    names = {id(param): name for name, param in named.items()}
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        settings = _settings(optimizer, group)
        rule = settings.rule if _stock_class(optimizer) else settings.declared
        for param, index in zip(group["params"], saved_group["params"], strict=True):
            if id(param) not in names:
                continue
            state = {k: x for k, x in saved["state"].get(index, {}).items() if x is not None}
            stored = rule if rule.unread_moments <= state.keys() else rule.without_unread_moments()
            plan = plan_for(stored, param, "parameter")
            for slot in (x for x in plan.slots if x.name not in state):
                can_start_late(stored, slot, state, "parameter")  # It raises if zeros are wrong.
            if not state.keys() >= {slot.name for slot in plan.slots}:
                state = new_state(rule, plan, param) | state
            slots = {slot.name: to_numpy(state[slot.name].to_dense()) for slot in plan.slots}
            step, shape = int(state.get("step", 0)), tuple(param.shape)
            states[names[id(param)]] = TableState(rule, float(group["lr"]), step, shape, slots)
    return states


def restore(optimizer: Any, named: dict[str, torch.Tensor], states: dict[str, TableState]) -> None:
    """A group takes the saved options, and is split if its parameters were saved with several."""
    incoming = {id(named[name]): state for name, state in states.items()}
    saved, before = optimizer.state_dict(), optimizer.param_groups
    parts: list[Group] = []
    loaded_groups: list[Group] = []
    for group, saved_group in zip(before, saved["param_groups"], strict=True):
        by_options: list[tuple[Group, list[int]]] = []  # with the places in the group
        for place, param in enumerate(group["params"]):
            if state := incoming.get(id(param)):
                options, entry = _converted(optimizer, group, state)
                saved["state"][saved_group["params"][place]] = entry
                if options not in [x for x, _ in by_options]:
                    by_options.append((options, []))
                next(places for x, places in by_options if x == options).append(place)
        if len(by_options) > 1 and "initial_lr" in group:
            raise ValueError(
                "Parameters that share a param group were saved with different hyperparameters, so "
                "it has to be split. Import the state before you make the scheduler."
            )
        moved = {place for _, places in by_options[1:] for place in places}
        staying = [place for place in range(len(group["params"])) if place not in moved]
        for options, places in [(by_options[0][0] if by_options else {}, staying), *by_options[1:]]:
            parts.append(_part(group, places))
            loaded_groups.append(_part(saved_group, places) | options)
    optimizer.param_groups = parts if len(parts) > len(before) else before
    try:
        optimizer.load_state_dict(saved | {"param_groups": loaded_groups})
    except BaseException:
        optimizer.param_groups = before
        raise


def _part(group: Group, places: list[int]) -> Group:
    lists = (name for name in ("params", "param_names") if name in group)
    return group | {name: [group[name][place] for place in places] for name in lists}


def _converted(optimizer: Any, group: Group, state: TableState) -> tuple[Group, dict[str, Any]]:
    """A saved parameter's options and state, in the words of this optimizer's state dict."""
    counts_steps, options = True, groups.to_options(state.rule)
    if kind := _stock_class(optimizer):
        settable = {*stock.option_names(kind), "beta1", "beta2"}
        settable -= {*stock.MATCHES[kind].from_defaults}
        settable -= (
            {"decoupled_weight_decay"} if isinstance(optimizer, torch.optim.AdamW) else set()
        )
        state = conversion.for_stock(state, _settings(optimizer, group).declared, settable)
        options = {k: x for k, x in groups.to_options(state.rule).items() if k in settable}
        state = conversion.with_unread_moments(state, wanted=state.rule.unread_moments)
        counts_steps = stock.MATCHES[kind].counts_steps
        state = state._replace(slots={}) if _is_plain_sgd(state.rule) else state
    # In NumPy's memory, a slot could be read unseen, and its table would take dense steps.
    entry: dict[str, Any] = {name: from_numpy(x.copy()).clone() for name, x in state.slots.items()}
    entry |= {"step": state.step} if counts_steps else {}
    return options | ({} if state.lr is None else {"lr": state.lr}), entry


def _is_plain_sgd(rule: spec.Rule) -> bool:
    return isinstance(rule, spec.Momentum) and not rule.momentum

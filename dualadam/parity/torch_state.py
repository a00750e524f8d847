"""Reading and replacing the state of a torch optimizer, whether it is ours or a stock one."""

from dualadam.parity.torch_glue import from_numpy, to_numpy  # first, for its error without torch

# isort: split
import torch
from torch.optim import Optimizer

from dualadam import spec
from dualadam.parity import conversion
from dualadam.parity.records import TableState
from dualadam.torch.base import LazyOptimizer
from dualadam.torch.core import groups
from dualadam.torch.core.binding import ParamState
from dualadam.torch.core.groups import Group
from dualadam.torch.engine import stock, stock_code
from dualadam.torch.state.slots import can_start_late, new_state, plan_for

IS_TORCH = True


def _stock_class(optimizer: object) -> type | None:
    """The class of torch whose step it has, or None for one of our own optimizers."""
    if isinstance(optimizer, LazyOptimizer):
        return None
    kind = None
    if isinstance(optimizer, Optimizer):
        kind = stock_code.class_with_step_of(type(optimizer))
    if not kind:
        raise TypeError(
            f"The state of {type(optimizer).__name__} cannot move. That takes one of dualadam's "
            "optimizers, or torch's Adam, AdamW, Adamax, Adagrad, RMSprop, SGD or SparseAdam."
        )
    return kind


def rule_type(optimizer: Optimizer) -> type[spec.Rule]:
    kind = _stock_class(optimizer)
    if kind:
        return stock.MATCHES[kind].rule_type
    assert isinstance(optimizer, LazyOptimizer)
    own: type[spec.Rule] = optimizer.rule_type
    return own


def strangers(optimizer: Optimizer, named: dict[str, torch.Tensor]) -> list[str]:
    """The names of those that it does not train."""
    own = {id(param) for group in optimizer.param_groups for param in group["params"]}
    return [name for name, param in named.items() if id(param) not in own]


def _settings(optimizer: Optimizer, group: Group) -> groups.Settings:
    kind = _stock_class(optimizer)
    if kind:
        group = stock.as_our_options(kind, optimizer.defaults, group) | {"capturable": False}
    return groups.read(rule_type(optimizer), group)


def snapshot(optimizer: Optimizer, named: dict[str, torch.Tensor]) -> dict[str, TableState]:
    saved = optimizer.state_dict()
    states = {}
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
            step = int(state.get("step", 0))
            shape = tuple(param.shape)
            states[names[id(param)]] = TableState(rule, float(group["lr"]), step, shape, slots)
    return states


def restore(
    optimizer: Optimizer, named: dict[str, torch.Tensor], states: dict[str, TableState]
) -> None:
    """A group takes the saved options, and is split if its parameters were saved with several."""
    incoming = {id(named[name]): state for name, state in states.items()}
    saved = optimizer.state_dict()
    before = optimizer.param_groups
    parts: list[Group] = []
    loaded_groups: list[Group] = []
    for group, saved_group in zip(before, saved["param_groups"], strict=True):
        # Each distinct set of options comes with the places in the group that were saved with it.
        by_options: list[tuple[Group, list[int]]] = []
        for place, param in enumerate(group["params"]):
            state = incoming.get(id(param))
            if state:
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
        first_options = by_options[0][0] if by_options else {}
        for options, places in [(first_options, staying), *by_options[1:]]:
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


def _converted(optimizer: Optimizer, group: Group, state: TableState) -> tuple[Group, ParamState]:
    """A saved parameter's options and state, in the words of this optimizer's state dict."""
    counts_steps = True
    options = groups.to_options(state.rule)
    kind = _stock_class(optimizer)
    if kind:
        settable = {*stock.option_names(kind), "beta1", "beta2"}
        settable -= {*stock.MATCHES[kind].from_defaults}
        if isinstance(optimizer, torch.optim.AdamW):
            settable.discard("decoupled_weight_decay")
        state = conversion.for_stock(state, _settings(optimizer, group).declared, settable)
        options = {k: x for k, x in groups.to_options(state.rule).items() if k in settable}
        state = conversion.with_unread_moments(state, wanted=state.rule.unread_moments)
        counts_steps = stock.MATCHES[kind].counts_steps
        if _is_plain_sgd(state.rule):
            state = state._replace(slots={})
    # In NumPy's memory, a slot could be read unseen, and its table would take dense steps.
    entry: ParamState = {name: from_numpy(x.copy()).clone() for name, x in state.slots.items()}
    if counts_steps:
        entry["step"] = state.step
    if state.lr is not None:
        options["lr"] = state.lr
    return options, entry


def _is_plain_sgd(rule: spec.Rule) -> bool:
    return isinstance(rule, spec.Momentum) and not rule.momentum

"""Optimizer state in a file that both frameworks read."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from dualadam import spec
from dualadam.parity import conversion, files
from dualadam.parity.conversion import Rearrange
from dualadam.parity.records import TableState
from dualadam.parity.trace import glue_for

_KIND = "dualadam.optimizer"
# Earlier releases lack these options, as 0.1 does `catch_up` for Adagrad.
_OPTIONAL: dict[type, dict[str, float]] = {
    spec.Momentum: {"dampening": 0.0},
    spec.Adagrad: {"lr_decay": 0.0},
}
Named = Mapping[str, object] | Iterable[tuple[str, object]]
Transpose = Collection[str] | Mapping[str, Rearrange | None]


def export_state(optimizer: object, params: Named, path: files.Path) -> None:
    """Save an optimizer's hyperparameters, step counts and slots, atomically.

    >>> import torch
    >>> from dualadam.torch import LazyAdam
    >>> params = dict(torch.nn.Embedding(10, 4).named_parameters())
    >>> export_state(LazyAdam(params.values()), params, "state.safetensors")

    Args:
        optimizer: One of ours, or a stock one that `lazify` can match, of either framework.
        params: The parameters to save, with a name for each, such as `model.named_parameters()`.
        path: The safetensors file to write. It does not hold the weights.
    """
    glue, optimizer, named = resolve(optimizer, params)
    states: dict[str, TableState] = glue.snapshot(optimizer, named)
    content = {
        name: {
            "rule": state.rule.name,
            "options": dataclasses.asdict(state.rule),
            "lr": state.lr,
            "step": state.step,
            "shape": state.shape,
            "slots": list(state.slots),
        }
        for name, state in states.items()
    }
    arrays = {f"{name}/{k}": x for name, state in states.items() for k, x in state.slots.items()}
    files.save(path, _KIND, content, arrays)


def import_state(
    optimizer: object, params: Named, path: files.Path, *, transpose: Transpose = ()
) -> None:
    """Load what `export_state` saved from either framework. If this raises, nothing has changed.

    >>> import torch
    >>> from dualadam.torch import LazyAdam
    >>> params = dict(torch.nn.Embedding(10, 4).named_parameters())
    >>> export_state(LazyAdam(params.values(), lr=0.5), params, "state.safetensors")
    >>> optimizer = LazyAdam(params.values())
    >>> import_state(optimizer, params, "state.safetensors")
    >>> optimizer.param_groups[0]["lr"]
    0.5

    Args:
        optimizer: One of ours or a stock one, of the saved rule. In Keras it must be built.
        params: The parameters to load, under the names that they were saved with.
        path: The file.
        transpose: The kernels of linear layers and convolutions that come from the other framework,
            which orders their axes differently. For any other layout, pass a dict that gives each
            name a function from the saved array to this one's, or None for that usual order.
    """
    params = dict(params)
    file = files.File(path, _KIND)
    glue, inner, _ = resolve(optimizer, params)
    own = glue.rule_type(inner)  # It may be a rule that the user wrote.
    rules = {own.name: own} | spec.RULES
    with file.reporting_damage():
        if not file.content:
            raise ValueError("it lists no parameter")
        states = {name: _described(file, name, x, rules) for name, x in file.content.items()}
    _matched(optimizer, params, states, transpose)  # so only tensors that fit it are read
    arrays = file.read()
    with file.reporting_damage():
        for name, state in states.items():
            state.slots.update({slot: arrays[f"{name}/{slot}"] for slot in state.slots})
            _check_signs(name, state)
    restore(optimizer, params, states, transpose)


def _described(
    file: files.File, name: str, entry: dict[str, Any], rules: Mapping[str, type[spec.Rule]]
) -> TableState:
    """One parameter's entry, checked. Its slots have their shapes, and no memory yet."""
    rule_type = rules[spec.checks.choice("rule", entry["rule"], tuple(rules))]
    saved = {"catch_up": False, **_OPTIONAL.get(rule_type, {}), **entry["options"]}
    if odd := {field.name for field in dataclasses.fields(rule_type)} ^ set(saved):
        raise ValueError(f"the options of {name!r} lack or add {sorted(odd)}")
    rule = rule_type(**saved)
    lr = entry["lr"]
    step = entry["step"]
    shape = tuple(entry["shape"])
    if type(step) is not int or not 0 <= step < 2**53:
        raise ValueError(f"the step of {name!r} is {step!r}, which is no count")
    is_complete = all(name in entry["slots"] for name in rule.unread_moments)
    stored = rule if is_complete else rule.without_unread_moments()
    plan = stored.plan("float64" if rule.state_dtype == "float64" else "float32", len(shape))
    names = [slot.name for slot in plan.slots]
    if entry["slots"] != names:
        raise ValueError(f"{name!r} has the slots {entry['slots']}, and its rule has {names}")
    slots = {}
    for slot in plan.slots:
        dtypes = files.FLOATS if slot in plan.moments else files.INTEGERS
        if file.expect(f"{name}/{slot.name}", dtypes) != slot.shape(shape):
            raise ValueError(f"`{slot.name}` of {name!r} does not have shape {slot.shape(shape)}")
        slots[slot.name] = np.broadcast_to(False, slot.shape(shape))
    return TableState(
        rule, None if lr is None else spec.check_learning_rate(lr), step, shape, slots
    )


def _check_signs(name: str, state: TableState) -> None:
    signed = {moment.name for moment in state.rule.moments() if moment.signed}
    for slot, array in state.slots.items():
        with np.errstate(invalid="ignore"):  # a run that diverged holds NaN
            if slot not in signed and (array < 0).any():
                raise ValueError(f"`{slot}` of {name!r} has negative values")


def restore(
    optimizer: object, params: Named, states: dict[str, TableState], transpose: Transpose
) -> None:
    glue, optimizer, named = resolve(optimizer, params)
    glue.restore(optimizer, named, _matched(optimizer, named, states, transpose))


def rearrangers(glue: ModuleType, transpose: Transpose) -> dict[str, Rearrange]:
    given = transpose if isinstance(transpose, Mapping) else dict.fromkeys(transpose)
    return {name: x or conversion.transposer(glue.IS_TORCH) for name, x in given.items()}


def _matched(
    optimizer: object, params: Named, states: dict[str, TableState], transpose: Transpose
) -> dict[str, TableState]:
    """The states of `params`, transposed as asked, if their rule and shapes are the optimizer's."""
    glue, optimizer, named = resolve(optimizer, params)
    if not set(transpose) <= set(named) <= set(states):
        raise ValueError(
            f"The saved parameters are {sorted(states)}, but the names given are {sorted(named)}, "
            f"with {sorted(transpose)} to transpose. Use the saved names."
        )
    matched = {}
    changes = rearrangers(glue, transpose)
    for name, param in named.items():
        state = conversion.of_kind(
            states[name], glue.rule_type(optimizer), type(optimizer).__name__
        )
        shape = tuple(param.shape)
        saved_shape = state.shape
        if name in changes:
            state = conversion.rearranged(name, state, changes[name], math.prod(shape))
        if state.shape != shape:
            fix = "Check the names"
            if math.prod(saved_shape) == math.prod(shape):
                usual = conversion.transposer(glue.IS_TORCH)(np.broadcast_to(False, saved_shape))
                fix = f"Pass transpose={{{name!r}: function}}, to rearrange it"
                fix = f"Pass transpose=[{name!r}]" if usual.shape == shape else fix
            raise ValueError(f"{name!r} was saved with shape {saved_shape}, not {shape}. {fix}.")
        matched[name] = state
    return matched


def resolve(optimizer: object, params: Named) -> tuple[ModuleType, object, dict[str, Any]]:
    """The framework's glue, the optimizer without a loss-scaling wrapper, and the names."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    named = dict(params)
    glue = glue_for(optimizer, "state")
    if glue is None:
        raise TypeError(f"Expected an optimizer, not {type(optimizer).__name__}.")
    glue.rule_type(optimizer)  # This raises if no rule matches the optimizer.
    if strangers := glue.strangers(optimizer, named):
        build = "" if glue.IS_TORCH else ", or call `optimizer.build(model.trainable_variables)`"
        raise ValueError(f"The optimizer does not train {strangers}. Leave them out{build}.")
    if not named or len(set(map(id, named.values()))) < len(named):
        raise ValueError(f"Name some parameters, each once. The names given are {sorted(named)}.")
    return glue, optimizer, named

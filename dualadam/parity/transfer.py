"""Optimizer state in a file that both frameworks read."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType
from typing import Any

from dualadam import spec
from dualadam.parity import files
from dualadam.parity.records import TableState
from dualadam.parity.trace import glue_for

_KIND = "dualadam.optimizer"
Named = Mapping[str, Any] | Iterable[tuple[str, Any]]


def export_state(optimizer: Any, params: Named, path: files.Path) -> None:
    """Save an optimizer's hyperparameters, step counts and slots, atomically.

    Args:
        optimizer: A dualadam optimizer of either framework.
        params: A name for each of its parameters, such as `model.named_parameters()`.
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
    optimizer: Any, params: Named, path: files.Path, *, transpose: Collection[str] = ()
) -> None:
    """Load what `export_state` saved from either framework. If this raises, nothing has changed.

    Args:
        optimizer: A dualadam optimizer of the saved rule. In Keras it must be built.
        params: Its parameters, under the names that they were saved with.
        path: The file.
        transpose: The matrices that this framework stores transposed, as `nn.Linear` and
            `keras.layers.Dense` do with respect to each other.
    """
    with files.load(path, _KIND) as (content, arrays):
        states = {
            name: TableState(
                spec.RULES[entry["rule"]](**entry["options"]),
                entry["lr"],
                entry["step"],
                tuple(entry["shape"]),
                {slot: arrays[f"{name}/{slot}"] for slot in entry["slots"]},
            )
            for name, entry in content.items()
        }
    restore(optimizer, params, states, transpose)


def restore(
    optimizer: Any, params: Named, states: dict[str, TableState], transpose: Collection[str]
) -> None:
    glue, optimizer, named = resolve(optimizer, params)
    if set(named) != set(states) or not set(transpose) <= set(states):
        raise ValueError(
            f"The saved parameters are {sorted(states)}, but the names given are "
            f"{sorted({*named, *transpose})}. Use the saved names, each once."
        )
    states = {k: _transposed(k, x) if k in transpose else x for k, x in states.items()}
    for name, state in states.items():
        if type(state.rule) is not optimizer.rule_type:
            raise ValueError(
                f"The saved rule is {state.rule.name!r}, but {type(optimizer).__name__} runs "
                f"{optimizer.rule_type.name!r}. Use the optimizer of the saved rule."
            )
        if state.shape != (shape := tuple(named[name].shape)):
            cure = f"Pass transpose=[{name!r}]" if state.shape == shape[::-1] else "Check the names"
            raise ValueError(f"{name!r} was saved with shape {state.shape}, not {shape}. {cure}.")
    glue.restore(optimizer, named, states)


def resolve(optimizer: Any, params: Named) -> tuple[ModuleType, Any, dict[str, Any]]:
    """The framework's glue, the optimizer without a loss-scaling wrapper, and the names."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    glue = glue_for(optimizer)
    if glue is None or not hasattr(optimizer, "rule_type"):
        raise TypeError(f"Expected one of dualadam's optimizers, not {type(optimizer).__name__}.")
    named, own = dict(params), glue.parameters(optimizer)
    if sorted(map(id, named.values())) != sorted(map(id, own)):
        raise ValueError(
            f"The names {sorted(named)} must cover the optimizer's {len(own)} parameters, each "
            "once, and no others."
        )
    return glue, optimizer, named


def _transposed(name: str, state: TableState) -> TableState:
    if len(state.shape) != 2 or any(x.ndim != 2 for x in state.slots.values()):
        raise ValueError(
            f"{name!r} cannot be transposed: it is no matrix, or its state is per row."
        )
    return state._replace(shape=state.shape[::-1], slots={k: x.T for k, x in state.slots.items()})

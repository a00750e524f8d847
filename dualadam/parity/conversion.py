"""Fitting one parameter's saved state to the optimizer and the layout that receive it."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualadam import spec
from dualadam.parity.records import TableState

Rearrange = Callable[[NDArray[Any]], NDArray[Any]]
_WITHOUT_EFFECT = "catch_up", "seed", "state_dtype", "initial_accumulator_value"


def as_rule(rule: spec.Rule, kind: type[spec.Rule], **changes: Any) -> spec.Rule:
    """A rule of another kind, with the options that the two share."""
    shared = (x.name for x in dataclasses.fields(kind) if hasattr(rule, x.name))
    return kind(**{name: getattr(rule, name) for name in shared} | changes)


def with_slot(state: TableState, name: str, change: Rearrange) -> TableState:
    slots = {key: change(x) if key == name else x for key, x in state.slots.items()}
    return state._replace(slots=slots)


def with_unread_moments(state: TableState, wanted: Collection[str]) -> TableState:
    """`state` with just those of its rule's unread moments that the receiver keeps."""
    unread = state.rule.unread_moments
    slots = {name: x for name, x in state.slots.items() if name in wanted or name not in unread}
    for name in unread.intersection(wanted) - slots.keys():
        slots[name] = np.broadcast_to(np.float32(0), state.shape)
    return state._replace(slots=slots)


def rate_in_velocity(state: TableState) -> float:
    """The factor between a velocity that holds the learning rate, as Keras's does, and torch's."""
    if not state.lr and state.slots["momentum_buffer"].any():
        raise ValueError(
            "Keras's momentum holds the learning rate and PyTorch's does not, so it cannot be "
            "converted at a rate of zero. Move the run at another step."
        )
    return state.lr or 1.0


def of_kind(state: TableState, kind: type[spec.Rule], receiver: str) -> TableState:
    """Plain SGD and a momentum of zero are one rule under two names."""
    rule = state.rule
    if type(rule) is spec.SGD and kind is spec.Momentum:
        slots = {"momentum_buffer": np.broadcast_to(np.float32(0), state.shape)}
        return state._replace(rule=as_rule(rule, kind, momentum=0.0), slots=slots)
    if type(rule) is spec.Momentum and kind is spec.SGD and not rule.momentum:
        return state._replace(rule=as_rule(rule, kind), slots={})
    if type(rule) is not kind:
        raise ValueError(
            f"The saved rule is {rule.name!r}, but {receiver} runs {kind.name!r}. Use the "
            "optimizer of the saved rule."
        )
    return state


def for_stock(state: TableState, own: spec.Rule, settable: Collection[str]) -> TableState:
    """For a stock optimizer, whose rule is `own`, and which has only the `settable` options."""
    rule = state.rule
    kept = {k: x for k, x in dataclasses.asdict(own).items() if k not in settable}
    differing = {k for k, x in kept.items() if x != getattr(rule, k)} - {*_WITHOUT_EFFECT}
    if not rule.weight_decay or (isinstance(rule, spec.Momentum) and not rule.momentum):
        differing.discard("decoupled_weight_decay")  # the two kinds are then the same
    lacking = {name: getattr(rule, name) for name in sorted(differing - {"eps_mode"})}
    if lacking:
        raise ValueError(
            f"The saved optimizer has {lacking}, which this stock one cannot take. Use dualadam's "
            "optimizer of the same rule, with catch_up=True for a dense optimizer's result."
        )
    if differing:
        warn_of_epsilon()
        if isinstance(rule, spec.RMSprop) and rule.momentum:
            scale = rate_in_velocity(state) ** (1 if rule.eps_mode == "torch" else -1)
            state = with_slot(state, "momentum_buffer", lambda x: x * scale)
    return state._replace(rule=dataclasses.replace(rule, **kept))


def warn_of_epsilon() -> None:
    warnings.warn(
        "This stock optimizer adds epsilon in another place than the saved one did, so weights "
        "with tiny gradients will move differently. For the very same steps, use dualadam's "
        "optimizer of that rule with catch_up=True.",
        stacklevel=1,
    )


def transposer(is_for_torch: bool) -> Rearrange:
    """Between Keras's kernels, of shape (*window, in, out), and torch's, of (out, in, *window)."""

    def transposed(x: NDArray[Any]) -> NDArray[Any]:
        ends = (-1, -2), (0, 1)
        return np.moveaxis(x, *(ends if is_for_torch else ends[::-1])) if x.ndim > 1 else x

    return transposed


def rearranged(name: str, state: TableState, rearrange: Rearrange, size: int) -> TableState:
    """`size` is the receiving parameter's number of elements."""
    if any(x.shape != state.shape for x in state.slots.values()):
        raise ValueError(f"{name!r} cannot be transposed, since its state is per row.")
    if math.prod(state.shape) != size:
        return state
    shape = np.shape(rearrange(np.broadcast_to(False, state.shape)))
    return state._replace(shape=shape, slots={k: rearrange(x) for k, x in state.slots.items()})

"""A step on DTensors, which is an ordinary step on their local tensors.

Users and checkpoints see state that is sharded like its parameter. The step sees the local parts.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from dualadam.torch._private import dtensors
from dualadam.torch.distributed.shard_gradient import ShardGradient
from dualadam.torch.step.member import Member

States = dict[Any, dict[str, Any]]


@contextlib.contextmanager
def view(members: list[Member], states: States) -> Iterator[States]:
    """The states for `step.take`, whose changes are then passed on."""
    seen = dict(states)
    try:
        for member in members:
            member.follow_local_tensor()
            member.param.grad = _local_gradient(member)
            state = states.get(member.whole, {})
            for slot in filter(dtensors.is_dtensor, state.values()):
                slot.__class__ = type(member.whole)  # a stock optimizer loads plain DTensors
            seen[member.param] = {name: dtensors.local(x) for name, x in state.items()}
        yield seen
    finally:
        for member in members:
            member.param.grad = None
    for member in members:
        for name, x in seen.pop(member.param).items():
            if dtensors.local((state := seen.setdefault(member.whole, {})).get(name)) is not x:
                state[name] = x if name == "step" else dtensors.split_like(member.whole, x)
        if member.whole.grad is not None:
            torch.autograd.graph.increment_version(member.whole)
    states.update(seen)


def _local_gradient(member: Member) -> torch.Tensor | None:
    param: Any = member.whole
    if (grad := param.grad) is None:
        return None
    if isinstance(grad, ShardGradient):
        return grad.local()
    if not dtensors.is_dtensor(grad):
        raise TypeError(
            f"The {member.usage.label} is a DTensor, but its gradient is a plain tensor. Shard "
            "that in the same way, with `distribute_tensor`."
        )
    if grad.placements != param.placements:  # a partial sum, as tensor parallelism leaves
        grad = grad.redistribute(placements=param.placements)
    return dtensors.local(grad).detach()  # type: ignore[no-any-return]

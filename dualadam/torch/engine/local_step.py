"""A step on DTensors, which is an ordinary step on their local tensors.

Users and checkpoints see state that is sharded like its parameter. The step sees the local parts.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from dualadam.torch._private import dtensors
from dualadam.torch.core.cohort import States
from dualadam.torch.core.table import Table
from dualadam.torch.distributed.shard_gradient import ShardGradient


@contextlib.contextmanager
def view(tables: list[Table], states: States) -> Iterator[States]:
    """The states for the step, whose changes are then passed on."""
    seen = dict(states)
    try:
        for table in tables:
            table.follow_local_tensor()
            table.param.grad = _local_gradient(table)
            state = states.get(table.whole, {})
            for slot in filter(dtensors.is_dtensor, state.values()):
                slot.__class__ = type(table.whole)  # A stock optimizer loads plain DTensors.
            seen[table.param] = {name: dtensors.local(x) for name, x in state.items()}
        yield seen
    finally:
        for table in tables:
            table.param.grad = None
    for table in tables:
        for name, x in seen.pop(table.param).items():
            state = seen.setdefault(table.whole, {})
            if dtensors.local(state.get(name)) is not x:
                state[name] = x if name == "step" else dtensors.split_like(table.whole, x)
        if table.whole.grad is not None:
            torch.autograd.graph.increment_version(table.whole)
    states.update(seen)


def _local_gradient(table: Table) -> torch.Tensor | None:
    param: Any = table.whole
    grad = param.grad
    if grad is None:
        return None
    if isinstance(grad, ShardGradient):
        return grad.local()
    if not dtensors.is_dtensor(grad):
        raise TypeError(
            f"The {table.label} is a DTensor, but its gradient is a plain tensor. Shard "
            "that in the same way, with `distribute_tensor`."
        )
    if grad.placements != param.placements:  # Tensor parallelism leaves a partial sum.
        grad = grad.redistribute(placements=param.placements)
    local: torch.Tensor = dtensors.local(grad)
    return local.detach()

"""From a parameter and its gradient to an executor's arguments, with every check on the way.

The thorough checks and the choice of executor make a *route*. Later steps only confirm that
nothing it rests on has changed, since a small step takes less time than those checks.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from dualadam import spec
from dualadam.torch import dispatch, groups
from dualadam.torch.sparse import flat_ids
from dualadam.torch.state import check_state, new_state, plan_for

if TYPE_CHECKING:
    from dualadam.torch.base import LazyOptimizer


class Route(NamedTuple):
    signature: list[Any]  # all that it rests on but the rule
    rule: spec.Rule
    plan: spec.Plan
    slot_names: tuple[str, ...]
    executor: dispatch.Executor
    height: int


def prepare(
    optimizer: "LazyOptimizer",
    param: torch.Tensor,
    grad: torch.Tensor,
    rule: spec.Rule,
    kernel: str,
) -> tuple[Route, dict[str, Any], list[torch.Tensor], torch.Tensor | None, torch.Tensor]:
    """The route, state, buffers, ids and values of one parameter's step. No state changes."""
    state = optimizer.state.get(param)
    if not state:
        state = new_state(rule, plan_for(rule, param, groups.label(optimizer, param)), param)
    layout = grad.layout
    sparse_dim = grad.sparse_dim() if layout is torch.sparse_coo else None

    route = optimizer._routes.get(id(param))
    if route and route.rule is not rule:  # as when a scheduler changes the betas
        if plan_for(rule, param, "parameter") is route.plan:
            route = optimizer._routes[id(param)] = route._replace(rule=rule)
        else:
            route = None
    signature = [kernel, layout, sparse_dim, grad.dtype, grad.shape, grad.device]
    buffers = [param, *map(state.get, route.slot_names)] if route else []
    if not route or route.signature != _extend(signature, buffers):
        route = _new_route(optimizer, param, grad, rule, kernel, state, sparse_dim, signature)
        optimizer._routes[id(param)] = route
        buffers = [param, *map(state.get, route.slot_names)]

    if sparse_dim is None:
        return route, state, buffers, None, grad  # type: ignore[return-value]
    ids = flat_ids(grad)
    if route.executor.id_range and ids.numel():
        low, high = route.executor.id_range(ids)
        if low < 0 or high >= route.height:
            indices = grad._indices()[:, (ids.argmin() if low < 0 else ids.argmax())].tolist()
            raise IndexError(
                f"The gradient of the {groups.label(optimizer, param)} lists id "
                f"{', '.join(map(str, indices))}, which is out of range. Check the ids against "
                "the table's size. Nothing was updated."
            )
    return route, state, buffers, ids, grad._values()  # type: ignore[return-value]


def _extend(signature: list[Any], buffers: list[Any]) -> list[Any]:
    return signature + [(x.shape, x.stride(), x.dtype, x.device) for x in buffers if x is not None]


def _new_route(
    optimizer: "LazyOptimizer",
    param: torch.Tensor,
    grad: torch.Tensor,
    rule: spec.Rule,
    kernel: str,
    state: dict[str, Any],
    sparse_dim: int | None,
    signature: list[Any],
) -> Route:
    label = groups.label(optimizer, param)
    spec.checks.choice("kernel", kernel, dispatch.KERNELS)
    plan = plan_for(rule, param, label)
    check_state(plan, param, state, label)
    if grad.layout not in (torch.strided, torch.sparse_coo):
        raise TypeError(
            f"The gradient of the {label} has layout {grad.layout}. Convert it with "
            "`.to_sparse_coo()` or `.to_dense()`."
        )
    if (grad.shape, grad.device) != (param.shape, param.device):
        raise ValueError(
            f"The {label} is on {param.device}, but its gradient has shape {tuple(grad.shape)} on "
            f"{grad.device}. Call `zero_grad()` after resizing or moving a parameter."
        )
    if sparse_dim not in (None, 1) and not plan.elementwise:
        raise ValueError(
            f"The gradient of the {label} lists single elements, but its state is per row. "
            'Put it in a group with rowwise=False and bias_correction="global".'
        )
    names = tuple(slot.name for slot in plan.slots)
    buffers = [param, *(state[name] for name in names)]
    scalars = sum(map(len, rule.coefficients(plan, 0.0, 1)))
    executor = dispatch.choose(kernel, plan, buffers, sparse_dim, grad.dtype, scalars)
    height = math.prod(param.shape[:sparse_dim])
    return Route(_extend(signature, buffers), rule, plan, names, executor, height)

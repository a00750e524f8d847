"""The parity kit's side of PyTorch."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import dualadam.torch  # first, for its error if torch is missing

# isort: split
import torch

from dualadam import spec
from dualadam.kernels.contract.layout import dtype_name
from dualadam.parity.records import Run, Step, TableState, class_for
from dualadam.spec.namespace import numpy_dtype
from dualadam.torch._private import internals
from dualadam.torch.base import LazyOptimizer
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.state.slots import new_state, plan_for
from dualadam.torch.step import groups
from dualadam.torch.step.methods import ENGINE

Factory = Callable[[list[Any]], Any]


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """This may share memory with `tensor`."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.numpy()


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    """This may share memory with `array`."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def read_gradient(grad: torch.Tensor) -> tuple[NDArray[Any] | None, NDArray[Any]]:
    if isinstance(grad, RowGradient):
        ids: Any
        ids, sums, _, _ = grad.rows().listed().summed()
        return to_numpy(ids), to_numpy(sums)
    if not grad.is_sparse:
        return None, to_numpy(grad)
    if grad.sparse_dim() != 1:
        raise ValueError("A trace holds gradients of whole rows, but this one lists elements.")
    return to_numpy(internals.indices(grad)[0]), to_numpy(internals.values(grad))


def assign(param: torch.Tensor, value: NDArray[Any]) -> None:
    with torch.no_grad():
        param.copy_(from_numpy(value))


def triton_device() -> str:
    return "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


def make_optimizer(rule: spec.Rule, lr: float, kernel: str, params: list[Any]) -> Any:
    optimizer = class_for(rule, dualadam.torch)
    return optimizer(params, lr=lr, kernel=kernel, **groups.to_options(rule))


def _trial(factory: Factory, device: str) -> tuple[torch.Tensor, Any]:
    param = torch.nn.Parameter(torch.ones(2, 2, device=device))
    if not callable(factory):
        raise TypeError("Each run needs a fresh optimizer, so pass a function that makes one.")
    return param, factory([param])


def describe(factory: Factory, device: str) -> str:
    return f"torch {type(_trial(factory, device)[1]).__name__}"


def takes_sparse(factory: Factory, device: str) -> bool:
    param, optimizer = _trial(factory, device)
    param.grad = torch.ones_like(param).to_sparse(1)
    try:
        optimizer.step()
    except (RuntimeError, ValueError):
        return False
    return True


def start(factory: Factory, dense: bool, device: str, table: NDArray[Any]) -> Run:
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(
            "This backend needs a CUDA device, and torch finds none. To run the Triton kernel in "
            "its interpreter, set TRITON_INTERPRET=1 before starting Python."
        )
    param = torch.nn.Parameter(from_numpy(table.copy()).to(device))
    optimizer = factory([param])
    (group,) = optimizer.param_groups
    lr = float(group["lr"])

    def step(step: Step) -> None:
        grad = from_numpy(step.values.copy()).to(device)
        if step.ids is not None:
            ids = torch.tensor(step.ids, device=device)[None]
            grad = torch.sparse_coo_tensor(ids, grad, param.shape, check_invariants=False)
        param.grad = grad.to_dense() if dense else grad
        group["lr"] = lr * step.lr_scale
        optimizer.step()

    eps, state_dtype = group.get("eps"), group.get("state_dtype")
    return Run(
        step,
        lambda: to_numpy(param).copy(),
        eps if isinstance(eps, float) else None,
        state_dtype and dtype_name(state_dtype),
    )


def rule_type(optimizer: Any) -> Any:
    return getattr(vars(optimizer).get(ENGINE), "rule_type", None)


def parameters(optimizer: LazyOptimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def snapshot(optimizer: LazyOptimizer, named: dict[str, torch.Tensor]) -> dict[str, TableState]:
    saved = optimizer.state_dict()
    names = {id(param): name for name, param in named.items()}
    states = {}
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        rule = groups.read(rule_type(optimizer), vars(optimizer)[ENGINE].options(group)).declared
        for param, index in zip(group["params"], saved_group["params"], strict=True):
            plan = plan_for(rule, param, "parameter")
            state = saved["state"].get(index, {})
            if not state.keys() >= {"step", *(slot.name for slot in plan.slots)}:
                state = {"step": 0} | new_state(rule, plan, param) | state
            slots = {slot.name: to_numpy(state[slot.name]) for slot in plan.slots}
            step, shape = int(state["step"]), tuple(param.shape)
            states[names[id(param)]] = TableState(rule, float(group["lr"]), step, shape, slots)
    return states


def restore(
    optimizer: LazyOptimizer, named: dict[str, torch.Tensor], states: dict[str, TableState]
) -> None:
    names = {id(param): name for name, param in named.items()}
    loaded: dict[str, Any] = {"state": {}, "param_groups": []}
    for group in optimizer.param_groups:
        members = {names[id(param)]: states[names[id(param)]] for param in group["params"]}
        if len({(state.rule, state.lr) for state in members.values()}) > 1:
            raise ValueError(
                f"{sorted(members)} were saved with different hyperparameters, but share a param "
                "group. Put them in groups of their own."
            )
        new_group = vars(optimizer)[ENGINE].options(group) | group | {"params": list(members)}
        for name, (rule, lr, step, _, slots) in members.items():
            new_group |= groups.to_options(rule) | ({} if lr is None else {"lr": lr})
            copies = {
                k: from_numpy(x).clone() for k, x in slots.items()
            }  # a stock class keeps them
            loaded["state"][name] = {"step": step} | copies
        loaded["param_groups"].append(new_group)
    optimizer.load_state_dict(loaded)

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
from dualadam.parity.records import Run, Step, class_for
from dualadam.spec.namespace import numpy_dtype
from dualadam.torch._private import internals
from dualadam.torch.core import groups
from dualadam.torch.engine.methods import ENGINE
from dualadam.torch.gradients.row_gradient import RowGradient

Factory = Callable[[list[torch.Tensor]], torch.optim.Optimizer]


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """This may share memory with `tensor`."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.numpy()


def from_numpy(array: NDArray[np.number]) -> torch.Tensor:
    """This may share memory with `array`."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def read_gradient(grad: torch.Tensor) -> tuple[NDArray[np.int64] | None, NDArray[np.floating]]:
    if isinstance(grad, RowGradient):
        ids, sums, _, _ = grad.rows().touched().summed()
        assert ids is not None
        return to_numpy(ids), to_numpy(sums)
    if not grad.is_sparse:
        return None, to_numpy(grad)
    if grad.sparse_dim() != 1:
        raise ValueError(
            "A trace holds gradients of whole rows, but this one holds single elements."
        )
    return to_numpy(internals.indices(grad)[0]), to_numpy(internals.values(grad))


def assign(param: torch.Tensor, value: NDArray[np.number]) -> None:
    with torch.no_grad():
        param.copy_(from_numpy(value))


def triton_device() -> str:
    return "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


def make_optimizer(
    rule: spec.Rule, lr: float, kernel: str, params: list[torch.Tensor]
) -> torch.optim.Optimizer:
    kind: Callable[..., torch.optim.Optimizer] = class_for(rule, dualadam.torch)
    return kind(params, lr=lr, kernel=kernel, **groups.to_options(rule))


def _trial(factory: Factory, device: str) -> tuple[torch.Tensor, torch.optim.Optimizer]:
    param = torch.nn.Parameter(torch.ones(2, 2, device=device))
    if not callable(factory):
        raise TypeError("Each run needs a fresh optimizer, so pass a function that makes one.")
    return param, factory([param])


def describe(factory: Factory, device: str) -> str:
    _, optimizer = _trial(factory, device)
    return f"torch {type(optimizer).__name__}"


def takes_sparse(factory: Factory, device: str) -> bool:
    param, optimizer = _trial(factory, device)
    param.grad = torch.ones_like(param).to_sparse(1)
    try:
        optimizer.step()
    except (RuntimeError, ValueError):
        return False
    return True


def start(factory: Factory, dense: bool, device: str, table: NDArray[np.floating]) -> Run:
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(
            "This backend needs a CUDA device, and torch finds none. To run the Triton kernel in "
            "its interpreter, set TRITON_INTERPRET=1 before starting Python."
        )
    param = torch.nn.Parameter(from_numpy(table.copy()).to(device, copy=True))
    optimizer = factory([param])
    (group,) = optimizer.param_groups
    lr = float(group["lr"])

    def step(step: Step) -> float:
        grad = from_numpy(step.values.copy()).to(device)
        if step.ids is not None:
            ids = torch.tensor(step.ids, device=device)[None]
            grad = torch.sparse_coo_tensor(ids, grad, param.shape, check_invariants=False)
        param.grad = grad.to_dense() if dense else grad
        group["lr"] = lr * step.lr_scale
        optimizer.step()
        return lr * step.lr_scale

    options = {name: x.item() if torch.is_tensor(x) else x for name, x in group.items()}
    options |= dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
    state_dtype = group.get("state_dtype")
    options["state_dtype"] = dtype_name(state_dtype) if state_dtype else state_dtype
    options["rule_type"] = getattr(type(optimizer), "rule_type", None)
    options["catch_up"] = group.get("catch_up", ENGINE in vars(optimizer))

    def weights() -> NDArray[np.floating]:
        """A lookup of every row, since reading it whole would count as a reason to warn."""
        with torch.no_grad():
            return to_numpy(param.index_select(0, torch.arange(len(param), device=device)))

    return Run(step, weights, options)

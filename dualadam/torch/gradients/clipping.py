"""Gradient clipping for any mix of sparse and dense gradients."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dualadam.patches import for_torch
from dualadam.spec import checks
from dualadam.torch._private import dispatch, dtensors, internals
from dualadam.torch.gradients import guard
from dualadam.torch.gradients.contents import check_same_side
from dualadam.torch.gradients.sparse import for_norm, summed, sums_of

Parameters = Tensor | Iterable[Tensor]


@torch.no_grad()
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with its arguments and result, for sparse gradients too.

    The norm is that of the equivalent dense gradients, so duplicates are summed first. They
    stay summed, which spares the optimizer that work.

    >>> table = torch.nn.Embedding(1000, 1, sparse=True)
    >>> table(torch.tensor([3, 3, 3])).sum().backward()
    >>> clip_grad_norm_(table.parameters(), max_norm=1.0)
    tensor(3.)
    """
    if max_norm != math.inf:  # the usual way to ask for the norm alone
        checks.number("max_norm", max_norm, "[0, inf)")
    params = with_gradients(parameters)
    grads = [_summed(p.grad) if p.grad.is_sparse else p.grad for p in params]
    entries = [internals.values(grad) if grad.is_sparse else grad for grad in grads]
    stand_ins = [
        for_norm(x, grad.numel(), float(norm_type)) for x, grad in zip(entries, grads, strict=True)
    ]
    measured = [y for x in dtensors.kept_apart(stand_ins) for y in _plain(x, float(norm_type))]
    total = torch.nn.utils.get_total_norm(measured, norm_type, error_if_nonfinite, foreach)
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for param, grad, values in zip(params, grads, entries, strict=True):
        values.mul_(scale.to(values.device))
        param.grad = grad
    return total


@torch.no_grad()
def clip_grad_value_(
    parameters: Parameters, clip_value: float, foreach: bool | None = None
) -> None:
    """`torch.nn.utils.clip_grad_value_`, for sparse gradients too. Duplicates are summed first.

    >>> table = torch.nn.Embedding(1000, 1, sparse=True)
    >>> table(torch.tensor([3, 3, 3])).sum().backward()
    >>> clip_grad_value_(table.parameters(), 2.0)
    >>> table.weight.grad.to_dense()[3]
    tensor([2.])
    """
    if clip_value != math.inf:
        checks.number("clip_value", clip_value, "[0, inf)")
    params = with_gradients(parameters)
    for dense in dtensors.kept_apart([param for param in params if not param.grad.is_sparse]):
        torch.nn.utils.clip_grad_value_(dense, clip_value, foreach)
    for param in params:
        if param.grad.is_sparse:
            param.grad = _summed(param.grad)
            internals.values(param.grad).clamp_(-clip_value, clip_value)


def enable_sparse_clipping() -> None:
    """Make torch's own `clip_grad_norm_` and `get_total_norm` take sparse gradients.

    Trainers such as Lightning, accelerate and Transformers call those. This registers a vector
    norm for sparse tensors in the whole process, which is why it is not done on import.
    Calling it again does nothing.

    >>> table = torch.nn.Embedding(1000, 1, sparse=True)
    >>> table(torch.tensor([3, 3, 3])).sum().backward()
    >>> enable_sparse_clipping()
    >>> torch.nn.utils.clip_grad_norm_(table.parameters(), max_norm=1.0)
    tensor(3.)
    """
    keys = "SparseCPU", "SparseCUDA"
    with warnings.catch_warnings():
        # torch 2.14 has such a norm, but its clipping scales values that are shared twice.
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for_torch.SPARSE_NORM.apply(
            lambda _: dispatch.register_kernel("linalg_vector_norm", _sparse_vector_norm, keys)
        )


def _sparse_vector_norm(
    tensor: Tensor,
    ord: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if dim is not None or keepdim:
        raise NotImplementedError(
            "dualadam gives sparse tensors a norm over all their elements only. For `dim` or "
            "`keepdim`, call `.to_dense()` first."
        )
    guard.unshare(tensor)
    sums = sums_of(tensor).gradient.vectors
    norm: Tensor = torch.linalg.vector_norm(for_norm(sums, tensor.numel(), ord), ord)
    return norm.to(dtype or tensor.dtype.to_real())


def with_gradients(parameters: Parameters) -> list[Any]:
    params = [parameters] if isinstance(parameters, Tensor) else parameters
    return [param for param in params if param.grad is not None]


def _plain(grads: list[Tensor], norm_type: float) -> list[Tensor]:
    """Plain tensors with the same norms. DTensors of one mesh share one collective."""
    if not dtensors.is_dtensor(grads[0]):
        return grads
    norms: Any = torch.stack([torch.linalg.vector_norm(x, norm_type) for x in grads])
    return list(norms.full_tensor())


def _summed(grad: Tensor) -> Tensor:
    captured = guard.was_captured(grad)
    if captured is not None:
        check_same_side(captured)
    return summed(grad)

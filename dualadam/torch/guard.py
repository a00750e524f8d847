"""Keeping a sparse gradient correct and small between `backward()` and `step()`.

Autograd leaves three traps, which a hook on each parameter closes:

- The gradient's ids are the caller's id tensor, so refilling that buffer rewrites the gradient.
- After `a(x) + b(y)`, both gradients share one buffer of values, which `GradScaler` and clipping
  then scale twice.
- Accumulation concatenates, so memory grows with every backward pass.
"""

import functools
import math
from typing import Any

import torch

from dualadam.kernels import card, sums
from dualadam.torch import internals
from dualadam.torch.row_gradient import RowGradient, is_rows
from dualadam.torch.sparse import summed, with_entries

# Attributes of the sparse gradients that the hook has seen.
_LIMIT, _CAPTURED = "_dualadam_entry_limit", "_dualadam_captured"

# By the id of each guarded parameter: the hook's handle, and the ids of those who want it.
_guarded: dict[int, tuple[Any, set[int]]] = {}
_reached: set[int] = set()  # those that a backward pass has reached


def add(param: torch.Tensor, owner: object) -> None:
    """Give `param` the hook, which any number of optimizers share."""
    if id(param) not in _guarded:
        if not param.is_leaf or not param.is_floating_point():
            return
        trainable = param.requires_grad  # a frozen table may be thawed later
        handle = param.requires_grad_(True).register_post_accumulate_grad_hook(_settle)
        param.requires_grad_(trainable)
        _guarded[id(param)] = handle, set()
        if param.grad is not None and param.grad.is_sparse and not param.grad.requires_grad:
            _take_over(param, param.grad, shared=True)  # it was swapped in after a backward pass
    _guarded[id(param)][1].add(id(owner))


def remove(param: torch.Tensor, owner: object) -> None:
    if id(param) in _guarded:
        handle, owners = _guarded[id(param)]
        owners.discard(id(owner))
        if not owners:
            handle.remove()
            del _guarded[id(param)]
            _reached.discard(id(param))


def has(param: torch.Tensor) -> bool:
    return id(param) in _guarded


def was_in_backward(param: torch.Tensor) -> bool:
    """Whether autograd has given `param` a gradient. Checkpoint tools step on their own zeros."""
    return id(param) in _reached


def was_captured(grad: torch.Tensor) -> bool | None:
    """Whether a CUDA graph makes this sparse or row gradient. None if autograd did not make it."""
    return grad.contents.captured if is_rows(grad) else getattr(grad, _CAPTURED, None)  # type: ignore[attr-defined]


def _settle(param: torch.Tensor) -> None:
    _reached.add(id(param))
    grad = param.grad
    if type(grad) is RowGradient:
        grad.settle()
    elif grad is None or not grad.is_sparse or grad.requires_grad:
        return
    elif (limit := getattr(grad, _LIMIT, None)) is None:
        _take_over(param, grad, _holders(grad) > _holders_when_unshared())
    elif (entries := internals.entry_count(grad)) > limit:  # autograd added to one of ours
        rows = math.prod(grad.shape[: grad.sparse_dim()])
        _store(param, summed(grad) if sums.can_shrink(entries, rows, grad.device) else grad)


def _take_over(param: torch.Tensor, grad: torch.Tensor, shared: bool) -> None:
    values = internals.values(grad).clone() if shared else internals.values(grad)
    _store(param, with_entries(grad, internals.indices(grad).clone(), values))


def _store(param: torch.Tensor, grad: torch.Tensor) -> None:
    setattr(grad, _LIMIT, 2 * internals.entry_count(grad))
    setattr(grad, _CAPTURED, card.is_capturing())
    param.grad = grad


def _holders(grad: torch.Tensor) -> int:
    return internals.memory_holders(internals.values(grad))


@functools.cache
def _holders_when_unshared() -> int:
    """Autograd's own references count too, and their number is torch's business, so measure it.

    This waits for the user's first backward pass, since after any, a forked child can run none.
    """
    counts = []
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        table = torch.zeros(2, 2, requires_grad=True)
        table.register_post_accumulate_grad_hook(lambda param: counts.append(_holders(param.grad)))
        rows = torch.nn.functional.embedding(torch.arange(2), table, sparse=True)
        (rows * torch.ones(2, 2)).sum().backward()
    return counts[0]

"""Keeping a sparse gradient correct and small between `backward()` and `step()`.

Autograd leaves three traps, which a hook on each parameter closes:

- The gradient's ids are the caller's id tensor, so refilling that buffer rewrites the gradient.
- After `a(x) + b(y)`, both gradients share one buffer of values, which `GradScaler` and clipping
  then scale twice.
- Accumulation concatenates, so memory grows with every backward pass.
"""

import functools
import math

import torch

from dualadam.torch.sparse import summed, with_entries

_LIMIT = "_dualadam_entry_limit"  # an attribute of gradients that the hook has already seen


def guard_gradient(param: torch.Tensor) -> None:
    """Give `param` the hook, once. It has no state, so any number of optimizers can share it."""
    hooks = getattr(param, "_post_accumulate_grad_hooks", None) or {}
    if not param.is_leaf or torch.nn.parameter.is_lazy(param) or _settle in hooks.values():
        return
    _holders_when_unshared()  # runs a backward pass, which is better done outside another
    trainable = param.requires_grad  # a frozen table may be thawed later
    param.requires_grad_(True).register_post_accumulate_grad_hook(_settle)
    param.requires_grad_(trainable)


def _settle(param: torch.Tensor) -> None:
    grad = param.grad
    if grad is None or not grad.is_sparse or grad.requires_grad:
        return
    limit = getattr(grad, _LIMIT, None)
    if limit is None:
        shared = _holders(grad) >= _holders_when_unshared() + 1
        values = grad._values().clone() if shared else grad._values()
        grad = with_entries(grad, grad._indices().clone(), values)
    elif grad._nnz() > limit:
        grad = summed(grad)
    else:
        return  # autograd added to a gradient that already has memory of its own
    setattr(grad, _LIMIT, 2 * grad._nnz())
    param.grad = grad


def _holders(grad: torch.Tensor) -> float:
    """How many tensors use the memory of `grad`'s values; infinite if torch will not say."""
    storage = grad._values().untyped_storage()
    try:
        return torch._C._storage_Use_Count(storage._cdata)
    except AttributeError:
        return math.inf


@functools.cache
def _holders_when_unshared() -> float:
    """Autograd's own references count too, and their number is torch's business, so measure it."""
    counts = []
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        table = torch.zeros(2, 2, requires_grad=True)
        table.register_post_accumulate_grad_hook(lambda param: counts.append(_holders(param.grad)))
        rows = torch.nn.functional.embedding(torch.arange(2), table, sparse=True)
        (rows * torch.ones(2, 2)).sum().backward()
    return counts[0]

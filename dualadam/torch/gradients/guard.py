"""Keeping a sparse gradient correct and small between `backward()` and `step()`.

Autograd leaves three traps, which a hook on each parameter closes:

- The gradient's ids are the caller's id tensor, so refilling that buffer rewrites the gradient.
- After `a(x) + b(y)`, both gradients share one buffer of values, which `GradScaler` and clipping
  then scale twice.
- Accumulation concatenates, so memory grows with every backward pass.
"""

import collections
import functools
import math
from collections.abc import Collection
from typing import TypeGuard

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from dualadam.kernels import sums
from dualadam.kernels.contract import cuda
from dualadam.torch._private import dispatch, internals, memory
from dualadam.torch.gradients.row_gradient import RowGradient, is_rows
from dualadam.torch.gradients.sparse import summed, with_entries

# Attributes of the sparse gradients that the hook has seen.
_LIMIT = "_dualadam_entry_limit"
_CAPTURED = "_dualadam_captured"


class _Hook(functools.partial[None]):
    attached_to: int  # the parameter's `internals.identity`


def add(param: Tensor) -> RemovableHandle | None:
    """Give `param` the hook. Several optimizers may each do so."""
    if not param.is_leaf or not param.is_floating_point():
        return None
    trainable = param.requires_grad  # A frozen table gets it too, as it may be thawed later.
    hook = _Hook(_settle)
    hook.attached_to = internals.identity(param)
    handle: RemovableHandle = param.requires_grad_(True).register_post_accumulate_grad_hook(hook)
    param.requires_grad_(trainable)
    if _is_unguarded(param.grad):
        _take_over(param, param.grad, shared=True)
    return handle


def has(param: Tensor) -> bool:
    """Whether it has the hook. If `torch.utils.swap_tensors` had cut that off, it works again."""
    reattach(param)
    return _Hook in map(type, internals.accumulation_hooks(param))


def reattach(param: Tensor) -> None:
    """Make the hook work again if `torch.utils.swap_tensors` has cut it off."""
    identity = internals.identity(param)
    for hook in internals.accumulation_hooks(param):
        if type(hook) is _Hook and hook.attached_to != identity:
            internals.reattach_accumulation_hooks(param)
            hook.attached_to = identity


def check_newcomers(params: Collection[Tensor]) -> None:
    """Before a step, for parameters that may have been put into a group by hand since backward."""
    newcomers = [x.grad for x in params if not has(x) and _is_unguarded(x.grad)]
    if not newcomers:
        return
    users = collections.Counter(_address(x.grad) for x in params)
    if any(address and users[address] > 1 for address in map(_address, newcomers)):
        raise RuntimeError(
            "A parameter that is new in `param_groups` has a sparse gradient that shares its "
            "values, which GradScaler would scale twice. Call `optimizer.zero_grad()` after "
            "editing the groups, and repeat the backward pass. Nothing was updated."
        )


def unshare(grad: Tensor) -> None:
    """Before stock clipping scales a gradient that the hook has missed: give it its own values."""
    if _is_unguarded(grad) and memory.has_other_users(internals.values(grad)):
        grad.copy_(grad.clone())


def _address(grad: Tensor | None) -> int:
    """Where the storage of a sparse or dense gradient's values starts. Zero for any other."""
    if type(grad) is not Tensor or grad.layout not in (torch.strided, torch.sparse_coo):
        return 0
    return (internals.values(grad) if grad.is_sparse else grad).untyped_storage().data_ptr()


def _is_unguarded(grad: Tensor | None) -> TypeGuard[Tensor]:
    return grad is not None and grad.is_sparse and not (grad.requires_grad or hasattr(grad, _LIMIT))


def was_captured(grad: Tensor) -> bool | None:
    """Whether a CUDA graph makes this sparse or row gradient. None if autograd did not make it."""
    if type(grad) is RowGradient and is_rows(grad):
        return grad.contents.captured
    return getattr(grad, _CAPTURED, None)


@internals.never_compiled
def _settle(param: Tensor) -> None:
    with dispatch.no_torch_function():
        # Compiled autograd traces this hook on plain parameters, and can follow only `.grad`.
        grad = internals.get_grad(param) if hasattr(param, "tracked") else param.grad
    if type(grad) is RowGradient:
        contents = grad.contents
        # What the short path has left there needs nothing more.
        if contents.form is None or contents.settled < len(contents.parts):
            grad.settle()
        return
    if grad is None or not grad.is_sparse or grad.requires_grad:
        return
    limit = getattr(grad, _LIMIT, None)
    if limit is None:
        is_shared = memory.has_other_users(internals.values(grad), _holders_when_unshared())
        _take_over(param, grad, is_shared)
        return
    # The hook has seen this gradient before, and autograd has added to it since.
    entries = internals.entry_count(grad)
    if entries > limit:
        rows = math.prod(grad.shape[: grad.sparse_dim()])
        _store(param, summed(grad) if sums.can_shrink(entries, rows, grad.device) else grad)


def _take_over(param: Tensor, grad: Tensor, shared: bool) -> None:
    values = internals.values(grad).clone() if shared else internals.values(grad)
    _store(param, with_entries(grad, internals.indices(grad).clone(), values))


def _store(param: Tensor, grad: Tensor) -> None:
    setattr(grad, _LIMIT, 2 * internals.entry_count(grad))
    setattr(grad, _CAPTURED, cuda.is_capturing())
    param.grad = grad


@functools.cache
def _holders_when_unshared() -> int:
    """Autograd's own references count too, and their number is torch's business, so measure it.

    This waits for the user's first backward pass, since after any, a forked child can run none.
    """
    counts = []

    def count(param: Tensor) -> None:
        assert param.grad is not None
        counts.append(memory.holders(internals.values(param.grad)))

    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        table = torch.zeros(2, 2, requires_grad=True)
        table.register_post_accumulate_grad_hook(count)
        rows = torch.nn.functional.embedding(torch.arange(2), table, sparse=True)
        (rows * torch.ones(2, 2)).sum().backward()
    return counts[0]

"""The habit of adding `0 * p.sum()` to the loss for every parameter, so that DDP finds none unused.

A table's sum is deferred, also through additions. Times zero it is zero, and its gradient has no
rows. The one difference from torch is in a run that has diverged, where zero times an infinite sum
would be NaN.
"""

from typing import Any

import torch

from dualadam.torch._private import dispatch, internals
from dualadam.torch._private.call_site import blame
from dualadam.torch.gradients.row_gradient import Contents, no_rows, wrap
from dualadam.torch.tables.deferred import PRODUCTS, SUMS, Deferred, constant
from dualadam.torch.tables.penalties import deferring
from dualadam.torch.tables.snapshot import Snapshot

Tensor: Any = torch.Tensor
_MEANS = torch.mean, Tensor.mean
_TOTALS = torch.sum, Tensor.sum, *_MEANS


def recognize(func: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    """The result of this call on a table, if it is the sum or the mean of all of it."""
    if func not in _TOTALS or len(args) != 1 or kwargs or not (tracker := deferring(args[0])):
        return None
    with tracker.lock:
        weights = tracker.snapshot()
    use = f"{blame(func)} uses it whole"
    return _OfTable.apply(args[0], func, weights, use) if weights else None


class _DeferredTotal(Deferred):
    def answer(self, func: Any, other: Any = None) -> torch.Tensor | None:
        if func in PRODUCTS and constant(other) == 0:
            return _TimesZero.apply(self)  # type: ignore[no-any-return]
        if type(other) in (Tensor, _DeferredTotal):
            is_alike = (other.shape, other.dtype, other.device) == ((), self.dtype, self.device)
        else:
            is_alike = type(other) in (int, float)
        return _Added.apply(self, other) if func in SUMS and is_alike else None


class _OfTable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Any, func: Any, weights: Snapshot, use: str) -> Deferred:
        usage = weights.tracker.usage
        ctx.saved = table, usage, use, table.numel() if func in _MEANS else 1

        def compute() -> Any:
            usage.read_by = use
            return func(weights.values())

        return _DeferredTotal.of(compute, torch.empty((), dtype=table.dtype, device=table.device))

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        table, usage, use, divisor = ctx.saved
        with dispatch.no_torch_function():
            if dispatch.is_plain(grad) and not (torch.is_grad_enabled() or grad.any()):
                return wrap(table, Contents(no_rows(table), usage=usage)), None, None, None
            usage.note_whole_use(use)
            return (grad / divisor).expand(table.shape), None, None, None


class _Added(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Any, other: Any) -> Deferred:
        terms: Any = list(getattr(total, "terms", [total.compute]))
        if isinstance(other, Deferred):
            terms += getattr(other, "terms", [other.compute])
        else:
            value = other.clone() if torch.is_tensor(other) else other
            terms.append(lambda: value)

        def compute() -> Any:
            return sum(term() for term in terms)

        return _DeferredTotal.of(compute, total, terms=terms)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        return grad, grad if ctx.needs_input_grad[1] else None


class _TimesZero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Deferred) -> torch.Tensor:
        return torch.zeros((), dtype=total.dtype, device=total.device)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad * 0

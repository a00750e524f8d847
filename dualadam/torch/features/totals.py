"""The habit of adding `0 * p.sum()` to the loss for every parameter, so that DDP finds none unused.

A table's sum is deferred, also through additions. Times zero it is zero, and its gradient has no
rows. The one difference from torch is in a run that has diverged, where zero times an infinite sum
would be NaN.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from dualadam.torch._private import dispatch, internals
from dualadam.torch._private.call_site import blame
from dualadam.torch.core.table import Table, table_of
from dualadam.torch.features.deferred import PRODUCTS, SUMS, Deferred, constant
from dualadam.torch.features.penalties import deferring
from dualadam.torch.features.snapshot import Snapshot, snapshot_of
from dualadam.torch.gradients.contents import Contents, no_rows
from dualadam.torch.gradients.row_gradient import wrap

_MEANS = torch.mean, Tensor.mean
_TOTALS = torch.sum, Tensor.sum, *_MEANS


def recognize(func: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor | None:
    """The result of this call on a table, if it is the sum or the mean of all of it."""
    if func not in _TOTALS or len(args) != 1 or kwargs:
        return None
    table = deferring(args[0])
    if not table:
        return None
    weights = snapshot_of(table)
    if not weights:
        return None
    total: Tensor = _OfTable.apply(table.param, func, weights, f"{blame(func)} uses it whole")
    return total


class _DeferredTotal(Deferred):
    def answer(self, func: object, other: object = None) -> Tensor | None:
        if func in PRODUCTS and constant(other) == 0:
            zero: Tensor = _TimesZero.apply(self)
            return zero
        if type(other) is Tensor or type(other) is _DeferredTotal:
            is_alike = (other.shape, other.dtype, other.device) == ((), self.dtype, self.device)
        else:
            is_alike = type(other) in (int, float)
        return _Added.apply(self, other) if func in SUMS and is_alike else None


class _TotalContext(Protocol):
    param: Tensor
    table: "weakref.ref[Table]"
    use: str  # the cause to report, if its gradient turns out to be dense
    divisor: int


class _OfTable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _TotalContext,
        param: Tensor,
        func: Callable[[Tensor], Tensor],
        weights: Snapshot,
        use: str,
    ) -> Deferred:
        table = table_of(param)
        assert table
        reference = table.reference
        ctx.param = param
        ctx.table = reference
        ctx.use = use
        ctx.divisor = param.numel() if func in _MEANS else 1

        def compute() -> Tensor:
            table = reference()
            if table:
                table.note(read_by=use)
            return func(weights.values())

        return _DeferredTotal.of(compute, torch.empty((), dtype=param.dtype, device=param.device))

    @staticmethod
    @internals.never_compiled
    def backward(ctx: _TotalContext, grad: Tensor) -> tuple[Tensor, None, None, None]:
        param = ctx.param
        with dispatch.no_torch_function():
            if dispatch.is_plain(grad) and not (torch.is_grad_enabled() or grad.any()):
                return wrap(param, Contents(no_rows(param), owner=ctx.table)), None, None, None
            table = ctx.table()
            if table:
                table.note_whole_use(ctx.use)
            return (grad / ctx.divisor).expand(param.shape), None, None, None


class _AddedContext(Protocol):
    needs_input_grad: tuple[bool, bool]


class _Added(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _AddedContext, total: Deferred, other: Tensor | float) -> Deferred:
        terms: list[Callable[[], Tensor | float]] = list(getattr(total, "terms", [total.compute]))
        if isinstance(other, Deferred):
            terms += getattr(other, "terms", [other.compute])
        else:
            value = other.clone() if torch.is_tensor(other) else other
            terms.append(lambda: value)

        def compute() -> Tensor:
            return cast(Tensor, sum(term() for term in terms))  # The first term is a tensor.

        return _DeferredTotal.of(compute, total, terms=terms)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: _AddedContext, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        return grad, grad if ctx.needs_input_grad[1] else None


class _TimesZero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, total: Deferred) -> Tensor:
        return torch.zeros((), dtype=total.dtype, device=total.device)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: object, grad: Tensor) -> Tensor:
        return grad * 0

"""Penalties on a whole table, such as `c * table.square().sum()`, with no table-sized temporary.

`square`, `abs` and their kin give a *deferred* tensor, which has no memory. Scaling it by a number
and summing it need only a norm of the table, and their gradient is a `Penalty`. The step then
leaves the rows outside the batch behind as usual, and the next norm catches them up in the same
pass that measures them. On any other use, a deferred tensor becomes an ordinary one, in place.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dualadam.torch._private import dispatch, internals
from dualadam.torch._private.call_site import blame
from dualadam.torch.gradients.penalty import Penalty
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.tables.deferred import PRODUCTS, Deferred, constant
from dualadam.torch.tables.snapshot import Snapshot
from dualadam.torch.tables.tracker import Tracker, tracker_of

Tensor: Any = torch.Tensor


class _Term(NamedTuple):
    """Stands for `factor * abs(weights) ** order`."""

    weights: Snapshot
    order: int  # one or two
    factor: float = 1.0

    def values(self) -> torch.Tensor:
        weights = self.weights.values()
        powers = weights.square() if self.order == 2 else weights.abs()
        return powers if self.factor == 1 else powers.mul_(self.factor)


def recognize(func: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    """The result of this call on a table, if it is the start of a penalty."""
    if not (func in _READERS and args and internals.is_alone() and (tracker := deferring(args[0]))):
        return None
    try:
        order = _READERS[func](*args, **kwargs)
    except TypeError:
        return None  # it has arguments that we do not follow
    if not (isinstance(order, int | float) and order in (1, 2)):
        return None
    with tracker.lock:
        if not (weights := tracker.snapshot()):
            return None
        tracker.usage.read_by = (use := f"{blame(func)} uses it whole")
        # The root has no gradient at zero, where the norm's is zero.
        if (takes_root := func in _NORMS and order == 2) and not 1e-18 < weights.norm(2) < 1e18:
            return None
        result = _Power.apply(args[0], _Term(weights, int(order)), use)
        result = _Sum.apply(result) if func in _NORMS else result
        return result.sqrt() if takes_root else result  # type: ignore[no-any-return]


def deferring(table: Any) -> Tracker | None:
    """The table's tracker, if a use of the whole table may be deferred now."""
    tracker = tracker_of(table)
    if not (tracker and tracker.param is table and tracker.wants_row_gradients):
        return None
    trains = table.requires_grad and torch.is_grad_enabled() and not internals.is_tracing()
    fits = tracker.may_fall_behind and table.dtype in (torch.float32, torch.float64)
    return tracker if trains and fits and not tracker.is_capturable and table.numel() else None


# Each reader has the signature of its operation, and gives the power that it takes of the table.


def _norm(table: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False, **more: Any) -> Any:
    is_plain = dim is None and not keepdim and all(x is None for x in more.values())
    return is_plain and (2 if p in ("fro", None) else p)


def _matrix_norm(table: Any, ord: Any = None) -> Any:
    return table.dim() == 2 and ord in (None, "fro") and 2


_NORMS: dict[Any, Callable[..., Any]] = {
    torch.norm: _norm,
    Tensor.norm: _norm,
    torch.linalg.vector_norm: lambda table, ord=2: ord,
    torch.linalg.norm: _matrix_norm,
}
_TOTALS = torch.sum, Tensor.sum, torch.mean, Tensor.mean
_QUOTIENTS = torch.div, Tensor.div, Tensor.__truediv__
_READERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.abs, Tensor.abs, Tensor.__abs__), lambda table: 1),
    **dict.fromkeys((torch.square, Tensor.square), lambda table: 2),
    **dict.fromkeys(
        (torch.pow, Tensor.pow, Tensor.__pow__),
        lambda table, exponent: isinstance(exponent, int | float) and exponent == 2 and 2,
    ),
    **dict.fromkeys(PRODUCTS, lambda table, other: other is table and 2),
    **_NORMS,
}


class _DeferredPower(Deferred):
    term: _Term

    def answer(self, func: Any, other: Any = None) -> torch.Tensor | None:
        if not self.term.weights.is_current:
            return None
        if other is None and func in _TOTALS:
            total: torch.Tensor = _Sum.apply(self)
            return total / self.numel() if func in (torch.mean, Tensor.mean) else total
        if not math.isfinite(number := constant(other)):
            return None
        if func in PRODUCTS or (func in _QUOTIENTS and number):
            return _Scale.apply(self, number if func in PRODUCTS else 1 / number)  # type: ignore[no-any-return]
        return None


def _deferred(term: _Term, like: torch.Tensor) -> _DeferredPower:
    return _DeferredPower.of(term.values, like, term=term)


# A sum's gradient is one number, expanded. While it stays so, the nodes pass it on in that form.


def _uniform(grad: torch.Tensor) -> torch.Tensor | None:
    if not dispatch.is_plain(grad):
        return None
    varies = any(size > 1 and step for size, step in zip(grad.shape, grad.stride(), strict=True))
    return None if varies else grad[(0,) * grad.dim()]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: _DeferredPower) -> torch.Tensor:
        (weights, order, factor), ctx.shape = source.term, source.shape
        total = factor * math.prod([weights.norm(order)] * order)
        return torch.full((), total, dtype=torch.float64, device="cpu").to(
            source.device, source.dtype
        )

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad.expand(ctx.shape)


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: _DeferredPower, factor: float) -> Deferred:
        ctx.factor = factor
        return _deferred(source.term._replace(factor=source.term.factor * factor), source)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        number = _uniform(grad)
        return ((grad if number is None else number) * ctx.factor).expand_as(grad), None


class _Power(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, term: _Term, use: str) -> Deferred:
        # Saving the table in the usual way would flush it. No snapshot is held either, since a
        # graph outlives its step whenever the loss does.
        ctx.saved = table, term.weights.version, term.order, use
        return _deferred(term, table)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        table, version, order, use = ctx.saved
        with dispatch.no_torch_function():
            if internals.version(table) != version:
                raise RuntimeError(
                    "One of the variables needed for gradient computation has been modified by an "
                    "inplace operation: a table, since its penalty was computed. Compute it again."
                )
            tracker, number = tracker_of(table), _uniform(grad)
            if tracker and number is not None and not torch.is_grad_enabled():
                with tracker.lock:
                    weights = tracker.snapshot()
                if weights:
                    zero = torch.zeros_like(number)
                    factors = torch.stack((2 * number, zero) if order == 2 else (zero, number))
                    penalty = Penalty(weights, factors)
                    return RowGradient.of_penalty(table, penalty, tracker.usage), None, None
            if tracker:
                tracker.usage.note_whole_use(use)
            return grad * (2 * table if order == 2 else table.sgn()), None, None

"""Penalties on a whole table, such as `c * table.square().sum()`, with no table-sized temporary.

`square`, `abs` and their kin give a *deferred* tensor, which has no memory. Scaling it by a number
and summing it need only a norm of the table, and their gradient is a `Penalty`. The step then
leaves the rows outside the batch behind as usual, and the next norm catches them up in the same
pass that measures them. On any other use, a deferred tensor becomes an ordinary one, in place.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dualadam.torch._private import dispatch, internals
from dualadam.torch._private.call_site import blame
from dualadam.torch.core.table import Table, table_of
from dualadam.torch.features.deferred import PRODUCTS, Deferred, constant
from dualadam.torch.features.snapshot import Snapshot, snapshot_of
from dualadam.torch.gradients.penalty import Penalty
from dualadam.torch.gradients.row_gradient import RowGradient


class _Term(NamedTuple):
    """Stands for `factor * abs(weights) ** order`."""

    weights: Snapshot
    order: int  # one or two
    factor: float = 1.0

    def values(self) -> Tensor:
        weights = self.weights.values()
        powers = weights.square() if self.order == 2 else weights.abs()
        return powers if self.factor == 1 else powers.mul_(self.factor)


def recognize(func: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor | None:
    """The result of this call on a table, if it is the start of a penalty."""
    table = deferring(args[0]) if func in _READERS and internals.is_alone() else None
    if not table:
        return None
    try:
        order = _READERS[func](*args, **kwargs)
    except TypeError:
        return None  # The call has arguments that no reader takes.
    if not (isinstance(order, int | float) and order in (1, 2)):
        return None
    with table.lock:
        weights = snapshot_of(table)
        if not weights:
            return None
        use = f"{blame(func)} uses it whole"
        table.note(read_by=use)
        takes_root = func in _NORMS and order == 2
        if takes_root and not 1e-18 < weights.norm(2) < 1e18:
            return None  # A root has no gradient at zero, whereas the norm's is zero there.
        result: Tensor = _Power.apply(table.param, _Term(weights, int(order)), use)
        if func in _NORMS:
            result = _Sum.apply(result)
        return result.sqrt() if takes_root else result


def deferring(param: object) -> Table | None:
    """The parameter's table, if a use of all its rows may be deferred now."""
    table = table_of(param)
    if not (table and table.param is param and table.wants_row_gradients):
        return None
    param = table.param
    trains = param.requires_grad and torch.is_grad_enabled() and not internals.is_tracing()
    fits = table.may_fall_behind and param.dtype in (torch.float32, torch.float64)
    if not (trains and fits) or table.is_capturable or table.recorder or not param.numel():
        return None
    return table


# Each reader has the signature of its operation, and gives the power that it takes of the table.


def _norm(
    table: Tensor, p: object = "fro", dim: object = None, keepdim: bool = False, **more: object
) -> object:
    if dim is not None or keepdim or any(x is not None for x in more.values()):
        return None
    return 2 if p in ("fro", None) else p


def _matrix_norm(table: Tensor, ord: object = None) -> int | None:
    return 2 if table.dim() == 2 and ord in (None, "fro") else None


def _power(table: Tensor, exponent: object) -> int | None:
    return 2 if isinstance(exponent, int | float) and exponent == 2 else None


_NORMS: dict[object, Callable[..., object]] = {
    torch.norm: _norm,
    Tensor.norm: _norm,
    torch.linalg.vector_norm: lambda table, ord=2: ord,
    torch.linalg.norm: _matrix_norm,
}
_TOTALS = torch.sum, Tensor.sum, torch.mean, Tensor.mean
_QUOTIENTS = torch.div, Tensor.div, Tensor.__truediv__
_READERS: dict[object, Callable[..., object]] = {
    **dict.fromkeys((torch.abs, Tensor.abs, Tensor.__abs__), lambda table: 1),
    **dict.fromkeys((torch.square, Tensor.square), lambda table: 2),
    **dict.fromkeys((torch.pow, Tensor.pow, Tensor.__pow__), _power),
    **dict.fromkeys(PRODUCTS, lambda table, other: 2 if other is table else None),
    **_NORMS,
}


class _DeferredPower(Deferred):
    term: _Term

    def answer(self, func: object, other: object = None) -> Tensor | None:
        if not self.term.weights.is_current:
            return None
        if other is None and func in _TOTALS:
            total: Tensor = _Sum.apply(self)
            return total / self.numel() if func in (torch.mean, Tensor.mean) else total
        number = constant(other)
        if not math.isfinite(number):
            return None
        if func in PRODUCTS or (func in _QUOTIENTS and number):
            factor = number if func in PRODUCTS else 1 / number
            scaled: Tensor = _Scale.apply(self, factor)
            return scaled
        return None


def _deferred(term: _Term, like: Tensor) -> _DeferredPower:
    return _DeferredPower.of(term.values, like, term=term)


# A sum's gradient is one number, expanded. While it stays so, the nodes pass it on in that form.


def _uniform(grad: Tensor) -> Tensor | None:
    if not dispatch.is_plain(grad):
        return None
    varies = any(size > 1 and step for size, step in zip(grad.shape, grad.stride(), strict=True))
    return None if varies else grad[(0,) * grad.dim()]


class _SumContext(Protocol):
    shape: torch.Size


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _SumContext, source: _DeferredPower) -> Tensor:
        weights, order, factor = source.term
        ctx.shape = source.shape
        total = factor * math.prod([weights.norm(order)] * order)
        on_the_host = torch.full((), total, dtype=torch.float64, device="cpu")
        return on_the_host.to(source.device, source.dtype)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: _SumContext, grad: Tensor) -> Tensor:
        return grad.expand(ctx.shape)


class _ScaleContext(Protocol):
    factor: float


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _ScaleContext, source: _DeferredPower, factor: float) -> Deferred:
        ctx.factor = factor
        return _deferred(source.term._replace(factor=source.term.factor * factor), source)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: _ScaleContext, grad: Tensor) -> tuple[Tensor, None]:
        number = _uniform(grad)
        scaled = (grad if number is None else number) * ctx.factor
        return scaled.expand_as(grad), None


class _PowerContext(Protocol):
    param: Tensor
    version: int  # of its values, when the penalty was computed
    order: int
    use: str  # the cause to report, if its gradient turns out to be dense


class _Power(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _PowerContext, table: Tensor, term: _Term, use: str) -> Deferred:
        # Saving the table in the usual way would flush it. No snapshot is held either, since a
        # graph outlives its step whenever the loss does.
        ctx.param = table
        ctx.version = term.weights.version
        ctx.order = term.order
        ctx.use = use
        return _deferred(term, table)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: _PowerContext, grad: Tensor) -> tuple[Tensor, None, None]:
        param = ctx.param
        order = ctx.order
        with dispatch.no_torch_function():
            if internals.version(param) != ctx.version:
                raise RuntimeError(
                    "One of the variables needed for gradient computation has been modified by an "
                    "inplace operation: a table, since its penalty was computed. Compute it again."
                )
            table = table_of(param)
            number = _uniform(grad)
            if table and number is not None and not torch.is_grad_enabled():
                weights = snapshot_of(table)
                if weights:
                    zero = torch.zeros_like(number)
                    factors = torch.stack((2 * number, zero) if order == 2 else (zero, number))
                    penalty = Penalty(weights, factors)
                    return RowGradient.of_penalty(param, penalty, table.reference), None, None
            if table:
                table.note_whole_use(ctx.use)
            slope: Tensor = 2 * param if order == 2 else param.sgn()
            return grad * slope, None, None

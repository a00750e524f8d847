"""A tensor that is computed from a whole table, and only if its values are ever needed."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Self, TypeVar

import torch
from torch import Tensor

from dualadam.torch._private import dispatch, internals, unsafe

Subclass = TypeVar("Subclass", bound=Tensor)

PRODUCTS = torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__
SUMS = torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__


class Deferred(Tensor):
    """It has no memory. On any use that `answer` declines, it becomes ordinary, in place."""

    compute: Callable[[], Tensor]

    @classmethod
    def of(cls, compute: Callable[[], Tensor], like: Tensor, **more: object) -> Self:
        result: Self = unsafe.without_memory(cls, like.shape, like.stride(), like)
        vars(result).update(more, compute=compute)
        return result

    def answer(self, func: object, other: object = None) -> Tensor | None:
        """The result of `func(self)` or `func(self, other)`, if that needs no values."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func in dispatch.METADATA:
            return dispatch.NO_TORCH_FUNCTION(func, types, args, kwargs or {})
        return _call(func, args, kwargs or {})

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: dispatch.Operator,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        make_ordinary(args, kwargs)
        return func(*args, **(kwargs or {}))

    def as_subclass(self, kind: type[Subclass]) -> Subclass:
        # torch calls neither of the two hooks above for this method.
        make_ordinary(self)
        return self.as_subclass(kind)


def make_ordinary(*arguments: object) -> None:
    """Compute each deferred tensor among them. Its place in autograd's graph stays."""
    for tensor in internals.tree_leaves(arguments):
        if isinstance(tensor, Deferred):
            with torch.inference_mode(False), torch.no_grad(), dispatch.no_torch_function():
                dispatch.unheard(*unsafe.switching(tensor, tensor.compute(), Tensor))
            vars(tensor).clear()


dispatch.before_data_assignment.append(make_ordinary)


@internals.never_traced
def _call(
    func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    operands = list(args) or [None]
    if func in (*PRODUCTS, *SUMS):  # These commute, so a deferred operand can go first.
        operands.sort(key=lambda x: not isinstance(x, Deferred))
    first, *rest = operands
    is_simple_call = len(rest) < 2 and not kwargs
    if isinstance(first, Deferred) and is_simple_call and not internals.is_tracing():
        with dispatch.no_torch_function():
            result = first.answer(func, *rest)
            if result is not None:
                return result
    make_ordinary(args, kwargs)
    return func(*args, **kwargs)


def constant(value: object) -> float:
    """NaN unless it is a real number that needs no gradient."""
    if type(value) is Tensor and value.is_cpu and not (value.dim() or value.requires_grad):
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else math.nan

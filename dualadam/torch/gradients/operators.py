"""What autograd, `zero_grad`, GradScaler and clipping do to a row gradient at every step."""

import functools
from typing import Any

import torch
from torch import Tensor

from dualadam.torch._private import dispatch, internals, memory
from dualadam.torch.gradients import sparse
from dualadam.torch.gradients.penalty import Penalty
from dualadam.torch.gradients.row_gradient import (
    Contents,
    RowGradient,
    check_same_side,
    implements,
    is_rows,
    no_rows,
    parts_of,
    sum_together,
    wrap,
)

aten = torch.ops.aten
# For each bound of a clamp: -1 if it is a lower one, and 1 if it is an upper one.
_CLAMPS = {
    aten.clamp_: (-1, 1),
    **dict.fromkeys((aten.clamp_min_, internals.FOREACH_CLAMP_MIN), (-1,)),
    **dict.fromkeys((aten.clamp_max_, internals.FOREACH_CLAMP_MAX), (1,)),
}
dispatch.foreach_classes.append(RowGradient)


def _penalty(value: Any) -> Penalty | None:
    return value.contents.penalty if isinstance(value, RowGradient) else None


def _vectors(value: Any) -> Any:
    """The memory that holds its values, apart from any penalty."""
    if not isinstance(value, RowGradient):
        return value
    contents = value.contents
    if contents.dense is not None or contents.fill is not None:
        return value.filled_in("a foreach operation")
    return (contents.parts[0] if contents.owned else value.sums()).vectors


def _alike(a: Any, b: Any) -> bool:
    return torch.is_tensor(b) and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


# Copying and adding, as autograd and `zero_grad` do.


def _replace(gradient: RowGradient, parts: Any, penalty: Penalty | None = None) -> RowGradient:
    if gradient.contents.captured:
        check_same_side(True)
    Contents.__init__(gradient.contents, parts, penalty, owner=gradient.contents.owner)
    return gradient


@implements(aten.clone)
def _clone(func: Any, gradient: RowGradient, **options: Any) -> Any:
    parts = parts_of(gradient)
    return NotImplemented if parts is None else wrap(gradient, Contents(parts, _penalty(gradient)))


@implements(aten.new_empty_strided)
def _new_empty_strided(func: Any, gradient: Any, shape: Any, strides: Any, **to: Any) -> Any:
    """With `_copy`, this is how autograd copies a gradient that it cannot take over."""
    own = list(gradient.shape), list(gradient.stride()), gradient.dtype, gradient.device
    if (shape, strides, to.get("dtype"), to.get("device")) != own:
        return NotImplemented
    return wrap(gradient, Contents(no_rows(gradient)))


@implements(aten.copy_)
def _copy(func: Any, target: Any, source: Any, *options: Any) -> Any:
    if not (is_rows(target) and is_rows(source) and _alike(target, source)):
        return NotImplemented
    return _replace(target, parts_of(source), _penalty(source))


@implements(aten.zero_)
def _zero(func: Any, gradient: RowGradient) -> Any:
    if (dense := gradient.contents.dense) is not None and memory.holders(dense) > 1:
        return NotImplemented  # its views must see the next backward pass too
    return _replace(gradient, no_rows(gradient)) if gradient.is_floating_point() else NotImplemented


@implements(internals.FOREACH_ZERO)
def _each_zero(func: Any, gradients: list[Any]) -> None:
    if others := [x for x in gradients if not isinstance(x, RowGradient)]:
        func(others)
    for gradient in (x for x in gradients if isinstance(x, RowGradient)):
        gradient.zero_()


@implements(aten.sub, aten.sub_)
def _subtract(func: Any, a: Any, b: Any, alpha: float = 1) -> Any:
    add = aten.add_ if func.overloadpacket is aten.sub_ else aten.add
    return _add(add.Tensor, a, b, -alpha) if is_rows(b) else NotImplemented


def _is_dense(value: Any) -> bool:
    return not (
        isinstance(value, RowGradient) or dispatch.is_on_dispatcher(value) or value.is_sparse
    )


@implements(aten.add, aten.add_)
def _add(func: Any, a: Any, b: Any, alpha: float = 1) -> Any:
    if not _alike(a, b) or (alpha != 1 and not (type(b) is RowGradient and is_rows(b))):
        return NotImplemented
    b = b if alpha == 1 else _scaled(aten.mul.Tensor, b, alpha)
    in_place = func.overloadpacket is aten.add_
    if not (in_place or is_rows(a)):
        a, b = b, a
    if _is_dense(a) and is_rows(b):  # as with tied weights, or a weight that SAM perturbs
        return b.add_to(a)
    if _is_dense(b) and is_rows(a) and not in_place:
        a.note_dense_use(func.overloadpacket)
        return a.add_to(b.clone())

    penalty, other = _penalty(a) or _penalty(b), _penalty(a) and _penalty(b)
    if penalty and type(b) is Tensor and b.is_sparse and b.sparse_dim() == 1:
        more: Any = [sparse.read(b.clone(), 1)]  # the layer has `sparse=True`
    elif (more := parts_of(b)) is None:
        return NotImplemented
    if not is_rows(a) or (penalty and other and penalty.weights is not other.weights):
        return NotImplemented
    if penalty and other:
        penalty = penalty._replace(factors=penalty.factors + other.factors)
    if not in_place:
        return wrap(a, Contents(parts_of(a) + more, penalty))
    check_same_side((contents := a.contents).captured)
    contents.parts, contents.penalty, contents.owned = contents.parts + more, penalty, False
    return a


# Scaling and clamping, as GradScaler and clipping do. Most take one gradient or a list.


def _own_factors(value: Any) -> Tensor:
    """Its penalty's factors, in memory that may be written. Without one, an empty stand-in."""
    if not (penalty := _penalty(value)):
        return torch.empty(0, dtype=value.dtype, device=value.device)
    value.contents.penalty = penalty = penalty._replace(factors=penalty.factors.clone())
    return penalty.factors


@implements(aten.mul_, aten.div_, internals.FOREACH_MUL, internals.FOREACH_DIV)
def _scale(func: Any, target: Any, factor: Any, **options: Any) -> Any:
    tensors = list(filter(torch.is_tensor, internals.tree_leaves(factor)))
    if options or any(x.numel() > 1 or x.dim() > 1 or is_rows(x) for x in tensors):
        return NotImplemented
    is_list = isinstance(target, list)
    if not is_list:
        func(_vectors(target), factor)
        if _penalty(target):
            func(_own_factors(target), factor)
        return target
    sum_together(target)
    func(list(map(_vectors, target)), factor)
    if any(map(_penalty, target)):
        func(list(map(_own_factors, target)), factor)
    return None


@implements(aten.mul, aten.div)
def _scaled(func: Any, gradient: Any, factor: Any, **options: Any) -> Any:
    # A factor that has dimensions could promote the dtype, or scale each row differently.
    if options or not is_rows(gradient) or getattr(factor, "shape", None):
        return NotImplemented
    summed, penalty = gradient.sums(), _penalty(gradient)
    scaled = summed._replace(vectors=func(summed.vectors, factor))
    penalty = penalty and penalty._replace(factors=func(penalty.factors, factor))
    return wrap(gradient, Contents([scaled], penalty, owned=True))


@implements(internals.UNSCALE)
def _unscale(func: Any, gradients: list[Any], found_inf: Any, inverse_scale: Any) -> Any:
    sum_together(gradients)
    parts = []
    for gradient in gradients:
        _keep_penalty_within(torch.finfo(gradient.dtype).max / 2, gradient, func)
        if (vectors := _vectors(gradient)).dtype != gradient.dtype:
            # A float32 sum may be too large for the table's dtype.
            found_inf.masked_fill_(~vectors.to(gradient.dtype).isfinite().all(), 1)
            func([vectors], found_inf, inverse_scale)
        else:
            parts += [vectors, _own_factors(gradient)] if _penalty(gradient) else [vectors]
    if parts:
        func(parts, found_inf, inverse_scale)


@implements(*_CLAMPS)
def _clamp(func: Any, target: Any, *bounds: Any, **options: Any) -> Any:
    sides, is_list = _CLAMPS[func.overloadpacket], isinstance(target, list)
    if options or not all(isinstance(x, int | float | None) for x in bounds):
        return NotImplemented
    limits = [side * x for side, x in zip(sides, bounds, strict=False) if x is not None]
    if not all(limit >= 0 for limit in limits):
        return NotImplemented  # it would move the other rows off zero
    for gradient in (gradients := target if is_list else [target]):
        _keep_penalty_within(min(limits, default=0), gradient, func)
    # The bounds apply to the sum of the entries and the penalty.
    shifts = [(x, y.in_rows(x.sums().ids)) for x in gradients if (y := _penalty(x))]
    for gradient, shift in shifts:
        _vectors(gradient).add_(shift)
    func(list(map(_vectors, target)) if is_list else _vectors(target), *bounds)
    for gradient, shift in shifts:
        _vectors(gradient).sub_(shift)
    return None if is_list else target


def _keep_penalty_within(bound: float, gradient: Any, func: Any) -> None:
    """Fill the gradient in, unless its penalty is known to stay within `bound`."""
    penalty = _penalty(gradient)
    if penalty and not (penalty.weights.is_current and penalty.is_within(bound)):
        gradient.filled_in(func.overloadpacket)


# Norms.


@implements(aten.linalg_vector_norm)
def _norm(
    func: Any, gradient: Any, order: float = 2, dim: Any = None, keepdim: bool = False, **to: Any
) -> Any:
    if dim is not None or keepdim or gradient.contents.fill is not None:
        return NotImplemented
    dtype = to.get("dtype") or gradient.dtype
    if (penalty := _penalty(gradient)) and order == 2 and penalty.weights.is_current:
        ids, vectors, _, _ = gradient.sums()
        vectors = vectors.double()  # (g + p)^2 = p^2 + g (g + 2 p), and `g` is zero in most rows
        total = penalty.squared_norm() + (vectors * (vectors + 2 * penalty.in_rows(ids))).sum()
        return total.clamp(min=0).sqrt().to(dtype)
    if penalty:
        gradient.filled_in(func.overloadpacket)
    entries = sparse.for_norm(_vectors(gradient), gradient.numel(), order)
    return torch.linalg.vector_norm(entries, order).to(dtype)


@implements(internals.FOREACH_NORM)
def _each_norm(
    func: Any, gradients: list[Tensor], order: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor]:
    sum_together(gradients)
    stand_ins = [_with_same_norm(x, order) for x in gradients]
    together = [x for x in stand_ins if x is not None]
    norms = iter(func(together, order, dtype) if together else ())
    alone = functools.partial(aten.linalg_vector_norm.default, ord=order, dtype=dtype)
    pairs = zip(gradients, stand_ins, strict=True)
    return [alone(gradient) if stand_in is None else next(norms) for gradient, stand_in in pairs]


def _with_same_norm(gradient: Tensor, order: float) -> Tensor | None:
    """An ordinary tensor with the dtype and the norm of the gradient, if it has one at hand."""
    if not isinstance(gradient, RowGradient):
        return gradient
    contents = gradient.contents
    if not contents.owned or contents.penalty or contents.dense is not contents.fill or order < 0:
        return None
    vectors = contents.parts[0].vectors
    return vectors if vectors.dtype is gradient.dtype and vectors.numel() else None

"""What autograd, `zero_grad`, GradScaler and clipping do to a row gradient at every step."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.gradient import Gradient
from dualadam.torch._private import dispatch, internals, memory
from dualadam.torch._private.dispatch import Operator
from dualadam.torch.gradients import sparse
from dualadam.torch.gradients.compact import sum_together
from dualadam.torch.gradients.contents import Contents, check_same_side, no_rows
from dualadam.torch.gradients.handlers import implements
from dualadam.torch.gradients.penalty import Penalty
from dualadam.torch.gradients.row_gradient import RowGradient, is_rows, parts_of, wrap

aten = torch.ops.aten
# For each bound of a clamp: -1 if it is a lower one, and 1 if it is an upper one.
_CLAMPS = {
    aten.clamp_: (-1, 1),
    **dict.fromkeys((aten.clamp_min_, internals.FOREACH_CLAMP_MIN), (-1,)),
    **dict.fromkeys((aten.clamp_max_, internals.FOREACH_CLAMP_MAX), (1,)),
}
_DIVISIONS = aten.div, aten.div_, internals.FOREACH_DIV
dispatch.foreach_classes.append(RowGradient)


def _penalty(value: object) -> Penalty | None:
    return value.contents.penalty if isinstance(value, RowGradient) else None


def _vectors(value: Tensor) -> Tensor:
    """The memory that holds its values, apart from any penalty."""
    if not isinstance(value, RowGradient):
        return value
    contents = value.contents
    if contents.dense is not None or contents.fill is not None:
        return value.filled_in("a foreach operation")
    return (contents.parts[0] if contents.owned else value.sums()).vectors


def _alike(a: Tensor, b: object) -> bool:
    return torch.is_tensor(b) and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


# Copying and adding, as autograd and `zero_grad` do.


def _replace(
    gradient: RowGradient, parts: list[Gradient], penalty: Penalty | None = None
) -> RowGradient:
    if gradient.contents.captured:
        check_same_side(True)
    Contents.__init__(gradient.contents, parts, penalty, owner=gradient.contents.owner)
    return gradient


@implements(aten.clone)
def _clone(func: Operator, gradient: RowGradient, **options: object) -> object:
    parts = parts_of(gradient)
    if parts is None:
        return NotImplemented
    return wrap(gradient, Contents(parts, _penalty(gradient)))


@implements(aten.new_empty_strided)
def _new_empty_strided(
    func: Operator, gradient: RowGradient, shape: list[int], strides: list[int], **to: object
) -> object:
    """With `_copy`, this is how autograd copies a gradient that it cannot take over."""
    own = list(gradient.shape), list(gradient.stride()), gradient.dtype, gradient.device
    if (shape, strides, to.get("dtype"), to.get("device")) != own:
        return NotImplemented
    return wrap(gradient, Contents(no_rows(gradient)))


@implements(aten.copy_)
def _copy(func: Operator, target: Any, source: Tensor, *options: object) -> object:
    if not (is_rows(target) and is_rows(source) and _alike(target, source)):
        return NotImplemented
    parts = parts_of(source)
    assert parts is not None
    return _replace(target, parts, _penalty(source))


@implements(aten.zero_)
def _zero(func: Operator, gradient: RowGradient) -> object:
    dense = gradient.contents.dense
    if dense is not None and memory.has_other_users(dense):
        # Its views must see the next backward pass too.
        gradient.contents.cause = "the program keeps its dense gradient, or a view of that"
        return NotImplemented
    if not gradient.is_floating_point():
        return NotImplemented
    return _replace(gradient, no_rows(gradient))


@implements(internals.FOREACH_ZERO)
def _each_zero(func: Operator, gradients: list[Tensor]) -> None:
    others = [x for x in gradients if not isinstance(x, RowGradient)]
    if others:
        func(others)
    for gradient in (x for x in gradients if isinstance(x, RowGradient)):
        gradient.zero_()


@implements(aten.sub, aten.sub_)
def _subtract(func: Operator, a: Tensor, b: object, alpha: float = 1) -> object:
    add = aten.add_ if func.overloadpacket is aten.sub_ else aten.add
    return _add(add.Tensor, a, b, -alpha) if is_rows(b) else NotImplemented


def _is_dense(value: Tensor) -> bool:
    return not (
        isinstance(value, RowGradient) or dispatch.is_on_dispatcher(value) or value.is_sparse
    )


@implements(aten.add, aten.add_)
def _add(func: Operator, a: Any, b: Any, alpha: float = 1) -> object:
    if not _alike(a, b):
        return NotImplemented
    if alpha != 1:
        if not (type(b) is RowGradient and is_rows(b) and math.isfinite(alpha)):
            return NotImplemented
        b = _scaled(aten.mul.Tensor, b, alpha)
    in_place = func.overloadpacket is aten.add_
    if not (in_place or is_rows(a)):
        a, b = b, a
    if _is_dense(a) and is_rows(b):  # This is a tied weight, or one that SAM perturbs.
        return b.add_to(a)
    wrapped = a.contents.dense if type(a) is RowGradient else None
    if in_place and wrapped is not None and _is_dense(wrapped) and is_rows(b):
        b.add_to(wrapped)
        a.contents.parts = []  # as after any write to a gradient that has been filled in
        return a
    if _is_dense(b) and is_rows(a) and not in_place:
        a.note_dense_use(func.overloadpacket)
        return a.add_to(b.clone())

    penalty_of_a = _penalty(a)
    penalty_of_b = _penalty(b)
    penalty = penalty_of_a or penalty_of_b
    more: list[Gradient] | None
    if penalty and type(b) is Tensor and b.is_sparse and b.sparse_dim() == 1:
        more = [sparse.read(b.clone(), 1)]  # The layer has `sparse=True`.
    else:
        more = parts_of(b)
    if more is None or not is_rows(a):
        return NotImplemented
    if penalty_of_a and penalty_of_b:
        if penalty_of_a.weights is not penalty_of_b.weights:
            return NotImplemented
        penalty = penalty_of_a._replace(factors=penalty_of_a.factors + penalty_of_b.factors)
    if not in_place:
        parts = parts_of(a)
        assert parts is not None
        return wrap(a, Contents(parts + more, penalty))
    contents = a.contents
    check_same_side(contents.captured)
    contents.parts = contents.parts + more
    contents.penalty = penalty
    contents.owned = False
    if type(b) is RowGradient:  # Another optimizer may have taken the table since `a` was made.
        contents.owner = b.contents.owner or contents.owner
    return a


# Scaling and clamping, as GradScaler and clipping do. Most take one gradient or a list.


def _own_factors(value: Tensor) -> Tensor:
    """Its penalty's factors, in memory that may be written. Without one, an empty stand-in."""
    if not isinstance(value, RowGradient) or not value.contents.penalty:
        return torch.empty(0, dtype=value.dtype, device=value.device)
    penalty = value.contents.penalty
    factors = penalty.factors.clone()
    value.contents.penalty = penalty._replace(factors=factors)
    return factors


def _keeps_zeros(func: Operator, factor: object) -> bool:
    """Whether the other rows stay zero under this product or quotient, as they do not with NaN.

    A factor on a GPU is trusted, since reading it would wait for the device at every step.
    """
    if isinstance(factor, Tensor):
        if cuda.is_gpu(factor.device):
            return True
        factor = factor.item()
    if not isinstance(factor, int | float) or not math.isfinite(factor):
        return False
    return factor != 0 or func.overloadpacket not in _DIVISIONS


@implements(aten.mul_, aten.div_, internals.FOREACH_MUL, internals.FOREACH_DIV)
def _scale(
    func: Operator, target: Tensor | list[Tensor], factor: object, **options: object
) -> object:
    factors = internals.tree_leaves(factor)
    tensors = list(filter(torch.is_tensor, factors))
    if options or any(x.numel() != 1 or x.dim() > 1 or is_rows(x) for x in tensors):
        return NotImplemented
    if not all(_keeps_zeros(func, x) for x in factors):
        return NotImplemented
    if not isinstance(target, list):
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
def _scaled(func: Operator, gradient: Any, factor: object, **options: object) -> object:
    # A factor that has dimensions could promote the dtype, or scale each row differently.
    if options or not is_rows(gradient) or getattr(factor, "shape", None):
        return NotImplemented
    if not _keeps_zeros(func, factor):
        return NotImplemented
    summed = gradient.sums()
    penalty = _penalty(gradient)
    scaled = summed._replace(vectors=func(summed.vectors, factor))
    if penalty:
        penalty = penalty._replace(factors=func(penalty.factors, factor))
    return wrap(gradient, Contents([scaled], penalty, owned=True))


@implements(internals.UNSCALE)
def _unscale(
    func: Operator, gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor
) -> None:
    sum_together(gradients)
    parts = []
    for gradient in gradients:
        _keep_penalty_within(torch.finfo(gradient.dtype).max / 2, gradient, func)
        vectors = _vectors(gradient)
        if vectors.dtype != gradient.dtype:
            # A float32 sum may be too large for the table's dtype.
            found_inf.masked_fill_(~vectors.to(gradient.dtype).isfinite().all(), 1)
            func([vectors], found_inf, inverse_scale)
        else:
            parts.append(vectors)
            if _penalty(gradient):
                parts.append(_own_factors(gradient))
    if parts:
        func(parts, found_inf, inverse_scale)


@implements(*_CLAMPS)
def _clamp(func: Operator, target: Any, *bounds: Any, **options: object) -> object:
    sides = _CLAMPS[func.overloadpacket]
    is_list = isinstance(target, list)
    if options or not all(isinstance(x, int | float | None) for x in bounds):
        return NotImplemented
    limits = [side * x for side, x in zip(sides, bounds, strict=False) if x is not None]
    if not all(limit >= 0 for limit in limits):
        return NotImplemented  # Such a bound would move the other rows off zero.
    gradients = target if is_list else [target]
    for gradient in gradients:
        _keep_penalty_within(min(limits, default=0), gradient, func)
    # The bounds apply to the sum of the entries and the penalty.
    shifts = []
    for gradient in gradients:
        penalty = _penalty(gradient)
        if penalty:
            shifts.append((gradient, penalty.in_rows(gradient.sums().ids)))
    for gradient, shift in shifts:
        _vectors(gradient).add_(shift)
    func(list(map(_vectors, target)) if is_list else _vectors(target), *bounds)
    for gradient, shift in shifts:
        _vectors(gradient).sub_(shift)
    return None if is_list else target


def _keep_penalty_within(bound: float, gradient: Tensor, func: Operator) -> None:
    """Fill the gradient in, unless its penalty is known to stay within `bound`."""
    if not isinstance(gradient, RowGradient):
        return
    penalty = gradient.contents.penalty
    if penalty and not (penalty.weights.is_current and penalty.is_within(bound)):
        gradient.filled_in(func.overloadpacket)


# Norms.


@implements(aten.linalg_vector_norm)
def _norm(
    func: Operator,
    gradient: RowGradient,
    order: float = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    **to: torch.dtype | None,
) -> object:
    if dim is not None or keepdim or gradient.contents.fill is not None:
        return NotImplemented
    dtype = to.get("dtype") or gradient.dtype
    penalty = _penalty(gradient)
    if penalty and order == 2 and penalty.weights.is_current:
        ids, vectors, _, _ = gradient.sums()
        vectors = vectors.double()
        # For entries g and a penalty p, (g + p)^2 = p^2 + g (g + 2 p), and g is zero in most rows.
        total = penalty.squared_norm() + (vectors * (vectors + 2 * penalty.in_rows(ids))).sum()
        return total.clamp(min=0).sqrt().to(dtype)
    if penalty:
        gradient.filled_in(func.overloadpacket)
    entries = sparse.for_norm(_vectors(gradient), gradient.numel(), order)
    return torch.linalg.vector_norm(entries, order).to(dtype)


@implements(internals.FOREACH_NORM)
def _each_norm(
    func: Operator, gradients: list[Tensor], order: float = 2, dtype: torch.dtype | None = None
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
    is_only_rows = contents.dense is None and contents.fill is None and not contents.penalty
    if not (contents.owned and is_only_rows) or order < 0:
        return None
    vectors = contents.parts[0].vectors
    return vectors if vectors.dtype is gradient.dtype and vectors.numel() else None

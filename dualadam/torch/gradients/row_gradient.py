"""A *row gradient*: a tensor that looks dense, and holds only the rows that were looked up.

It lives in `.grad`, so `zero_grad`, GradScaler and stock clipping find it. It answers the
operations that those use at the batch's cost. Any other operation *fills it in*: from then on it
wraps an ordinary dense tensor, which is right but table-sized.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dualadam.kernels import sums
from dualadam.kernels.contract import card
from dualadam.kernels.contract.gradient import Gradient, concatenate
from dualadam.torch._private import dispatch, internals, memory
from dualadam.torch._private.call_site import blame
from dualadam.torch.gradients.sparse import for_norm

aten = torch.ops.aten
_DETACH, _ALIAS = aten.detach.default, aten.alias.default


@dataclasses.dataclass(slots=True)
class _Contents:
    """What a row gradient shares with its aliases."""

    parts: list[Gradient]  # it is their sum. Their memory is never written, unless `owned`
    owned: bool = False  # whether there is one part, summed, in memory that nothing else uses
    settled: int = 0  # how many of the parts `settle` has seen
    limit: int = 0  # the number of entries at which accumulation sums them
    dense: Tensor | None = None  # once filled in
    cause: str | None = None  # of that
    # Whether a CUDA graph makes the parts, and so rewrites their memory at each replay.
    captured: bool = dataclasses.field(default_factory=lambda: card.is_capturing())


def _on_dense_memory(method: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.filled_in(method), method)(*args, **kwargs)


class RowGradient(Tensor):
    """The gradient of a parameter that was only looked up."""

    __torch_function__ = dispatch.NO_TORCH_FUNCTION
    contents: _Contents

    @staticmethod
    def of(
        shape: Any, strides: Any, gradient: Gradient, like: Any = None, summed: bool = False
    ) -> "RowGradient":
        """`gradient` as a tensor, with the dtype and device of `like`, or else of its vectors.

        `summed` says that its ids are distinct and in order, and that its memory may be written.
        """
        like = gradient.vectors if like is None else like
        result: RowGradient = dispatch.without_memory(RowGradient, shape, strides, like)
        result.contents = _Contents([gradient], owned=summed, settled=int(summed))
        return result

    def rows(self) -> Gradient:
        """Its entries. Once filled in, it lists its earlier rows and any that are not zero."""
        contents = self.contents
        if contents.dense is None:
            return self._entries()
        listed = contents.dense.ne(0).reshape(len(self), -1).any(1)
        for part in contents.parts:
            listed[part.listed().ids] = True
        ids = listed.nonzero().view(-1)
        return Gradient(ids, contents.dense[ids])

    def _entries(self) -> Gradient:
        parts = self.contents.parts
        if card.is_card(parts[0].vectors.device):  # autograd does this for a dense gradient
            card.record_use([tensor for part in parts for tensor in part])
        return concatenate(parts)

    def sums(self) -> Gradient:
        """Its entries with duplicates summed, in memory that may be written."""
        contents = self.contents
        if not contents.owned:
            check_same_side(contents.captured)
            contents.parts = [sums.summed(self._entries(), len(self)).gradient]
            contents.owned, contents.settled = True, 1
        return contents.parts[0]

    def settle(self) -> None:
        """After a backward pass: copy vectors that others could change, and bound the size."""
        if _is_replayed(self):  # as by `make_graphed_callables`, which hands the same one out again
            self.contents = _Contents(_parts(self) or [])
        contents = self.contents
        for number in range(contents.settled, len(contents.parts)):
            part = contents.parts[number]
            if memory.holders(part.vectors) > 1:
                card.record_use(part)
                contents.parts[number] = part._replace(vectors=part.vectors.clone())
        contents.settled = len(contents.parts)
        entries = sum([x.ids.numel() for x in contents.parts if x.ids is not None])
        if contents.dense is None and entries > contents.limit:
            shrinks = contents.limit and sums.can_shrink(entries, len(self), self.device)
            contents.limit = 2 * (len(self.sums().vectors) if shrinks else entries)

    def to_dense(self, *args: Any, **kwargs: Any) -> Tensor:
        """An ordinary tensor with the same values."""
        dense = self.contents.dense
        if dense is None:
            dense = torch.empty_strided(
                self.shape, self.stride(), dtype=self.dtype, device=self.device
            ).zero_()
            sums.add_to(self._entries(), dense)
        return dense.detach()  # so that whoever keeps it counts among the holders of its memory

    def filled_in(self, operation: Any) -> Tensor:
        """The dense tensor that it wraps from now on."""
        contents = self.contents
        if contents.dense is None:
            check_same_side(contents.captured)
            with torch.inference_mode(False):
                contents.dense = self.to_dense()
            contents.cause = f"{blame(operation)} made its gradient dense"
        return contents.dense

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is _DETACH or func is _ALIAS:  # autograd detaches in every backward pass
            return _wrap(args[0], args[0].contents)
        kwargs = kwargs or {}
        if (handler := _HANDLERS.get(func.overloadpacket)) and "out" not in kwargs:
            result = handler(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], RowGradient):
            # Only the tensor itself can take another shape or other memory, so it becomes plain.
            dense = args[0].filled_in(func.overloadpacket)
            dispatch.unheard(*dispatch.switching(args[0], dense, Tensor))
            del args[0].contents
            return func(*args, **kwargs)
        return _densely(func, args, kwargs)

    # What follows goes around the dispatcher, and would find no memory.

    @property
    def data(self) -> Tensor:
        return _wrap(self, self.contents)

    @data.setter
    def data(self, value: Tensor) -> None:
        cause = f"{blame('.grad.data = ...')} made its gradient dense"
        is_rows = isinstance(value, RowGradient)
        contents = value.contents if is_rows else _Contents([], dense=value.detach(), cause=cause)  # type: ignore[attr-defined]
        dispatch.set_data(self, _wrap(value, contents))
        self.contents = contents

    numpy, __dlpack__ = _on_dense_memory("numpy"), _on_dense_memory("__dlpack__")
    data_ptr, untyped_storage = _on_dense_memory("data_ptr"), _on_dense_memory("untyped_storage")

    def tolist(self) -> Any:
        return self.to_dense().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"RowGradient({self.to_dense()!r})"


def _before_data_assignment(target: Tensor, source: Tensor) -> None:
    """`target.data = source` takes the memory of `source`, which must then have some."""
    if isinstance(source, RowGradient):
        dispatch.set_data(source, source.filled_in("other.data = grad"))


dispatch.before_data_assignment.append(_before_data_assignment)


def check_same_side(captured: bool) -> None:
    """Before a gradient's entries move to new memory, where a CUDA graph would not find them."""
    if captured != card.is_capturing():
        raise RuntimeError(
            "This gradient lists rows, so it cannot be changed on one side of a CUDA graph if it "
            "was made on the other: replays would train on old values. Clip or scale it within the "
            "graph that runs the backward pass, and call `zero_grad()` just before capturing."
        )


def _wrap(like: Tensor, contents: _Contents) -> RowGradient:
    result: RowGradient = dispatch.without_memory(RowGradient, like.shape, like.stride(), like)
    result.contents = contents
    return result


def is_rows(value: Any) -> bool:
    """Whether `value` is a row gradient that has not been filled in."""
    return isinstance(value, RowGradient) and value.contents.dense is None


def _densely(func: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Run `func` on dense tensors."""
    wrappers = {}

    def unwrap(value: Any) -> Any:
        if not isinstance(value, RowGradient):
            return value
        dense = value.filled_in(func.overloadpacket)
        wrappers[id(dense)] = value
        return dense

    plain_args, plain_kwargs = internals.tree_map(unwrap, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    written = [x for x in dispatch.written_arguments(func, args, kwargs) if type(x) is RowGradient]
    # After an all-reduce, the rows that one rank looked up must not count on that rank alone.
    for gradient in wrappers.values() if func.namespace == "c10d" else written:
        gradient.contents.parts = []
    if not written:
        return result
    return internals.tree_map(lambda value: wrappers.get(id(value), value), result)


# Each handler takes the operation and its arguments, and returns NotImplemented for a case that it
# cannot do at the batch's cost.


def _parts(value: Any) -> list[Gradient] | None:
    """The entries of a row gradient, in memory that nothing will write."""
    if not is_rows(value):
        return None
    parts = value.contents.parts
    if _is_replayed(value):
        return [Gradient(*(x if x is None else x.clone() for x in part)) for part in parts]  # type: ignore[arg-type]
    if value.contents.owned:
        return [parts[0]._replace(vectors=parts[0].vectors.clone())]
    return list(parts)


def _is_replayed(gradient: RowGradient) -> bool:
    """Whether the next replay of a CUDA graph will overwrite its entries."""
    return gradient.contents.captured and is_rows(gradient) and not card.is_capturing()


def _no_rows(like: Tensor) -> list[Gradient]:
    ids = torch.empty(0, dtype=torch.int64, device=like.device)
    return [Gradient(ids, ids.new_empty((0, *like.shape[1:]), dtype=like.dtype))]


def _replace(gradient: RowGradient, parts: list[Gradient]) -> RowGradient:
    if gradient.contents.captured:
        check_same_side(True)
    _Contents.__init__(gradient.contents, parts)
    return gradient


def _alike(a: Any, b: Any) -> bool:
    return torch.is_tensor(b) and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _clone(func: Any, gradient: RowGradient, **options: Any) -> Any:
    parts = _parts(gradient)
    return NotImplemented if parts is None else _wrap(gradient, _Contents(parts))


def _new_empty_strided(func: Any, gradient: Any, shape: Any, strides: Any, **to: Any) -> Any:
    """With `_copy`, this is how autograd copies a gradient that it cannot take over."""
    own = list(gradient.shape), list(gradient.stride()), gradient.dtype, gradient.device
    if (shape, strides, to.get("dtype"), to.get("device")) != own:
        return NotImplemented
    return _wrap(gradient, _Contents(_no_rows(gradient)))


def _copy(func: Any, target: Any, source: Any, *options: Any) -> Any:
    if not (is_rows(target) and is_rows(source) and _alike(target, source)):
        return NotImplemented
    return _replace(target, _parts(source) or [])


def _zero(func: Any, gradient: RowGradient) -> Any:
    if (dense := gradient.contents.dense) is not None and memory.holders(dense) > 1:
        return NotImplemented  # its views must see the next backward pass too
    return _replace(gradient, _no_rows(gradient))


def _add(func: Any, a: Any, b: Any, alpha: float = 1) -> Any:
    if alpha != 1 or not _alike(a, b):
        return NotImplemented
    in_place = func.overloadpacket is aten.add_
    if type(a) is Tensor and not a.is_sparse and is_rows(b):  # as with tied weights
        return sums.add_to(b.rows(), a if in_place else a.clone())
    if type(b) is Tensor and not b.is_sparse and is_rows(a) and not in_place:
        return sums.add_to(a.rows(), b.clone())
    if (more := _parts(b)) is None:
        return NotImplemented
    if in_place and is_rows(a):
        check_same_side(a.contents.captured)
        a.contents.parts, a.contents.owned = a.contents.parts + more, False
        return a
    parts = None if in_place else _parts(a)
    return NotImplemented if parts is None else _wrap(a, _Contents(parts + more))


def _keeps_zeros(func: Any, *given: Any) -> bool:
    """Whether an elementwise operation with these operands leaves unlisted rows at zero."""
    operands = internals.tree_leaves(given)
    if func.overloadpacket not in _CLAMPS:
        return not any(torch.is_tensor(x) and (x.numel() > 1 or x.dim() > 1) for x in operands)
    if any(torch.is_tensor(x) for x in operands):
        return False
    bounds = zip(_CLAMPS[func.overloadpacket], operands, strict=False)
    return len(operands) <= len(_CLAMPS[func.overloadpacket]) and all(
        bound is None or side * bound >= 0 for side, bound in bounds
    )


def _vectors(value: Any) -> Any:
    if not isinstance(value, RowGradient):
        return value
    return value.sums().vectors if is_rows(value) else value.contents.dense


def _in_place(func: Any, target: Any, *operands: Any, **options: Any) -> Any:
    """Scaling or clamping, of one gradient or of a list."""
    if options or not _keeps_zeros(func, *operands) or any(map(is_rows, operands)):
        return NotImplemented
    if not isinstance(target, list):
        func(_vectors(target), *operands)
        return target
    return func([_vectors(x) for x in target], *operands)


def _scaled(func: Any, gradient: Any, factor: Any, **options: Any) -> Any:
    # A factor that has dimensions could promote the dtype, or scale each row differently.
    if options or not is_rows(gradient) or getattr(factor, "shape", None):
        return NotImplemented
    summed = gradient.sums()
    scaled = summed._replace(vectors=func(summed.vectors, factor))
    return _wrap(gradient, _Contents([scaled], owned=True))


def _unscale(func: Any, gradients: list[Any], found_inf: Any, inverse_scale: Any) -> Any:
    for gradient in gradients:
        vectors = _vectors(gradient)
        if vectors.dtype != gradient.dtype:  # a float32 sum may be too large for the table's dtype
            found_inf.masked_fill_(~vectors.to(gradient.dtype).isfinite().all(), 1)
        func([vectors], found_inf, inverse_scale)


def _norm(
    func: Any, gradient: Any, order: float = 2, dim: Any = None, keepdim: bool = False, **to: Any
) -> Any:
    if dim is not None or keepdim:
        return NotImplemented
    entries = for_norm(_vectors(gradient), gradient.numel(), order)
    return torch.linalg.vector_norm(entries, order).to(to.get("dtype") or gradient.dtype)


def _each_norm(func: Any, gradients: list[Any], order: float = 2, dtype: Any = None) -> Any:
    return [_norm(func, gradient, order, dtype=dtype) for gradient in gradients]


def _each_zero(func: Any, gradients: list[Any]) -> None:
    for gradient in gradients:
        gradient.zero_()


# For each bound of a clamp: -1 if it is a lower one, and 1 if it is an upper one.
_CLAMPS = {
    aten.clamp_: (-1, 1),
    **dict.fromkeys((aten.clamp_min_, internals.FOREACH_CLAMP_MIN), (-1,)),
    **dict.fromkeys((aten.clamp_max_, internals.FOREACH_CLAMP_MAX), (1,)),
}
_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.add, aten.add_), _add),
    **dict.fromkeys((aten.mul, aten.div), _scaled),
    **dict.fromkeys((aten.mul_, aten.div_, *_CLAMPS), _in_place),
    **dict.fromkeys((internals.FOREACH_MUL, internals.FOREACH_DIV), _in_place),
    aten.clone: _clone,
    aten.copy_: _copy,
    aten.linalg_vector_norm: _norm,
    aten.new_empty_strided: _new_empty_strided,
    aten.zero_: _zero,
    internals.FOREACH_NORM: _each_norm,
    internals.FOREACH_ZERO: _each_zero,
    internals.UNSCALE: _unscale,
}

"""Views of a row gradient: some of its rows, as in `grad[0].zero_()`.

A view has no memory either, and does each operation on its gradient. For one that it cannot do so,
it fills the gradient in and becomes an ordinary view, in place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import torch
from torch import Tensor

from dualadam.torch._private import dispatch, internals, unsafe
from dualadam.torch.gradients import row_index
from dualadam.torch.gradients.compact import is_compact, rows_at, store
from dualadam.torch.gradients.contents import Contents
from dualadam.torch.gradients.handlers import answer, implements
from dualadam.torch.gradients.row_gradient import RowGradient, is_rows, locked, wrap

if TYPE_CHECKING:
    from dualadam.torch._private.types import OpOverload

aten = torch.ops.aten
_FEW_ROWS = 1024  # A view of up to so many rows does any operation on a dense copy of them.


def _on_its_memory(method: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.made_real(method), method)(*args, **kwargs)


class View(Tensor):
    __torch_function__ = dispatch.NO_TORCH_FUNCTION
    base: RowGradient
    make: Callable[[Tensor], Tensor]  # makes this view of a dense tensor

    @classmethod
    def of(cls, base: RowGradient, make: Callable[[Tensor], Tensor], **attributes: object) -> Self:
        form = make(torch.empty_strided(base.shape, base.stride(), device="meta"))
        view: Self = unsafe.without_memory(cls, form.shape, form.stride(), base)
        # With an alias of its own, it stays on these values whatever `base.data` is set to.
        vars(view).update(attributes, base=wrap(base, base.contents), make=make)
        return view

    def made_real(self, operation: object) -> Tensor:
        real = self.make(self.base.filled_in(operation))
        dispatch.unheard(*unsafe.switching(self, real, Tensor))
        vars(self).clear()
        return self

    @classmethod
    def through_base(
        cls, func: OpOverload, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        raise NotImplementedError

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in (aten.detach.default, aten.alias.default):
            return cls.of(**vars(args[0]))
        kwargs = kwargs or {}
        views = {id(x): x for x in internals.tree_leaves((args, kwargs)) if type(x) is cls}
        is_simple = "out" not in kwargs and torch.Tag.inplace_view not in func.tags
        with locked(view.base for view in views.values()):
            is_simple &= all(x.base.contents.dense is None for x in views.values())
            if is_simple:
                result = cls.through_base(func, args, kwargs)
                if result is not NotImplemented:
                    return result
        for view in views.values():
            view.made_real(func.overloadpacket)
        return func(*args, **kwargs)

    # What follows goes around the dispatcher, and would find no memory.

    numpy = _on_its_memory("numpy")
    __dlpack__ = _on_its_memory("__dlpack__")
    data_ptr = _on_its_memory("data_ptr")
    untyped_storage = _on_its_memory("untyped_storage")
    as_subclass = _on_its_memory("as_subclass")

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            self.made_real(".data = ...").data = value

    def to_dense(self, *args: object, **kwargs: object) -> Tensor:
        return self.clone().to_dense()

    def tolist(self) -> Any:
        return self.to_dense().tolist()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return repr(self.to_dense())

    def __format__(self, spec: str) -> str:
        return format(self.to_dense(), spec)  # torch formats a number only for its exact class


def _before_data_assignment(target: Tensor, source: Tensor) -> None:
    if isinstance(source, View):
        source.made_real("other.data = grad")


dispatch.before_data_assignment.append(_before_data_assignment)


class RowRange(View):
    """Consecutive rows, or one without its first dimension."""

    rows: range

    def _copy(self) -> Tensor:
        base = self.base
        rows = self.rows
        if len(rows) <= _FEW_ROWS:
            ids = torch.arange(rows.start, rows.stop, device=self.device)
            return rows_at(base, ids).view(self.shape)
        ids, vectors = base.distinct()
        inside = (ids >= rows.start) & (ids < rows.stop)
        return store(wrap(self, Contents([])), ids[inside] - rows.start, vectors[inside])

    def _put_back(self, copy: Tensor, func: OpOverload) -> None:
        base = self.base
        rows = self.rows
        if not isinstance(copy, RowGradient):
            new_ids = torch.arange(len(rows), device=self.device)
            new_vectors = copy.view(len(rows), *base.shape[1:])
        elif is_rows(copy):
            new_ids, new_vectors = copy.distinct()
        else:
            self.made_real(func.overloadpacket).copy_(copy)
            return
        ids, vectors = base.distinct()
        before = ids < rows.start
        after = ids >= rows.stop
        store(
            base,
            torch.cat([ids[before], new_ids + rows.start, ids[after]]),
            torch.cat([vectors[before], new_vectors, vectors[after]]),
        )

    @classmethod
    def through_base(
        cls, func: OpOverload, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        leaves = internals.tree_leaves((args, kwargs))
        views = {id(x): x for x in leaves if type(x) is cls}
        if func.is_view or not all(is_compact(x.base) and is_rows(x.base) for x in views.values()):
            return NotImplemented
        others = (x for x in leaves if isinstance(x, Tensor) and type(x) is not cls)
        if any(map(dispatch.is_on_dispatcher, others)):
            return NotImplemented
        copies = {key: view._copy() for key, view in views.items()}  # noqa: SLF001
        copied_args, copied_kwargs = internals.tree_map(
            lambda x: copies.get(id(x), x), (args, kwargs)
        )
        if any(isinstance(x, RowGradient) for x in copies.values()):
            result = answer(func, copied_args, copied_kwargs)
            if result is NotImplemented:
                return NotImplemented
        else:
            result = func(*copied_args, **copied_kwargs)
        for view in dispatch.written_arguments(func, args, kwargs):
            if id(view) in views:
                view._put_back(copies[id(view)], func)  # noqa: SLF001
        return next((views[key] for key, copy in copies.items() if copy is result), result)


@implements(*row_index.SLICING)
def _rows(func: OpOverload, gradient: RowGradient, *args: Any) -> object:
    if not is_compact(gradient):
        return NotImplemented
    rows = row_index.range_of(func, gradient, *args)
    if not rows:
        return NotImplemented
    return RowRange.of(gradient, lambda dense: func(dense, *args), rows=rows)

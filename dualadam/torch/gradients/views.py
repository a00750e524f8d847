"""Views of a row gradient: some of its rows, as in `grad[0].zero_()`.

A view has no memory either, and does each operation on its gradient. For one that it cannot do so,
it fills the gradient in and becomes an ordinary view, in place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dualadam.torch._private import dispatch, internals, unsafe
from dualadam.torch.gradients import row_index
from dualadam.torch.gradients.row_gradient import (
    Contents,
    RowGradient,
    answer,
    implements,
    is_compact,
    is_rows,
    locked,
    wrap,
)

aten = torch.ops.aten
_FEW_ROWS = 1024  # a view of no more is copied for each operation, and so can do any


def _on_its_memory(method: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.made_real(method), method)(*args, **kwargs)


class View(Tensor):
    __torch_function__ = dispatch.NO_TORCH_FUNCTION
    base: RowGradient
    make: Callable[[Tensor], Tensor]  # makes this view of a dense tensor

    @classmethod
    def of(cls, base: RowGradient, make: Callable[[Tensor], Tensor], **attributes: Any) -> Any:
        form = make(torch.empty_strided(base.shape, base.stride(), device="meta"))
        view = unsafe.without_memory(cls, form.shape, form.stride(), base)
        # With an alias of its own, it stays on these values whatever `base.data` is set to.
        vars(view).update(attributes, base=wrap(base, base.contents), make=make)
        return view

    def made_real(self, operation: Any) -> Tensor:
        real = self.make(self.base.filled_in(operation))
        dispatch.unheard(*unsafe.switching(self, real, Tensor))
        vars(self).clear()
        return self

    @classmethod
    def through_base(cls, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        raise NotImplementedError

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return cls.of(**vars(args[0]))
        kwargs = kwargs or {}
        views = {id(x): x for x in internals.tree_leaves((args, kwargs)) if type(x) is cls}
        is_simple = "out" not in kwargs and torch.Tag.inplace_view not in func.tags
        with locked(view.base for view in views.values()):
            is_simple &= all(x.base.contents.dense is None for x in views.values())
            if is_simple and (result := cls.through_base(func, args, kwargs)) is not NotImplemented:
                return result
        for view in views.values():
            view.made_real(func.overloadpacket)
        return func(*args, **kwargs)

    # What follows goes around the dispatcher, and would find no memory.

    numpy, __dlpack__, data_ptr, untyped_storage, as_subclass = map(
        _on_its_memory, ("numpy", "__dlpack__", "data_ptr", "untyped_storage", "as_subclass")
    )

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            self.made_real(".data = ...").data = value

    def to_dense(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.clone().to_dense()

    def tolist(self) -> Any:
        return self.to_dense().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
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
        base, rows = self.base, self.rows
        if len(rows) <= _FEW_ROWS:
            return base.at(torch.arange(rows.start, rows.stop, device=self.device)).view(self.shape)
        ids, vectors = base.distinct()
        inside = (ids >= rows.start) & (ids < rows.stop)
        return wrap(self, Contents([])).store(ids[inside] - rows.start, vectors[inside])

    def _put_back(self, copy: Any, func: Any) -> None:
        base, rows = self.base, self.rows
        if not isinstance(copy, RowGradient):
            new = torch.arange(len(rows), device=self.device), copy.view(len(rows), *base.shape[1:])
        elif is_rows(copy):
            new = copy.distinct()
        else:
            self.made_real(func.overloadpacket).copy_(copy)
            return
        ids, vectors = base.distinct()
        before, after = ids < rows.start, ids >= rows.stop
        parts = zip((ids, vectors), (new[0] + rows.start, new[1]), strict=True)
        base.store(*(torch.cat([old[before], own, old[after]]) for old, own in parts))

    @classmethod
    def through_base(cls, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        leaves = internals.tree_leaves((args, kwargs))
        views: Any = {id(x): x for x in leaves if type(x) is cls}
        if func.is_view or not all(is_compact(x.base) and is_rows(x.base) for x in views.values()):
            return NotImplemented
        if any(
            type(x) is not cls and dispatch.is_on_dispatcher(x)
            for x in filter(torch.is_tensor, leaves)
        ):
            return NotImplemented
        copies = {key: view._copy() for key, view in views.items()}  # noqa: SLF001
        arguments = internals.tree_map(lambda x: copies.get(id(x), x), (args, kwargs))
        if not any(isinstance(x, RowGradient) for x in copies.values()):
            result = func(*arguments[0], **arguments[1])
        elif (result := answer(func, *arguments)) is NotImplemented:
            return NotImplemented
        for view in dispatch.written_arguments(func, args, kwargs):
            if id(view) in views:
                view._put_back(copies[id(view)], func)  # noqa: SLF001
        return next((views[key] for key, copy in copies.items() if copy is result), result)


@implements(*row_index.SLICING)
def _rows(func: Any, gradient: Any, *args: Any) -> Any:
    if not (is_compact(gradient) and (rows := row_index.range_of(func, gradient, *args))):
        return NotImplemented
    return RowRange.of(gradient, lambda dense: func(dense, *args), rows=rows)

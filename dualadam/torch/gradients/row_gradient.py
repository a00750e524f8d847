"""A *row gradient*: a tensor that looks dense, and holds only the rows that were looked up.

It lives in `.grad`, so `zero_grad`, GradScaler, clipping and users' own code find it. The modules
`operators`, `by_kind` and `views` answer what those do at the batch's cost. Any other operation
*fills it in*: from then on it wraps an ordinary dense tensor, which is right but table-sized.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex, TypeVar, cast

import torch
from torch import Tensor

from dualadam import locks
from dualadam.kernels import sums
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.gradient import Gradient, concatenate
from dualadam.torch._private import dispatch, internals, memory, unsafe
from dualadam.torch._private.call_site import blame
from dualadam.torch.gradients.contents import (
    Contents,
    Owner,
    OwnerReference,
    check_same_side,
    locks_of,
    no_rows,
)
from dualadam.torch.gradients.handlers import answer
from dualadam.torch.gradients.penalty import Penalty

aten = torch.ops.aten
_DETACH = aten.detach.default
_ALIAS = aten.alias.default
Method = TypeVar("Method", bound=Callable[..., object])


def locked(values: Iterable[object]) -> locks.Lock:
    """For a `with` statement that needs each row gradient among an operator's arguments."""
    return locks_of(_owners_among(values))


def _owners_among(values: Iterable[object]) -> list[Owner | None]:
    found: list[Owner | None] = []
    for value in values:
        if type(value) is RowGradient:
            reference = value.contents.owner
            found.append(reference() if reference else None)
        elif isinstance(value, list | tuple):
            found += _owners_among(value)
    return found


def _under_its_lock(method: Method) -> Method:
    @functools.wraps(method)
    def wrapper(self: "RowGradient", *args: object, **kwargs: object) -> object:
        with self.contents.lock:
            return method(self, *args, **kwargs)

    return cast(Method, wrapper)


def _on_dense_memory(method: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.filled_in(method), method)(*args, **kwargs)


class RowGradient(Tensor):
    """The gradient of a parameter that was only looked up."""

    __torch_function__ = dispatch.NO_TORCH_FUNCTION
    contents: Contents

    @staticmethod
    def of(
        shape: Sequence[int],
        strides: Sequence[int],
        gradient: Gradient,
        like: Tensor | None = None,
        summed: bool = False,
        owner: OwnerReference | None = None,
    ) -> "RowGradient":
        """`gradient` as a tensor, with the dtype and device of `like`, or else of its vectors.

        `summed` says that its ids are distinct and in order, and that its memory may be written.
        """
        dispatch.prepare_for_subclasses()
        like = gradient.vectors if like is None else like
        result = unsafe.without_memory(RowGradient, shape, strides, like)
        result.contents = Contents([gradient], owned=summed, settled=int(summed), owner=owner)
        return result

    @staticmethod
    def of_penalty(table: Tensor, penalty: Penalty, owner: OwnerReference) -> "RowGradient":
        return wrap(table, Contents(no_rows(table), penalty, owner=owner))

    @_under_its_lock
    def rows(self) -> Gradient:
        """Its entries. Once filled in, it holds its earlier rows and any that are not zero."""
        contents = self.contents
        if is_rows(self) and not contents.penalty:
            return self.entries()
        dense = self.filled_in("step")
        touched = dense.ne(0).reshape(len(self), -1).any(1)
        for part in contents.parts:
            touched[part.touched().ids] = True
        ids = touched.nonzero().view(-1)
        return Gradient(ids, dense[ids])

    def entries(self) -> Gradient:
        """Those of its lookups, without any penalty."""
        parts = self.contents.parts
        if cuda.is_gpu(parts[0].vectors.device):  # autograd does this for a dense gradient
            cuda.record_use([tensor for part in parts for tensor in part])
        return concatenate(parts)

    def sums(self) -> Gradient:
        """Its entries with duplicates summed, in memory that may be written."""
        contents = self.contents
        if not contents.owned:
            check_same_side(contents.captured)
            contents.hold_sums(sums.summed(self.entries(), len(self)).gradient)
        return contents.parts[0]

    def distinct(self) -> tuple[Tensor, Tensor]:
        """Its ids in order, and their rows. On a GPU, this waits to learn how many there are."""
        ids, vectors, _, _ = self.sums()
        assert ids is not None
        if cuda.is_gpu(self.device) and len(ids):
            is_padding = (ids == ids[0]) & (torch.arange(len(ids), device=self.device) > 0)
            ids = ids[~is_padding]
            vectors = vectors[~is_padding]
        return ids, vectors.to(self.dtype)

    def append(self, part: Gradient) -> None:
        """Within a backward pass, and under its lock: add a part whose memory no one else has."""
        this_pass = internals.backward_pass()
        if self.contents.backward_pass != this_pass:
            self.settle()
        contents = self.contents
        contents.parts = [*contents.parts, part]
        contents.settled = len(contents.parts)
        contents.owned = False
        contents.backward_pass = this_pass

    @_under_its_lock
    def settle(self) -> None:
        """After a backward pass: copy vectors that others could change, and bound the size."""
        if _is_replayed(self):  # as by `make_graphed_callables`, which hands the same one out again
            self.contents = Contents(parts_of(self) or [])
        contents = self.contents
        for number in range(contents.settled, len(contents.parts)):
            part = contents.parts[number]
            if memory.has_other_users(part.vectors):
                cuda.record_use(part)
                contents.parts[number] = part._replace(vectors=part.vectors.clone())
        contents.settled = len(contents.parts)
        entries = sum([x.ids.numel() for x in contents.parts if x.ids is not None])
        if contents.dense is None and entries > contents.limit:
            shrinks = contents.limit and sums.can_shrink(entries, len(self), self.device)
            contents.limit = 2 * (len(self.sums().vectors) if shrinks else entries)

    @_under_its_lock
    def to_dense(self, *args: object, **kwargs: object) -> Tensor:
        """An ordinary tensor with the same values."""
        dense = self._current_dense("to_dense")
        if dense is None:
            dense = torch.empty_strided(
                self.shape, self.stride(), dtype=self.dtype, device=self.device
            )
            if self.contents.fill is None:
                self.add_to(dense.zero_())
            else:
                ids, vectors = self.distinct()
                dense.copy_(self.contents.fill)[ids] = vectors
        return dense.detach()  # so that whoever keeps it counts among the holders of its memory

    def add_to(self, dense: Tensor) -> Tensor:
        """Before it is filled in: add it to `dense`, in place."""
        if self.contents.penalty:
            self.contents.penalty.add_to(dense)
        return sums.add_to(self.entries(), dense)

    @_under_its_lock
    def filled_in(self, operation: object) -> Tensor:
        """The dense tensor that it wraps from now on."""
        contents = self.contents
        if contents.dense is None:
            check_same_side(contents.captured)
            with torch.inference_mode(False):
                contents.dense = self.to_dense()
            owner = contents.table
            if owner:
                owner.book_fill(has_penalty=contents.penalty is not None)
            contents.penalty = contents.fill = None
            contents.cause = self.note_dense_use(operation)
        self._current_dense(operation)
        return contents.dense

    def wrap_around(self, recorded: Tensor) -> None:
        """From now on, stand for this tracked tensor, whose values a record has yet to compute."""
        cause = f"{blame('an in-place operator')} made its gradient dense"
        Contents.__init__(self.contents, [], dense=recorded, cause=cause, owner=self.contents.owner)

    def _current_dense(self, operation: object) -> Tensor | None:
        """The tensor that it wraps, if any, with all its values in memory."""
        contents = self.contents
        owner = contents.table
        if owner and contents.dense is not None and dispatch.is_on_dispatcher(contents.dense):
            with dispatch.no_torch_function():
                owner.flush(operation)
        return contents.dense

    def make_plain(self, operation: object) -> None:
        """Become the ordinary tensor with the same values, in place."""
        dispatch.unheard(*unsafe.switching(self, self.filled_in(operation), Tensor))
        del self.contents

    def note_dense_use(self, operation: object) -> str:
        """The result may become `.grad`, and is then plain, so the table keeps the cause."""
        cause = f"{blame(operation)} made its gradient dense"
        owner = self.contents.table
        if owner:
            owner.note_dense_gradient(cause)
        return cause

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: dispatch.Operator,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is _DETACH or func is _ALIAS:  # autograd detaches in every backward pass
            return wrap(args[0], args[0].contents)
        kwargs = kwargs or {}
        owners = _owners_among(args)
        recorder = next((x.recorder for x in owners if x and x.recorder), None)
        with locks_of(owners):
            if not recorder:
                return cls._operate(func, args, kwargs)
            result = recorder.operate(func, args, kwargs)
            if result is NotImplemented:
                result = cls._operate(func, args, kwargs)
                recorder.note_call((*args, *kwargs.values(), result))
            return result

    @staticmethod
    def _operate(
        func: dispatch.Operator, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        result = answer(func, args, kwargs)
        if result is not NotImplemented:
            return result
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], RowGradient):
            # Only the tensor itself can take another shape or other memory, so it becomes plain.
            args[0].make_plain(func.overloadpacket)
            return func(*args, **kwargs)
        return _densely(func, args, kwargs)

    # What follows goes around the dispatcher, and would find no memory.

    @property
    def data(self) -> Tensor:
        return wrap(self, self.contents)

    @data.setter
    def data(self, value: Tensor) -> None:
        cause = f"{blame('.grad.data = ...')} made its gradient dense"
        if isinstance(value, RowGradient):
            contents = value.contents
        else:
            contents = Contents([], dense=value.detach(), cause=cause)
        dispatch.set_data(self, wrap(value, contents))
        self.contents = contents

    numpy = _on_dense_memory("numpy")
    __dlpack__ = _on_dense_memory("__dlpack__")
    data_ptr = _on_dense_memory("data_ptr")
    untyped_storage = _on_dense_memory("untyped_storage")

    def tolist(self) -> Any:
        return self.to_dense().tolist()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return f"RowGradient({self.to_dense()!r})"


def _before_data_assignment(target: Tensor, source: Tensor) -> None:
    """`target.data = source` takes the memory of `source`, which must then have some."""
    if isinstance(source, RowGradient):
        dispatch.set_data(source, source.filled_in("other.data = grad"))


dispatch.before_data_assignment.append(_before_data_assignment)


def wrap(like: Tensor, contents: Contents) -> RowGradient:
    result = unsafe.without_memory(RowGradient, like.shape, like.stride(), like)
    if type(like) is RowGradient:
        contents.owner = like.contents.owner
    result.contents = contents
    return result


def is_rows(value: object) -> bool:
    """Whether `value` is a row gradient that has not been filled in, and has no `fill`."""
    return isinstance(value, RowGradient) and value.contents.dense is value.contents.fill is None


def _densely(func: dispatch.Operator, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Run `func` on dense tensors."""
    wrappers = {}

    def unwrap(value: object) -> object:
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


def parts_of(value: object) -> list[Gradient] | None:
    """The entries of a row gradient, in memory that nothing will write."""
    if not (isinstance(value, RowGradient) and is_rows(value)):
        return None
    parts = value.contents.parts
    if _is_replayed(value):
        return [Gradient(*(x if x is None else x.clone() for x in part)) for part in parts]  # type: ignore[arg-type]
    if value.contents.owned:
        return [parts[0]._replace(vectors=parts[0].vectors.clone())]
    return list(parts)


def _is_replayed(gradient: RowGradient) -> bool:
    """Whether the next replay of a CUDA graph will overwrite its entries."""
    return gradient.contents.captured and is_rows(gradient) and not cuda.is_capturing()

"""The class that a tracked tensor has in place of its own. What is saved or copied is plain.

While rows are behind, every operator reaches `__torch_dispatch__`, whether Python, TorchScript or
C++ calls it. An operator flushes the table unless it is listed here, so the default is right, and
the lists only buy speed. `__torch_function__` adds what the dispatcher cannot do: row gradients,
penalties, aliases that stay tracked, and the methods that hand out memory.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from dualadam import locks, notices
from dualadam.kernels.contract import cuda
from dualadam.torch._private import dispatch, internals
from dualadam.torch._private.call_site import blame
from dualadam.torch.gradients import row_index
from dualadam.torch.gradients.row_gradient import is_compact, is_rows
from dualadam.torch.tables import lookups, penalties, totals
from dualadam.torch.tables.tracker import (
    State,
    Tracker,
    make_current,
    plain,
    plain_attributes,
    plain_class,
    tracker_of,
)

Tensor: Any = torch.Tensor
aten = torch.ops.aten


class TableTensor(torch.Tensor):
    """A table, one of its slots, or an alias of either."""

    __slots__ = ()
    tracked = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch.nn.Parameter(*args, **kwargs)  # for `type(param)(data)`

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in dispatch.METADATA:
            if len(args) == 2 and type(args[1]) is Tensor and func == Tensor.grad.__set__:
                _note_assigned_gradient(*args)
            return dispatch.NO_TORCH_FUNCTION(func, types, args, kwargs or {})
        return _call(func, types, args, kwargs or {})

    # torch calls no hook for these four, or would store this class.

    def as_subclass(self, kind: type) -> Any:
        return _as_plain(self, "as_subclass", lambda _: Tensor.as_subclass(self, kind))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_plain(self, "pickle", lambda x: x.__reduce_ex__(protocol))

    def __deepcopy__(self, memo: Any) -> Any:
        return _as_plain(self, "deepcopy", lambda x: copy.deepcopy(x, memo))

    def __repr__(self, **options: Any) -> Any:  # type: ignore[override]
        return _as_plain(self, "repr", repr)


class BehindTensor(TableTensor):
    """The same, while rows may be out of date."""

    __slots__ = ()

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with dispatch.no_torch_function():
            tables = _tables_among((*args, *kwargs.values()))
            if len(tables) == 1 and (handler := _OPERATORS.get(func)):
                result = handler(func, tables[0], args, kwargs)
                if result is not NotImplemented:
                    return result
            with _locked(tables):
                for table in tables:
                    make_current(table, func.overloadpacket)
                return func(*args, **kwargs)

    def _class(self) -> type:
        """Strict export asks for this first, and then takes only a tensor off the dispatcher."""
        if internals.is_tracing():
            make_current(self, "torch.export")
        return type(self)

    __class__: Any = property(_class, vars(object)["__class__"].__set__)


def can_track(tensor: torch.Tensor) -> bool:
    """False for a subclass that has hooks of its own."""
    kind: Any = type(tensor)
    if kind is Tensor or isinstance(tensor, TableTensor):
        return True
    unhooked = kind.__torch_function__ is dispatch.NO_TORCH_FUNCTION
    return unhooked and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


@functools.cache
def class_for(kind: type, state: State) -> type:
    """`nn.Parameter(tensor)` insists that a tensor and its alias have one class."""
    ours = BehindTensor if state is State.BEHIND else TableTensor
    if kind in (Tensor, torch.nn.Parameter):
        ForkingPickler.register(ours, _reduce_for_another_process)
        return ours
    members = {"__slots__": (), "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs)}
    return type(kind.__name__, (ours, kind), members)


def _reduce_for_another_process(tensor: Any) -> Any:
    """multiprocessing picks torch's way of sharing a tensor by its exact class."""
    return _as_plain(tensor, "multiprocessing", torch.multiprocessing.reductions.reduce_tensor)


def _tables_among(values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, TableTensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tables_among(value)
    return found


def _locked(tables: Sequence[Any]) -> locks.Lock:
    return locks.all_of(tracker.lock for tracker in map(tracker_of, tables) if tracker)


def _as_plain(tensor: Any, operation: str, use: Callable[[Any], Any]) -> Any:
    """`use` an alias that has the tensor's own class and attributes."""
    with _locked([tensor]), dispatch.no_torch_function(), torch.inference_mode(False):
        make_current(tensor, operation)
        twin = Tensor.detach(tensor).requires_grad_(tensor.requires_grad)
        if tracker_of(tensor):
            twin.__class__, twin.__dict__ = plain_class(tensor), plain_attributes(tensor)
        # Autograd replaces a parameter's gradient without the GIL, so another thread must not read
        # it. torch does not, since it copies and pickles a parameter without its gradient.
        if not isinstance(twin, torch.nn.Parameter):
            twin.grad = tensor.grad
        return use(twin)


def _note_assigned_gradient(table: Any, grad: torch.Tensor) -> None:
    if (tracker := tracker_of(table)) and (usage := tracker.usage).looked_up and not grad.is_sparse:
        cause = f"{blame('.grad = ...')} made its gradient dense"
        usage.differentiated_by = usage.differentiated_by or cause


def _before_data_assignment(target: torch.Tensor, source: torch.Tensor) -> None:
    for tensor in (target, source):
        make_current(tensor, ".data = ...")


dispatch.before_data_assignment.append(_before_data_assignment)


# Operators that need no flush. A handler returns NotImplemented for a case that does.

_OPERATORS: dict[Any, Callable[..., Any]] = {}


def _implements(*operators: Any) -> Callable[[Any], None]:
    return lambda handler: _OPERATORS.update(dict.fromkeys(operators, handler))


def _on_its_memory(func: Any, table: Any, args: Any, kwargs: Any) -> Any:
    hidden = plain(table)
    result = func(*(hidden if x is table else x for x in args), **kwargs)
    return table if result is hidden else result


def _on_rows(func: Any, table: Any, ids: Any, args: Any, kwargs: Any, writes: bool = False) -> Any:
    tracker = tracker_of(table)
    if not (tracker and lookups.are_ids(ids)) or internals.is_tracing():
        return NotImplemented
    ids = ids.to(table.device)
    with tracker.lock:
        if writes:
            tracker.before_write()
        call = functools.partial(_on_its_memory, func, table, args, kwargs)
        return tracker.read_rows(ids, call, table.requires_grad and torch.is_grad_enabled(), writes)


_LIKE = "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full"
_implements(*(getattr(aten, name).default for name in _LIKE.split()))(_on_its_memory)


@_implements(aten.embedding.default, *internals.BAGS, internals.SAMPLE_WEIGHTS_BACKWARD)
def _embedding(func: Any, table: Any, args: Any, kwargs: Any) -> Any:
    weight, ids = args[1:3] if func is internals.SAMPLE_WEIGHTS_BACKWARD else args[:2]
    return _on_rows(func, table, ids, args, kwargs) if weight is table else NotImplemented


@_implements(aten.embedding_renorm_.default)
def _renormalize(func: Any, table: Any, args: Any, kwargs: Any) -> Any:
    return _on_rows(func, table, row_index.as_ids(args[1], len(table)), args, kwargs, writes=True)


def _overloads(operators: Any) -> list[Any]:
    return [getattr(x, name) for x in operators for name in x.overloads() if "out" not in name]


@_implements(*_overloads(row_index.INDEXING))
def _some_rows(func: Any, table: Any, args: Any, kwargs: Any) -> Any:
    if args[0] is not table or (index := row_index.index_of(func, args)) is None:
        return NotImplemented
    ids = row_index.as_ids(index, len(table))
    if index.dtype is torch.bool and len(ids) > len(table) // 2:
        return NotImplemented
    return _on_rows(func, table, ids, args, kwargs, writes=dispatch.is_in_place(func))


@_implements(aten.select.int, aten.slice.Tensor)
def _view_of_rows(func: Any, table: Any, args: Any, kwargs: Any) -> Any:
    """As in `weight.data[0] = 0`. The rows stay current until the next step, which looks for it."""
    rows, tracker = row_index.range_of(func, *args), tracker_of(table)
    if not tracker or rows is None or len(rows) > len(table) // 2:
        return NotImplemented
    with tracker.lock:
        tracker.is_viewed = True
        ids = torch.arange(rows.start, max(rows.start, rows.stop), device=table.device)
        return _on_rows(func, table, ids, args, kwargs, writes=True)


@_implements(aten.add_.Tensor, aten.sub_.Tensor)
def _add_row_gradient(func: Any, table: Any, args: Any, kwargs: Any) -> Any:
    """As SAM and FGM do."""
    if not (args[0] is table and is_compact(rows := args[1]) and is_rows(rows)):
        return NotImplemented
    if (rows.shape, rows.dtype) != (table.shape, table.dtype):
        return NotImplemented
    return _on_rows(func, table, rows.distinct()[0], args, kwargs, writes=True)


# Python's functions.

# These reach memory without an operator.
_METHODS = """
    numpy tolist data_ptr const_data_ptr untyped_storage storage is_shared share_memory_ apply_ map_
    map2_ __array__ __dlpack__
"""
_RAW = {getattr(Tensor, name) for name in _METHODS.split() if hasattr(Tensor, name)}
_ALIASES = Tensor.detach, torch.detach, Tensor.data.__get__


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
    if func is torch.autograd.grad or func is torch.autograd.backward:
        return _run_backward(func, *args, **kwargs)
    with dispatch.no_torch_function():
        if internals.is_recording():
            _step_aside(_tables_among((*args, *kwargs.values())), func)
        if cuda.is_capturing():
            _note_captured_use(_tables_among((*args, *kwargs.values())))
        lookup = lookups.recognize(func, args, kwargs)
        for kind in () if lookup else (penalties, totals):
            if (result := kind.recognize(func, args, kwargs)) is not None:
                return result
        tracker = tracker_of(lookup.table) if lookup else None
        writes = kwargs.get("max_norm") is not None
        if tracker and writes:
            with tracker.lock:
                tracker.before_write()
        if lookup and tracker and lookup.table is tracker.param and not internals.is_tracing():
            trains = lookup.table.requires_grad and torch.is_grad_enabled()
            tracker.note_lookup(trains)
            if trains and tracker.gives_row_gradients and not (lookup.sparse and tracker.is_stock):
                try:
                    return lookup.run(tracker, trains, writes)
                except Exception as error:
                    if not tracker.is_stock:
                        raise
                    failure = error
                return _look_up_as_stock(functools.partial(func, *args, **kwargs), tracker, failure)
        with _locked(tables := _tables_among((*args, *kwargs.values()))):
            return _call_whole(func, types, args, kwargs, tables, is_lookup=bool(lookup))


def _step_aside(tables: list[Any], operation: Any) -> None:
    for tracker in filter(None, map(tracker_of, tables)):
        tracker.step_aside(operation)


def _look_up_as_stock(look_up: Callable[[], Any], tracker: Tracker, failure: Exception) -> Any:
    """After our lookup has raised. If torch's own does not, then the failure was ours."""
    with tracker.lock:
        tracker.flush("a lookup")
        try:
            result = look_up()
        except Exception:
            failure.with_traceback(None)  # its frames hold the table's memory
            raise
    tracker.give_up(notices.report_failure(failure))
    failure.with_traceback(None)
    return result


def _note_captured_use(tables: list[Any]) -> None:
    for tracker in filter(None, map(tracker_of, tables)):
        if tracker.may_fall_behind:
            tracker.take_turn()  # which may make the table plain


def _call_whole(
    func: Any, types: Any, args: Any, kwargs: Any, tables: list[Any], is_lookup: bool
) -> Any:
    trackers = [tracker for tracker in map(tracker_of, tables) if tracker]
    for tracker in trackers:
        if tracker.stream is not None or (is_lookup and tracker.may_fall_behind):
            tracker.take_turn()
        if tracker.state is State.CURRENT and not (is_lookup or func in _ALIASES):
            tracker.before_write()  # no operator will tell whether it is one
        tracker.call = func
    try:
        if func in _ALIASES and trackers and trackers[0].may_fall_behind:
            if not internals.is_tracing():
                return trackers[0].alias(tables[0], func)
        elif func in _RAW:
            for table in tables:
                make_current(table, func)
        elif func == Tensor.__cuda_array_interface__.__get__ and trackers and tables[0].is_cuda:
            trackers[0].release()  # its reader keeps the address, so all aliases must count
        others = [x for x in types if x is not Tensor and not issubclass(x, TableTensor)]
        if others:
            return others[0].__torch_function__(func, tuple(others), args, kwargs)
        result = func(*args, **kwargs)
    finally:
        for tracker in trackers:
            tracker.call = None
    first = result[0] if isinstance(result, tuple) and result else result
    if not is_lookup and getattr(first, "grad_fn", None):
        for usage in (x.usage for x in trackers if not x.usage.is_used_whole):
            usage.note_whole_use(f"{blame(func)} uses it whole")
    return result


def _run_backward(func: Any, outputs: Any, inputs: Any = None, **options: Any) -> Any:
    """With edges in the tables' place, lookups that checkpointing repeats are heard as before."""

    def edges(tensors: Any) -> list[Any]:
        return [dispatch.gradient_edge(x) if isinstance(x, TableTensor) else x for x in tensors]

    with_zeros = options.pop("materialize_grads", False)  # torch refuses this beside edges
    grads = func(edges(outputs), inputs=inputs and edges(inputs), **options)
    if not with_zeros:
        return grads
    pairs = zip(inputs, grads, strict=True)
    return tuple(torch.zeros_like(x) if grad is None else grad for x, grad in pairs)

"""The class that a tracked tensor has in place of its own. What is saved or copied is plain.

While rows are behind, every operator reaches `__torch_dispatch__`, whether Python, TorchScript or
C++ calls it. An operator flushes the table unless `operators` lists it, so the default is right,
and the list only buys speed. `__torch_function__` adds what the dispatcher cannot do: row
gradients, penalties, aliases that stay tracked, and the methods that hand out memory.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor

from dualadam import locks, notices
from dualadam.kernels.contract import cuda
from dualadam.torch._private import dispatch, internals, unsafe
from dualadam.torch._private.call_site import blame
from dualadam.torch.core import leaving, lookup, operators, request
from dualadam.torch.core.aliases import State, plain_attributes, plain_class
from dualadam.torch.core.request import Lookup
from dualadam.torch.core.shared import Recorder
from dualadam.torch.core.table import Table, make_current, table_of

# The arguments and results of torch's functions can be anything.
Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = dict[str, Any]
Result = TypeVar("Result")


class TableTensor(Tensor):
    """A table, one of its slots, or an alias of either."""

    __slots__ = ()
    tracked = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch.nn.Parameter(*args, **kwargs)  # for `type(param)(data)`

    @classmethod
    @internals.never_compiled
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in dispatch.METADATA:
            if len(args) == 2 and type(args[1]) is Tensor and func == internals.set_grad:
                _note_assigned_gradient(*args)
            return dispatch.NO_TORCH_FUNCTION(func, types, args, kwargs)
        reader = request.READERS.get(func)
        if reader and internals.is_plain_call():
            with dispatch.no_torch_function():
                try:
                    found = reader(*args, **kwargs)
                except TypeError:
                    found = None  # torch will say what is wrong with the arguments
                result = lookup.on_short_path(found) if found else None
            if result is not None:
                return result
        return _call(func, types, args, kwargs)

    # Each `zero_grad` reads and clears the gradient, which is quicker without `__torch_function__`.

    @internals.never_compiled
    def _get_grad(self) -> Tensor | None:
        with dispatch.no_torch_function():
            return internals.get_grad(self)

    @internals.never_compiled
    def _set_grad(self, grad: Tensor | None = None) -> None:
        if grad is None:
            with dispatch.no_torch_function():
                internals.set_grad(self, None)
        else:
            internals.set_grad(self, grad)

    grad = property(_get_grad, _set_grad, _set_grad)

    # torch calls no hook for these four, or would store this class.

    def as_subclass(self, kind: type[Tensor]) -> Any:
        return _as_plain(self, "as_subclass", lambda _: Tensor.as_subclass(self, kind))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _as_plain(self, "pickle", lambda x: x.__reduce_ex__(protocol))

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return _as_plain(self, "deepcopy", lambda x: copy.deepcopy(x, memo))

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return _as_plain(self, "repr", repr)


class BehindTensor(TableTensor):
    """The same, while rows may be out of date."""

    __slots__ = ()

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: dispatch.Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with dispatch.no_torch_function():
            tensors = _tracked_among((*args, *kwargs.values()))
            recorder = _recorder_among(tensors)
            if recorder:
                result = recorder.operate(func, args, kwargs)
                if result is not NotImplemented:
                    return result
            if len(tensors) == 1:
                result = operators.without_flush(func, tensors[0], args, kwargs)
                if result is not NotImplemented:
                    return result
            with _locked(tensors):
                for tensor in tensors:
                    make_current(tensor, func)
                return func(*args, **kwargs)

    def _class(self) -> type:
        """Strict export asks for this first, and then takes only a tensor off the dispatcher."""
        if internals.is_tracing():
            make_current(self, "torch.export")
        return type(self)

    __class__: Any = property(_class, vars(object)["__class__"].__set__)


@functools.cache
def class_for(kind: type[Tensor], state: State) -> type[Tensor]:
    """`nn.Parameter(tensor)` insists that a tensor and its alias have one class."""
    ours = BehindTensor if state is State.BEHIND else TableTensor
    if kind in (Tensor, torch.nn.Parameter):
        ForkingPickler.register(ours, _reduce_for_another_process)
        return ours
    members = {"__slots__": (), "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs)}
    return type(kind.__name__, (ours, kind), members)


def _reduce_for_another_process(tensor: Tensor) -> Any:
    """multiprocessing picks torch's way of sharing a tensor by its exact class."""
    return _as_plain(tensor, "multiprocessing", torch.multiprocessing.reductions.reduce_tensor)


def tensors_among(values: Iterable[object], kind: type[Tensor] = Tensor) -> list[Tensor]:
    """Those of this class among a call's arguments, with the ones inside lists and tuples."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_among(value, kind)
    return found


def _tracked_among(values: Iterable[object]) -> list[Tensor]:
    return tensors_among(values, TableTensor)


def _tables_of(tensors: Iterable[Tensor]) -> list[Table]:
    return list(filter(None, map(table_of, tensors)))


def _recorder_among(tensors: Iterable[Tensor]) -> Recorder | None:
    return next((table.recorder for table in _tables_of(tensors) if table.recorder), None)


def _locked(tensors: Iterable[Tensor]) -> locks.Lock:
    return locks.all_of(table.lock for table in _tables_of(tensors))


def _as_plain(tensor: Tensor, operation: str, use: Callable[[Tensor], Result]) -> Result:
    """`use` an alias that has the tensor's own class and attributes."""
    with _locked([tensor]), dispatch.no_torch_function(), torch.inference_mode(False):
        make_current(tensor, operation)
        twin = Tensor.detach(tensor).requires_grad_(tensor.requires_grad)
        if table_of(tensor):
            twin.__class__ = plain_class(tensor)
            twin.__dict__ = plain_attributes(tensor)
        # Autograd replaces a parameter's gradient without the GIL, so another thread must not read
        # it. torch does not, since it copies and pickles a parameter without its gradient.
        if not isinstance(twin, torch.nn.Parameter):
            twin.grad = tensor.grad
        return use(twin)


def _note_assigned_gradient(tensor: Tensor, grad: Tensor) -> None:
    table = table_of(tensor)
    if table and table.uses.looked_up and not grad.is_sparse:
        table.note_dense_gradient(f"{blame('.grad = ...')} made its gradient dense")


def _before_data_assignment(target: Tensor, source: Tensor) -> None:
    for tensor in (target, source):
        make_current(tensor, ".data = ...")


dispatch.before_data_assignment.append(_before_data_assignment)


# Python's functions.

# These reach memory without an operator.
_METHODS = """
    numpy tolist data_ptr const_data_ptr untyped_storage storage is_shared share_memory_ apply_ map_
    map2_ __array__ __dlpack__
"""
_RAW = {getattr(Tensor, name) for name in _METHODS.split() if hasattr(Tensor, name)}
_CONVERTING = "to type float double half bfloat16 cpu cuda share_memory_ module_load"
_CONVERSIONS = {getattr(Tensor, name) for name in _CONVERTING.split()}
# These may pick rows or columns by id, so the summary lists their parameter among the tables.
_SELECTING = {
    *(torch.gather, torch.take_along_dim, torch.index_select),
    *(Tensor.gather, Tensor.take_along_dim, Tensor.index_select, Tensor.__getitem__, Tensor.view),
}
_ALIASES = Tensor.detach, torch.detach, dispatch.GET_DATA
_CUDA_ARRAY = vars(Tensor)["__cuda_array_interface__"].__get__


@internals.never_traced
def _call(func: Function, types: Sequence[type], args: Args, kwargs: Kwargs) -> object:
    """The general way, for any function of torch."""
    if func is torch.autograd.grad or func is torch.autograd.backward:
        return _run_backward(func, *args, **kwargs)
    with dispatch.no_torch_function(), contextlib.ExitStack() as stack:
        for table in _tables_of(_tracked_among((*args, *kwargs.values()))):
            leaving.book_calls(table, func)  # which may make it plain
        tensors = _tracked_among((*args, *kwargs.values()))
        if internals.is_profiling():
            stack.enter_context(_locked(tensors))
            behind = [x for x in tensors if isinstance(x, BehindTensor)]
            stack.enter_context(unsafe.with_readable_addresses(behind))
        if internals.is_intercepted():
            for table in _tables_of(tensors):
                table.step_aside(func)
        if cuda.is_capturing():
            for table in _tables_of(tensors):
                if table.may_fall_behind:
                    table.take_turn()  # which may make the table plain
        found = lookup.recognize(func, args, kwargs)
        result = _look_up(found, func, args, kwargs) if found else _defer(func, args, kwargs)
        if result is not None:
            return result
        tensors = _tracked_among(tensors)
        with _locked(tensors):
            return _call_whole(func, types, args, kwargs, tensors, is_lookup=bool(found))


def _defer(func: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    table = table_of(args[0]) if args else None
    return table.shared.features.defer(func, args, kwargs) if table else None


def _look_up(found: Lookup[Tensor], func: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    """The result with a row gradient, or None if the lookup is to be torch's own."""
    weight = found.weight
    table = table_of(weight)
    if not table:
        return None
    if found.max_norm is not None:
        with table.lock:
            table.before_write()
    if weight is not table.param or internals.is_tracing():
        return None
    trains = weight.requires_grad and torch.is_grad_enabled()
    table.note_lookup(trains)
    if trains and internals.checkpoint_hooks():
        table.note_checkpoint()
    stays_sparse = found.sparse and not table.replaces_sparse_gradients
    # To pick columns, torch would first take a view of all rows, even with no gradient.
    if not (trains or found.columns) or not table.gives_row_gradients or stays_sparse:
        return None
    if trains and found.mode in request.ROW_MODES and found.ids.numel() >= table.most_vectors:
        table.note_large_lookup(func, found.ids.numel())
        return None
    try:
        result = lookup.look_up(found, trains)
    except Exception as error:
        if not table.shared.is_stock:
            raise
        failure = error
    else:
        if trains and not table.ledger.counts.lookups % leaving.SAMPLE_EVERY:
            leaving.sample_lookup(table, result)
        return result
    return _look_up_as_stock(functools.partial(func, *args, **kwargs), table, failure)


def _look_up_as_stock(look_up: Callable[[], Tensor], table: Table, failure: Exception) -> Tensor:
    """After our lookup has raised. If torch's own does not, then the failure was ours."""
    with table.lock:
        table.flush("a lookup")
        try:
            result = look_up()
        except Exception:
            failure.with_traceback(None)  # its frames hold the table's memory
            raise
    table.give_up(notices.report_failure(failure))
    failure.with_traceback(None)
    return result


def _call_whole(
    func: Function,
    types: Sequence[type],
    args: Args,
    kwargs: Kwargs,
    tensors: list[Tensor],
    is_lookup: bool,
) -> object:
    """Leave the call to torch. Where a table is behind, its operators reach the dispatcher."""
    tables = _tables_of(tensors)
    recorder = _recorder_among(tensors)
    if recorder and func == dispatch.assign_data and recorder.assign(*args):
        return None
    for table in tables:
        if table.stream is not None or (is_lookup and table.may_fall_behind):
            table.take_turn()
        if table.state is State.CURRENT and not (is_lookup or func in _ALIASES):
            table.before_write()  # no operator will tell whether it is one
        table.note_call(func)
    try:
        if func in _ALIASES and tables and tables[0].may_fall_behind:
            if not internals.is_tracing():
                return tables[0].alias(tensors[0], func)
        elif func in _RAW:
            for tensor in tensors:
                make_current(tensor, func)
        elif func == _CUDA_ARRAY and tables and tensors[0].is_cuda:
            tables[0].stop_tracking()  # its reader keeps the address, so all aliases must count
        others = [x for x in types if x is not Tensor and not issubclass(x, TableTensor)]
        if others:
            return others[0].__torch_function__(func, tuple(others), args, kwargs)  # type: ignore[attr-defined]
        if recorder and not is_lookup and internals.is_plain_call():
            dispatch.import_what_dispatch_needs()
        result = func(*args, **kwargs)
    finally:
        for table in tables:
            table.note_call(None)
    if recorder and not is_lookup and any(table.state is not State.BEHIND for table in tables):
        recorder.note_call((*args, *kwargs.values(), result))
    if func in _CONVERSIONS and tables and tensors[0] is tables[0].param and _modules_swap():
        tables[0].release_for_swap()
    first = result[0] if isinstance(result, tuple) and result else result
    if not is_lookup and getattr(first, "grad_fn", None):
        for table in tables:
            if not table.uses.is_used_whole:
                table.note_whole_use(f"{blame(func)} uses it whole")
            table.tally.is_a_table |= func in _SELECTING
    return result


def _modules_swap() -> bool:
    """Whether a module would `swap_tensors` a parameter that it is converting or loading now."""
    return torch.__future__.get_swap_module_params_on_conversion() and not torch.is_grad_enabled()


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

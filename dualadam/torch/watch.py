"""Tensors that see every read and write.

To *watch* a tensor, its class is changed in place to a subclass with `__torch_function__`. Its
identity stays, and so does every reference to it. Copies and pickles of it are plain.

| Use of a watched tensor | Its watchers |
|---|---|
| metadata, such as its shape or `.grad` | hear nothing |
| a lookup (see `lookups`) | are told the rows |
| `.data.x` and `.data[x]` | hear what `.x` and `[x]` tell: libraries read `.data.device` often |
| anything else | are told that it is used whole |
"""

import functools
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import torch

from dualadam import interrupts
from dualadam.torch import callers, internals, lookups

Tensor = torch.Tensor

# Reading a table can write to it. So reads, and steps that may leave rows behind, take turns.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


class Exclusive(interrupts.Deferred):
    """Within this context, watched tensors act as plain ones, and nothing else can read them.

    Other threads wait, and so do signal handlers, which would see rows that are out of date.
    """

    __slots__ = ("_unwatched",)

    def __enter__(self) -> None:
        super().__enter__()
        LOCK.acquire()
        self._unwatched = internals.unwatched()
        self._unwatched.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._unwatched.__exit__(*error)
        LOCK.release()
        super().__exit__()


class Watcher(Protocol):
    """Its methods run within `Exclusive`."""

    wants_row_gradients: bool

    @property
    def runs_on_numba(self) -> bool:
        """Whether its steps do, so that its lookups may too."""

    def before_lookup(self, ids: Tensor) -> None: ...

    def after_lookup(self, result: Any, sparse: bool) -> None:
        """`sparse` says whether `result` will give the table one of torch's sparse gradients."""

    def is_trained_elsewhere(self) -> bool:
        """Whether rows are behind, and another thread is taking the steps."""

    def preview(self, ids: Tensor | None, read: Callable[[], Any]) -> Any:
        """`read()` with those rows, or all, caught up for the length of the call only."""

    def before_whole_use(self, operation: Any) -> None: ...


# By the id of each watched tensor. A watcher holds its tensors, so an id is never reused.
_watchers: dict[int, tuple[Watcher, ...]] = {}
_ORIGIN = "_dualadam_origin"  # the attribute of a `.data` alias that holds the watched tensor

_PROPERTIES = """
    shape dtype device layout ndim names itemsize nbytes grad grad_dtype grad_fn requires_grad
    retains_grad output_nr is_leaf is_cpu is_cuda is_mps is_xpu is_xla is_meta is_sparse
    is_sparse_csr is_nested is_quantized is_mkldnn _version _base _backward_hooks
    _post_accumulate_grad_hooks
"""
_METHODS = """
    size dim ndimension numel nelement stride storage_offset element_size get_device __len__
    is_contiguous is_floating_point is_complex is_signed is_conj is_neg is_inference is_shared
    is_pinned has_names requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook
    new_zeros new_ones new_full new_empty _is_view
"""
_FUNCTIONS = "numel is_floating_point is_complex zeros_like ones_like empty_like full_like"
_METADATA = {
    *(
        getattr(getattr(Tensor, name, None), access, None)
        for name in _PROPERTIES.split()
        for access in ("__get__", "__set__", "__delete__")
    ),
    *(getattr(Tensor, name, None) for name in _METHODS.split()),
    *(getattr(torch, name) for name in _FUNCTIONS.split()),
}
# These take only the dtype, device or shape of their second argument.
_LIKE_OTHER = {Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.expand_as, Tensor.reshape_as}
# And these take only that of their first.
_LIKE_SELF = {Tensor.new, Tensor.new_tensor}
_SEQUENCES = list, tuple
_WANTS_ROW_GRADIENTS = operator.attrgetter("wants_row_gradients")
_NEW_PARAMETER_CODE = torch.nn.Parameter.__new__.__code__
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


def can_watch(tensor: Tensor) -> bool:
    """False for a subclass that has a `__torch_function__` of its own."""
    kind: Any = type(tensor)
    plain = kind is Tensor or kind.__torch_function__ is internals.NO_TORCH_FUNCTION
    return plain or isinstance(tensor, Watched)


def watch(tensor: Tensor, watcher: Watcher) -> None:
    if watcher not in (others := _watchers.get(id(tensor), ())):
        _watchers[id(tensor)] = (*others, watcher)
    if not isinstance(tensor, Watched):
        tensor.__class__ = _watched_class(type(tensor))
        if tensor.requires_grad:
            internals.forget_compiled_code()


def unwatch(tensor: Tensor, watcher: Watcher) -> None:
    if others := tuple(x for x in _watchers.pop(id(tensor)) if x is not watcher):
        _watchers[id(tensor)] = others
    elif isinstance(tensor, Watched):
        tensor.__class__ = tensor.plain_class


def anything() -> bool:
    """Whether any tensor is being watched."""
    return bool(_watchers)


def watchers_of(tensor: Any) -> tuple[Watcher, ...]:
    if not isinstance(tensor, Watched):
        return ()
    return _watchers.get(id(tensor)) or _watchers.get(id(vars(tensor).get(_ORIGIN)), ())


class Watched:
    """The part that a watched tensor's class adds to its plain class."""

    __slots__ = ()
    plain_class: ClassVar[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.plain_class(*args, **kwargs)  # for `type(param)(data)`

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _METADATA:
            return internals.NO_TORCH_FUNCTION(func, types, args, kwargs or {})
        return _use(func, types, args, kwargs or {})

    def _get_class(self) -> type:
        # `torch.jit.script` takes a parameter without asking it anything but its class.
        if callers.current_frame(1).f_globals.get("__name__") == internals.SCRIPTING_MODULE:
            _as_plain(self, "torch.jit.script", lambda: None)
        return type(self)

    __class__: Any = property(_get_class, vars(object)["__class__"].__set__)

    # torch calls no hook for these.

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        return _as_plain(self, "set_", lambda: self.set_(*args, **kwargs))

    def as_subclass(self, kind: type) -> Any:
        return _as_plain(self, "as_subclass", lambda: self.as_subclass(kind))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_plain(self, "pickle", lambda: self.__reduce_ex__(protocol))

    def __deepcopy__(self, memo: Any) -> Any:
        return _as_plain(self, "deepcopy", lambda: self.__deepcopy__(memo))

    def __repr__(self) -> Any:
        return _as_plain(self, "repr", lambda: repr(self))


def _hash_class(kind: type) -> int:
    """`torch.func` asks nothing of an argument but whether its class is a container.

    That does not say which tensor is meant, so all are flushed.
    """
    frame: Any = callers.current_frame(1)
    if frame.f_globals.get("__name__") == internals.PYTREE_MODULE:
        while frame and frame.f_globals.get("__name__") == internals.PYTREE_MODULE:
            frame = frame.f_back
        if frame and frame.f_globals.get("__name__") in internals.TRANSFORM_MODULES:
            with Exclusive():
                for watcher in {x for watchers in _watchers.values() for x in watchers}:
                    watcher.before_whole_use("torch.func")
    return type.__hash__(kind)


@functools.cache
def _watched_class(plain: type) -> type:
    members = {"__slots__": (), "plain_class": plain, "__module__": __name__}
    metaclass = type(plain)
    metaclass = type(f"Watched{metaclass.__name__}", (metaclass,), {"__hash__": _hash_class})
    return metaclass(f"Watched{plain.__name__}", (Watched, plain), members)


def _as_plain(tensor: Any, operation: str, call: Callable[[], Any]) -> Any:
    """Use `tensor` whole, with its plain class for the length of `call`."""
    with Exclusive():
        _use_whole(tensor, operation)
        if not isinstance(tensor, Watched):
            return call()
        watched, tensor.__class__ = type(tensor), tensor.plain_class
        try:
            return call()
        finally:
            tensor.__class__ = watched


def _use_whole(tensor: Any, operation: Any) -> None:
    for watcher in watchers_of(tensor):
        watcher.before_whole_use(operation)
    if id(tensor) not in _watchers and isinstance(tensor, Watched):
        # From here on it is like any other alias, which keeps its table up to date while it lives.
        vars(tensor).pop(_ORIGIN, None)
        tensor.__class__ = tensor.plain_class


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _use(func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
    if func is torch.autograd.grad:
        return _autograd_grad(*args, **kwargs)
    if func is torch.autograd.backward:
        return func(
            _edges(args[0]), **kwargs | {"inputs": kwargs["inputs"] and _edges(kwargs["inputs"])}
        )
    with Exclusive():
        lookup = lookups.recognize(func, args, kwargs)
        if lookup and (watchers := watchers_of(lookup.table)) and not is_tracing():
            others = _find_watched((*args, *kwargs.values()))
            if len(others) > 1:
                del others[list(map(id, others)).index(id(lookup.table))]
                for tensor in others:
                    _use_whole(tensor, func)
            call = functools.partial(_call, func, types, args, kwargs)
            return _look_up(lookup, watchers, func, call)
        caller = callers.caller() if func in (_GET_DATA, Tensor.detach) else None
        if func == _GET_DATA and callers.takes_result_apart(caller) and not is_tracing():
            return _alias(args[0])
        operands = args[:1] if func in _LIKE_OTHER else (*args, *kwargs.values())
        watched = _find_watched(operands[1:] if func in _LIKE_SELF else operands)
        if caller and caller.f_code is internals.STATE_DICT_CODE:
            return plain_state({"": args[0]})[""]
        for tensor in watched:
            _use_whole(tensor, func)
        result = _call(func, types, args, kwargs)
        if caller and caller.f_code is _NEW_PARAMETER_CODE and isinstance(args[0], Watched):
            # `nn.Parameter(tensor)` insists that `detach` keeps a subclass. The result has no
            # watchers, so it is plain from its first use on.
            result.__class__ = type(args[0])
        return result


def _call(func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
    """Make the call, giving other subclasses among its arguments their turn."""
    others: list[Any] = [kind for kind in types if not issubclass(kind, Watched)]
    if others := [kind for kind in others if kind is not Tensor]:
        return others[0].__torch_function__(func, tuple(others), args, kwargs)
    return func(*args, **kwargs)


def _find_watched(values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, Watched):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += _find_watched(value)
    return found


def is_tracing() -> bool:
    """Whether the call is being recorded or transformed, so that it must stay torch's own."""
    recorded = torch.jit.is_tracing() or internals.is_exporting()  # type: ignore[attr-defined]
    return recorded or internals.in_function_transform()


def _trained_elsewhere(tensor: Tensor) -> Watcher | None:
    """Coasting in two legs changes the last bits. A reader's timing must not reach the training."""
    return next((x for x in watchers_of(tensor) if x.is_trained_elsewhere()), None)


def plain_state(state: dict[str, Any]) -> dict[str, Any]:
    """For a state dict: plain aliases of the tensors, or on a thread beside training, copies."""

    def each_tensor(function: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        return {name: function(x) if torch.is_tensor(x) else x for name, x in state.items()}

    with Exclusive():
        for tensor in _find_watched(state.values()):
            if watcher := _trained_elsewhere(tensor):
                return watcher.preview(None, lambda: each_tensor(lambda x: x.detach().clone()))  # type: ignore[no-any-return]
            _use_whole(tensor, "state_dict()")
        return each_tensor(Tensor.detach)


def _alias(tensor: Any) -> Any:
    """`tensor.data`, watched. It must not be passed on: `other.data = alias` asks it nothing."""
    alias = tensor.data
    if watchers_of(tensor):
        kind: Any = type(alias)
        alias.__class__ = _watched_class(kind)
        vars(alias)[_ORIGIN] = vars(tensor).get(_ORIGIN, tensor)
    return alias


def _look_up(
    lookup: lookups.Lookup, watchers: Sequence[Watcher], func: Any, call: Callable[[], Any]
) -> Any:
    table, sparse = lookup.table, False
    if table.requires_grad and torch.is_grad_enabled():
        if lookup.with_row_gradient and any(map(_WANTS_ROW_GRADIENTS, watchers)):
            call = lookup.quickest if watchers[0].runs_on_numba else lookup.with_row_gradient
        elif not (sparse := lookup.sparse):
            _use_whole(table, func)  # its gradient will be dense
    return read_rows(table, lookup.ids, call, sparse, lookup.writes)


def read_rows(
    table: Tensor, ids: Tensor, call: Callable[[], Any], sparse: bool = False, writes: bool = False
) -> Any:
    """Within `Exclusive`: `call()`, which touches only the rows `ids` of `table`.

    `sparse` says that its result will give the table one of torch's sparse gradients.
    """
    watchers, trained = watchers_of(table), table.requires_grad and torch.is_grad_enabled()
    if not (trained or writes) and (watcher := _trained_elsewhere(table)):
        return watcher.preview(ids, call)
    for watcher in watchers:
        watcher.before_lookup(ids)
    result = None
    try:
        result = call()
    finally:
        for watcher in watchers:
            watcher.after_lookup(result, sparse)
    return result


def _edges(tensors: Sequence[Any]) -> list[Any]:
    """Stand-ins that let a backward pass run with tensors watched, as checkpointing needs."""
    edge: Any = torch.autograd.graph.get_gradient_edge
    with Exclusive():
        return [edge(x) if isinstance(x, Watched) else x for x in tensors]


def _autograd_grad(
    outputs: Any, inputs: Any, materialize_grads: bool = False, **options: Any
) -> Any:
    grads = torch.autograd.grad(_edges(outputs), _edges(inputs), **options)
    if not materialize_grads:
        return grads
    pairs = zip(inputs, grads, strict=True)
    return tuple(torch.zeros_like(x) if grad is None else grad for x, grad in pairs)

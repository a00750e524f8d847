"""Hearing of every use of a `tf.Variable`.

A *listener* answers lookups and plain reads itself. Every other use goes through the variable's
resource handle, and the listener is told first: in eager mode when the handle is taken, and in a
graph when an op is made on it. So the default is right, and the exceptions below only buy speed.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from dualadam.patches import for_keras

_LISTENER, _OWNER = "_dualadam_listener", "_dualadam_owner"
# These ops read no values. Those that call a function are heard when that is traced.
_PASSING_ON = {
    *("VariableShape", "VarIsInitializedOp", "DisableCopyOnRead", "Identity", "IdentityN"),
    *("PartitionedCall", "StatefulPartitionedCall", "If", "Case", "While", "OptionalFromValue"),
}


class Listener(Protocol):
    """Each method is given the plain variable that is used."""

    def rows(self, copy: tf.Variable, ids: tf.Tensor, name: str | None) -> tf.Tensor:
        """What `tf.gather` is to give."""

    def whole(self, copy: tf.Variable) -> tf.Tensor: ...

    def before_direct_use(self, copy: tf.Variable) -> None:
        """Its memory is about to be read or written."""


class Context(threading.local):
    """A context manager that can be nested, and that is true while this thread is within it."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1

    def __bool__(self) -> bool:
        return self.depth > 0

    def around(self, function: Callable[..., Any]) -> Any:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(function)
        def within(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return within


unheard = Context()  # within it, variables tell their listeners nothing


def listener_of(copy: tf.Variable) -> Any:
    return vars(copy).get(_LISTENER)


def can_be_heard(copy: tf.Variable) -> bool:
    """False for a variable that wraps another, as those of mixed precision in Keras 2 do."""
    return "_handle" in vars(copy)


def set_listener(copy: tf.Variable, listener: Listener | None) -> None:
    """Change the class of a plain variable, in place, to one that tells `listener`; or back."""
    if listener:
        for_keras.NEW_OP.apply(_telling_first)
        for_keras.TAPE_SOURCE.apply(unheard.around)
    plain: Any = getattr(type(copy), "plain_class", type(copy))
    copy.__class__ = _heard_class(plain) if listener else plain
    vars(copy).pop(_LISTENER, None)
    if listener:
        vars(copy)[_LISTENER] = listener
    setattr(vars(copy)["_handle"], _OWNER, listener and weakref.ref(copy))


def is_held(copy: tf.Variable) -> bool:
    """Whether anything else holds its handle, as each function that was traced with it does."""
    alone = {"_handle": object()}
    return sys.getrefcount(vars(copy)["_handle"]) > sys.getrefcount(alone["_handle"])


def _tell(copy: tf.Variable) -> None:
    with unheard:
        listener_of(copy).before_direct_use(copy)


@functools.cache
def _heard_class(plain: Any) -> type:
    def answered(name: str, answer: Callable[..., Any]) -> Any:
        @tf.autograph.experimental.do_not_convert
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if unheard:
                return getattr(plain, name)(self, *args, **kwargs)
            with unheard:
                return answer(self, *args, **kwargs)

        return method

    def announced(name: str) -> Any:
        def answer(copy: Any, *args: Any, **kwargs: Any) -> Any:
            _tell(copy)
            return getattr(plain, name)(copy, *args, **kwargs)

        return answered(name, answer)

    def read(copy: Any, no_copy: bool = False) -> tf.Tensor:
        # Only a checkpoint asks for no copy, and it has announced itself.
        return plain._read_variable_op(copy, True) if no_copy else listener_of(copy).whole(copy)

    def rows(copy: Any, indices: Any, name: str | None = None) -> tf.Tensor:
        return listener_of(copy).rows(copy, tf.convert_to_tensor(indices), name)

    def elements(copy: Any, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(listener_of(copy).whole(copy), indices, name=name)

    def handle(copy: Any) -> Any:
        if not unheard and tf.executing_eagerly():
            _tell(copy)
        return vars(copy)["_handle"]

    members = {
        "_read_variable_op": answered("_read_variable_op", read),
        "sparse_read": answered("sparse_read", rows),
        "gather_nd": answered("gather_nd", elements),
        "_handle": property(handle, lambda copy, value: vars(copy).update(_handle=value)),
        "__tf_tracing_type__": announced("__tf_tracing_type__"),  # as an argument of a function
        # A checkpoint calls the first for all its variables, before it saves or restores any.
        "_serialize_to_tensors": announced("_serialize_to_tensors"),
        "_restore_from_tensors": unheard.around(plain._restore_from_tensors),
        "device": property(unheard.around(plain.device.fget)),
        "plain_class": plain,
    }
    heard: type = type(plain)(plain.__name__, (plain,), members)
    return heard


def _telling_first(create: Callable[..., tf.Operation]) -> Callable[..., tf.Operation]:
    @functools.wraps(create)
    def create_op(graph: Any, op_type: str, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in () if unheard or op_type in _PASSING_ON else inputs:
            if tensor.dtype == tf.resource and (copy := _owner_of(tensor)) is not None:
                _tell(copy)
        return create(graph, op_type, inputs, *args, **kwargs)

    return create_op


def outermost(handle: Any) -> Any:
    """The eager tensor that a graph has captured as `handle`, if there is one."""
    while handle is not None and tf.is_symbolic_tensor(handle):
        captures = getattr(handle.graph, "captures", ())
        handle = next((outer for outer, inner in captures if inner is handle), None)
    return handle


def _owner_of(handle: Any) -> tf.Variable | None:
    owner = getattr(outermost(handle), _OWNER, None)
    return owner and owner()

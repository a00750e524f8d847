"""Being told of every use of a `tf.Variable`.

A *listener* answers lookups and plain reads itself. Every other use goes through the variable's
resource handle, and the listener is told first: in eager mode when the handle is taken, and in a
graph when an op is made on it. So the default is right, and the exceptions below only buy speed.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar

import tensorflow as tf

from dualadam.patches import for_keras

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LISTENER = "_dualadam_listener"
_OWNER = "_dualadam_owner"
# These ops read no values. For one that calls a function, the listener is told as that is traced.
_PASSING_ON = {
    *("VariableShape", "VarIsInitializedOp", "DisableCopyOnRead", "Identity", "IdentityN"),
    *("PartitionedCall", "StatefulPartitionedCall", "If", "Case", "While", "OptionalFromValue"),
}


class Listener(Protocol):
    """Each method is given the plain variable that is used."""

    def look_up(self, copy: tf.Variable, ids: tf.Tensor, name: str | None) -> tf.Tensor:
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

    def around(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def within(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with self:
                return function(*args, **kwargs)

        unconverted: Callable[Arguments, Result] = tf.autograph.experimental.do_not_convert(within)
        return unconverted


as_plain = Context()  # Within it, variables act as plain ones, and tell their listeners nothing.


def listener_of(copy: tf.Variable) -> Listener | None:
    listener: Listener | None = vars(copy).get(_LISTENER)
    return listener


def can_have_listener(copy: tf.Variable) -> bool:
    """False for a variable that wraps another, as those of mixed precision in Keras 2 do."""
    return "_handle" in vars(copy)


def set_listener(copy: tf.Variable, listener: Listener | None) -> None:
    """Change the class of a plain variable, in place, to one that tells `listener`; or back."""
    if listener:
        for_keras.NEW_OP.apply(_telling_first)
        for_keras.TAPE_SOURCE.apply(as_plain.around)
    plain: Any = getattr(type(copy), "plain_class", type(copy))
    copy.__class__ = _listening_class(plain) if listener else plain
    vars(copy).pop(_LISTENER, None)
    if listener:
        vars(copy)[_LISTENER] = listener
    owner = weakref.ref(copy) if listener else None
    setattr(vars(copy)["_handle"], _OWNER, owner)


def is_held(copy: tf.Variable) -> bool:
    """Whether anything else holds its handle, as each function that was traced with it does."""
    alone = {"_handle": object()}
    return sys.getrefcount(vars(copy)["_handle"]) > sys.getrefcount(alone["_handle"])


def _own_listener(copy: tf.Variable) -> Listener:
    """For a variable whose class `set_listener` has changed."""
    listener: Listener = vars(copy)[_LISTENER]
    return listener


def _tell(copy: tf.Variable) -> None:
    with as_plain:
        _own_listener(copy).before_direct_use(copy)


@functools.cache
def _listening_class(plain: Any) -> type:
    def answered(name: str, answer: Callable[..., object]) -> object:
        @tf.autograph.experimental.do_not_convert
        def method(self: tf.Variable, *args: object, **kwargs: object) -> object:
            if as_plain:
                return getattr(plain, name)(self, *args, **kwargs)
            with as_plain:
                return answer(self, *args, **kwargs)

        return method

    def announced(name: str) -> object:
        def answer(copy: tf.Variable, *args: object, **kwargs: object) -> object:
            _tell(copy)
            return getattr(plain, name)(copy, *args, **kwargs)

        return answered(name, answer)

    def read(copy: tf.Variable, no_copy: bool = False) -> tf.Tensor:
        # Only a checkpoint asks for no copy, and it has announced itself.
        return plain._read_variable_op(copy, True) if no_copy else _own_listener(copy).whole(copy)

    def rows(
        copy: tf.Variable, indices: tf.types.experimental.TensorLike, name: str | None = None
    ) -> tf.Tensor:
        return _own_listener(copy).look_up(copy, tf.convert_to_tensor(indices), name)

    def elements(
        copy: tf.Variable, indices: tf.types.experimental.TensorLike, name: str | None = None
    ) -> tf.Tensor:
        return tf.gather_nd(_own_listener(copy).whole(copy), indices, name=name)

    def handle(copy: tf.Variable) -> tf.Tensor:
        if not as_plain and tf.executing_eagerly():
            _tell(copy)
        return vars(copy)["_handle"]

    attributes = {
        "_read_variable_op": answered("_read_variable_op", read),
        "sparse_read": answered("sparse_read", rows),
        "gather_nd": answered("gather_nd", elements),
        "_handle": property(handle, lambda copy, value: vars(copy).update(_handle=value)),
        "__tf_tracing_type__": announced("__tf_tracing_type__"),  # as an argument of a function
        # A checkpoint calls the first for all its variables, before it saves or restores any.
        "_serialize_to_tensors": announced("_serialize_to_tensors"),
        "_restore_from_tensors": as_plain.around(plain._restore_from_tensors),
        "device": property(as_plain.around(plain.device.fget)),
        "plain_class": plain,
    }
    listening: type = type(plain)(plain.__name__, (plain,), attributes)
    return listening


def _telling_first(create: Callable[..., tf.Operation]) -> Callable[..., tf.Operation]:
    @functools.wraps(create)
    def create_op(
        graph: tf.Graph, op_type: str, inputs: Sequence[tf.Tensor], *args: object, **kwargs: object
    ) -> tf.Operation:
        if not as_plain and op_type not in _PASSING_ON:
            for tensor in inputs:
                copy = _owner_of(tensor) if tensor.dtype == tf.resource else None
                if copy is not None:
                    _tell(copy)
        return create(graph, op_type, inputs, *args, **kwargs)

    return create_op


def outermost(handle: tf.Tensor | None) -> tf.Tensor | None:
    """The eager tensor that a graph has captured as `handle`, if there is one."""
    while handle is not None and tf.is_symbolic_tensor(handle):
        captures = getattr(handle.graph, "captures", ())
        handle = next((outer for outer, inner in captures if inner is handle), None)
    return handle


def _owner_of(handle: tf.Tensor) -> tf.Variable | None:
    owner = getattr(outermost(handle), _OWNER, None)
    return owner() if owner else None

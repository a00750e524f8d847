"""Being told of every use of a `tf.Variable`.

A *listener* answers lookups itself. Every other use is *direct*: it goes through the variable's
resource handle, and the listener is told first. That happens in eager mode when the handle is
taken, and in a graph when an op is made on it. So the default is right, and the exceptions below
only buy speed.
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
# These ops read no values. The listener hears of a branch, a loop or a function by other ways.
_PASSING_ON = {
    *("VariableShape", "VarIsInitializedOp", "DisableCopyOnRead", "Identity", "IdentityN"),
    *("PartitionedCall", "StatefulPartitionedCall", "If", "Case", "While", "OptionalFromValue"),
    *("ScanDataset", "ReduceDataset"),
}


# The variables that have a listener, by the identity of their handles.
_heard: dict[int, "weakref.ref[tf.Variable]"] = {}


class Listener(Protocol):
    def look_up(self, copy: tf.Variable, ids: tf.Tensor, name: str | None) -> tf.Tensor:
        """What `tf.gather` is to give, of this plain variable."""

    def before_direct_use(self) -> None:
        """The variable's memory is about to be read or written."""

    def before_checkpoint(self) -> None:
        """It is about to be saved or restored."""

    def before_use_in_dataset(self) -> None:
        """From now on, it may be read at any time, and nobody is told."""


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


def listeners_of(tensors: Sequence[tf.Tensor]) -> set[Listener]:
    """Those of the variables whose handles are among `tensors`."""
    if not _heard:
        return set()
    if not tf.executing_eagerly():
        tensors = [outermost(x) for x in tensors if x.dtype == tf.resource]
    copies = (_heard[key]() for key in map(id, tensors) if key in _heard)
    return {_own_listener(copy) for copy in copies if copy is not None}


def all_listeners() -> set[Listener]:
    copies = (reference() for reference in list(_heard.values()))
    return {_own_listener(copy) for copy in copies if copy is not None}


def handle_of(copy: tf.Variable) -> tf.Tensor:
    """The handle of a plain variable. Its listener is not told."""
    return vars(copy)["_handle"]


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
    key = id(handle_of(copy))
    if listener:
        vars(copy)[_LISTENER] = listener
        _heard[key] = weakref.ref(copy, lambda _: _heard.pop(key, None))
    else:
        _heard.pop(key, None)
        vars(copy).pop(_LISTENER, None)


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
        _own_listener(copy).before_direct_use()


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
        if not no_copy:  # Only a checkpoint asks for no copy, and it has announced itself.
            _tell(copy)
        return plain._read_variable_op(copy, no_copy)

    def serialize(copy: tf.Variable) -> object:
        _own_listener(copy).before_checkpoint()
        return plain._serialize_to_tensors(copy)

    def rows(
        copy: tf.Variable, indices: tf.types.experimental.TensorLike, name: str | None = None
    ) -> tf.Tensor:
        return _own_listener(copy).look_up(copy, tf.convert_to_tensor(indices), name)

    def handle(copy: tf.Variable) -> tf.Tensor:
        if not as_plain and tf.executing_eagerly():
            _tell(copy)
        return handle_of(copy)

    attributes = {
        "_read_variable_op": answered("_read_variable_op", read),
        "sparse_read": answered("sparse_read", rows),
        "_handle": property(handle, lambda copy, value: vars(copy).update(_handle=value)),
        "__tf_tracing_type__": announced("__tf_tracing_type__"),  # as an argument of a function
        # A checkpoint calls the first for all its variables, before it saves or restores any.
        "_serialize_to_tensors": answered("_serialize_to_tensors", serialize),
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
            for listener in listeners_of(inputs):
                with as_plain:
                    listener.before_direct_use()
        return create(graph, op_type, inputs, *args, **kwargs)

    return create_op


def outermost(handle: tf.Tensor | None) -> tf.Tensor | None:
    """The eager tensor that a graph has captured as `handle`, if there is one."""
    while handle is not None and tf.is_symbolic_tensor(handle):
        captures = getattr(handle.graph, "captures", ())
        handle = next((outer for outer, inner in captures if inner is handle), None)
    return handle

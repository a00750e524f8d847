"""Every use of TensorFlow's private interfaces. None has a public counterpart."""

import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.eager import record
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import dispatch

_WRITES = "assign assign_add assign_sub scatter_update scatter_add scatter_sub scatter_mul"
_WRITES += " scatter_div scatter_min scatter_max batch_scatter_update scatter_nd_update"
_WRITES += " scatter_nd_add scatter_nd_sub scatter_nd_min scatter_nd_max _strided_slice_assign"
_EAGER_OP = "TFE_Py_FastPathExecute"
_KNOWN_TO_US = "tensorflow.", "keras.", "dualadam."  # these take a handle for no read of their own

is_writing_saved_model = save_context.in_save_context
# Otherwise TensorFlow's functions dispatch on composite tensors only.
allow_dispatch_on = dispatch.register_dispatchable_type


def in_xla() -> bool:
    """Whether the function that is being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def at_its_bound(x: tf.Tensor) -> tf.Tensor:
    """Under XLA: `x` with the most rows that it could have. The extra ones hold anything."""
    return gen_xla_ops.xla_remove_dynamic_dimension_size(x, 0)


def fail_at_next_call_if(flag: tf.Tensor, problem: str) -> tf.Tensor:
    """Under XLA, which cannot raise: `flag`, an int64 that is zero or one, as read from a variable.

    XLA compiles anew when a variable that serves as an index has changed, and an index of one fails
    there, with `problem` in the message. Within a branch or a loop, nothing fails.
    """
    with tf.name_scope(problem.replace(" ", "_")):
        return tf.zeros([1], tf.int64)[flag] + flag


def under_gradient_tape() -> bool:
    return bool(record.could_possibly_record())


def across_replicas(function: Callable[..., None], *arguments: Any) -> None:
    """From a replica, run `function(strategy, *arguments)` as Keras's optimizers run an update."""
    strategy = tf.distribute.get_strategy()
    tf.__internal__.distribute.interim.maybe_merge_call(function, strategy, *arguments)


def copies_of(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """The plain variables behind one that may be distributed."""
    is_distributed = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable._values) if is_distributed else (variable,)


def local_copy(variable: Any) -> tf.Variable:
    """The copy of a distributed variable that a read would use here."""
    return variable._get_on_device_or_primary()


def is_gathered_in_this_graph(variable: tf.Variable) -> bool:
    """Whether the function that is being traced has looked rows of `variable` up."""
    handles = {id(getattr(x, "_variable", x).handle) for x in copies_of(variable)}
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while hasattr(graph, "outer_graph"):
        inside = (inner for outer, inner in graph.captures if id(outer) in handles)  # type: ignore[union-attr]
        if any(op.type == "ResourceGather" for handle in inside for op in handle.consumers()):
            return True
        graph = graph.outer_graph  # type: ignore[union-attr]
    return False


def traced_functions(using: Iterable[tf.Variable]) -> list[tuple[str, set[int]]]:
    """The live graphs that use any of these variables: their names, and their handles' ids."""
    wanted = {id(x.handle) for x in using}

    def find() -> list[tuple[str, set[int]]]:
        kinds = {x for x in set(map(type, gc.get_objects())) if x.__name__ == "ConcreteFunction"}
        functions = (x for x in gc.get_objects() if type(x) in kinds)
        found = ((x.graph.name, set(map(id, x.graph.external_captures))) for x in functions)
        return [(name, handles) for name, handles in found if handles & wanted]

    return find() and (gc.collect(), find())[1]


class Listener(Protocol):
    """Hears of each use of a variable, with the plain variable that is used."""

    def rows(self, copy: tf.Variable, ids: tf.Tensor, name: str | None) -> tf.Tensor:
        """What `tf.gather` is to give."""

    def whole(self, copy: tf.Variable) -> tf.Tensor: ...

    def before_direct_use(self, copy: tf.Variable) -> None:
        """Its memory is about to be written, saved, restored, or read by an eager op."""

    def before_unseen_use(self, how: str) -> None: ...


class _Unheard(threading.local):
    """Within this context, variables tell their listeners nothing."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


unheard = _Unheard()


def listener_of(copy: tf.Variable) -> Any:
    return vars(copy).get("_dualadam_listener")


def set_listener(copy: tf.Variable, listener: Listener | None) -> None:
    """Change the class of a plain variable, in place, to one that tells `listener`; or back."""
    plain: Any = getattr(type(copy), "plain_class", type(copy))
    copy.__class__ = _heard_class(plain) if listener else plain
    vars(copy).pop("_dualadam_listener", None)
    if listener:
        vars(copy)["_dualadam_listener"] = listener


@functools.cache
def _heard_class(plain: Any) -> type:
    def tell(name: str, hear: Callable[..., Any], instead: bool = False) -> Any:
        stock = getattr(plain, name)

        @tf.autograph.experimental.do_not_convert
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if unheard.depth:
                return stock(self, *args, **kwargs)
            with unheard:
                result = hear(self._dualadam_listener, self, *args, **kwargs)
            return result if instead else stock(self, *args, **kwargs)

        return method

    def read(listener: Listener, copy: Any, no_copy: bool = False) -> tf.Tensor:
        # Only a checkpoint asks for no copy, and it has announced itself.
        return plain._read_variable_op(copy, True) if no_copy else listener.whole(copy)

    def rows(listener: Listener, copy: Any, indices: Any, name: str | None = None) -> tf.Tensor:
        return listener.rows(copy, tf.convert_to_tensor(indices), name)

    def elements(listener: Listener, copy: Any, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(listener.whole(copy), indices, name=name)

    def direct(listener: Listener, copy: Any, *_: Any, **__: Any) -> None:
        listener.before_direct_use(copy)

    def passed(listener: Listener, *_: Any) -> None:
        listener.before_unseen_use("passed to a tf.function as an argument")

    def handle(self: Any) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_code.co_name == "handle":  # that of a Keras variable, or a distributed one
            frame = frame.f_back
        if not frame.f_globals.get("__name__", "").startswith(_KNOWN_TO_US):
            self._dualadam_listener.before_unseen_use("reached through its `handle`")
        return plain.handle.fget(self)

    def own_handle(self: Any) -> Any:
        # An eager op reads a variable among its inputs from C++, and asks it only for this.
        if _EAGER_OP in sys._getframe(1).f_code.co_names and not unheard.depth:
            with unheard:
                self._dualadam_listener.before_direct_use(self)
        return vars(self)["_handle"]

    members = {name: tell(name, direct) for name in (*_WRITES.split(), "_serialize_to_tensors")}
    members |= {
        "_read_variable_op": tell("_read_variable_op", read, instead=True),
        "sparse_read": tell("sparse_read", rows, instead=True),
        "gather_nd": tell("gather_nd", elements, instead=True),
        "__tf_tracing_type__": tell("__tf_tracing_type__", passed),
        "handle": property(handle),
        "_handle": property(own_handle, lambda self, value: vars(self).update(_handle=value)),
    }
    heard: type = type(plain)(plain.__name__, (plain,), members | {"plain_class": plain})
    return heard

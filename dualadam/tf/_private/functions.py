"""The traces of `tf.function`: which one is being made, and the place where each is called.

A trace is known by its graph. The branches and loops within it have graphs of their own, but count
as part of it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import tensorflow as tf

from dualadam import tf_datasets
from dualadam.patches import for_keras
from dualadam.tf._private import listening
from dualadam.tf._private.listening import Context, as_plain

_OURS = "_dualadam_is_ours"  # an attribute of the handle of a variable that dualadam has made

exporting = Context()  # Within it, a function is traced for someone who may take its graph away.
vectorizing = Context()  # Within it, a function is traced whose ops will be replaced one by one.
_tracing_anew = Context()  # Within it, no trace is reused that was made outside it.


class Concrete(Protocol):
    """A `ConcreteFunction`."""

    graph: tf.Graph
    captured_inputs: list[tf.Tensor]


# Takes a trace and the listeners of the variables that it is given. The call happens within it.
AroundCall = Callable[[tf.Graph, set[listening.Listener]], AbstractContextManager[object] | None]


def graphs_being_traced() -> Iterator[tf.Graph]:
    """The current graph, and those that it is traced within. `tf.init_scope` does not hide them."""
    graph = tf.compat.v1.get_default_graph()
    while hasattr(graph, "outer_graph"):
        yield graph
        graph = graph.outer_graph


def being_traced() -> list[tf.Graph]:
    """From the innermost trace to the outermost."""
    return [graph for graph in graphs_being_traced() if not graph.is_control_flow_graph]


def current() -> tf.Graph | None:
    """The trace that a new op would be part of."""
    return None if tf.executing_eagerly() else next(iter(being_traced()), None)


def having_captured(copies: Sequence[tf.Variable]) -> list[tf.Graph]:
    """Those of the traces being made that have used any of these variables."""
    handles = {id(listening.handle_of(copy)) for copy in copies}
    found = []
    has_captured = False
    for graph in graphs_being_traced():
        captures = (x for x in graph.external_captures if x.dtype == tf.resource)
        has_captured |= any(id(listening.outermost(x)) in handles for x in captures)
        if has_captured and not graph.is_control_flow_graph:
            found.append(graph)
            has_captured = False
    return found


def mark_as_ours(copy: tf.Variable) -> None:
    """No model tracks this variable, so no function that is exported may use it."""
    setattr(listening.handle_of(copy), _OURS, True)


def hook(around_call: AroundCall) -> None:
    for_keras.CALL.apply(functools.partial(_heard, around_call))
    for_keras.CONCRETE_FUNCTION.apply(_for_export)
    for_keras.TRACE_KEY.apply(_keeping_traces_apart)
    for_keras.VECTORIZATION.apply(_vectorizing_plainly)
    tf_datasets.observers["loop"] = functools.partial(_hear_loop, around_call)


def _hear_loop(around_call: AroundCall, body: Concrete) -> None:
    """The op that runs this body of a loop over a dataset comes next, so it counts as a call."""
    around_call(body.graph, listening.listeners_of(body.captured_inputs))


def _vectorizing_plainly(stock: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(stock)
    def vectorize(*args: object, **kwargs: object) -> object:
        if not listening.all_listeners():
            return stock(*args, **kwargs)
        with vectorizing, _tracing_anew:
            return stock(*args, **kwargs)

    return vectorize


def _heard(around_call: AroundCall, stock: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(stock)
    def call(
        function: Concrete, tensor_inputs: list[tf.Tensor], captured_inputs: list[tf.Tensor]
    ) -> object:
        scope = None
        if not as_plain.depth:  # Every call of every function comes here, so this is kept short.
            listeners = listening.listeners_of(tensor_inputs + captured_inputs)
            scope = around_call(function.graph, listeners)
        if scope is None:
            return stock(function, tensor_inputs, captured_inputs)
        with scope:
            return stock(function, tensor_inputs, captured_inputs)

    return call


def _for_export(stock: Callable[..., Concrete]) -> Callable[..., Concrete]:
    @functools.wraps(stock)
    def get_concrete_function(
        function: Callable[..., object], /, *args: object, **kwargs: object
    ) -> Concrete:
        if tf_datasets.is_loop_body(function):
            return stock(function, *args, **kwargs)
        with exporting:
            concrete = stock(function, *args, **kwargs)
            # It may have reused a trace from training, or call a function that does.
            if any(hasattr(x, _OURS) for x in _handles_of(concrete)):
                with _tracing_anew:
                    concrete = stock(function, *args, **kwargs)
        return concrete

    return get_concrete_function


def _handles_of(concrete: Concrete) -> list[tf.Tensor]:
    captures = concrete.graph.external_captures
    handles = (listening.outermost(x) for x in captures if x.dtype == tf.resource)
    return [handle for handle in handles if handle is not None]


class _Key(Protocol):
    """What a `tf.function` finds a trace by, besides its arguments. It is a named tuple."""

    context: object

    def _replace(self, context: object) -> "_Key": ...


def _keeping_traces_apart(stock: Callable[..., _Key]) -> Callable[..., _Key]:
    @functools.wraps(stock)
    def make_key(*args: object, **kwargs: object) -> _Key:
        key = stock(*args, **kwargs)
        return key._replace(context=(key.context, "plain")) if _tracing_anew.depth else key

    return make_key

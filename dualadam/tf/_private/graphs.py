"""Which of the graphs that TensorFlow has traced can still run.

A graph outlives its function whenever someone keeps a tensor of it, as Keras 2's metrics do. It
then still holds the variables that it captured, although nothing can call it.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Iterable

import tensorflow as tf

from dualadam.patches import for_keras

# For each graph, the functions that can run it.
_functions: "weakref.WeakKeyDictionary[tf.Graph, weakref.WeakSet[object]]" = (
    weakref.WeakKeyDictionary()
)


def hook() -> None:
    """Take note of the functions that are made from now on."""
    for_keras.NEW_FUNCTION.apply(_noting)


def _noting(stock: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(stock)
    def make_and_note(name: str, graph: object, *args: object, **kwargs: object) -> object:
        function = stock(name, graph, *args, **kwargs)
        _functions.setdefault(graph, weakref.WeakSet()).add(function)
        return function

    return make_and_note


def note_traces(function: object) -> None:
    """Before dropping a `tf.function`: take note of its graphs, which may predate `hook`."""
    cache = getattr(function, "_function_cache", None)
    if not cache:
        return
    for concrete in cache.values():
        _functions.setdefault(concrete.graph, weakref.WeakSet()).add(concrete.inference_fn)


def being_traced() -> list[tf.Graph]:
    """The current graph, and those that it is traced within."""
    graph = tf.compat.v1.get_default_graph()
    graphs = []
    while hasattr(graph, "outer_graph"):
        graphs.append(graph)
        graph = graph.outer_graph
    return graphs


def can_run(graph: tf.Graph) -> bool:
    """Whether one of its functions is alive. If we never saw one made, assume that it is."""
    return graph not in _functions or bool(_functions[graph])


def release(copies: Iterable[tf.Variable]) -> None:
    """Make the graphs that cannot run let go of these variables."""
    handles = {id(vars(copy).get("_handle")) for copy in copies}

    def holds_in_vain(graph: tf.Graph) -> bool:
        return not can_run(graph) and any(id(x) in handles for x in graph.external_captures)

    gc.collect()  # A function is full of reference cycles, so only this frees it.
    while dead := list(filter(holds_in_vain, list(_functions))):
        for graph in dead:
            graph._function_captures = type(graph._function_captures)()
            graph._functions.clear()  # This frees its branches and loops for the next round.
        gc.collect()

"""Whether a `tf.data` pipeline may read a variable."""

import gc

import tensorflow as tf

from dualadam import tf_datasets
from dualadam.tf._private import listening
from dualadam.tf._private.internals import runtime

_READS = "ReadVariableOp", "ResourceGather", "ResourceGatherNd"

# The functions of pipelines from before our patch that read a variable, and we cannot tell which.
_earlier_readers: list[str] = []


def hook() -> None:
    tf_datasets.start()
    tf_datasets.observers["pipeline"] = _tell_listeners
    _earlier_readers[:] = _find_earlier_readers()
    if _earlier_readers:
        gc.collect()  # A function is full of reference cycles, so only this frees a dead one.


def reads(copy: tf.Variable) -> bool:
    return tf_datasets.is_captured(listening.handle_of(copy))


def has_earlier_reader() -> bool:
    return any(map(runtime().has_function, _earlier_readers))


def _tell_listeners(function: tf_datasets.Function) -> None:
    for listener in listening.listeners_of(function.captured_inputs):
        listener.before_use_in_dataset()


def _find_earlier_readers() -> list[str]:
    names = runtime().list_function_names() - tf_datasets.noted_functions
    of_datasets = (name for name in names if "_Dataset_" in name or "tf_data" in name)
    return [name for name in of_datasets if "scan_body" not in name and _reads_floats(name)]


def _reads_floats(name: str) -> bool:
    """Whether this function reads a variable that could be a table, or calls one that does."""
    for node in runtime().get_function_def(name).node_def:
        if node.op in _READS and tf.as_dtype(node.attr["dtype"].type).is_floating:
            return True
        called = (x.name for each in node.attr.values() for x in (each.func, *each.list.func))
        if any(map(_reads_floats, filter(None, called))):
            return True
    return False

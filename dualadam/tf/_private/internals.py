"""Small private interfaces of TensorFlow, and those that both versions of Keras share."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TypeAlias

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.eager import context, record
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save_context

from dualadam.tf._private import functions
from dualadam.tf._private.listening import as_plain, can_have_listener

if TYPE_CHECKING:
    import keras
    import tf_keras

# A process may have either version of Keras alone, so these are only for the type checker.
Variable: TypeAlias = "keras.Variable | tf.Variable"  # It may be distributed.
Optimizer: TypeAlias = (
    "keras.Optimizer | tf_keras.optimizers.Optimizer | tf_keras.optimizers.legacy.Optimizer"
)

Model: TypeAlias = "keras.Model | tf_keras.Model"
Layer: TypeAlias = "keras.Layer | tf_keras.layers.Layer"  # A model is a layer too.

Raw: TypeAlias = tf.Tensor | tf.IndexedSlices  # a gradient whose repeated ids are not yet summed
Pair: TypeAlias = tuple[Raw, Variable]
Scalar: TypeAlias = "float | tf.Tensor | Variable"

unrecorded = record.stop_recording  # within it, no gradient tape sees any op
eager_mode = context.eager_mode
runtime = context.context  # It gives the object that holds all variables and traced functions.
is_writing_saved_model = save_context.in_save_context


def unwrap(variable: Variable) -> tf.Variable:
    """The `tf.Variable` within a Keras one, whose `value` may be a cast or a stand-in."""
    return variable if isinstance(variable, tf.Variable) else getattr(variable, "_value", None)


def is_variable(x: object) -> bool:
    return isinstance(unwrap(x), tf.Variable)


def is_plain(variable: Variable) -> bool:
    """Whether reading it gives its own memory, and no cast or stand-in."""
    own = unwrap(variable)
    return can_have_listener(own) and (variable is own or variable.value is own)


def depend_on(
    value: tf.Tensor, variable: tf.Variable, gradient: Callable[[tf.Tensor], list[tf.Tensor]]
) -> None:
    """Tell the tapes that `value` was computed from `variable`, and how to differentiate it."""
    with as_plain:
        resource_variable_ops.variable_accessed(variable)
        record.record_operation("Penalty", [value], [variable.handle], gradient)


def without_colocation() -> AbstractContextManager[None]:
    """A scope in which ops are not tied to the device of a variable."""
    scope: AbstractContextManager[None] = ops.colocate_with(None, ignore_existing=True)
    return scope


def has_settable_rate(optimizer: Optimizer) -> bool:
    """Whether its learning rate is a number, and no schedule."""
    rate = getattr(optimizer, "_hyper", {}).get("learning_rate")
    return not callable(getattr(optimizer, "_learning_rate", rate))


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


def across_replicas(function: Callable[..., None], *arguments: object) -> None:
    """From a replica, run `function(strategy, *arguments)` as Keras's optimizers run an update."""
    strategy = tf.distribute.get_strategy()
    tf.__internal__.distribute.interim.maybe_merge_call(function, strategy, *arguments)


def copies_of(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """The plain variables behind one that may be distributed."""
    is_distributed = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable._values) if is_distributed else (variable,)


def local_copy(variable: tf.distribute.DistributedValues) -> tf.Variable:
    """The copy of a distributed variable that a read would use here."""
    return variable._get_on_device_or_primary()


def strategy_of(variable: Variable) -> tf.distribute.Strategy | None:
    """The one in whose scope it was made."""
    return getattr(unwrap(variable), "_distribute_strategy", None)


def has_other_workers(variable: Variable) -> bool:
    """Whether other processes hold copies of it."""
    strategy = strategy_of(variable)
    return bool(strategy and strategy.extended._in_multi_worker_mode())


def was_looked_up(variable: Variable) -> bool:
    """Whether its class has heard of a lookup, or the graph that is being traced holds one."""
    # LoRA multiplies its two matrices first, and looks the product up.
    if getattr(variable, "was_looked_up", False) or variable.name == "lora_embeddings_a":
        return True
    if tf.executing_eagerly() or not is_variable(variable):
        return False
    with as_plain:
        handles = {id(getattr(x, "_variable", x).handle) for x in copies_of(unwrap(variable))}
    for graph in functions.graphs_being_traced():
        inside = (inner for outer, inner in graph.captures if id(outer) in handles)
        if any(map(_gathers_rows, inside)):
            return True
    return False


def _gathers_rows(source: tf.Tensor) -> bool:
    """Whether an op gathers rows of this handle or tensor, or of a plain read of it."""
    for op in source.consumers():
        if op.type in ("ReadVariableOp", "Identity") and _gathers_rows(op.outputs[0]):
            return True
        is_by_rows = op.type == "GatherV2" and tf.get_static_value(op.inputs[2]) == 0
        if is_by_rows or op.type == "ResourceGather":
            return True
    return False


looked_up_class: dict[type, type] = {}  # for the variables of Keras 3: see `dualadam.tf.lookups`
_looked_up: "weakref.WeakValueDictionary[int, Variable]" = weakref.WeakValueDictionary()


def set_reads_by_row(variable: Variable, is_on: bool) -> None:
    for plain, ours in looked_up_class.items():
        if type(variable) is (plain if is_on else ours):
            variable.__class__ = ours if is_on else plain
            vars(variable).pop("was_looked_up", None)
            if is_on:
                _looked_up[id(variable)] = variable
            else:
                _looked_up.pop(id(variable), None)


def all_looked_up() -> list[Variable]:
    """The variables whose class `set_reads_by_row` has changed."""
    return list(_looked_up.values())

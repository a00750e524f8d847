"""Reading and writing rows of variables without copying them.

A gather or scatter on a variable puts it in *copy-on-read* mode, where any plain read copies it
whole. So this module switches that mode off after each write to a table.

Under XLA, shapes are static: lists of rows are padded with the table's height, which a gather
clamps and a scatter drops.
"""

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
import tensorflow as tf

from dualadam import pages, switch
from dualadam.tf._private import functions
from dualadam.tf._private.internals import Variable as Variable
from dualadam.tf._private.internals import (
    copies_of,
    eager_mode,
    in_xla,
    strategy_of,
    under_gradient_tape,
    unwrap,
)
from dualadam.tf._private.listening import as_plain, can_have_listener, listener_of

_FEWEST_FOR_LARGE = 2**18

Result = TypeVar("Result")
_Write = tuple[Callable[..., object], dict[str, tf.Tensor]]  # an op and its inputs
_held_writes = contextvars.ContextVar[list[_Write] | None]("held_writes", default=None)


def path(variable: Variable) -> str:
    return str(getattr(variable, "path", None) or variable.name.removesuffix(":0"))


def dtype_name(variable: Variable) -> str:
    return str(tf.as_dtype(variable.dtype).name)


def known_shape(variable: Variable) -> tuple[int, ...]:
    """It is empty for a variable whose shape can change."""
    shape = tf.TensorShape(variable.shape)
    return tuple(shape) if shape.is_fully_defined() else ()


def is_large(variable: Variable) -> bool:
    """Whether a pass over it takes long enough to be worth compiling, or a warning."""
    return math.prod(known_shape(variable)) >= _FEWEST_FOR_LARGE or switch.is_always()


def apart_from_tracing(function: Callable[[], Result]) -> Result:
    """Call it in eager mode, outside every scope that this thread has open.

    Within `tf.init_scope`, a `tf.function` would still hear of a new variable. It would then be
    traced again, or raise. Scopes belong to a thread, so this uses a new one.
    """
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            with eager_mode():
                outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="dualadam").start()
    return outcome.result()


def new_variable(value: np.ndarray, beside: Variable) -> tf.Variable:
    """A variable for our own use, with a copy wherever `beside` has one."""
    strategy = strategy_of(beside)
    device = None if strategy else unwrap(beside).device

    def make() -> tf.Variable:
        with strategy.scope() if strategy else tf.device(device):
            return tf.Variable(value, trainable=False)

    variable = apart_from_tracing(make)
    for copy in filter(can_have_listener, copies_of(variable)):
        functions.mark_as_ours(copy)
    return variable


def assign_now(variable: tf.Variable, value: int) -> None:
    """Fill each copy of one of our variables, even while a function is being traced."""
    with tf.init_scope():
        for copy in copies_of(variable):
            filled = tf.fill(copy.shape, tf.constant(value, copy.dtype))
            tf.raw_ops.AssignVariableOp(resource=copy.handle, value=filled)


def read_now(variable: tf.Variable) -> np.ndarray:
    """The value of one of our variables, even while a function is being traced."""
    with tf.init_scope():
        return np.asarray(read(copies_of(variable)[0]))


def only_if(condition: tf.Tensor, action: Callable[[], object]) -> None:
    """Trace an action that writes variables, so that it runs only if the condition holds."""

    def act(*_: tf.Tensor) -> list[tf.Tensor]:
        action()
        return [tf.constant(False)]

    if in_xla():  # It would copy each variable that a branch writes, but not one that a loop does.
        tf.while_loop(tf.identity, act, [condition])
    else:
        tf.cond(condition, act, lambda: [tf.constant(False)])


@as_plain.around
def read(variable: Variable, rows: tf.Tensor | None = None) -> tf.Tensor:
    """Some rows, or the whole value."""
    if rows is None:
        return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    return tf.raw_ops.ResourceGather(resource=variable.handle, indices=rows, dtype=variable.dtype)


@as_plain.around
def write(variable: Variable, rows: tf.Tensor | None, value: tf.Tensor) -> None:
    """Replace some distinct rows, or the whole value."""
    if rows is None:
        run_last(tf.raw_ops.AssignVariableOp, resource=variable.handle, value=value)
    else:
        run_last(
            tf.raw_ops.ResourceScatterUpdate, resource=variable.handle, indices=rows, updates=value
        )


@as_plain.around
def allow_plain_reads(variable: Variable) -> None:
    if not in_xla():  # XLA has no such mode, and no kernel for this op
        run_last(tf.raw_ops.DisableCopyOnRead, resource=variable.handle)


def run_last(op: Callable[..., object], **inputs: tf.Tensor) -> None:
    """Call an op that writes: now, or at the end of `writes_last`."""
    held = _held_writes.get()
    if held is None:
        op(**inputs)
    else:
        held.append((op, inputs))


@contextlib.contextmanager
def writes_last() -> Iterator[list[tf.Operation]]:
    """Hold back the writes within this until all that they store has been computed.

    If memory runs out on the way, nothing has changed. XLA allocates before it starts anyway.
    Afterwards, the list that this yields holds the op that the writes wait for.
    """
    held: list[_Write] = []
    token = _held_writes.set(None if in_xla() else held)
    ready: list[tf.Operation] = []
    try:
        yield ready
    finally:
        _held_writes.reset(token)
    computed = [x for _, inputs in held for name, x in inputs.items() if name != "resource"]
    if computed and not tf.executing_eagerly():
        ready.append(tf.group(computed))
    with tf.control_dependencies(ready), as_plain:
        for op, inputs in held:
            op(**inputs)


def look_up(variable: tf.Variable, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
    """`tf.gather` on a variable, with a sparse gradient."""
    # In a training graph, a plain read could still be alive at the scatter, which would then
    # copy the table. Elsewhere a plain read is free, and leaves copy-on-read mode off.
    has_listener = not as_plain and listener_of(copies_of(variable)[0]) is not None
    if has_listener or (not tf.executing_eagerly() and under_gradient_tape()):
        return variable.sparse_read(indices, name=name)
    return tf.raw_ops.GatherV2(params=variable, indices=indices, axis=0, name=name)


@as_plain.around
def move_to_huge_pages(variable: Variable) -> None:
    """For a variable in this process's own memory. Its address and its values stay."""
    with tf.init_scope():
        for copy in copies_of(unwrap(variable)):
            place = tf.DeviceSpec.from_string(copy.device)
            large = copy.shape.num_elements() * copy.dtype.size >= pages.FEWEST_FOR_HUGE
            if large and (place.job, place.device_type) == ("localhost", "CPU"):
                with tf.device(copy.device):
                    tf.raw_ops.DisableCopyOnRead(resource=copy.handle)
                    memory = np.asarray(memoryview(tf.bitcast(read(copy), tf.uint8)))
                pages.make_huge(memory.ctypes.data, memory.nbytes, pages.AFTER_WRITING)


def on_each_copy(variable: Variable, function: Callable[[], Result]) -> Result | None:
    """Call `function` beside each replica's copy of `variable`, and return the first result.

    Within it, the `handle` of a distributed variable is that of the local copy.
    """
    if not tf.distribute.has_strategy():
        return function()
    extended = tf.distribute.get_strategy().extended
    results = extended.update(unwrap(variable), lambda _: function(), group=False)
    return results[0] if results else None


def constrain(variable: Variable) -> None:
    write(variable, None, variable.constraint(read(variable)))

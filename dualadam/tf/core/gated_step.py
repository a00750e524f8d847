"""The step of a stock optimizer's tables: each is lazy or not, as its gate says.

It is a `tf.function` of its own. So it is traced once, however often the program's step is, and a
failure in tracing it leaves nothing in the program's graph. An eager step calls it too, which is
faster than its many ops would be one by one.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from dualadam.decisions import NO_GAIN
from dualadam.tf._private import internals
from dualadam.tf._private.listening import as_plain
from dualadam.tf.core import catch_up
from dualadam.tf.core.history import History
from dualadam.tf.core.step import Options, Update, take_step
from dualadam.tf.core.variables import only_if

# A program that changes its options at each eager step must not have each of them traced.
_MOST_EAGER_TRACES = 8


class _Tensors(NamedTuple):
    """What may differ between two calls."""

    rate: tf.Tensor
    taken: tf.Tensor
    live: dict[str, tf.Tensor]
    ids: list[tf.Tensor]  # From here on, there is one for each update.
    values: list[tf.Tensor]
    penalties: list[tuple[tf.Tensor, ...]]  # its value and its factors, if it has any


class GatedStep:
    def __init__(self) -> None:
        self._traced: dict[object, Callable[[_Tensors], None]] = {}

    def __call__(
        self, updates: Sequence[Update], options: Options, history: History | None
    ) -> None:
        """Every gradient must be sparse. A `stock_step` is left to the caller."""
        tensors = _tensors_of(updates, options)
        # These hold no tensors, which would keep the program's first graph alive.
        blanks = [_without_tensors(update) for update in updates]
        fixed = Options(options.rule, 0.0, 0.0, repeats=options.repeats)
        key = fixed, tuple(map(_kind_of, updates)), internals.in_xla()
        step: Callable[[_Tensors], None] = functools.partial(_step, blanks, fixed, history)
        is_eager = tf.executing_eagerly()
        if key not in self._traced and not (is_eager and len(self._traced) >= _MOST_EAGER_TRACES):
            # XLA needs the shapes. Elsewhere, one trace serves batches of any size.
            signature = None if internals.in_xla() else [tf.nest.map_structure(_any_batch, tensors)]
            self._traced[key] = tf.function(step, signature, autograph=False)
        with tf.control_dependencies(options.checks), as_plain, internals.unrecorded():
            self._traced.get(key, step)(tensors)


def _kind_of(update: Update) -> tuple[object, ...]:
    """All of an update that its trace depends on."""
    has_parts = bool(update.penalty), update.is_penalized, bool(update.stock_step)
    return update.table, update.table.decays, update.decision, has_parts


def _any_batch(tensor: tf.Tensor) -> tf.TensorSpec:
    shape = [None, *tensor.shape[1:]] if tensor.shape.rank else tensor.shape
    return tf.TensorSpec(shape, tensor.dtype)


def _tensors_of(updates: Sequence[Update], options: Options) -> _Tensors:
    def in_float64(x: internals.Scalar) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(x), tf.float64)

    return _Tensors(
        in_float64(options.rate),
        tf.cast(tf.convert_to_tensor(options.taken), tf.int64),
        {name: in_float64(x) for name, x in (options.live or {}).items()},
        [update.grad.indices for update in updates],
        [tf.ensure_shape(x.grad.values, [None, *x.table.variable.shape[1:]]) for x in updates],
        [
            (x.penalty.value, *x.penalty.factors) if x.penalty and x.is_penalized else ()
            for x in updates
        ],
    )


def _without_tensors(update: Update) -> Update:
    penalty = update.penalty and update.penalty._replace(factors=(), value=None)
    stock_step = update.stock_step and _taken_by_caller
    return dataclasses.replace(update, grad=None, penalty=penalty, stock_step=stock_step)


def _taken_by_caller() -> None:
    """A stock step is traced in the program's own graph, as it is without us."""


def _step(
    blanks: Sequence[Update], fixed: Options, history: History | None, tensors: _Tensors
) -> None:
    options = fixed._replace(rate=tensors.rate, taken=tensors.taken, live=tensors.live)
    updates = []
    for blank, ids, values, numbers in zip(blanks, *tensors[-3:], strict=True):
        penalty = blank.penalty
        if penalty and numbers:
            penalty = penalty._replace(value=numbers[0], factors=numbers[1:])
        updates.append(
            dataclasses.replace(blank, grad=tf.IndexedSlices(values, ids), penalty=penalty)
        )

    if always_dense := [update for update in updates if not update.falls_behind]:
        take_step(always_dense, options, None)
    gated = [update for update in updates if update.falls_behind]
    for update in gated:
        update.condition = catch_up.is_gate_open(update.table)
        if not update.stock_step:
            dense = dataclasses.replace(update, decision=NO_GAIN)
            only_if(~update.condition, functools.partial(take_step, [dense], options, None))
    if gated:
        is_any_open = tf.reduce_any([update.condition for update in gated])
        only_if(is_any_open, functools.partial(take_step, gated, options, history))

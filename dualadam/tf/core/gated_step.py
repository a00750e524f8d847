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

from dualadam import spec
from dualadam.decisions import Decision
from dualadam.tf._private import internals
from dualadam.tf._private.listening import as_plain
from dualadam.tf.core import catch_up
from dualadam.tf.core.decide import ANY_DENSE
from dualadam.tf.core.gradients import Repeats
from dualadam.tf.core.history import History
from dualadam.tf.core.penalties import Penalty
from dualadam.tf.core.step import StepOptions, Update, take_step
from dualadam.tf.core.table import Table
from dualadam.tf.core.variables import only_if


class _Kind(NamedTuple):
    """All of an update that its trace depends on."""

    table: Table
    decays: bool
    decision: Decision
    has_penalty: bool
    is_stock_while_closed: bool


class _Gradient(NamedTuple):
    """All of an update that may differ between two calls."""

    ids: tf.Tensor
    values: tf.Tensor
    penalty: tuple[tf.Tensor, ...]  # its value and its factors, unless those are zero


class _Scalars(NamedTuple):
    rate: tf.Tensor
    taken: tf.Tensor
    live: dict[str, tf.Tensor]


_Traced = Callable[[list[_Gradient], _Scalars], list[tf.Tensor]]


class GatedStep:
    def __init__(self) -> None:
        self._traced: dict[object, _Traced] = {}

    @property
    def trace_count(self) -> int:
        return len(self._traced)

    def __call__(
        self, updates: Sequence[Update], options: StepOptions, history: History | None
    ) -> list[tf.Tensor]:
        """Returns, for each update, whether it has been left to its `while_closed`.

        Every gradient must be sparse.
        """
        arguments = list(map(_gradient_of, updates)), _scalars_of(options)
        kinds = tuple(map(_kind_of, updates))
        penalties = tuple(update.is_penalized for update in updates)
        key = options.rule, options.repeats, kinds, penalties, internals.in_xla()
        if key not in self._traced:
            step = functools.partial(_step, kinds, options.rule, options.repeats, history)
            # XLA needs the shapes. Elsewhere, one trace serves batches of any size.
            signature = None if internals.in_xla() else tf.nest.map_structure(_any_batch, arguments)
            self._traced[key] = tf.function(step, signature, autograph=False)
        with as_plain, internals.unrecorded():
            return self._traced[key](*arguments)


def _kind_of(update: Update) -> _Kind:
    table = update.table
    return _Kind(
        table, table.decays, update.decision, bool(update.penalty), bool(update.while_closed)
    )


def _gradient_of(update: Update) -> _Gradient:
    values = tf.ensure_shape(update.grad.values, [None, *update.table.variable.shape[1:]])
    penalty = update.penalty
    numbers = (penalty.value, *penalty.factors) if penalty and penalty.factors else ()
    return _Gradient(update.grad.indices, values, numbers)


def _scalars_of(options: StepOptions) -> _Scalars:
    def cast(x: internals.Scalar, dtype: tf.DType = tf.float64) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(x), dtype)

    live = {name: cast(x) for name, x in (options.live or {}).items()}
    return _Scalars(cast(options.rate), cast(options.taken, tf.int64), live)


def _any_batch(tensor: tf.Tensor) -> tf.TensorSpec:
    shape = [None, *tensor.shape[1:]] if tensor.shape.rank else tensor.shape
    return tf.TensorSpec(shape, tensor.dtype)


def _update_of(kind: _Kind, gradient: _Gradient) -> Update:
    penalty = Penalty(kind.table.variable) if kind.has_penalty else None
    if gradient.penalty:
        value, *factors = gradient.penalty
        penalty = Penalty(kind.table.variable, tuple(factors), value)
    return Update(
        kind.table, kind.decision, tf.IndexedSlices(gradient.values, gradient.ids), penalty
    )


def _step(
    kinds: Sequence[_Kind],
    rule: spec.Rule,
    repeats: Repeats,
    history: History | None,
    gradients: list[_Gradient],
    scalars: _Scalars,
) -> list[tf.Tensor]:
    options = StepOptions(rule, scalars.rate, scalars.taken, scalars.live, repeats=repeats)
    updates = list(map(_update_of, kinds, gradients))
    if always_dense := [update for update in updates if not update.falls_behind]:
        take_step(always_dense, options, None)

    is_suited = _has_betas_of(rule, scalars.live)
    is_left = []
    for kind, update in zip(kinds, updates, strict=True):
        if not update.falls_behind:
            is_left.append(tf.constant(False))
            continue
        update.condition = catch_up.is_gate_open(update.table)
        if is_suited is not None:
            update.condition &= is_suited
            catch_up.flush_before_step_if(~is_suited, update.table, update.grad)
        is_left.append(~update.condition & kind.is_stock_while_closed)
        if not kind.is_stock_while_closed:
            dense = dataclasses.replace(update, decision=ANY_DENSE)
            only_if(~update.condition, functools.partial(take_step, [dense], options, None))

    if gated := [update for update in updates if update.falls_behind]:
        is_any_open = tf.reduce_any([update.condition for update in gated])
        only_if(is_any_open, functools.partial(take_step, gated, options, history))
    return is_left


def _has_betas_of(rule: spec.Rule, live: dict[str, tf.Tensor]) -> tf.Tensor | None:
    """If the betas are variables: whether they still hold the values that the history suits."""
    betas = [name for name in ("beta1", "beta2") if name in live]
    return tf.reduce_all([live[name] == getattr(rule, name) for name in betas]) if betas else None

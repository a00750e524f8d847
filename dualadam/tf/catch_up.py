"""Keeping the tables of a `catch_up=True` optimizer up to date wherever they are read.

A lookup computes a row's current value without storing it, and the step stores it along with the
update. So a step writes each table once, and inference writes nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dualadam import spec
from dualadam.spec.catch_up import AGES, TOO_MUCH_DECAY, sweep
from dualadam.tf.core.executor import Namespace, coefficients
from dualadam.tf.core.gradients import Summed
from dualadam.tf.core.internals import in_xla
from dualadam.tf.core.variables import (
    Variable,
    allow_plain_reads,
    on_each_copy,
    path,
    read,
    write,
    writes_last,
)
from dualadam.tf.internals import all_layers
from dualadam.tf.tables import Table

_FLUSHED_ROWS = 16_384  # at a time, so that a flush needs no table-sized temporaries


class CatchUp(tf.Module):  # type: ignore[misc]
    """How far behind each row of each matrix is, and the histories that bring them up to date.

    A `tf.train.Checkpoint` holds this. A `.keras` file need not, because saving one flushes.
    """

    def __init__(self, optimizer: Any, rule: spec.Rule) -> None:
        super().__init__()
        if isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy):
            raise ValueError("catch_up needs steps in one order, which parameter servers lack.")
        tables = [table for table in optimizer._tables if len(table.variable.shape) == 2]
        # Past TensorFlow's tracking, which should see the variables alone.
        self.__dict__.update(optimizer=optimizer, tables=tables, was_sparse=set())
        self.coasting = rule.coasting()
        self.epsilon: float | None = None  # of the steps in the histories
        self.traced = False  # whether some graph has built `was_sparse` in
        # One history for the tables that are exempt from weight decay, and one for the others.
        blank = self.coasting.new_history()
        self.histories = [tf.Variable(blank, trainable=False) for _ in range(2)]
        self.last = {
            str(table.position): tf.Variable(
                np.zeros(table.variable.shape[0], np.int64), trainable=False
            )
            for table in tables
        }

    def _now(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.optimizer.iterations)

    def _current(self, table: Table, rows: tf.Tensor, stored: list[tf.Tensor]) -> list[tf.Tensor]:
        """The `stored` weights and slots of `rows`, as they are after the last step."""
        ages = self._now() - read(self.last[str(table.position)], rows)
        history = read(self.histories[table.decays])
        scalars = tf.gather(history, tf.clip_by_value(ages, 0, AGES - 1), axis=1)
        scalars = tf.unstack(tf.cast(scalars, stored[0].dtype)[..., None])
        coast = spec.bind(type(self.coasting).formula, Namespace)
        weight, slots = coast(stored[0], stored[1:], scalars)
        return [weight, *slots]

    def _stamp(self, table: Table, rows: tf.Tensor | None, step: tf.Tensor) -> None:
        last = self.last[str(table.position)]
        write(last, rows, tf.fill(last.shape if rows is None else tf.shape(rows), step))

    def check(self, tables: list[Table], grads: list[Any]) -> None:
        """Refuse a step that would not give the dense optimizer's result."""
        rule = self.optimizer._rule()
        epsilon = getattr(rule, "eps", None)
        if rule.coasting() != self.coasting or self.epsilon not in (None, epsilon):
            raise ValueError(
                "With catch_up=True, the betas and epsilon cannot change. Make a new optimizer."
            )
        pairs = zip(tables, grads, strict=True)
        sparse = {table.position for table, grad in pairs if isinstance(grad, tf.IndexedSlices)}
        for table in (table for table in tables if table.position in sparse):
            if vars(table.variable).get("_flush") != self.optimizer.flush:
                raise ValueError(
                    f"{path(table.variable)!r} has a sparse gradient, but its lookups do not "
                    "follow this optimizer. Call `optimizer.attach(model)` before training, also "
                    "after loading a model or attaching another optimizer."
                )
        for position in self.was_sparse - sparse:
            raise ValueError(
                f"{path(self.optimizer._tables[position].variable)!r} had sparse gradients, and "
                "now has a dense one or none, which catch_up cannot follow. Call "
                "`optimizer.flush()`, and go on with a new optimizer."
            )
        for position in sparse - self.was_sparse if self.traced else ():
            raise ValueError(
                f"{path(self.optimizer._tables[position].variable)!r} has a sparse gradient here, "
                "but not in a step that was traced earlier, which catch_up cannot follow. Give "
                "every step the same tables, or give this table an optimizer of its own."
            )
        self.was_sparse.update(sparse)
        self.epsilon, self.traced = epsilon, self.traced or not tf.executing_eagerly()

    def check_decay(self, lr: Any) -> list[tf.Operation]:
        """Raise, now or through the ops returned, if this step's decay cannot be followed."""
        decay = self.optimizer.weight_decay
        if not decay or self.coasting.follows_any_decay:
            return []

        def check_now() -> None:
            # A distributed variable converts to a tensor, but not to a float.
            self.coasting.check_decay(float(tf.convert_to_tensor(lr)) * decay)

        if tf.executing_eagerly():
            check_now()
            return []
        # XLA cannot raise, so at least check the rate that it starts with.
        if isinstance(lr, keras.Variable | float):
            with tf.init_scope():
                check_now()
        rate = tf.cast(lr, tf.float64) * decay
        message = f"`weight_decay` {TOO_MUCH_DECAY} Their product is"
        return [] if in_xla() else [tf.raw_ops.Assert(condition=rate <= 1, data=[message, rate])]

    def with_sweep(self, grad: tf.IndexedSlices, table: Table) -> tf.IndexedSlices:
        """List a few more rows with a zero gradient, which is just what a dense step gives them."""
        height = table.variable.shape[0]
        first, count = sweep(self._now(), height)
        rows = (first + tf.range(count, dtype=tf.int64)) % height
        ids = tf.concat([tf.cast(grad.indices, tf.int64), rows], 0)
        return tf.IndexedSlices(tf.pad(grad.values, [[0, count], [0, 0]]), ids, grad.dense_shape)

    def refresher(self, table: Table, step: tf.Tensor) -> Callable[..., list[tf.Tensor]] | None:
        """The executor's `refresh` for `table` at `step`."""

        def refresh(grad: Summed, stored: list[tf.Tensor]) -> list[tf.Tensor]:
            rows = grad.rows
            current = self._current(table, rows, stored)
            self._stamp(table, rows, _after(step, *current, grad.values) if in_xla() else step)
            return current

        return refresh if table.position in self.was_sparse else None

    def advance(self, lr: Any, due: tf.Tensor | None) -> None:
        """Add the step that was just taken to the histories, if one was `due`."""

        def age(history: Variable, coefficients: spec.Coefficients) -> None:
            old = read(history)
            new = self.coasting.advance(Namespace, old, self.coasting.step_scalars(coefficients))
            write(history, None, new if due is None else tf.where(due, new, old))

        step, rule = self._now() + 1, dataclasses.replace(self.optimizer._rule(), state_dtype=None)
        for decays in sorted({x.decays for x in self.tables if x.position in self.was_sparse}):
            own = rule if decays else dataclasses.replace(rule, weight_decay=0.0)
            scalars = coefficients(own, own.plan("float64", 2), lr, step)
            on_each_copy(
                history := self.histories[decays], functools.partial(age, history, scalars)
            )
        for table in self.tables:
            if table.position not in self.was_sparse:  # so never behind
                on_each_copy(table.variable, functools.partial(self._stamp, table, None, step))

    def flush(self) -> None:
        def flush_copy(table: Table) -> None:
            stale = tf.where(read(self.last[str(table.position)]) < self._now())[:, 0]
            for start in range(0, len(stale), _FLUSHED_ROWS):
                rows = stale[start : start + _FLUSHED_ROWS]
                current = self._current(table, rows, [read(x, rows) for x in table.buffers])
                with writes_last():
                    for buffer, new in zip(table.buffers, current, strict=True):
                        write(buffer, rows, new)
                    self._stamp(table, rows, self._now())
            allow_plain_reads(table.variable)

        for table in self.tables:
            on_each_copy(table.variable, functools.partial(flush_copy, table))

    def mark_current(self) -> None:
        """For state that was loaded whole, which is up to date at whatever step it has."""
        for last in self.last.values():
            last.assign(tf.fill(last.shape, self._now()))
        self.epsilon = None

    def attach(self, model: keras.Layer, layers: list[keras.Layer]) -> None:
        def current(table: Table, ids: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
            def on_this_copy() -> tf.Tensor:
                return self._current(table, ids, [weights, *(read(x, ids) for x in table.state)])[0]

            if tf.distribute.in_cross_replica_context():  # where `fit` first calls a model
                return on_each_copy(table.variable, on_this_copy)
            return on_this_copy()

        for layer in layers:
            table = self.optimizer._tables[self.optimizer._position(layer.embeddings)]
            _hook(layer, functools.partial(current, table), self.optimizer.flush)
        for part in all_layers(model):
            if isinstance(part, keras.Model):
                # These were traced with the old lookups.
                part.train_function = part.test_function = part.predict_function = None
                vars(part)["export"] = functools.partial(self._export, part, layers)

    def _export(
        self, model: keras.Model, layers: list[keras.Layer], *args: Any, **kwargs: Any
    ) -> Any:
        """A served model gets current weights and plain lookups, and none of the optimizer."""
        self.optimizer.flush()
        hooked = [vars(layer).pop("call") for layer in layers]
        try:
            return type(model).export(model, *args, **kwargs)
        finally:
            for layer, call in zip(layers, hooked, strict=True):
                vars(layer)["call"] = call


def _after(step: tf.Tensor, *earlier: tf.Tensor) -> tf.Tensor:
    """`step`, which is at least one, made to depend on `earlier`.

    XLA orders by data alone, and copies a variable whose write might come before a read.
    """
    any_nan = tf.math.is_nan(tf.add_n([tf.reduce_sum(x) for x in earlier]))
    return tf.maximum(step, tf.cast(any_nan, step.dtype))


def embedding_layers(model: keras.Layer, trained: Sequence[Variable]) -> list[keras.Layer]:
    """The Embedding layers in `model` whose tables are `trained`, if catch-up can follow them."""
    ids = set(map(id, trained))
    layers = [x for x in all_layers(model) if isinstance(x, keras.layers.Embedding)]
    layers = [x for x in layers if ids.intersection(map(id, x.trainable_variables))]
    if not layers:
        raise ValueError(
            "The model has no built keras.layers.Embedding whose table this optimizer trains. "
            "Build the model first; catch_up can only follow lookups through that layer."
        )
    for layer in layers:
        if type(layer).call is not keras.layers.Embedding.call or layer.lora_enabled:
            raise ValueError(
                f"Layer {layer.name!r} has LoRA or a `call` of its own, so catch_up cannot tell "
                "which rows it reads. Let it hold a plain Embedding, and call that."
            )
        if layer.embeddings.constraint:
            raise ValueError(
                f"The constraint on {path(layer.embeddings)!r} changes every row at every step, "
                "which catch_up cannot follow. Remove the constraint, or catch_up."
            )
    return layers


def _hook(
    layer: keras.Layer,
    current: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    flush: Callable[[], None],
) -> None:
    """Make `layer` return `current(ids, stored)`, and `flush` before its table is used whole."""
    table = layer.embeddings

    def rows(ids: tf.Tensor) -> tf.Tensor:
        ids = tf.cast(ids, tf.int64)
        ids = tf.where(ids < 0, ids + layer.input_dim, ids)
        stored = tf.gather(table, ids)
        # The value is the current row's, and the gradient goes to the stored one.
        frozen = tf.stop_gradient(stored)
        return tf.cast(
            stored - frozen + tf.stop_gradient(current(ids, frozen)), layer.compute_dtype
        )

    @tf.autograph.experimental.do_not_convert
    def call(inputs: Any) -> Any:
        return tf.ragged.map_flat_values(rows, inputs)

    def after_flush(method: Callable[..., Any], *args: Any) -> Any:
        if tf.executing_eagerly():
            flush()
        return method(*args)

    vars(table).get("_flush", lambda: None)()  # what an earlier optimizer left pending
    vars(table)["_flush"], vars(layer)["call"] = flush, call
    for owner, name in ((table, "numpy"), (table, "assign"), (layer, "save_own_variables")):
        method = getattr(type(owner), name).__get__(owner)
        vars(owner)[name] = functools.partial(after_flush, method)

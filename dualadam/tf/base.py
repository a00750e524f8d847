"""The Keras optimizer protocol: building, applying, saving."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from dualadam import interrupts, spec
from dualadam.spec.rounding import noise_key
from dualadam.tf import arguments
from dualadam.tf.catch_up import CatchUp, embedding_layers
from dualadam.tf.core import executor, gradients
from dualadam.tf.core.accumulation import Accumulator, Mean
from dualadam.tf.core.internals import across_replicas
from dualadam.tf.core.variables import (
    Variable,
    dtype_name,
    enable_sparse_reads,
    on_each_copy,
    path,
    read,
    write,
    writes_last,
)
from dualadam.tf.internals import KerasOptimizer
from dualadam.tf.loss_scale import mend_stock_wrapper
from dualadam.tf.tables import Table

_EXCLUDED = "excluded_from_weight_decay"


class LazyOptimizer(KerasOptimizer):
    """Runs one rule of the spec on sparse and dense gradients."""

    rule_type: ClassVar[type[spec.Rule]]

    def __init__(
        self, learning_rate: Any, name: str | None, kwargs: dict[str, Any], **options: Any
    ) -> None:
        rule = arguments.make_rule(self.rule_type, options)
        super().__init__(
            learning_rate=arguments.check_learning_rate(learning_rate),
            name=name,
            **arguments.check_keras_options(kwargs),
        )
        for option, value in arguments.to_options(rule).items():
            setattr(self, option, value)
        if self.use_ema and options.get("catch_up"):
            raise ValueError("`use_ema` reads every row at every step, so `catch_up` cannot help.")
        self._catch_up: CatchUp | None = None
        self._traced = False  # whether the hyperparameters are constants of some graph
        object.__setattr__(self, "_tables", [])  # hidden from Keras's and TensorFlow's tracking

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "loss_scale_factor" and hasattr(self, "_tables"):
            mend_stock_wrapper()

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in arguments.option_names(self.rule_type)}

    def _rule(self) -> spec.Rule:
        return arguments.make_rule(self.rule_type, self._options())

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {**super().get_config(), **self._options()}

    def build(self, variables: Sequence[Variable]) -> None:
        """Make all state. Its order is the file format: see docs/formats.md."""
        if self.built:
            return
        variables, rule = list(variables), self._rule()
        plans = [rule.plan(dtype_name(x), len(x.shape)) for x in variables]
        if rule.catch_up and (half := [plan.dtype for plan in plans if plan.rounds]):
            problem = (
                f"needs float32 or float64 variables, not {half[0]}. Convert them, or drop it."
            )
            raise spec.HyperparameterError("catch_up", problem)
        self._build_without_accumulators(variables)
        for position, (variable, plan) in enumerate(zip(variables, plans, strict=True)):
            enable_sparse_reads(variable)
            add = functools.partial(self._add_state, position, variable)
            state = [
                add(slot.name, slot.shape(variable.shape), slot.dtype, rule.initial_value(slot))
                for slot in plan.slots
            ]
            accumulator = None
            if self.gradient_accumulation_steps:
                rows = tuple(variable.shape[:1]) or (1,)
                accumulator = Accumulator(
                    add("gradient_total", variable.shape, plan.compute_dtype),
                    add("listed_rows", rows, "int64"),
                    add("row_places", rows, "int64"),
                    add("listed_count", (), "int64"),
                )
            decays = self._decays(variable)
            self._tables.append(Table(variable, position, decays, plan.slots, state, accumulator))
        self._share_accumulators([t.accumulator.total for t in self._tables if t.accumulator])
        if rule.catch_up:
            with tf.init_scope():
                self._catch_up = CatchUp(self, rule)

    def attach(self, model: keras.Layer) -> None:
        """With `catch_up=True`: bring rows up to date whenever `model` looks them up or is saved.

        This builds the optimizer for the model's trainable variables, unless it is built.
        """
        if not self.catch_up:
            raise ValueError("attach() has no effect unless the optimizer has catch_up=True.")
        own = self._built_for if self.built else model.trainable_variables
        layers = embedding_layers(model, own)
        with self._own_strategy():
            self.build(own)
        assert self._catch_up
        self._catch_up.attach(model, layers)

    def flush(self) -> None:
        """With `catch_up=True`: bring every row up to date, before a table is read directly."""
        if self._catch_up:
            with _uninterrupted(), self._own_strategy():
                self._catch_up.flush()

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Called at the end of `fit`."""
        self.flush()
        super().finalize_variable_values(var_list)

    def _add_state(
        self, position: int, owner: Variable, name: str, shape: Any, dtype: str, value: float = 0
    ) -> Variable:
        label = path(owner).replace("/", "_").replace(":", "_")
        with tf.init_scope(), self._beside(owner):
            variable = self.add_variable(
                tuple(shape),
                # Keras's `Constant` would round the value to float32 on the way.
                lambda shape, dtype: tf.fill(shape, tf.constant(value, dtype)),
                "int64" if dtype == "int32" else dtype,  # TensorFlow keeps int32 on the host
                name=f"{label}_{name}",
            )
            # As an attribute, it is restored from a tf.train.Checkpoint that was read earlier.
            setattr(self, f"_{name}_{position}", variable)
        return variable

    @tf.autograph.experimental.do_not_convert
    def apply(
        self, grads: Sequence[Any], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """Update the rows that the gradients list."""
        if not len(grads):
            return
        self._traced |= not tf.executing_eagerly()
        grads, variables = self._pair_up(grads, trainable_variables)
        tables = [self._tables[self._position(variable)] for variable in variables]
        grads = [gradients.prepare(*pair) for pair in zip(grads, variables, strict=True)]
        if self._catch_up:
            self._catch_up.check(tables, grads)
        for table, grad in zip(tables, grads, strict=True):
            table.warn_if_not_lazy(isinstance(grad, tf.IndexedSlices), self.use_ema)
        if self.loss_scale_factor:
            grads = [gradients.divide(grad, self.loss_scale_factor) for grad in grads]

        def step(strategy: tf.distribute.Strategy, *grads: Any) -> None:
            # Every replica holds the same sums, so the first one's serve all.
            self._step(tables, [strategy.experimental_local_results(grad)[0] for grad in grads])

        with tf.name_scope("lazy_update"):
            if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
                across_replicas(step, *gradients.all_reduce(grads))
            else:
                self._step(tables, grads)

    @tf.autograph.experimental.do_not_convert
    def update_step(self, gradient: Any, variable: Variable, learning_rate: Any) -> None:
        """Update one variable, without clipping and without counting a step."""
        if self._catch_up:
            raise ValueError("With catch_up=True, every update must go through `apply`.")
        summed = gradients.sum_duplicates(gradients.prepare(gradient, variable), variable)
        table = self._tables[self._position(variable)]
        with tf.control_dependencies(gradients.check_ids(summed, variable)):
            self._updater(learning_rate)(table, tf.identity)(summed)

    def _step(self, tables: list[Table], grads: list[Any]) -> None:
        summed, checks = [], []
        if self._catch_up:
            checks += self._catch_up.check_decay(self.learning_rate)
        for table, grad in zip(tables, grads, strict=True):
            if self._catch_up and isinstance(grad, tf.IndexedSlices):
                grad = self._catch_up.with_sweep(grad, table)
            summed.append(gradients.sum_duplicates(grad, table.variable))
            checks += gradients.check_ids(summed[-1], table.variable)
        # Our gathers need only the ids, so they could overtake the forward pass. Where that reads
        # a table plainly, as a ragged lookup does, it would then have to copy the table.
        arrived = [grad.values for grad in grads if isinstance(grad, tf.IndexedSlices)]
        with _uninterrupted(), tf.control_dependencies(checks + arrived):
            update = self._accumulate if self.gradient_accumulation_steps else self._clip_and_update
            with tf.control_dependencies(update(tables, summed)):
                self._finish_densely(tables)
                self._calls.assign_add(1)

    def _accumulate(
        self, tables: list[Table], summed: list[gradients.Summed]
    ) -> list[tf.Operation]:
        steps = self.gradient_accumulation_steps
        due = tf.equal((self._calls + 1) % steps, 0)
        dense = set()
        for table, grad in zip(tables, summed, strict=True):
            assert table.accumulator
            on_each_copy(table.variable, functools.partial(table.accumulator.add, grad))
            if grad.rows is None:
                dense.add(table.position)
        # A variable that has no gradient now may have had one earlier in this round.
        means = [
            Mean(t.accumulator, steps, due, t.position in dense or not t.variable.shape.rank)
            for t in self._tables
            if t.accumulator
        ]
        with tf.control_dependencies(computed := self._clip_and_update(self._tables, means, due)):
            for table, mean in zip(self._tables, means, strict=True):
                on_each_copy(table.variable, functools.partial(mean.accumulator.clear_if, due))
        return computed

    def _clip_and_update(
        self, tables: list[Table], grads: Sequence[gradients.Gradient], due: tf.Tensor | None = None
    ) -> list[tf.Operation]:
        """Returns what other writes must wait for, if a step that fails is to change nothing."""
        pairs = list(zip(tables, grads, strict=True))
        norms = [functools.partial(on_each_copy, t.variable, g.squared_norm) for t, g in pairs]
        lr = self.learning_rate
        lr = tf.convert_to_tensor(lr) if tf.is_tensor(lr) else lr
        update = self._updater(lr)
        with writes_last() as computed:
            for (table, grad), clip in zip(pairs, gradients.clippers(self, norms), strict=True):
                on_each_copy(table.variable, functools.partial(grad.visit, update(table, clip)))
            if self._catch_up:
                self._catch_up.advance(lr, due)
        return computed

    def _updater(self, lr: Any) -> Callable[..., Callable[[gradients.Summed], None]]:
        """`updater(table, clip)` is the function that applies this step's gradient to `table`."""
        step = tf.convert_to_tensor(self.iterations) + 1
        decaying = self._rule()
        exempt = dataclasses.replace(decaying, weight_decay=0.0) if self.weight_decay else decaying
        coefficients = functools.cache(
            lambda rule, plan: executor.coefficients(rule, plan, lr, step)
        )

        def updater(
            table: Table, clip: Callable[[tf.Tensor], tf.Tensor]
        ) -> Callable[[gradients.Summed], None]:
            variable, rule = table.variable, decaying if table.decays else exempt
            plan = rule.plan(dtype_name(variable), len(variable.shape))
            if plan.slots != table.slots:
                raise ValueError(
                    "An option that shapes the state was changed after the optimizer was built. "
                    "Make a new optimizer."
                )
            scalars, key = coefficients(rule, plan), None
            if plan.rounds:
                parts = (tf.cast(x, tf.int32) for x in (rule.seed, table.position, step))
                key = spec.bind(noise_key, executor.Namespace)(*parts)
            refresh = self._catch_up.refresher(table, step) if self._catch_up else None
            return lambda grad: executor.apply_rows(
                plan, table.buffers, grad._replace(values=clip(grad.values)), scalars, key, refresh
            )

        return updater

    def _finish_densely(self, tables: list[Table]) -> None:
        """The features that visit whole variables, in Keras's order."""
        if self.use_ema:
            self._update_averages()
        for variable in (table.variable for table in tables):
            if variable.constraint:
                on_each_copy(variable, functools.partial(_constrain, variable))

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replace the state."""
        self.flush()
        super().set_weights(weights)
        self._state_replaced()

    def _state_replaced(self) -> None:
        if self._catch_up:
            self._catch_up.mark_current()

    def save_own_variables(self, store: Any) -> None:
        """Save the state, and the exclusions from weight decay, which Keras would forget."""
        self.flush()
        super().save_own_variables(store)
        if excluded := [table.position for table in self._tables if not table.decays]:
            store[_EXCLUDED] = np.array(excluded)

    def load_own_variables(self, store: Any) -> None:
        """Load the state. Where Keras would drop state of other shapes, this raises."""
        self.flush()
        keys = [key for key in store.keys() if key != _EXCLUDED]  # noqa: SIM118 (not a dict)
        unbuilt = len(self.variables) - sum(len(table.slots) for table in self._tables)
        if not self.built or len(keys) <= min(unbuilt, 2) < len(self.variables):
            super().load_own_variables({key: store[key] for key in keys})  # no state to lose
            return
        saved = [tuple(store[str(i)].shape) for i in range(len(keys))]
        if saved != (own := [tuple(variable.shape) for variable in self.variables]):
            raise ValueError(
                f"The saved optimizer state has shapes {saved}, but {self.name!r} keeps {own}. "
                "Compile with the optimizer and options that saved it. For the weights alone, "
                "load them before compiling."
            )
        super().load_own_variables({key: store[key] for key in keys})
        self._state_replaced()
        if len(keys) != len(store.keys()):
            excluded = set(np.asarray(store[_EXCLUDED]).tolist())
            for table in self._tables:
                table.decays = table.position not in excluded


def _uninterrupted() -> contextlib.AbstractContextManager[None]:
    """A graph runs outside Python, so only eager ops can have a signal handler between them."""
    return interrupts.Deferred() if tf.executing_eagerly() else contextlib.nullcontext()


def _constrain(variable: Variable) -> None:
    write(variable, None, variable.constraint(read(variable)))

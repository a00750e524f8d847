"""The Keras optimizer protocol: building, applying, saving."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dualadam import lazified_keras, spec
from dualadam.spec.rules.adam import KEEP_FIRST_MOMENT
from dualadam.tf._private import internals
from dualadam.tf._private.internals import Raw, Scalar
from dualadam.tf._private.keras3 import KerasOptimizer, Placeholder
from dualadam.tf._private.strategies import own_strategy
from dualadam.tf.core import arguments, gradients
from dualadam.tf.core.accumulation import Accumulator
from dualadam.tf.core.catch_up import Stored, check_can_catch_up
from dualadam.tf.core.engine import ENGINE, Engine
from dualadam.tf.core.gradients import Limits
from dualadam.tf.core.history import History
from dualadam.tf.core.step import StepOptions
from dualadam.tf.core.table import Table
from dualadam.tf.core.variables import Variable, constrain, dtype_name, on_each_copy, path
from dualadam.tf.hooks import BACKEND
from dualadam.tf.keywords import LearningRate, check_keras_options, check_learning_rate
from dualadam.tf.methods import LazyMethods
from dualadam.tf.options import SharedOptions

_EXCLUDED = "excluded_from_weight_decay"


class LazyOptimizer(SharedOptions, LazyMethods, KerasOptimizer):
    """Runs one rule of the spec on sparse and dense gradients."""

    rule_type: type[spec.Rule]
    _is_lean = False  # Whether it was built without the moments that its rule never reads.

    def __init__(
        self,
        learning_rate: LearningRate,
        name: str | None,
        kwargs: Mapping[str, object],
        **own: object,
    ) -> None:
        shared, keras_options = self._split_options(kwargs)
        options = shared | own
        rule = arguments.make_rule(self.rule_type, options)
        super().__init__(
            learning_rate=check_learning_rate(learning_rate),
            name=name,
            **check_keras_options(keras_options),
        )
        for option, value in arguments.to_options(rule).items():
            setattr(self, option, value)
        if self.use_ema and options.get("catch_up"):
            raise ValueError("`use_ema` reads every row at every step, so `catch_up` cannot help.")
        self.__dict__[ENGINE] = Engine()  # hidden from Keras's and TensorFlow's tracking
        self.__dict__["_uninstalls"] = lazified_keras.uninstalls
        self._take_up()

    def _take_up(self) -> None:
        """Apply what this optimizer needs: at first, and again after `uninstall()`."""
        BACKEND.hook()
        if self._uninstalls != lazified_keras.uninstalls:
            self.__dict__["_uninstalls"] = lazified_keras.uninstalls
            self._engine().listen()

    @property
    def _tables(self) -> list[Table]:
        return vars(self)[ENGINE].tables  # type: ignore[no-any-return]

    def _catches_up(self) -> bool:
        return bool(vars(self).get("catch_up"))

    def _is_built(self) -> bool:
        return bool(self.built)

    def _build_for(self, variables: Sequence[Variable]) -> None:
        with own_strategy(self):
            self.build(variables)

    def _prepare_for(self, model: internals.Layer) -> None:
        self._take_up()
        self._engine().listen()

    def _options(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in arguments.option_names(self.rule_type)}

    def _rule(self) -> spec.Rule:
        return arguments.make_rule(self.rule_type, self._options())

    def _running_rule(self) -> spec.Rule:
        """The rule that has the options' result on the state that was built."""
        rule = self._rule()
        if not self._is_lean:
            return rule
        if not rule.unread_moments:
            raise ValueError(
                f"`beta_1` has changed since {self.name!r} was built. {KEEP_FIRST_MOMENT}"
            )
        return rule.without_unread_moments()

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {**super().get_config(), **self._options()}

    def build(self, variables: Sequence[Variable]) -> None:
        """Make all state. Its order is the file format: see docs/formats.md."""
        if self.built:
            return
        self._take_up()
        variables = list(variables)
        rule = self._rule()
        # Under catch-up, a checkpoint holds histories, which would not suit the leaner rule.
        unread = [] if rule.catch_up else sorted(rule.unread_moments)
        self._is_lean = bool(unread)
        rule = self._running_rule()
        plans = [rule.plan(dtype_name(x), len(x.shape)) for x in variables]
        check_can_catch_up(rule, plans)
        self._build_without_accumulators(variables)
        engine = self._engine()
        if rule.catch_up and variables:
            # Under accumulation, `iterations` is computed from the count of calls.
            engine.history = History(rule, variables[0], now=lambda: self.iterations)
        for position, (variable, plan) in enumerate(zip(variables, plans, strict=True)):
            internals.set_reads_by_row(variable, True)
            add = functools.partial(self._add_state, position, variable)
            for name in unread:  # Adam's first moment is the first slot.
                setattr(self, f"_{name}_{position}", self._add_placeholder(f"{name}_{position}"))
            state = [
                add(slot.name, slot.shape(variable.shape), slot.dtype, rule.initial_value(slot))
                for slot in plan.slots
            ]
            table = Table(variable, position)
            table.set_slots(plan.slots, state)
            table.set_decays(self._decays(variable))
            if self.gradient_accumulation_steps:
                rows = tuple(variable.shape[:1]) or (1,)
                accumulator = Accumulator(
                    add("gradient_total", variable.shape, plan.compute_dtype),
                    add("listed_rows", rows, "int64"),
                    add("row_places", rows, "int64"),
                    add("listed_count", (), "int64"),
                )
                table.set_accumulator(accumulator)
            engine.add(table)
        self._share_accumulators([t.accumulator.total for t in self._tables if t.accumulator])
        if engine.history:
            with tf.init_scope():
                self._catch_up = Stored(engine.history, engine.tables)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Called at the end of `fit`."""
        self.flush()
        super().finalize_variable_values(var_list)
        self._engine().id_check.raise_if_flagged()

    def _add_state(
        self,
        position: int,
        owner: Variable,
        name: str,
        shape: Sequence[int],
        dtype: str,
        value: float = 0,
    ) -> Variable:
        label = path(owner).replace("/", "_").replace(":", "_")
        with tf.init_scope(), self._beside(owner):
            variable = self.add_variable(
                tuple(shape),
                # Keras's `Constant` would round the value to float32 on the way.
                lambda shape, dtype: tf.fill(shape, tf.constant(value, dtype)),
                arguments.storage_dtype(dtype),
                name=f"{label}_{name}",
            )
            # As an attribute, it is restored from a tf.train.Checkpoint that was read earlier.
            setattr(self, f"_{name}_{position}", variable)
        return variable

    @tf.autograph.experimental.do_not_convert
    def apply(
        self, grads: Sequence[Raw], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """Update the rows that the gradients touch."""
        if not len(grads):
            return
        self._take_up()
        grads, variables = self._pair_up(grads, trainable_variables)
        engine = self._engine()
        tables = [self._tables[self._position(x)] for x in variables]
        changes = self.gradient_accumulation_steps, self.loss_scale_factor, *self._clipping()
        if engine.history:
            engine.history.refuse_unless_suited(self._rule())
        pairs = zip(tables, grads, strict=True)
        updates = [engine.update_for(*pair, any(changes), self.use_ema) for pair in pairs]
        if self.loss_scale_factor:
            for update in updates:
                update.grad = gradients.divide(update.grad, self.loss_scale_factor)

        def finish() -> None:
            self._finish_densely(tables)
            self._calls.assign_add(1)

        with tf.name_scope("lazy_update"):
            engine.step_on_all_replicas(updates, self._step_options, finish)

    def _clipping(self) -> Limits:
        return self.clipvalue, self.clipnorm, self.global_clipnorm

    def _step_options(self) -> StepOptions:
        steps = self.gradient_accumulation_steps
        rule = self._running_rule()
        options = StepOptions(rule, self.learning_rate, self.iterations, None, self._clipping())
        return options._replace(accumulation=(steps, self._calls)) if steps else options

    @tf.autograph.experimental.do_not_convert
    def update_step(self, gradient: Raw, variable: Variable, learning_rate: Scalar) -> None:
        """Update one variable, without clipping and without counting a step."""
        if self.catch_up:
            raise ValueError("With catch_up=True, every update must go through `apply`.")
        self._take_up()
        update = self._engine().update_for(self._tables[self._position(variable)], gradient)
        rule = self._running_rule()
        self._engine().step([update], lambda: StepOptions(rule, learning_rate, self.iterations))

    def _finish_densely(self, tables: list[Table]) -> None:
        """The features that visit whole variables, in Keras's order."""
        if self.use_ema:
            self._update_averages()
        for variable in (table.variable for table in tables):
            if variable.constraint:
                on_each_copy(variable, functools.partial(constrain, variable))

    def set_weights(self, weights: Sequence[object]) -> None:
        """Replace the state."""
        self.flush()
        pairs = zip(self.variables, weights, strict=False)
        super().set_weights([x.numpy() if isinstance(x, Placeholder) else y for x, y in pairs])
        self._engine().mark_current()

    def save_own_variables(self, store: Any) -> None:
        """Save the state, and the exclusions from weight decay, which Keras would forget."""
        self.flush()
        super().save_own_variables(store)
        if excluded := [table.position for table in self._tables if not table.decays]:
            store[_EXCLUDED] = np.array(excluded)

    def load_own_variables(self, store: Any) -> None:
        """Load the state. If it is that of other options, this raises.

        State for other variables, as after freezing some, is skipped with Keras's own warning.
        """
        self.flush()
        keys = [key for key in store.keys() if key != _EXCLUDED]  # noqa: SIM118 (not a dict)
        saved = [tuple(store[str(i)].shape) for i in range(len(keys))]
        own = [tuple(variable.shape) for variable in self.variables]
        if len(saved) != len(own) and self._could_have_saved(saved):
            super().load_own_variables({key: store[key] for key in keys})
            return
        is_free = [isinstance(variable, Placeholder) for variable in self.variables]
        fits = (x == y or free for x, y, free in zip(saved, own, is_free, strict=False))
        if len(saved) != len(own) or not all(fits):
            raise ValueError(
                f"The saved optimizer state has shapes {saved}, but {self.name!r} keeps {own}. "
                "Compile with the optimizer and options that saved it. For the weights alone, "
                "load them before compiling."
            )
        super().load_own_variables({key: store[key] for key in keys})
        self._engine().mark_current()
        if len(keys) != len(store.keys()):
            excluded = set(np.asarray(store[_EXCLUDED]).tolist())
            for table in self._tables:
                table.set_decays(table.position not in excluded)

    def _could_have_saved(self, shapes: list[tuple[int, ...]]) -> bool:
        """Whether these are the shapes of this optimizer's state for some list of variables."""
        if not self._tables or self.use_ema or self.gradient_accumulation_steps:
            return True
        placeholders = sum(isinstance(variable, Placeholder) for variable in self.variables)
        free = placeholders // len(self._tables)
        count = free + len(self._tables[0].slots)
        state_count = placeholders + sum(len(x.slots) for x in self._tables)
        slots = shapes[len(self.variables) - state_count :]
        each = [slots[start : start + count] for start in range(0, len(slots), count or 1)]
        return all(len(x) == count and len({shape[:1] for shape in x[free:]}) == 1 for x in each)

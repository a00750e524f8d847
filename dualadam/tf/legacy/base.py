"""The Keras 2 optimizer protocol: slots, live hyperparameters and applying."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import tensorflow as tf
import tf_keras

from dualadam import spec
from dualadam.spec import checks
from dualadam.tf._private.internals import Layer, Pair, Raw
from dualadam.tf._private.keras2 import ADVICE, KerasOptimizer, constant_betas
from dualadam.tf._private.strategies import own_strategy
from dualadam.tf.core import arguments, gradients
from dualadam.tf.core.catch_up import check_can_catch_up
from dualadam.tf.core.engine import ENGINE, Engine
from dualadam.tf.core.gradients import Limits
from dualadam.tf.core.history import History
from dualadam.tf.core.step import StepOptions
from dualadam.tf.core.table import Table
from dualadam.tf.core.variables import constrain, dtype_name, on_each_copy
from dualadam.tf.legacy.hooks import BACKEND
from dualadam.tf.methods import LazyMethods
from dualadam.tf.options import SharedOptions

# The value of an option that may change as training goes on.
Live: TypeAlias = float | tf.Tensor | tf.Variable | Callable[[], float]
LearningRate: TypeAlias = Live | tf_keras.optimizers.schedules.LearningRateSchedule

_LIVE = "beta_1", "beta_2", "momentum", "nu", "rho"
_ONLY_IN_KERAS_3 = "use_ema", "gradient_accumulation_steps", "loss_scale_factor"


class LazyOptimizer(SharedOptions, LazyMethods, KerasOptimizer):
    """Runs one rule of the spec on sparse and dense gradients."""

    rule_type: type[spec.Rule]
    slot_names: ClassVar[Mapping[str, str]] = {}  # Keras 2's, where it has a slot of that meaning

    def __init__(
        self, learning_rate: LearningRate, name: str, given: Mapping[str, object], **own: object
    ) -> None:
        shared, kwargs = self._split_options(given)
        options = own | shared
        for option in _ONLY_IN_KERAS_3:
            if kwargs.pop(option, None):
                raise TypeError(
                    f"The Keras 2 optimizers have no `{option}`. Drop it, or move to Keras 3 and "
                    "`dualadam.tf`."
                )
        for clip in ("clipnorm", "clipvalue", "global_clipnorm"):
            if kwargs.get(clip) is not None:
                checks.number(clip, kwargs[clip], "(0, inf)")
        learning_rate = kwargs.get("lr", learning_rate)
        live = {x: options.pop(x) for x in _LIVE if x in options}
        numbers = {x: value for x, value in live.items() if _is_fixed(value)}
        stand_ins = dict.fromkeys(live, 0.5) | numbers
        changing = sorted(live.keys() - numbers.keys())
        if options["catch_up"] and changing:
            raise ValueError(
                f"With catch_up=True, {changing} must be numbers. Drop one or the other."
            )
        checked = arguments.to_options(arguments.make_rule(self.rule_type, options | stand_ins))
        if _is_fixed(learning_rate):
            learning_rate = spec.check_learning_rate(learning_rate, "learning_rate")

        super().__init__(name, **kwargs)
        live |= {x: checked[x] for x in numbers}
        for option, value in {"learning_rate": learning_rate, "decay": self._decay, **live}.items():
            self._make_live(option, value)
        for option in options:
            setattr(self, option, checked[option])
        # Past TensorFlow's tracking, which must find what it finds in Addons' optimizer.
        self.__dict__.update(_live=tuple(live), _fixed=tuple(options), _stand_ins=stand_ins)
        self._take_up()

    def _take_up(self) -> None:
        """Apply what this optimizer needs: at first, and again after `uninstall()`."""
        BACKEND.hook()

    def _catches_up(self) -> bool:
        if not vars(self).get(ENGINE):  # it is new, or a copy
            self.__dict__.update({ENGINE: Engine(), "_tables": {}})
        return bool(self.catch_up)

    def _is_built(self) -> bool:
        return bool(self._engine().tables)

    def _build_for(self, variables: Sequence[tf.Variable]) -> None:
        self._take_up()
        with own_strategy(self):
            self.build(variables)

    def _prepare_for(self, model: Layer) -> None:
        self._take_up()
        self._engine().listen()

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        live = {x: self._stored_value(x) for x in ("learning_rate", *self._live)}
        fixed = {x: getattr(self, x) for x in self._fixed if x != "catch_up" or self.catch_up}
        return {**super().get_config(), **live, "decay": self._decay, **fixed}

    def _rule(self) -> spec.Rule:
        """With the first values of the live options, which decide what slots there are."""
        fixed = {x: getattr(self, x) for x in self._fixed}
        return arguments.make_rule(self.rule_type, fixed | self._stand_ins)

    def apply_gradients(
        self, grads_and_vars: Iterable[Pair], *args: object, **kwargs: object
    ) -> tf.Variable | tf.Operation:
        """Update the rows that the gradients touch."""
        grads_and_vars = list(grads_and_vars)
        if not all(isinstance(variable, tf.Variable) for _, variable in grads_and_vars):
            raise TypeError(f"These are not all `tf.Variable`s. This is for Keras 2. {ADVICE}.")
        if not tf.compat.v1.executing_eagerly_outside_functions():
            raise RuntimeError("dualadam needs TensorFlow 2's eager mode or `tf.function`.")
        return super().apply_gradients(grads_and_vars, *args, **kwargs)

    def _slots_of(self, variable: tf.Variable) -> dict[str, spec.Slot]:
        plan = self._rule().plan(dtype_name(variable), len(variable.shape))
        return {self.slot_names.get(slot.name, slot.name): slot for slot in plan.slots}

    def _add_state(self, variables: Sequence[tf.Variable]) -> None:
        engine = self._engine()
        new = {self._key(x): x for x in variables if self._key(x) not in self._tables}
        slots = {key: self._slots_of(x) for key, x in new.items()}
        if new and self.catch_up:
            rule = self._rule()
            check_can_catch_up(rule, [rule.plan(dtype_name(x), len(x.shape)) for x in new.values()])
            engine.history = engine.history or History(rule, variables[0])
        # An .h5 file stores by position: each variable's first slot, then each one's second.
        for name in dict.fromkeys(name for each in slots.values() for name in each):
            for key, variable in new.items():
                if name in slots[key]:
                    self.add_slot(variable, name)
        for key, variable in new.items():
            state = [self.get_slot(variable, name) for name in slots[key]]
            table = Table(variable, len(engine.tables))
            table.set_slots(tuple(slots[key].values()), state)
            engine.add(table)
            self._tables[key] = table

    def add_slot(
        self,
        var: tf.Variable,
        slot_name: str,
        initializer: Callable[..., tf.Tensor] | None = None,
        shape: Sequence[int] | None = None,
    ) -> tf.Variable:
        """Make a slot, in the dtype and the shape that the rule keeps it in."""
        slot = self._slots_of(var).get(slot_name)
        if slot is None:
            raise ValueError(
                f"The saved optimizer has a slot {slot_name!r}, which this one lacks. Make it of "
                "the class, and with the options, that saved it."
            )
        wanted = slot.shape(var.shape)
        if shape is not None and tuple(shape) != wanted:
            raise ValueError(
                f"The saved slot {slot_name!r} has shape {tuple(shape)}, and not {wanted}. Make "
                "the optimizer with the `rowwise` that saved it."
            )
        dtype = arguments.storage_dtype(slot.dtype)
        value = self._rule().initial_value(slot)

        def filled(shape: Sequence[int], dtype: tf.DType) -> tf.Tensor:
            return tf.fill(shape, tf.constant(value, dtype))

        def in_our_dtype(create: Callable[..., tf.Variable], **options: object) -> tf.Variable:
            start = functools.partial(initializer or filled, shape=wanted, dtype=tf.as_dtype(dtype))
            return create(**options | {"dtype": dtype, "initial_value": start})

        with tf.variable_creator_scope(in_our_dtype):
            return super().add_slot(var, slot_name)

    @tf.autograph.experimental.do_not_convert
    def _update(self, grads: list[Raw], variables: list[tf.Variable]) -> None:
        self._take_up()
        engine = self._engine()
        tables = [self._tables[self._key(x)] for x in variables]
        if len(set(tables)) != len(tables):
            raise ValueError("A variable is listed twice. List it once, with its total gradient.")
        is_clipped = any(self._clipping())
        if engine.history:
            engine.history.refuse_unless_suited(self._rule())
        updates = [engine.update_for(*pair, is_clipped) for pair in zip(tables, grads, strict=True)]

        def finish() -> None:
            for variable in variables:
                if variable.constraint:
                    on_each_copy(variable, functools.partial(constrain, variable))
            self.iterations.assign_add(1, read_value=False)

        engine.step(
            updates, lambda: self._step_options()._replace(clipping=self._clipping()), finish
        )

    @tf.autograph.experimental.do_not_convert
    def _update_one(self, grad: Raw, variable: tf.Variable) -> None:
        if self.catch_up:
            raise ValueError(
                "A wrapper or a subclass that updates each variable by itself cannot have "
                "catch_up=True. Drop that."
            )
        engine = self._engine()
        engine.step(
            [engine.update_for(self._tables[self._key(variable)], grad)], self._step_options
        )

    def _clipping(self) -> Limits:
        return self.clipvalue, self.clipnorm, self.global_clipnorm

    def _clipped(self, grads: list[Raw], variables: list[tf.Variable]) -> list[Raw]:
        if not any(self._clipping()):
            return grads
        pairs = zip(grads, variables, strict=True)
        summed = [gradients.sum_duplicates(gradients.prepare(x, y), y) for x, y in pairs]
        by_value, *by_norm = self._clipping()
        for limits in ((by_value, None, None), (None, *by_norm)):
            clippers = gradients.clippers(limits, [x.squared_norm for x in summed])
            summed = [x._replace(values=f(x.values)) for x, f in zip(summed, clippers, strict=True)]
        return [x.values if x.rows is None else tf.IndexedSlices(x.values, x.rows) for x in summed]

    def _option_checks(self) -> list[tf.Operation]:
        """Assertions on the options that may change as training goes on."""
        return []

    def _step_options(self) -> StepOptions:
        rule = self._rule()
        checks = self._option_checks()
        options = StepOptions(rule, self._current_rate(), self.iterations, checks=checks)
        if self.catch_up:
            return options._replace(checks=checks + constant_betas(self, self._stand_ins))
        names = arguments.option_names(self.rule_type)
        live = {names[x]: self._live_value(x) for x in self._live}
        if not tf.executing_eagerly():
            return options._replace(live=live)
        numbers: dict[str, Any] = {name: float(value) for name, value in live.items()}
        return options._replace(rule=dataclasses.replace(rule, **numbers))


def _is_fixed(value: object) -> bool:
    return not (callable(value) or tf.is_tensor(value))

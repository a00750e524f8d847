"""The Keras 2 optimizer protocol: slots, live hyperparameters and applying."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from dualadam import spec
from dualadam.spec import checks
from dualadam.tf.core import arguments, gradients
from dualadam.tf.core.bad_ids import IdCheck
from dualadam.tf.core.executor import Step, uninterrupted
from dualadam.tf.core.internals import is_gathered_in_this_graph
from dualadam.tf.core.other_keras import ADVICE
from dualadam.tf.core.tables import CONSTRAINED, Table, report
from dualadam.tf.core.variables import constrain, dtype_name, on_each_copy, writes_last
from dualadam.tf.legacy.internals import KerasOptimizer

_LIVE = "beta_1", "beta_2", "momentum", "nu", "rho"
_ONLY_IN_KERAS_3 = "catch_up", "use_ema", "gradient_accumulation_steps", "loss_scale_factor"
_DENSE = (
    "its gradient is dense, as it is with tied weights, or with a regularizer even of factor zero. "
    "Set the layer's `embeddings_regularizer` to None and train a `clone_model` of the model, with "
    "the optimizer's `weight_decay`"
)


class LazyOptimizer(KerasOptimizer):
    """Runs one rule of the spec on sparse and dense gradients."""

    rule_type: ClassVar[type[spec.Rule]]
    slot_names: ClassVar[Mapping[str, str]] = {}  # Keras 2's, where it has a slot of that meaning

    def __init__(self, learning_rate: Any, name: str, kwargs: dict[str, Any], **options: Any):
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
        stand_ins = dict.fromkeys(live, 0.5) | numbers | {"catch_up": False}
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
        self.__dict__.update(
            _live=tuple(live), _fixed=tuple(options), _tables={}, _stand_ins=stand_ins
        )

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        live = {x: self._stored_value(x) for x in ("learning_rate", *self._live)}
        fixed = {x: getattr(self, x) for x in self._fixed}
        return {**super().get_config(), **live, "decay": self._decay, **fixed}

    def report(self) -> str:
        """A table of the variables: whether their step is lazy or dense, and the cause.

        A graph's steps are all alike, so it describes the step that was last run or traced.

        >>> from dualadam.tf.legacy import LazyAdam
        >>> optimizer, table = LazyAdam(), tf.Variable(tf.zeros((1000, 8)), name="words")
        >>> _ = optimizer.apply_gradients([(tf.IndexedSlices(tf.ones((1, 8)), [3]), table)])
        >>> optimizer.report()
        variable  shape      step  cause
        words     (1000, 8)  lazy
        """
        if self._tables:
            self._check_ids.raise_if_flagged()
        return report(self._tables.values())

    def _rule(self) -> spec.Rule:
        """With the first values of the live options, which decide what slots there are."""
        fixed = {x: getattr(self, x) for x in self._fixed}
        return arguments.make_rule(self.rule_type, fixed | self._stand_ins)

    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        """Update the rows that the gradients list."""
        grads_and_vars = list(grads_and_vars)
        if not all(isinstance(variable, tf.Variable) for _, variable in grads_and_vars):
            raise TypeError(f"These are not all `tf.Variable`s. {ADVICE[2]}")
        if not tf.compat.v1.executing_eagerly_outside_functions():
            raise RuntimeError("dualadam needs TensorFlow 2's eager mode or `tf.function`.")
        return super().apply_gradients(grads_and_vars, *args, **kwargs)

    def _slots_of(self, variable: tf.Variable) -> dict[str, spec.Slot]:
        plan = self._rule().plan(dtype_name(variable), len(variable.shape))
        return {self.slot_names.get(slot.name, slot.name): slot for slot in plan.slots}

    def _add_state(self, variables: Sequence[tf.Variable]) -> None:
        if not self._tables:
            self.__dict__.update(_check_ids=IdCheck())
        new = {self._key(x): x for x in variables if self._key(x) not in self._tables}
        slots = {key: self._slots_of(x) for key, x in new.items()}
        # An .h5 file stores by position: each variable's first slot, then each one's second.
        for name in dict.fromkeys(name for each in slots.values() for name in each):
            for key in (key for key in new if name in slots[key]):
                self.add_slot(new[key], name)
        for key, variable in new.items():
            state = [self.get_slot(variable, name) for name in slots[key]]
            own = tuple(slots[key].values())
            self._tables[key] = Table(variable, len(self._tables), True, own, state)

    def add_slot(
        self, var: tf.Variable, slot_name: str, initializer: Any = None, shape: Any = None
    ) -> tf.Variable:
        """Make a slot, in the dtype and the shape that the rule keeps it in."""
        if (slot := self._slots_of(var).get(slot_name)) is None:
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
        dtype, value = arguments.storage_dtype(slot.dtype), self._rule().initial_value(slot)

        def filled(shape: Any, dtype: Any) -> tf.Tensor:
            return tf.fill(shape, tf.constant(value, dtype))

        def in_our_dtype(create: Any, **options: Any) -> Any:
            start = functools.partial(initializer or filled, shape=wanted, dtype=tf.as_dtype(dtype))
            return create(**options | {"dtype": dtype, "initial_value": start})

        with tf.variable_creator_scope(in_our_dtype):
            return super().add_slot(var, slot_name)

    @tf.autograph.experimental.do_not_convert
    def _update(self, grads: list[Any], variables: list[tf.Variable]) -> None:
        tables = [self._tables[self._key(x)] for x in variables]
        guards = self._option_checks()
        if len(set(tables)) != len(tables):
            raise ValueError("A variable is listed twice. List it once, with its total gradient.")
        for table, grad in zip(tables, grads, strict=True):
            _note_gradient(table, isinstance(grad, tf.IndexedSlices))
        prepared = [
            (x, gradients.prepare(grad, x)) for x, grad in zip(variables, grads, strict=True)
        ]
        guards += self._check_ids(prepared)
        summed = [gradients.sum_duplicates(grad, variable) for variable, grad in prepared]
        if limit := self.clipvalue:  # Keras 2 allows this before a norm's clipping
            summed = [x._replace(values=tf.clip_by_value(x.values, -limit, limit)) for x in summed]
        norms = [x.squared_norm for x in summed]
        clippers = gradients.clippers(None, self.clipnorm, self.global_clipnorm, norms)
        step = self._new_step()
        with uninterrupted(), tf.control_dependencies(guards + [x.values for x in summed]):
            with writes_last() as computed:
                for table, grad, clip in zip(tables, summed, clippers, strict=True):
                    clipped = grad._replace(values=clip(grad.values))
                    on_each_copy(table.variable, functools.partial(step.apply, [table], [clipped]))
            with tf.control_dependencies(computed):
                for variable in (x for x in variables if x.constraint):
                    on_each_copy(variable, functools.partial(constrain, variable))
                self.iterations.assign_add(1, read_value=False)

    def _option_checks(self) -> list[tf.Operation]:
        """Assertions on the options that may change as training goes on."""
        return []

    def _new_step(self) -> Step:
        names = arguments.option_names(self.rule_type)
        live = {names[x]: self._live_value(x) for x in self._live}
        rule, number = self._rule(), tf.convert_to_tensor(self.iterations) + 1
        if not tf.executing_eagerly():
            return Step(rule, self._current_rate(), number, live)
        numbers: dict[str, Any] = {name: float(value) for name, value in live.items()}
        return Step(dataclasses.replace(rule, **numbers), self._current_rate(), number)


def _is_fixed(value: Any) -> bool:
    return not (callable(value) or tf.is_tensor(value))


def _note_gradient(table: Table, sparse: bool) -> None:
    table.note_gradient(sparse)
    if sparse and table.variable.constraint:
        table.warn_not_lazy(CONSTRAINED)
    elif not sparse and is_gathered_in_this_graph(table.variable):
        table.warn_not_lazy(_DENSE)

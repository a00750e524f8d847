"""The latest lazy steps of an optimizer, in the form that brings rows up to date."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from dualadam import spec
from dualadam.spec.catch_up import IdleSteps
from dualadam.spec.replay import Replay
from dualadam.tf._private import internals
from dualadam.tf._private.internals import Scalar, Variable
from dualadam.tf.core import fusing
from dualadam.tf.core.namespace import Namespace
from dualadam.tf.core.turns import Turns
from dualadam.tf.core.variables import new_variable, on_each_copy, read, write


def without_and_with_decay(rule: spec.Rule) -> tuple[spec.Rule, spec.Rule]:
    """The rule of each table, by its `decays`."""
    return dataclasses.replace(rule, weight_decay=0.0) if rule.weight_decay else rule, rule


class History:
    """What all the tables of one optimizer share under catch-up. See `dualadam.spec.catch_up`."""

    def __init__(
        self, rule: spec.Rule, beside: Variable, now: Callable[[], Scalar] | None = None
    ) -> None:
        """`now` gives the number of steps so far, if the optimizer's own count is to be used."""
        # These are pairs, which a table indexes by its `decays`.
        self.rules = without_and_with_decay(rule)
        self.idle_steps = [x.idle_steps() for x in self.rules]
        blanks = (x.new_history(x.unfused_period + 1) for x in self.idle_steps)
        self.variables = [new_variable(blank, beside) for blank in blanks]
        self.turns = Turns()
        self._count = None if now else new_variable(np.array(0, np.int64), beside)
        self._now = now or (lambda: self._count)
        self._has_steps = False
        self._history_key: object = None  # of those steps

    def suits(self, rule: spec.Rule) -> bool:
        """Whether it can go on with the steps of `rule`."""
        if self._has_steps and rule.history_key != self._history_key:
            return False
        own = self.rules[True]
        if rule == own:
            return True
        if [x.idle_steps() for x in without_and_with_decay(rule)] != self.idle_steps:
            return False
        # Replay runs the update that the optimizer was built with.
        return not isinstance(self.idle_steps[True], Replay) or rule.formula() is own.formula()

    def refuse_unless_suited(self, rule: spec.Rule) -> None:
        if not self.suits(rule):
            raise ValueError(
                "With catch_up=True, the betas and epsilon cannot change, and neither can the kind "
                "of weight decay. Make a new optimizer."
            )

    def note_step(self, rule: spec.Rule) -> None:
        """A lazy step of `rule` is being taken or traced."""
        self._has_steps = True
        self._history_key = rule.history_key

    def forget(self) -> None:
        """Once no row is behind, the steps so far no longer matter."""
        self._has_steps = False

    def now(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._now())

    def advance(self, decays: bool, coefficients: spec.Coefficients, due: tf.Tensor | None) -> None:
        """Add the step that was just taken, if one was `due`."""
        variable = self.variables[decays]
        idle_steps = self.idle_steps[decays]

        def age() -> None:
            scalars = [
                tf.convert_to_tensor(x, tf.float64) for x in idle_steps.step_scalars(coefficients)
            ]
            old = read(variable)
            new = _advancer(idle_steps, internals.in_xla())(old, tf.stack(scalars))
            write(variable, None, new if due is None else tf.where(due, new, old))

        on_each_copy(variable, age)

    def count_step(self) -> None:
        count = self._count
        if count is not None:
            on_each_copy(count, lambda: write(count, None, read(count) + 1))


@fusing.cached
def _advancer(idle_steps: IdleSteps, in_xla: bool) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """A quadrature takes hundreds of small ops on arrays of one shape, so XLA fuses them."""

    def advance(history: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        return idle_steps.advance(Namespace, history, Namespace.unstack(step))

    is_worth_compiling = type(idle_steps).adding is not None and not in_xla
    return (
        tf.function(advance, autograph=False, jit_compile=True) if is_worth_compiling else advance
    )

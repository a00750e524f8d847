"""Reading and replacing the state of a Keras optimizer, whether it is ours or a stock one."""

import dataclasses
import gc
import importlib
from typing import Any

import numpy as np

from dualadam.parity.keras_glue import assign  # first, for its errors if Keras cannot serve

# isort: split
import keras
import tensorflow as tf

from dualadam import spec
from dualadam.parity import conversion
from dualadam.parity.conversion import as_rule, with_slot
from dualadam.parity.records import TableState
from dualadam.spec.rules.keras import (
    KerasAdagrad,
    KerasAdam,
    KerasAdamax,
    KerasFtrl,
    KerasLion,
    KerasMomentum,
)
from dualadam.tf import stock_rules
from dualadam.tf._private import internals, keras3, listening
from dualadam.tf._private.stock import StockOptimizer
from dualadam.tf.base import LazyOptimizer
from dualadam.tf.core import arguments
from dualadam.tf.core.engine import ENGINE
from dualadam.tf.core.variables import Variable, dtype_name

IS_TORCH = False
_NO_EPSILON = 1e-30  # Keras's is under Adagrad's root, so in a file it is part of the sum
_NEUTRAL = {
    KerasFtrl: spec.Ftrl,
    KerasLion: spec.Lion,
    KerasAdagrad: spec.Adagrad,
    KerasAdamax: spec.Adamax,
    KerasMomentum: spec.Momentum,
}


class _Ours:
    """One of our classes for Keras 3."""

    def __init__(self, optimizer: LazyOptimizer) -> None:
        self.optimizer = optimizer
        self.rule = optimizer._rule()
        self.calls = optimizer._calls
        self.rule_type = type(self.rule)
        optimizer._running_rule()  # It raises if the state does not suit the options.
        self._tables = {id(table.variable): table for table in optimizer._tables}

    def trains(self, variable: Variable) -> bool:
        return id(variable) in self._tables

    def rate(self) -> float:
        return float(self.optimizer.learning_rate)

    def slots(self, variable: Variable) -> dict[str, Variable]:
        table = self._tables[id(variable)]
        return {slot.name: x for slot, x in zip(table.slots, table.slot_variables, strict=True)}

    def decays(self, variable: Variable) -> bool:
        return bool(self._tables[id(variable)].decays)

    def to_file(self, state: TableState) -> TableState:
        return state

    def from_file(self, state: TableState) -> TableState:
        own = self.rule
        kept = {name: getattr(own, name) for name in spec.STORAGE_OPTIONS if hasattr(own, name)}
        return state._replace(rule=dataclasses.replace(state.rule, **kept))

    def options(self, rule: spec.Rule) -> dict[str, object]:
        return arguments.to_options(rule)

    def can_change_to(self, rule: spec.Rule) -> bool:
        history = self.optimizer._engine().history
        return not history or history.suits(rule)

    def set_exclusions(self, decays: list[tuple[Variable, bool]]) -> None:
        for variable, value in decays:
            self._tables[id(variable)].set_decays(value)

    def finish(self) -> None:
        for table in self._tables.values():
            if table.accumulator:
                table.accumulator.count.assign(0)
        self.optimizer._engine().mark_current()


class _Stock:
    """A stock optimizer of either Keras, lazified or not."""

    def __init__(self, stock: StockOptimizer) -> None:
        self.optimizer = stock.optimizer
        self._stock = stock
        self.rule = stock_rules.rule_of(stock)
        if isinstance(self.rule, KerasAdam):  # It differs only in its rounding.
            self.rule = as_rule(self.rule, spec.Adam)
        self.calls = stock.optimizer._iterations
        self.rule_type = spec.Momentum if stock.kind == "SGD" else type(self.rule)
        self.rule_type = _NEUTRAL.get(self.rule_type, self.rule_type)
        if self.rule_type not in spec.RULES.values():
            raise ValueError("a neutral file has no rule for it")
        self.trains = stock.trains
        self.decays = stock.decays

    def slots(self, variable: Variable) -> dict[str, Variable]:
        plan = self.rule.plan(dtype_name(variable), len(variable.shape))
        return {x.name: y for x, y in zip(plan.slots, self._stock.slots(variable), strict=True)}

    def rate(self) -> float:
        return float(self._stock.rate())

    def to_file(self, state: TableState) -> TableState:
        rule: Any = state.rule
        changes: dict[str, Any] = {"catch_up": False}
        if isinstance(rule, KerasMomentum):
            scale = -1 / conversion.rate_in_velocity(state)
            state = with_slot(state, "momentum_buffer", lambda x: x * scale)
        elif isinstance(rule, KerasAdagrad):
            initial = rule.initial_accumulator_value + rule.eps
            changes |= {"eps": _NO_EPSILON, "initial_accumulator_value": initial}
            state = with_slot(state, "sum", lambda x: x + rule.eps)
        return state._replace(rule=as_rule(rule, _NEUTRAL.get(type(rule), type(rule)), **changes))

    def from_file(self, state: TableState) -> TableState:
        own = as_rule(self.rule, self.rule_type)
        kind = type(self.rule)
        state = conversion.for_stock(state, own, stock_rules.option_names(self._stock))
        rule: Any = state.rule
        if kind is spec.SGD:  # it was built with no momentum, and so without that slot
            return conversion.of_kind(state, kind, "an SGD without momentum")
        if kind is KerasMomentum:
            scale = -conversion.rate_in_velocity(state)
            state = with_slot(state, "momentum_buffer", lambda x: x * scale)
        elif kind is KerasAdagrad:
            if rule.eps > _NO_EPSILON:
                conversion.warn_of_epsilon()
            rule = dataclasses.replace(rule, eps=rule.eps**2)
        return state._replace(rule=as_rule(rule, kind))

    def options(self, rule: spec.Rule) -> dict[str, Any]:
        names = stock_rules.option_names(self._stock)
        return {theirs: getattr(rule, x) for x, theirs in names.items() if hasattr(rule, x)}

    def can_change_to(self, rule: spec.Rule) -> bool:
        return True

    def set_exclusions(self, decays: list[tuple[Variable, bool]]) -> None:
        self._stock.set_exclusions(decays)

    def finish(self) -> None:
        if takeover := vars(self.optimizer).get(ENGINE):
            takeover.start_again()


def _side(optimizer: internals.Optimizer) -> _Ours | _Stock:
    if isinstance(optimizer, LazyOptimizer):
        return _Ours(optimizer)
    if hasattr(optimizer, "rule_type"):
        raise TypeError(
            "Our optimizers for Keras 2 have no neutral file. To move a LazyAdam's run, save a "
            "`tf.train.Checkpoint`, and read that with `parity.import_addons`."
        )
    stocks: list[type[StockOptimizer]] = [keras3.Keras3Optimizer]
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        keras2 = importlib.import_module("dualadam.tf._private.keras2")
        stocks = [keras2.Keras2Optimizer, keras2.LegacyOptimizer]
    try:
        return _Stock(next(x(optimizer) for x in stocks if isinstance(optimizer, x.base)))
    except ValueError as error:
        raise TypeError(f"The state of {type(optimizer).__name__} cannot move: {error}.") from None
    except StopIteration:
        raise TypeError(f"Expected an optimizer, not {type(optimizer).__name__}.") from None


def rule_type(optimizer: internals.Optimizer) -> type[spec.Rule]:
    return _side(optimizer).rule_type


def strangers(optimizer: internals.Optimizer, named: dict[str, Variable]) -> list[str]:
    """The names of those that it has no state for."""
    side = _side(optimizer)
    return [name for name, x in named.items() if not (internals.is_variable(x) and side.trains(x))]


def _calls_in_a_step(optimizer: internals.Optimizer) -> int:
    return getattr(optimizer, "gradient_accumulation_steps", None) or 1


def snapshot(optimizer: internals.Optimizer, named: dict[str, Variable]) -> dict[str, TableState]:
    side = _side(optimizer)
    states = {}
    step, extra = divmod(int(side.calls), _calls_in_a_step(optimizer))
    if extra:
        raise ValueError("Accumulated gradients would be lost. Export right after an update.")
    for name, variable in named.items():
        slots = {slot: np.asarray(x.numpy()) for slot, x in side.slots(variable).items()}
        if "row_step" in slots:  # which TensorFlow keeps as int64
            slots["row_step"] = slots["row_step"].astype(np.int32)
        rule = side.rule
        rule = rule if side.decays(variable) else dataclasses.replace(rule, weight_decay=0.0)
        state = TableState(rule, side.rate(), step, tuple(variable.shape), slots)
        states[name] = side.to_file(state)
    return states


def restore(
    optimizer: internals.Optimizer, named: dict[str, Variable], states: dict[str, TableState]
) -> None:
    side = _side(optimizer)
    states = {name: side.from_file(state) for name, state in states.items()}
    rule, lr, step = _shared_settings(states)
    if not (rule.weight_decay or any(map(side.decays, named.values()))):
        # These are all excluded from decay, so they say nothing of the others'.
        rule = dataclasses.replace(rule, weight_decay=side.rule.weight_decay)
    decays = {name: bool(states[name].rule.weight_decay) for name in named}
    decays = {k: x for k, x in decays.items() if rule.weight_decay and x != side.decays(named[k])}
    own = side.options(side.rule)
    changes = {name: x for name, x in side.options(rule).items() if x != own[name]}
    if (changes or decays) and (_is_traced(side.calls) or not side.can_change_to(rule)):
        listed = changes | {f"{name} decays": x for name, x in decays.items()}
        raise ValueError(
            f"The saved optimizer has {listed}, but this one's own values are already compiled "
            "into a training step or a catch-up history. Make an optimizer with the saved ones."
        )
    for name, variable in named.items():
        states[name] = conversion.with_unread_moments(states[name], side.slots(variable))
        saved = {slot: x.shape for slot, x in states[name].slots.items()}
        wanted = {slot: tuple(x.shape) for slot, x in side.slots(variable).items()}
        if saved != wanted:
            raise ValueError(
                f"The saved state of {name!r} is {saved}, but this optimizer keeps {wanted}. Give "
                "it the saved options that shape the state (`amsgrad`, `beta_1`, `rowwise`, "
                f"`bias_correction`, RMSprop's `centered` and `momentum`): {states[name].rule}."
            )
    calls = step * _calls_in_a_step(optimizer)
    if calls > tf.as_dtype(side.calls.dtype).max or (lr or 0) > float(tf.float32.max):
        raise ValueError(f"The saved step, {step}, or rate, {lr}, is too large for Keras to hold.")

    if engine := vars(optimizer).get(ENGINE):
        engine.flush()
    side.set_exclusions([(named[name], x) for name, x in decays.items()])
    for name, variable in named.items():
        for slot, own_slot in side.slots(variable).items():
            assign(own_slot, states[name].slots[slot])
    for option, value in changes.items():
        setattr(optimizer, option, value)
    if lr is not None and internals.has_settable_rate(optimizer):
        optimizer.learning_rate = lr
    side.calls.assign(calls)
    side.finish()


def _is_traced(count: Variable) -> bool:
    """Whether a training step that can still run holds the optimizer's count of steps."""
    copies = internals.copies_of(internals.unwrap(count))
    gc.collect()  # A function is full of reference cycles, so only this frees it.
    return any(map(listening.is_held, copies))


def _shared_settings(states: dict[str, TableState]) -> tuple[spec.Rule, float | None, int]:
    """The one rule, learning rate and step count that a Keras optimizer can hold."""
    steps = {name: state.step for name, state in states.items()}
    if len(set(steps.values())) > 1:
        raise ValueError(
            f"The saved step counts differ ({steps}), and a Keras optimizer has only one. Train "
            "and export these parameters with separate optimizers."
        )
    rule, lr, step, *_ = max(states.values(), key=lambda state: state.rule.weight_decay)
    allowed = rule, dataclasses.replace(rule, weight_decay=0.0)
    if odd := [name for name, x in states.items() if x.rule not in allowed or x.lr != lr]:
        raise ValueError(
            f"{odd} were saved with other hyperparameters than the rest, and a Keras optimizer "
            "has only one set. Train and export them with separate optimizers, and join those "
            "with keras.optimizers.MultiOptimizer."
        )
    return rule, lr, step

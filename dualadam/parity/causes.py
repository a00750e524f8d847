"""Naming why two optimizers differ.

Each is first described by a few settings: the options that it declares, and guesses at what it does
not, such as where it adds epsilon. A description counts only if NumPy, run with it, reproduces that
optimizer on the trace. The causes are the settings that must change to turn one into the other.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualadam import spec
from dualadam.parity.backends import Backend
from dualadam.parity.gauge import Gauge
from dualadam.parity.records import Step
from dualadam.parity.trace import Trace
from dualadam.reference import Reference
from dualadam.spec.rules.keras import KerasAdagrad, KerasAdamax, KerasMomentum

Settings = dict[str, Any]
_GUESSES: dict[str, tuple[object, ...]] = {
    "lazy": (True, False),
    "sums_first": (True, False),
    "eps_mode": ("tensorflow", "torch"),
    "decoupled_weight_decay": (False, True),
    "velocity_holds_rate": (False, True),
}
_OF_ANY_RULE = "lazy", "sums_first", "clipvalue", "clipnorm", "rates"
# For a setting that is true in the optimizer {0}, and false in {1}.
_FLAGS = {
    "lazy": "untouched rows move: {1} changes rows that a step does not touch",
    "sums_first": "duplicates not summed: {1} treats a repeated id unlike the sum",
    "eps_mode": "epsilon's placement: {0} adds it as PyTorch does, and {1} as TensorFlow does",
    "decoupled_weight_decay": "weight decay's kind: {1} adds it to the gradient, and {0} does not",
    "velocity_holds_rate": "momentum under a changing rate: {0} keeps old rates in its velocity",
}
_LABELS = {"eps": "epsilon's value", "weight_decay": "weight decay", "rates": "learning rate"}
_STOCK_ROUNDING = 1e-4  # Keras computes Adam's bias correction in float32


def explain(trace: Trace, first: Backend, second: Backend, tolerance: float) -> list[str]:
    """The differences that together close the gap between two backends. None can be left out."""
    tolerance = max(tolerance, _STOCK_ROUNDING)
    pairs = itertools.product(*(_descriptions(trace, x, tolerance) for x in (first, second)))
    closest = min(pairs, key=lambda pair: len(_differences(*pair)), default=None)
    if closest is None:
        return []
    ours, theirs = closest
    causes = []
    changed = theirs
    for name in _differences(ours, theirs):
        trial = changed | {name: ours[name]}
        if name != "rule" and _agree(trace, trial, theirs, tolerance):
            changed = trial
        else:
            causes.append(_in_words(name, {first.name: ours[name]}, {second.name: theirs[name]}))
    return causes


def _differences(first: Settings, second: Settings) -> list[str]:
    names = first if first["rule"] is second["rule"] else (*_OF_ANY_RULE, "rule")
    return [name for name in names if first[name] != second[name]]


def _in_words(setting: str, *sides: Mapping[str, Any]) -> str:
    names, values = zip(*(pair for side in sides for pair in side.items()), strict=True)
    if setting in _FLAGS:
        return _FLAGS[setting].format(*(names if values[0] in (True, "torch") else names[::-1]))
    if setting == "rates":
        values = next(pair for pair in zip(*values, strict=True) if pair[0] != pair[1])
    shown = (f"{x:g}" if isinstance(x, float) else getattr(x, "name", x) for x in values)
    each = (f"{value} in {name}" for value, name in zip(shown, names, strict=True))
    return f"{_LABELS.get(setting, setting)}: {', '.join(each)}"


def _descriptions(trace: Trace, backend: Backend, tolerance: float) -> list[Settings]:
    run = backend.start(trace.table)
    rates = []
    gauge = Gauge(trace.table)
    alive = []
    for settings in _candidates(run.options):
        with contextlib.suppress(ValueError):  # the options do not suit that rule
            alive.append(_Simulation(settings, trace.table))
    for step in trace.steps:
        rate = run.step(step)
        rates.append(rate)
        table = run.table()
        alive = [x for x in alive if gauge.error(table, x.step(step, rate)) <= tolerance]
    return [x.settings | {"rates": tuple(map(_rounded, rates))} for x in alive]


def _rounded(value: object) -> object:
    """Keras keeps some options in float32, which is no difference worth naming."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _candidates(declared: Mapping[str, Any]) -> Iterator[Settings]:
    rule_type = declared.get("rule_type")
    kinds = [rule_type] if rule_type else list(spec.RULES.values())
    for kind in kinds:
        kind = spec.Momentum if kind is spec.SGD else kind
        own = {x.name: 0.0 if x.name == "momentum" else x.default for x in dataclasses.fields(kind)}
        own = {name: _rounded(declared.get(name, x)) for name, x in own.items()}
        own |= {"catch_up": False, "weight_decay": own["weight_decay"] or 0.0}
        if kind is spec.Adagrad:
            own["eps_mode"] = "torch"
        if kind is spec.Momentum:
            own["velocity_holds_rate"] = False
        limits = {name: declared.get(name) for name in ("clipvalue", "clipnorm")}
        settings = {"lazy": True, "sums_first": True, **limits, "rule": kind, **own}
        guessed = {name: values for name, values in _GUESSES.items() if name in settings}
        for values in itertools.product(*guessed.values()):
            yield settings | dict(zip(guessed, values, strict=True))


def _agree(trace: Trace, first: Settings, second: Settings, tolerance: float) -> bool:
    try:
        runs = [_Simulation(x, trace.table) for x in (second, first)]
        gauge = Gauge(trace.table)
    except ValueError:
        return False
    return all(
        gauge.error(*(run.step(step, run.settings["rates"][number]) for run in runs)) <= tolerance
        for number, step in enumerate(trace.steps)
    )


class _Simulation:
    def __init__(self, settings: Settings, table: NDArray[np.floating]) -> None:
        kind = settings["rule"]
        if settings.get("velocity_holds_rate"):
            kind = KerasMomentum
        elif kind is spec.Adagrad and settings["eps_mode"] == "tensorflow":
            kind = KerasAdagrad
        elif kind is spec.Adamax and not settings["sums_first"]:
            kind = KerasAdamax
        rule = kind(**{x.name: settings[x.name] for x in dataclasses.fields(kind)})
        self.settings = settings
        self._reference = Reference(rule, table)

    def step(self, step: Step, rate: float) -> NDArray[np.floating]:
        settings = self.settings
        table = self._reference.table
        ids = np.arange(len(table)) if step.ids is None else step.ids
        rows, places = np.unique(ids, return_inverse=True)
        if not settings["lazy"]:
            rows = np.arange(len(table))
            places = ids

        def summed(values: NDArray[np.floating]) -> NDArray[np.floating]:
            total = np.zeros((len(rows), *table.shape[1:]))
            np.add.at(total, places, values)
            return total

        values: NDArray[np.floating] = step.values.astype(np.float64)
        if settings["sums_first"]:
            self._reference.step(rows, self._clipped(summed(values)), rate)
        else:
            values = self._clipped(values)
            is_adamax = settings["rule"] is spec.Adamax
            squares = summed(abs(values)) ** 2 if is_adamax else summed(values**2)
            self._reference.step(rows, summed(values), rate, squares)
        return table

    def _clipped(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        if limit := self.settings["clipvalue"]:
            values = values.clip(-limit, limit)
        if limit := self.settings["clipnorm"]:
            values = values * (limit / max(np.linalg.norm(values), limit))
        return values

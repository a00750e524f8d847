"""The mathematics, written once. Nothing here imports a framework.

A `Rule` holds validated hyperparameters. For one table it yields a `Plan` (which formulas to
run on which state), and for one step a few scalar coefficients. Executors run plans.
"""

from dualadam.spec.checks import HyperparameterError, check_learning_rate
from dualadam.spec.namespace import Array, bind
from dualadam.spec.plan import Coefficients, Plan, Slot, step_rows
from dualadam.spec.rules import LAYOUT_OPTIONS, QHM, RULES, Adagrad, Adam, Adamax, Momentum, Rule

__all__ = [
    "LAYOUT_OPTIONS",
    "QHM",
    "RULES",
    "Adagrad",
    "Adam",
    "Adamax",
    "Array",
    "Coefficients",
    "HyperparameterError",
    "Momentum",
    "Plan",
    "Rule",
    "Slot",
    "bind",
    "check_learning_rate",
    "step_rows",
]

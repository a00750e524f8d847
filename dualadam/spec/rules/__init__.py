"""The rules. Each file holds one: its options, slots, formula and coasting."""

from dualadam.spec.rules.adagrad import Adagrad
from dualadam.spec.rules.adam import Adam
from dualadam.spec.rules.adamax import Adamax
from dualadam.spec.rules.base import Rule
from dualadam.spec.rules.momentum import Momentum
from dualadam.spec.rules.qhm import QHM

RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (Adam, Adamax, Momentum, QHM, Adagrad)}

__all__ = ["QHM", "RULES", "Adagrad", "Adam", "Adamax", "Momentum"]

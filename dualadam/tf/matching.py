"""Whether our step can take the place of a stock optimizer's."""

import operator
from typing import NamedTuple

from dualadam import spec
from dualadam.spec.rules.keras import KerasAdamax
from dualadam.tf import stock_rules
from dualadam.tf._private import listening
from dualadam.tf._private.internals import Variable, copies_of, unwrap
from dualadam.tf._private.stock import StockOptimizer
from dualadam.tf.core.gradients import Repeats
from dualadam.tf.core.prices import StockCost
from dualadam.tf.core.variables import dtype_name

_STRATEGIES = (
    "_DefaultDistributionStrategy",
    "OneDeviceStrategy",
    "MirroredStrategy",
    "CollectiveAllReduceStrategy",  # which is `MultiWorkerMirroredStrategy`
)


class Match(NamedTuple):
    """What a stock step amounts to."""

    kind: str  # the name of the stock class
    rule: spec.Rule  # under which catch-up gives the stock result
    repeats: Repeats
    cost: StockCost


class Matcher:
    """An eager step asks several times, so the answer is kept while nothing has changed."""

    def __init__(self, stock: StockOptimizer) -> None:
        self._stock = stock
        self._seen: list[object] = []
        self._answer: Match | str = ""

    def match(self) -> Match | str:
        """The match for the optimizer's options as they are now, or else why there is none."""
        parts = self._stock.parts_of_step()
        if len(parts) != len(self._seen) or not all(map(operator.is_, parts, self._seen)):
            self._answer = _match(self._stock)
            self._seen = parts
        return self._answer


def _match(stock: StockOptimizer) -> Match | str:
    strategy = type(stock.strategy())
    if not any(x.__name__ in _STRATEGIES for x in strategy.__mro__) or stock.option("_mesh"):
        return f"dualadam cannot follow its copies under {strategy.__name__}"
    for name in ("use_ema", "gradient_accumulation_steps"):
        if stock.option(name):
            return f"`{name}` visits it whole"
    try:
        rule = stock_rules.rule_of(stock)
    except ValueError as error:
        return str(error).rstrip(".")
    kind = stock.kind
    assert kind  # There would be no rule otherwise.
    if unknown := stock_rules.unknown_options(stock, kind):
        return f"dualadam does not know the option `{unknown[0]}`"
    repeats: Repeats = None
    # Keras 2 sums the vectors of a repeated id first.
    if stock.is_keras_3 and any(not moment.signed for moment in rule.moments()):
        repeats = "magnitudes" if isinstance(rule, KerasAdamax) else "squares"
    return Match(kind, rule, repeats, stock_rules.cost_of(stock, kind, rule))


def objection_to(variable: Variable) -> str | None:
    """Why no rule could give this variable the stock result, if none could."""
    if dtype_name(variable) not in ("float32", "float64"):
        return f"it is {dtype_name(variable)}, and catch-up cannot round as the stock step does"
    own = unwrap(variable)
    is_known = all(map(listening.can_have_listener, copies_of(own)))
    if not is_known:
        return f"its reads cannot be followed through its class, {type(variable).__name__}"
    return None

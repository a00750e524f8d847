"""Whether a stock optimizer's table would gain from a step of ours."""

import math

from dualadam import switch
from dualadam.ledger import Batch, Prices
from dualadam.tf._private.internals import Variable
from dualadam.tf.core import catch_up
from dualadam.tf.core.decide import StockFacts

_FEWEST_ELEMENTS = 2**16  # No smaller table gains, whatever the optimizer and the mode.
# Our steps take a while to compile, and their prices are rough. So the stock step must be dearer
# by this factor, and by this many microseconds.
_MARGIN = 1.25
_LEAST_GAIN = 100


def is_candidate(variable: Variable) -> bool:
    """Whether it is worth listening to, until the prices of its step are known."""
    if not catch_up.has_elements(variable):
        return False
    return math.prod(variable.shape) >= _FEWEST_ELEMENTS or switch.is_always()


def facts_from(prices: Prices, entries: int) -> StockFacts:
    """`entries` is the number of ids in a batch, or zero if that is not known."""
    batch = Batch(entries, rows=0, is_sparse=False)  # Only the ledger can find how many repeat.
    at_best = min(prices.lazy_step + prices.lookup, prices.dense_step)
    return StockFacts(
        is_small=prices.stock_step < _LEAST_GAIN + _MARGIN * at_best,
        is_too_dear=prices.gain(batch) <= 0,
        is_cheaper=prices.stock_step < _MARGIN * prices.dense_step,
    )

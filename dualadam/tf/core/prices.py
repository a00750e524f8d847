"""What each kind of step costs a table in TensorFlow, in modelled microseconds. See `ledger`."""

import math
from typing import NamedTuple

import tensorflow as tf

from dualadam import spec
from dualadam.ledger import Prices
from dualadam.spec.quadrature import Quadrature
from dualadam.spec.replay import Replay
from dualadam.tf._private.internals import copies_of, in_xla, unwrap
from dualadam.tf.core.variables import Variable


class StockCost(NamedTuple):
    """A stock step on a sparse gradient, in nanoseconds for each float32 element of the table."""

    in_graph: float
    in_xla: float


# Most are round figures from `python -m benchmarks keras_prices`. The prices of decay, of an eager
# call, of a lookup and of a flush's start are rougher.

# In nanoseconds for each float32 element.
_DECAY = 0.4  # the stock weight decay, outside XLA
_DENSE = 1.0  # our dense step, with its dense gradient
_ENTRY_BUFFER = 1.8  # of a looked-up vector, for each buffer that catching it up reads
_ROW_BUFFER = 3.5  # of a distinct row: gathering, catching up, updating and scattering one buffer
_FLUSH_BUFFER = 2.0
_REPLAYED_STEP = 3.0

# In microseconds.
_STOCK_STEP = 50
_DENSE_STEP = 100
_LAZY_TABLE = 40
_LAZY_OPTIMIZER = 130
_QUADRATURE = 100
_LOOKUP = 40
_EAGER_CALL = 400  # of one of our traced functions
_FLUSH = 3000

# From this size on, the allocator takes each temporary from the system, and its pages fault.
_FEWEST_FRESH_BYTES = 32 * 2**20
_FRESH = 2
# Nothing has been measured on a GPU. So that tables lean towards the stock step there, its passes
# count as fast as the fastest card's, and each of our many small ops as a launch.
_PASS_ON_GPU = 0.01
_FIXED_ON_GPU = 3


def prices_of(variable: Variable, rule: spec.Rule, stock: StockCost, share: float) -> Prices:
    """For the mode that is being traced. `share` is the table's part of the optimizer's price."""
    height, *rest = variable.shape
    size = tf.as_dtype(variable.dtype).size
    is_on_gpu = "GPU" in copies_of(unwrap(variable))[0].device
    row_pass = math.prod(rest) * size / 4 / 1000 * (_PASS_ON_GPU if is_on_gpu else 1)
    table_pass = height * row_pass
    fixed = _FIXED_ON_GPU if is_on_gpu else 1
    is_fresh = height * math.prod(rest) * size >= _FEWEST_FRESH_BYTES and not is_on_gpu
    fresh = _FRESH if is_fresh else 1

    if in_xla():
        stock_pass = stock.in_xla
    else:
        stock_pass = fresh * (stock.in_graph + (_DECAY if rule.weight_decay else 0))
    buffers = 1 + len(rule.moments())
    idle_steps = rule.idle_steps()
    row = row_pass * _ROW_BUFFER * buffers
    shared = _LAZY_OPTIMIZER + (_QUADRATURE if isinstance(idle_steps, Quadrature) else 0)
    call = _EAGER_CALL if tf.executing_eagerly() else 0
    lazy_step = fixed * (_LAZY_TABLE + share * (shared + call))
    lazy_step += height / idle_steps.unfused_period * row
    entry = row_pass * _ENTRY_BUFFER * buffers
    if isinstance(idle_steps, Replay):  # Each row takes every step, sooner or later.
        lazy_step += table_pass * _REPLAYED_STEP
        entry += row_pass * _REPLAYED_STEP * idle_steps.unfused_period
    # Under XLA, the stock step is fused too.
    dense_step = math.inf if in_xla() else fixed * _DENSE_STEP + table_pass * _DENSE * fresh
    flush = _FLUSH + table_pass * _FLUSH_BUFFER * buffers
    return Prices(
        stock_step=_STOCK_STEP + table_pass * stock_pass,
        sparse_step=math.inf,
        sparse_entry=0,
        dense_step=dense_step,
        gradient=0,  # The stock gradient is sparse too.
        gradient_entry=0,
        lazy_step=lazy_step,
        entry=entry,
        row=row,
        lookup=fixed * _LOOKUP + call,
        call=fixed * _LOOKUP + call,
        flush=flush,
        decision=0,
        comeback=flush,
        resumption=flush,  # A table comes back from a rest as it does from being away.
    )

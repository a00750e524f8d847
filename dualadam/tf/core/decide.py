"""Which step a table takes. This module chooses, and changes nothing.

In a graph, the choice is made once, as the step is traced. A lazy step then has a *gate*, through
which its table can still ask for a dense step at each call: see `table`.

A table is *exposed* if something could read its memory while rows are behind, without its hearing
of that in time. No step of an exposed table may leave a row behind.
"""

from typing import NamedTuple

from dualadam.decisions import (
    ALREADY_SPARSE,
    LAZY,
    NO_GAIN,
    NOT_LOOKED_UP,
    SMALL,
    Decision,
    Dense,
    Stock,
    as_stock,
)

ANY_DENSE = Dense("", is_avoidable=False)  # for a step that is not reported
DENSE_GRADIENT = Dense(
    "its gradient is dense, as it is with tied weights, LoRA, `recompute_grad` or a lookup in a "
    "loop. A regularizer makes it so too, except for Keras's L1, L2 and L1L2 in a graph without "
    "XLA, distribution, clipping or loss scaling (which mixed_float16 turns on)"
)
PENALIZED = Dense("its regularizer takes one pass over it at each step", is_avoidable=False)
CONSTRAINED = Dense("its constraint applies to it whole. Constrain the looked-up vectors instead")
AVERAGED = Dense("`use_ema` averages it whole. Average checkpoints instead")

# How rows that fell behind could be read unseen.
USED_DIRECTLY = Dense(
    "the `tf.function` that steps it also uses it whole, or has traced a lookup before the "
    "optimizer was built. For the second, call `optimizer.build(variables)` first"
)
EXPORTED = Dense("its step was traced by `get_concrete_function`, as for an export", False)
IN_DATASET = Dense("a `tf.data` pipeline reads it, which can happen at any time")
IN_EARLIER_DATASET = Dense(
    "a `tf.data` pipeline from before the optimizer reads some variable, which may be this one. "
    "If it is another, make the optimizer first"
)
ON_ANOTHER_THREAD = Dense("another thread has read it in the middle of a step")


class StockFacts(NamedTuple):
    """What matters only while the stock optimizer could still take the table."""

    is_small: bool = False
    objection: str | None = None  # why our step would not give the stock result, if it would not
    is_sparse: bool = False  # whether the stock step, too, touches only the rows of the batch
    is_too_dear: bool = False  # whether a lazy step is known to be no faster for this batch
    is_cheaper: bool = False  # than a dense step on our kernel


class Facts(NamedTuple):
    """All that a table's step depends on."""

    has_rows: bool  # whether its gradient is sparse, apart from a penalty
    was_looked_up: bool
    is_penalized: bool
    is_constrained: bool
    is_averaged: bool
    exposure: Dense | None  # how rows that fell behind could be read unseen, if they could
    stock: StockFacts | None


def decide(facts: Facts) -> Decision:
    dense = _why_dense(facts)
    stock = facts.stock
    if not stock:
        return dense or LAZY
    if stock.is_small:
        return as_stock(SMALL)
    if facts.has_rows and stock.objection:
        return Stock(stock.objection)
    if dense is PENALIZED:
        return PENALIZED
    if facts.has_rows and stock.is_sparse:
        return as_stock(ALREADY_SPARSE)
    # Its lookups were left direct because lazy steps are too dear, so that is the true cause.
    if stock.is_too_dear and dense in (None, USED_DIRECTLY):
        return as_stock(NO_GAIN) if stock.is_cheaper else NO_GAIN
    return as_stock(dense) if dense else LAZY


def _why_dense(facts: Facts) -> Dense | None:
    if not facts.has_rows:
        return DENSE_GRADIENT if facts.was_looked_up else NOT_LOOKED_UP
    if facts.exposure is EXPORTED:
        return EXPORTED
    if facts.is_constrained:
        return CONSTRAINED
    if facts.is_averaged:
        return AVERAGED
    return PENALIZED if facts.is_penalized else facts.exposure

"""Making a table plain where its ledger says that tracking does not pay, and bringing it back.

A table that has left is *away*, for many steps. During a long evaluation it only *rests*, until the
next step. Either way it is *absent*. Its time back in tracking is a *trial*, until that has paid.
"""

import math
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from dualadam.decisions import NO_GAIN, READ_OFTEN, Dense, Stock, as_stock
from dualadam.kernels.contract import cuda
from dualadam.ledger import Batch, Counts
from dualadam.torch._private import internals
from dualadam.torch._private.call_site import blame
from dualadam.torch.core.aliases import State
from dualadam.torch.core.backward import is_awaiting_backward
from dualadam.torch.core.registry import Registry
from dualadam.torch.core.table import Table

SAMPLE_EVERY = 32  # lookups that autograd records


class _Sample(NamedTuple):
    """One of those lookups."""

    node: "weakref.ref[Node]"
    counts: Counts  # Settling the ledger replaces this object, which voids the sample.
    backwards: int  # what it had counted when the sample was taken


_once_absent: Registry[Table] = Registry()
_samples: "weakref.WeakKeyDictionary[Table, _Sample]" = weakref.WeakKeyDictionary()


def all_absent() -> list[Table]:
    return [x for x in _once_absent.all() if x.state is State.PLAIN and not x.uses.given_up]


def book_calls(table: Table, operation: object, number: int = 1) -> None:
    """Count calls that we have intercepted, and let the table rest if there have been too many.

    A training lookup on the short path is no such call, since its own price covers it.
    """
    if not table.shared.is_stock:
        return  # A program with one of our classes may have no room for a dense gradient.
    trainer_id = table.trainer_id or threading.main_thread().ident
    if threading.get_ident() != trainer_id:
        return  # The timing of another thread's reads must not decide anything.
    if table.ledger.book_calls(number, table.state is State.BEHIND) and _may_rest(table):
        cause = f"{blame(operation)} read it so often that it was plain until the next step"
        table.step_aside(operation)
        table.note(left_to_torch_by=cause, flushed_by=cause)
        table.ledger.book_rest()
        _once_absent.add(table)


def _may_rest(table: Table) -> bool:
    """A replica may not, since it must take the same steps as the others to keep their bits."""
    is_busy = internals.is_in_backward() or cuda.is_capturing()
    may_be_plain = table.may_leave and not (table.is_checkpointed or is_busy)
    return may_be_plain and table.may_fall_behind and internals.is_alone()


def sample_lookup(table: Table, result: Tensor) -> None:
    """Called for one in `SAMPLE_EVERY` recorded lookups, to notice an evaluation without `no_grad`.

    If the graph of the last sample is gone, and no backward pass has run, they were mere calls.
    """
    counts = table.ledger.counts
    last = _samples.get(table)
    assert result.grad_fn
    _samples[table] = _Sample(weakref.ref(result.grad_fn), counts, counts.backwards)
    if not last or last.counts is not counts:
        return
    is_graph_gone = last.node() is None
    if is_graph_gone and last.backwards == counts.backwards:
        counts.lookups -= SAMPLE_EVERY
        book_calls(table, "embedding", SAMPLE_EVERY)


def review(table: Table) -> bool:
    """After a step: settle the ledger, and leave or come back. Returns whether the table did."""
    ledger = table.ledger
    if table.uses.away:
        # While DDP holds a table, all ranks must agree on when it is tried again.
        is_due = table.shared.steps >= ledger.returns_at and not table.uses.kept_by_ddp
        return is_due and come_back(table)
    has_other_ranks = not internals.is_alone()
    has_lost = ledger.settle(has_other_ranks)
    if not (table.may_leave and (has_lost or _cannot_gain(table, has_other_ranks))):
        return False
    if table.is_checkpointed and has_other_ranks:
        return False  # Only this rank knows which of its checkpoints have yet to be repeated.
    if any(map(is_awaiting_backward, list(table.checkpointed_nodes))):
        return False
    ledger.leave(table.shared.steps)
    _send_away(table, _step_while_away(table, has_other_ranks))
    return True


def _cannot_gain(table: Table, has_other_ranks: bool) -> bool:
    """For SGD on a sparse layer, one step tells. Other ranks may not have seen that gradient."""
    prices = table.ledger.prices
    is_sparse = table.ledger.batch.is_sparse and not has_other_ranks
    return bool(is_sparse and prices and prices.rules_out_sparse_gradients)


def leave_before_compiling(table: Table, lookups: Sequence[int], is_sparse: bool) -> bool:
    """Once compiled, a table cannot leave, so this judges it by the graph. Returns whether it left.

    `lookups` has the number of ids in each that trains. They are taken to be uniform.
    """
    prices = table.ledger.prices
    if not (prices and lookups and internals.is_alone()):
        return False
    entries = sum(lookups)
    height = len(table.param)
    distinct = -height * math.expm1(-entries / height)
    batch = Batch(entries, distinct, is_sparse)
    if prices.gain_when_compiled(batch, len(lookups)) > 0:
        return False
    table.note(looked_up=True)
    table.ledger.batch = batch
    table.keep_class()
    _send_away(table, as_stock(NO_GAIN) if prices.favours_stock(batch) else NO_GAIN)
    return True


def _send_away(table: Table, step: Dense | Stock) -> None:
    table.note(away=step)
    table.make_ordinary()
    table.tally.explain(step.cause)
    _once_absent.add(table)


def come_back(table: Table) -> bool:
    """Get a table ready to be tracked again, if it is away and may be. Returns whether it was."""
    if not (table.uses.away and table.may_leave) or table.is_checkpointed:
        return False
    table.note(away=None)
    table.start_next_step(table.uses.streak)
    table.ledger.come_back()
    return True


def _step_while_away(table: Table, has_other_ranks: bool) -> Dense | Stock:
    prices = table.ledger.prices
    batch = table.ledger.batch
    assert prices
    # Each operator of a recorded step is a call too, though it is no read between steps.
    recorded = table.recorder.effort.stock if table.recorder else None
    own_calls = recorded.operators * prices.call if recorded else 0
    is_read_often = prices.gain(batch) > own_calls
    reason = table.setback or (READ_OFTEN if is_read_often else NO_GAIN)
    needs_stock = isinstance(reason, Stock) or (has_other_ranks and table.shared.is_stock)
    return as_stock(reason) if needs_stock or prices.favours_stock(batch) else reason

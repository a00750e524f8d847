"""The ledger: whether a table gains from lazy steps, and when it is to stop or to try again.

Each table keeps an account in modelled microseconds. It is filled from counts and fixed prices, and
never from a clock, so a run takes the same steps each time.

A table that has lost more than it would cost to come back *leaves*: it becomes an ordinary tensor,
which costs nothing. It is tried again after a wait that grows with its loss, and that doubles until
a trial succeeds. This is the rule for renting or buying, so a wrong price or a change in the
program costs a bounded amount.

During a long evaluation a table only *rests*: it is an ordinary tensor until training goes on.
"""

import dataclasses
import math
from typing import NamedTuple

# A new table may lose the price of this many full steps, as by a few odd steps at the start.
_OPENING_CREDIT = 4
# A table keeps savings of up to this many full steps, so that old ones hide no lasting loss.
_MOST_CREDIT = 16
# In torch, a penalty and its gradient move about ten table-sized tensors. Our pass moves seven.
_GRADIENTS_PER_PENALTY = 3
# A dense step on a sparse gradient takes up to three times its price. That matters beside a stock
# step that keeps to the batch, and so has none of the same costs.
_MARGIN_OVER_SPARSE_STEP = 3
_WAIT_PER_LOSS = 100  # A table stays away for at least so many times as long as its trial has lost.
# Evaluations recur, so a table that has rested starts its next rest at this share of the price.
# A resting table cannot tell how long the reads go on, so now and then it waits for the full price.
_SHARE_AFTER_A_REST = 1 / 8
_RESTS_PER_FULL_WAIT = 8


class Batch(NamedTuple):
    """What one step's gradient holds."""

    entries: float  # ids, with their repeats
    rows: float  # distinct ids, or an upper bound
    is_sparse: bool  # whether the program has asked for a sparse gradient


class Prices(NamedTuple):
    """What things cost one table, in modelled microseconds. A step that is impossible is infinite.

    A *full step* is what the table would take as an ordinary tensor: the cheaper of the stock step
    and a dense step on our kernel.
    """

    stock_step: float
    sparse_step: float  # the stock step on a sparse gradient, to which each entry adds the next
    sparse_entry: float
    dense_step: float
    gradient: float  # the dense gradient of one lookup, to which each entry adds the next
    gradient_entry: float
    lazy_step: float  # to which each entry and each distinct row add the next two
    entry: float
    row: float
    lookup: float  # hearing of a lookup that trains, and of its backward pass
    call: float  # hearing of any other use
    flush: float
    decision: float  # a step that is not like the last one, and so is worked out anew
    comeback: float  # leaving, and being tracked again
    resumption: float  # taking up lazy steps after a rest
    compiled_lookup: float = 0  # what a lookup adds as an operator of a compiled graph

    def of_stock_step(self, batch: Batch) -> float:
        if not batch.is_sparse:
            return self.stock_step
        if self.sparse_step == math.inf:
            return self.stock_step + self.gradient
        return self.sparse_step + batch.entries * self.sparse_entry

    def of_dense_step(self, batch: Batch) -> float:
        if not batch.is_sparse:
            return self.dense_step
        margin = 1 if self.sparse_step == math.inf else _MARGIN_OVER_SPARSE_STEP
        return margin * (self.dense_step + self.gradient)

    def of_full_step(self, batch: Batch) -> float:
        return min(self.of_stock_step(batch), self.of_dense_step(batch))

    def favours_stock(self, batch: Batch, handicap: float = 0) -> bool:
        """Whether the stock step, with this added to its price, is the cheaper full step."""
        return self.of_stock_step(batch) + handicap <= self.of_dense_step(batch)

    def of_lazy_step(self, batch: Batch) -> float:
        return self.lazy_step + batch.entries * self.entry + batch.rows * self.row

    def of_dense_gradients(self, batch: Batch, lookups: float) -> float:
        if batch.is_sparse:
            return 0
        return lookups * self.gradient + batch.entries * self.gradient_entry

    def gain(self, batch: Batch, lookups: float = 1) -> float:
        """What a lazy step saves over a full one, with the lookups that lead to it."""
        spent = self.of_lazy_step(batch) + lookups * self.lookup
        return self.of_full_step(batch) + self.of_dense_gradients(batch, lookups) - spent

    def gain_when_compiled(self, batch: Batch, lookups: int) -> float:
        """The compiler makes its own dense gradient, with less work for each entry than torch."""
        unsaved = 0 if batch.is_sparse else batch.entries * self.gradient_entry
        return self.gain(batch, lookups) - unsaved - lookups * self.compiled_lookup

    def gain_beside_steps(self, counts: "Counts") -> float:
        """From the counts that are each rank's own. It is mostly negative."""
        saved = counts.penalties * _GRADIENTS_PER_PENALTY * self.gradient
        gradients = counts.repeats + min(counts.fills, counts.lazy_steps)
        spent = counts.decisions * self.decision + counts.calls * self.call
        spent += counts.passes * self.flush + gradients * self.gradient
        return saved - spent

    @property
    def rules_out_sparse_gradients(self) -> bool:
        """Whether the stock step on a sparse gradient is the cheaper one for any batch."""
        gains_with_few = self.gain(Batch(0, 0, is_sparse=True)) > 0
        return not gains_with_few and self.sparse_step < math.inf and self.sparse_entry < self.entry

    def most_entries(self, is_sparse: bool) -> float:
        """A batch with up to this many entries gains from a lazy step, even if none repeats."""
        at_none = self.gain(Batch(0, 0, is_sparse))
        return at_none / (self.entry + self.row)


@dataclasses.dataclass(slots=True)
class Counts:
    """What a table has done since its account was last settled."""

    lazy_steps: int = 0
    entries: int = 0  # of those steps
    rows: int = 0
    other_steps: int = 0  # each has cost a full step, and a decision too
    # The ranks of a job share the counts above. Those below are each rank's own.
    decisions: int = 0  # lazy steps that were worked out anew
    lookups: int = 0  # that autograd has recorded
    backwards: int = 0  # of those
    repeats: int = 0  # those lookups that a checkpoint has made again, which save no gradient
    calls: int = 0
    passes: int = 0  # over the whole table, as by a flush, besides that of a penalty
    penalties: int = 0  # each would have cost a plain table several dense gradients
    fills: int = 0  # row gradients that were made dense after all


class Ledger:
    """The account of one table. Its owner adds to `counts`, and calls `settle` now and then."""

    def __init__(self) -> None:
        self.counts = Counts()
        self.prices: Prices | None = None  # None for a table that is lazy whatever that costs
        self.batch = Batch(0, 0, is_sparse=False)  # a recent one
        self.returns_at = math.inf  # while the table is away, the step after which it is tried
        self._balance: float | None = None  # None until it is first settled
        self._wait = 0  # the length of its last absence, in steps
        self._rests = 0
        self._cost_of_calls = 0.0  # since the last step
        self._dearest_calls = 0.0  # the most that those have cost without leading to a rest
        self._first_call: Counts | None = None  # the counts before the first call since a step

    def book_calls(self, number: int, is_behind: bool) -> bool:
        """Returns whether the calls since the last step have cost enough for a rest.

        That costs one full step, the resumption, and a flush if the table is still behind.
        """
        counts = self.counts
        if self._first_call is None or self._first_call.lazy_steps != counts.lazy_steps:
            self._first_call = dataclasses.replace(counts)
            self._dearest_calls = max(self._dearest_calls, self._cost_of_calls)
        counts.calls += number
        prices = self.prices
        if not prices:
            return False
        spent = (counts.calls - self._first_call.calls) * prices.call
        saved = max(0, counts.lookups - self._first_call.lookups) * prices.gradient
        self._cost_of_calls = spent - saved
        flush = prices.flush if is_behind else 0
        limit = flush + prices.of_full_step(self.batch) + prices.resumption
        if self._rests % _RESTS_PER_FULL_WAIT:
            early = max(_SHARE_AFTER_A_REST * limit, 2 * self._dearest_calls)
            limit = min(limit, early)
        return self._cost_of_calls > limit

    def book_rest(self) -> None:
        """The first is free: many programs evaluate before lazy steps could have paid for that."""
        if not self._rests:
            self.counts.calls = self.counts.passes = 0
        self._rests += 1
        self._cost_of_calls = 0

    def settle(self, has_other_ranks: bool) -> bool:
        """Book the counts. Returns whether the table has lost enough to leave."""
        counts = self.counts
        prices = self.prices
        self._start_counting()
        if not prices:
            return False
        steps = counts.lazy_steps + counts.other_steps
        change = -counts.other_steps * prices.decision
        if counts.lazy_steps:
            entries = counts.entries / counts.lazy_steps
            self.batch = Batch(entries, counts.rows / counts.lazy_steps, self.batch.is_sparse)
            lookups = 1 if has_other_ranks else max(1, counts.lookups / steps)
            change += counts.lazy_steps * prices.gain(self.batch, lookups)
        if not has_other_ranks:
            change += prices.gain_beside_steps(counts)

        full_step = prices.of_full_step(self.batch)
        if self._balance is None:
            self._balance = _OPENING_CREDIT * full_step
        self._balance += change
        most = _MOST_CREDIT * full_step + 2 * prices.comeback
        if self._balance >= most:
            self._balance = most
            self._wait = 0  # its trial has succeeded
        return self._balance < -prices.comeback

    def leave(self, step: int) -> None:
        """Work out when the table is to be tried again. `step` is the number of the latest."""
        assert self.prices
        assert self._balance is not None
        loss = self.prices.comeback - self._balance
        fair_wait = math.ceil(_WAIT_PER_LOSS * loss / self.prices.of_full_step(self.batch))
        self._wait = max(2 * self._wait, fair_wait)
        self.returns_at = step + self._wait

    def open_anew(self) -> None:
        """The table is to take lazy steps in another way, which gets the credit of a new table."""
        self._start_counting()
        self._balance = None

    def come_back(self) -> None:
        self._start_counting()
        self.returns_at = math.inf
        self._balance = 0

    def _start_counting(self) -> None:
        self.counts = Counts()
        self._first_call = None

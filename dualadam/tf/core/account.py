"""Keeping a table's ledger, although Python does not see what the steps within a graph do.

A lazy step adds its batch to a variable of counts. Now and then, a *review* reads that variable and
settles the ledger. A table that leaves closes its gate, so its steps in the same graph stop
being lazy.
"""

import numpy as np
import tensorflow as tf

from dualadam.decisions import NO_GAIN, READ_OFTEN, Dense
from dualadam.ledger import Ledger, Prices
from dualadam.tf._private import internals
from dualadam.tf.core.variables import (
    Variable,
    assign_now,
    new_variable,
    on_each_copy,
    read,
    read_now,
    write,
)

# In calls of a step. The first reviews come sooner, since a covering batch shows at once.
_LONGEST_BETWEEN_REVIEWS = 32


class Account:
    def __init__(self, table: Variable, prices: Prices) -> None:
        self.ledger = Ledger()
        self.ledger.prices = prices
        # While the ledger keeps the table from lazy steps, this holds the cause.
        self.away: Dense | None = None
        self._counts = new_variable(np.zeros(3, np.int64), table)  # lazy steps, entries and rows
        self._has_other_workers = internals.has_other_workers(table)
        self._calls = 0
        self._between_reviews = 1
        self._next_review = 1

    def trace_counting(self, is_lazy: tf.Tensor, entries: tf.Tensor, rows: tf.Tensor) -> None:
        counts = self._counts
        step = tf.cast(is_lazy, tf.int64) * tf.cast(tf.stack([1, entries, rows]), tf.int64)
        on_each_copy(counts, lambda: write(counts, None, read(counts) + step))

    def book_flush(self) -> None:
        self.ledger.counts.passes += 1
        if not self._has_other_workers:  # All workers must hold their reviews at the same steps.
            self._next_review = self._calls

    def book_lookup(self) -> bool:
        """For one outside a step. Returns whether those since the last step are worth a rest."""
        return self.ledger.book_calls(1, is_behind=True)

    def before_step(self) -> None:
        """Work out whether the table is `away` for the coming call of a step."""
        if self.away:
            if self._calls >= self.ledger.returns_at:
                self._come_back()
        elif self._calls >= self._next_review:
            self._review()
        self._calls += 1
        self.ledger.counts.lazy_steps += 1  # This ends a run of lookups. The review corrects it.

    def _come_back(self) -> None:
        self.ledger.come_back()
        self.away = None
        self._between_reviews = 1
        self._next_review = self._calls + 1

    def _review(self) -> None:
        ledger = self.ledger
        counts = ledger.counts
        counts.lazy_steps, counts.entries, counts.rows = read_now(self._counts).tolist()
        assign_now(self._counts, 0)
        self._next_review = self._calls + self._between_reviews
        self._between_reviews = min(2 * self._between_reviews, _LONGEST_BETWEEN_REVIEWS)
        if ledger.settle(self._has_other_workers):
            assert ledger.prices
            ledger.leave(self._calls)
            self.away = READ_OFTEN if ledger.prices.gain(ledger.batch) > 0 else NO_GAIN

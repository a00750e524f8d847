"""`Hearing`, a base class of `Table`: its lookups so far, and the uses of all its rows.

The next step's decision goes by these `uses`.
"""

import weakref
from collections.abc import Sequence
from typing import Self

from torch import Tensor
from torch.autograd.graph import Node

from dualadam.decisions import Dense, Stock
from dualadam.torch._private import dispatch, internals
from dualadam.torch._private.call_site import blame
from dualadam.torch.core.aliases import State
from dualadam.torch.core.decide import Uses
from dualadam.torch.core.shared import Shared
from dualadam.torch.core.tracking import Tracking

_PASSES_PER_PENALTY = 5  # Computing one for all rows takes as long as so many flushes.


class Hearing(Tracking):
    """Notes what the program does with a table, and flushes where that needs all its rows."""

    def __init__(self, param: Tensor, shared: Shared[Self]) -> None:
        super().__init__(param, shared)
        self.uses = Uses()
        self.is_checkpointed = False
        self.checkpointed_nodes: weakref.WeakSet[Node] = weakref.WeakSet()
        self.flushing_operator: dispatch.Operator | None = None  # the latest one to flush it
        self._keeps_class = False
        self._call: object = None  # the function that the user is calling on it, for messages

    def note(self, **changes: str | int | Dense | Stock | None) -> None:
        """Change these fields of `uses`."""
        with self.lock:
            uses = self.uses._replace(**changes)  # type: ignore[arg-type]
            if uses != self.uses:
                self.uses = uses
                self.tally.is_a_table |= bool(uses.looked_up)
                self.unsettle()

    def note_lookup(self, trains: bool) -> None:
        """`trains` says that autograd records the lookup, so that a step is likely to follow.

        Another thread may be reading a state dict. Its tensors are tracked again this early so that
        an operation that is under way on one of them seldom makes the step dense.
        """
        if not self.uses.looked_up:
            self.note(looked_up=True)
        if trains and self.aliases.are_handed_out:
            with self.lock:
                self.aliases.take_back(self)

    def note_dense_gradient(self, cause: str) -> None:
        self.note(differentiated_by=self.uses.differentiated_by or cause)

    def book_fill(self, has_penalty: bool) -> None:
        """Its row gradient has been made dense, perhaps after the step that it served."""
        self.ledger.counts.fills += 1
        self.ledger.counts.passes += _PASSES_PER_PENALTY * has_penalty

    def note_whole_use(self, cause: str) -> None:
        self.note(differentiated_by=self.uses.differentiated_by or cause, is_used_whole=True)

    def note_large_lookup(self, operation: object, vectors: int) -> None:
        """It is left to torch, whose dense gradient is the smaller one."""
        cause = f"{blame(operation)} looks up {vectors:,} ids in its {len(self.param):,} rows"
        self.note(left_to_torch_by=cause)

    def keep_class(self) -> None:
        """If it changed now, torch.compile would compile again, which a program may forbid."""
        self._keeps_class = True

    def note_checkpoint(self, node: Node | None = None) -> None:
        """It is being looked up within a checkpoint. `node` is that of a row gradient.

        A checkpoint insists that the repetition of a lookup saves the same tensors. So the table
        may leave only when no such node awaits its backward pass. And it never comes back, since
        it hears of no lookup while it is plain.
        """
        self.is_checkpointed = True
        if node:
            self.checkpointed_nodes.add(node)
            self.ledger.counts.repeats += internals.is_in_backward()

    def note_call(self, function: object) -> None:
        """The user is calling this on it, or None once that has ended."""
        self._call = function

    def judge(self, has_rows: bool) -> None:
        """Tell from its gradient whether it is looked up, if that can be told yet.

        A gradient that no use explains tells nothing: checkpoint tools step on zeros of their own.
        """
        if has_rows:
            self.note(looked_up=True)
        elif self.uses.looked_up is None and self.uses.differentiated_by:
            self.note(looked_up=False, dense_for_good=self.uses.differentiated_by)
            self.stop_tracking()

    def start_next_step(self, streak: int) -> None:
        self.uses = self.uses.for_next_step(streak)

    # Uses of all its rows.

    def keep_handle(self, tensor: Tensor, handle: object) -> None:
        """Keep alive what compiled code needs of one of its tensors."""
        self.aliases.handles[id(tensor)] = handle
        self._keeps_class = True

    def hand_out(self, tensor: Tensor) -> None:
        """For a state dict: flush, and make this slot or alias ordinary until training goes on."""
        self.flush("state_dict")
        self.unsettle()
        self.aliases.hand_out(tensor)

    def flush(self, operation: object, may_write: bool = True) -> None:
        """Make every row current for `operation`, which `report()` names if training goes on."""
        if self.state is State.BEHIND:
            self.note(flushed_by=f"{blame(self._call or operation)} uses it whole")
            self.flushing_operator = operation if isinstance(operation, dispatch.Operator) else None
            if self.recorder:
                self.recorder.close(is_flush=True)
            if self._with_rows_behind():
                self.tally.count_flush()
            self.forget_last_step()
        if may_write:
            self.before_write()

    def find_exposure(self, tensors: Sequence[Tensor]) -> str | None:
        """How the parameter and these slots could be read unseen, if they could."""
        if self.aliases.are_handed_out:
            self.aliases.take_back(self)
        return self.aliases.find_exposure(tensors, may_collect=not self.uses.streak)

"""The engine behind an optimizer whose step is none of our rules, so that its steps are recorded.

The optimizer's own code takes every step. This only chooses the tables, and keeps their accounts.
"""

from collections.abc import Mapping

from dualadam.torch._private import dispatch, internals
from dualadam.torch.core.groups import Group
from dualadam.torch.core.prices import RECORDED_EFFORT, Effort
from dualadam.torch.core.table import Table, table_of
from dualadam.torch.engine.matching import objection_to
from dualadam.torch.engine.methods import innermost
from dualadam.torch.engine.stock_engine import HasGroups, StockEngine, closure_of, why_ruled_out
from dualadam.torch.features.recording.recorder import Recorder
from dualadam.torch.gradients.row_gradient import RowGradient

_SHARDED = "it is sharded, and only the steps of a whole table can be recorded"
_ANOTHER_HAS_IT = "another optimizer tracks it"


class RecordingEngine(StockEngine):
    def __init__(self, optimizer: HasGroups) -> None:
        super().__init__(optimizer)
        self._name = type(optimizer).__name__
        # A wrapper gets its inner optimizer after its own `__init__`, so only a step can tell.
        self._has_stepped = False
        self._is_a_wrapper = False

    def options(self, group: Group) -> Mapping[str, object]:
        raise ValueError(
            f"dualadam does not know what the state of {self._name} means. Give the table to Adam, "
            "AdamW, Adamax, Adagrad, RMSprop, SGD or SparseAdam."
        )

    def effort(self, group: Group) -> Effort:
        return RECORDED_EFFORT

    def follow(self, table: Table, group: Group) -> None:
        self._note_if_given_up(table)
        may_be_the_inner_ones = not self._has_stepped and table_of(table.whole) not in (None, table)
        if self._is_a_wrapper or may_be_the_inner_ones:
            table.release()
            table.tally.explain(why_ruled_out(table) or _ANOTHER_HAS_IT)
            return
        ruled_out = why_ruled_out(table)
        objection = _SHARDED if table.param is not table.whole else objection_to(table, {})
        if not (ruled_out or objection):
            if not table.recorder:
                table.tally.explain(None)
                table.record_with(Recorder(table))
            return
        table.make_ordinary()
        table.tally.explain(ruled_out or objection)
        if objection and self._has_stepped and table.place.in_embedding_layer and not ruled_out:
            self._note_fallback(table, objection)

    def before_step(
        self, args: tuple[object, ...], kwargs: dict[str, object], is_compiled: bool
    ) -> None:
        self._begin_step()
        self.stopwatch.counts_closure |= closure_of(args, kwargs) is not None
        if not self._has_stepped:
            self._has_stepped = True
            optimizer = self._optimizer()
            self._is_a_wrapper = innermost(optimizer) != [optimizer]
            self.follow_anew()
        self.start()
        self._without_harm(self._drop_unfit)

    def after_step(self) -> None:
        self.awaits_after_step = False
        self._without_harm(self._drop_unfit)  # A closure has only now given the gradients.
        for table in self._left_to_torch():
            if table.whole.grad is not None:
                table.tally.count_stock_step()
        self._without_harm(self._after_recorded_step)
        self._review_if_due()
        if not self._recorded:
            self._start_idling(self._left_to_torch(), refusing_sparse=set())
        self.stopwatch.stop()

    def _left_to_torch(self) -> list[Table]:
        """A recorder counts its table's steps, and a wrapper's inner optimizer those of its own."""
        return [x for x in self.tables.values() if not (x.recorder or table_of(x.whole))]

    def _drop_unfit(self) -> None:
        """Follow anew if a table has turned out not to be one, or has changed."""
        has_changed = False
        with self.lock, dispatch.no_torch_function():
            for table in self._recorded:
                grad = internals.get_grad(table.param)
                if grad is None:
                    table.stop_tracking_if_frozen()
                else:
                    table.judge(has_rows=isinstance(grad, RowGradient) or grad.is_sparse)
                if not table.recorder or why_ruled_out(table) or objection_to(table, {}):
                    has_changed = True
            if has_changed:
                self.follow_anew()
                self._update()

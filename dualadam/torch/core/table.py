"""`Table`, which owns one parameter of an optimizer. No other code writes its attributes.

Its base classes keep the tensors and their rows, in `tracking`, and what the program has done with
them, in `hearing`. This part has what the optimizer tells it: its options, its steps, and when to
let go.

A table is *steady* from the end of an ordinary step until it hears of anything new. While it is,
its decision holds, and its lookups, its gradient and its step take the *short path*.

It also holds two sets of counts, to which other code adds: its ledger's, and its `tally`.
"""

import dataclasses
import math
import operator
import weakref
from typing import Self

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from dualadam.decisions import Decision, Dense, Lazy, Stock
from dualadam.ledger import Prices
from dualadam.torch._private import dispatch, dtensors, internals, memory
from dualadam.torch.core.aliases import (
    LINK,
    State,
    can_track,
    link_of,
    make_plain,
    plain,
)
from dualadam.torch.core.binding import Binding
from dualadam.torch.core.decide import lasts
from dualadam.torch.core.groups import Settings
from dualadam.torch.core.hearing import Hearing
from dualadam.torch.core.shared import Place, Recorder, Shared
from dualadam.torch.core.tracking import tracked
from dualadam.torch.gradients import guard
from dualadam.torch.gradients.row_gradient import RowGradient


class Table(Hearing):
    """One parameter of an optimizer.

    Callers hold `lock`, within `dispatch.no_torch_function`. They need not for the `note` methods,
    or for those that make the table plain.

    `whole` is the user's tensor, and `param` the one to update. They are the same, unless `whole`
    is a DTensor and `param` its local tensor.
    """

    def __init__(self, whole: Tensor, shared: "Shared[Self]") -> None:
        self.whole = whole
        super().__init__(dtensors.local(whole), shared)
        self.reference = weakref.ref(self)  # for gradients and graphs, which may outlive it
        self.place = Place()
        self.decision: Lazy | Dense | None = None  # of the latest step
        self.is_capturable = False  # whether its options put its clocks on the device

        # What tracking it costs.
        self.most_vectors = math.inf  # a lookup of this many takes less room as a dense gradient
        self.setback: Dense | Stock | None = None  # why its latest step gained nothing, if so

        self.realigned_at = -math.inf  # the latest step at which the ranks had read differently
        self._guard: RemovableHandle | None = None

    def _take(self, param: Tensor) -> None:
        super()._take(param)
        self.binding: Binding | None = None
        # Where `param` begins in `whole`.
        corner = dtensors.corner(self.whole) if param is not self.whole else ()
        self.first_row = corner[0] if corner else 0
        self.first_element = sum(map(operator.mul, corner, self.whole.stride())) if corner else 0

    @property
    def label(self) -> str:
        """How messages refer to it."""
        return f"parameter {self.place.name}"

    @property
    def gradient(self) -> Tensor:
        """For a table that is known to have one."""
        grad = internals.get_grad(self.param)
        if grad is None:  # a DTensor's local tensor has one only within our step
            grad = self.whole.grad
        assert grad is not None
        return grad

    @property
    def gives_row_gradients(self) -> bool:
        """A row gradient is summed in float32, so in half precision it would not match torch's."""
        is_matched = not self.shared.is_stock or self.param.dtype in (torch.float32, torch.float64)
        return self.wants_row_gradients and is_matched

    @property
    def replaces_sparse_gradients(self) -> bool:
        """Whether even a layer with `sparse=True` is to give a row gradient."""
        return self.wants_row_gradients and not self.shared.is_stock

    @property
    def may_leave(self) -> bool:
        """Whether its ledger may make it plain, or track it again."""
        return self.param is self.whole and not (self._keeps_class or self.uses.given_up)

    # What the optimizer tells it.

    def put_at(self, place: Place) -> None:
        if place != self.place:
            if self.place.is_small and not place.is_small:
                self.tally.explain(None)
            self.place = place
            self.tally.name = place.name
            self.tally.is_a_table |= place.in_embedding_layer
            self.tally.is_small = place.is_small
            self.unsettle()

    def set_prices(self, prices: Prices | None) -> None:
        """None if it is to be lazy whatever that costs."""
        self.ledger.prices = prices
        self.most_vectors = len(self.param) if prices else math.inf

    def follow(self, settings: Settings) -> None:
        """Act on the group's options as they are now."""
        catch_up = settings.rule.catch_up
        if not (catch_up and settings.auto_sparse) or settings.kernel.capturable:
            self.note(away=None)  # these options leave its ledger no say
        if self.uses.given_up or self.uses.away:
            return
        if catch_up:
            self.shared.features.guard_borders()
        self.wants_row_gradients = settings.auto_sparse
        self.may_fall_behind = catch_up
        self.is_capturable = settings.kernel.capturable
        if not settings.auto_sparse or self.uses.looked_up is False:
            return
        if catch_up and self.place.is_small:
            self.stop_tracking()
        elif self.state is State.PLAIN:
            self.track()

    def record_with(self, recorder: Recorder) -> None:
        """Until `stop_recording` or `release`, let the program's own code step it."""
        self.forget_state()
        self.before_write()
        self.recorder = recorder
        self.wants_row_gradients = self.may_fall_behind = True
        self.track()

    def stop_recording(self) -> None:
        self.forget_last_step()
        self.keep_only([x for x in self.aliases.tracked() if memory.is_alias(plain(x), self.param)])
        self.recorder = None

    def _drop_recorder(self) -> None:
        if self.recorder:
            self.recorder.release()
            self.aliases.forget_companions()
        self.recorder = None

    def track(self) -> None:
        """Listen to the parameter, if it could be a table."""
        param = self.param
        if self.uses.given_up or self.uses.away or param is not self.whole:
            return  # a sharded layer gives row gradients by itself
        is_trained = param.requires_grad and param.is_leaf  # a differentiable step makes it no leaf
        if is_trained and param.dim() and can_track(param) and self.state is State.PLAIN:
            self.shared.features.guard_borders()
            self.guard()
            self._move_to(State.CURRENT)

    def guard(self) -> None:
        if not self._guard and self.param is self.whole:
            self._guard = guard.add(self.param)

    def follow_local_tensor(self) -> None:
        """FSDP, and moving a model, may give a DTensor another one."""
        param = dtensors.local(self.whole)
        if param is not self.param:
            self.release()
            self._take(param)

    def realign(self) -> None:
        """Some rank has caught rows up alone, as by saving. If all flush now, all get its bits."""
        make_current(self.param, "another rank")
        self.history_of_reads = 0
        self.realigned_at = self.shared.steps

    # Steps.

    def after_step(self, decision: Lazy | Dense, binding: Binding) -> None:
        """Book a step that was decided anew, and become steady if the next can be the same."""
        settings = binding.settings
        self.decision = decision
        self.binding = dataclasses.replace(binding, new_state={}) if binding.new_state else binding
        self.tally.kernel = binding.executor.name
        if settings.rule.catch_up or settings.auto_sparse:
            self._book_new_step(decision)
            self.ledger.counts.penalties += binding.form.is_penalized

        is_ordinary = not (binding.form.is_penalized or settings.kernel.capturable)
        # Only the fused kernels go by an operand's record, and need none of its tensors.
        needs_no_slots = binding.executor.name != "eager" and self.param is self.whole
        if is_ordinary and needs_no_slots and lasts(decision, self.uses):
            self.steady_link = vars(self.param).get(LINK)
            self.gather = None if self.is_replicated else binding.gather
            self.is_steady = True

    def _book_new_step(self, decision: Decision) -> None:
        """For a step that was decided anew. `Step.finish` counts the batch of a lazy one."""
        counts = self.ledger.counts
        flushed_by = self.uses.flushed_by
        if isinstance(decision, Lazy):
            counts.decisions += 1
            # After a lazy step, a dense gradient can only mean that the last step's was read.
            cause = flushed_by or self.uses.differentiated_by
            self.setback = Dense(cause) if cause else None
            visited_whole = bool(flushed_by)
        else:
            counts.other_steps += 1
            self.setback = decision
            visited_whole = decision.is_avoidable
        if self.ledger.prices:
            self.shared.ask_for_review()
        self.start_next_step(streak=self.uses.streak + 1 if visited_whole else 0)

    def book_recorded_step(self, decision: Decision, rows: int) -> None:
        """`rows` is the size of the batch of a lazy step."""
        counts = self.ledger.counts
        if isinstance(decision, Lazy):
            counts.lazy_steps += 1
            counts.entries += rows
            counts.rows += rows
        if isinstance(decision, Lazy) and not self.uses.flushed_by:
            self.setback = None
            self.start_next_step(streak=0)
        else:
            self._book_new_step(decision)

    # Letting go. These flush any rows that are behind, and differ in what goes and for how long.
    #
    #   forget_last_step, forget_graphs, forget_state    stay tracked, and let go of the slots
    #   step_aside, give_way, stop_tracking              plain until the next step
    #   release, release_for_swap, make_ordinary         plain until the optimizer follows it again
    #   pause                                            the same, and compiled code stays valid
    #   give_up                                          plain for good

    def forget_state(self) -> None:
        """Flush, and forget all about the slots, which are about to be replaced."""
        self.forget_graphs()
        self.unsettle()
        self.binding = None

    def step_aside(self, operation: object) -> None:
        """Flush, and be plain until the next step, for whatever keeps the table's memory."""
        if self.may_fall_behind:  # if not, it is always current, and its row gradients matter
            with self.lock, dispatch.no_torch_function():
                self.flush(operation)
                self._move_to(State.PLAIN)

    def stop_tracking_if_frozen(self) -> None:
        if not (self.uses.looked_up or self.param.requires_grad):
            self.stop_tracking()

    def give_up(self, cause: str) -> None:
        """Leave the parameter plain for good, with dense steps."""
        self.note(given_up=cause)
        self.tally.explain(cause)
        self.wants_row_gradients = self.may_fall_behind = False
        self.stop_tracking()
        self._drop_recorder()

    def release(self) -> None:
        """Leave the parameter as if it had never met the optimizer."""
        if self._guard:
            self._guard.remove()
        self._guard = None
        self.unsettle()
        self.binding = None
        self.wants_row_gradients = self.may_fall_behind = False
        self.stop_tracking()
        self._drop_recorder()

    def release_for_swap(self) -> None:
        """torch cannot swap a tracked alias, and a swap cuts the guard off."""
        if self.may_fall_behind:  # if not, its row gradients matter
            self.release()
            internals.drop_empty_accumulation_hooks(self.param)

    def make_ordinary(self) -> None:
        """Release the parameter, and give it an ordinary gradient too."""
        self.release()
        grad = self.whole.grad
        if isinstance(grad, RowGradient):
            self.whole.grad = grad.to_dense()

    def pause(self, decision: Stock) -> None:
        """Be ordinary for one stock step. Compiled code stays valid until `unpause`."""
        self._is_paused = self.wants_row_gradients
        self.make_ordinary()
        self._book_new_step(decision)

    def unpause(self) -> None:
        self._is_paused = False


def all_tracked() -> list[Table]:
    return [table for table in tracked.all() if isinstance(table, Table)]


def table_of(tensor: object) -> Table | None:
    """The table that tracks this parameter, slot or alias."""
    link = link_of(tensor)
    return link.owner if link and isinstance(link.owner, Table) else None


def make_current(tensor: Tensor, operation: object) -> None:
    """Flush the table that `tensor` belongs to, if any."""
    link = link_of(tensor)
    table = table_of(tensor)
    if link and table:
        with table.lock, dispatch.no_torch_function():
            table.flush(operation)
            if link.memory is not None:  # `swap_tensors` moved it out of its table's sight
                make_plain(tensor)

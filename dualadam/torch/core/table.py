"""`Table`, which owns one parameter of an optimizer. No other code writes its attributes.

A lazy step updates the rows in the batch. Under catch-up it leaves the others *behind*. A lookup
*catches up* its own rows, by applying the steps that they missed. Any other use *flushes* the
table, which catches up all of them.

Its `state` says what its tensors are: PLAIN, CURRENT or BEHIND. `aliases.State` explains these.

A table is *steady* from the end of an ordinary step until it hears of anything new. While it is,
its decision holds, and its lookups, its gradient and its step take the *short path*.

It also holds two sets of counts, to which other code adds: its ledger's, and its `tally`.
"""

import dataclasses
import math
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from dualadam.decisions import Decision, Dense, Lazy, Stock
from dualadam.kernels.contract import cuda, records
from dualadam.kernels.contract.executor import Executor, Gather, Operand
from dualadam.ledger import Ledger, Prices
from dualadam.torch._private import dispatch, dtensors, internals
from dualadam.torch._private.call_site import blame
from dualadam.torch.core.aliases import (
    LINK,
    Aliases,
    State,
    can_track,
    link_of,
    make_plain,
    plain,
)
from dualadam.torch.core.binding import Binding
from dualadam.torch.core.decide import Uses, lasts
from dualadam.torch.core.groups import Settings
from dualadam.torch.core.last_step import LastStep
from dualadam.torch.core.registry import Registry
from dualadam.torch.core.report import Tally
from dualadam.torch.core.shared import Place, Recorder, Shared, Watcher
from dualadam.torch.gradients import guard
from dualadam.torch.gradients.row_gradient import RowGradient

Result = TypeVar("Result")
_PASSES_PER_PENALTY = 5  # Computing one for all rows takes as long as so many flushes.
_ALL_ROWS = -1  # stands for a flush in the hash of reads


class Table:
    """One parameter of an optimizer.

    Callers hold `lock`, within `dispatch.no_torch_function`. They need not for the `note` methods,
    or for those that make the table plain.

    `whole` is the user's tensor, and `param` the one to update. They are the same, unless `whole`
    is a DTensor and `param` its local tensor.
    """

    def __init__(self, whole: Tensor, shared: "Shared[Table]") -> None:
        self.whole = whole
        self.shared = shared
        self.lock = shared.lock
        self.reference = weakref.ref(self)  # for gradients and graphs, which may outlive it
        self.place = Place()
        self.uses = Uses()
        self.tally = Tally()  # for the report. Nothing here reads it

        # What tracking it costs.
        self.ledger = Ledger()
        self.most_vectors = math.inf  # a lookup of this many takes less room as a dense gradient
        self._keeps_class = False
        self.setback: Dense | Stock | None = None  # why its latest step gained nothing, if so

        # What its options ask for.
        self.wants_row_gradients = False
        self.may_fall_behind = False
        self.is_capturable = False  # whether its clocks are on the device

        # The short path.
        self.is_steady = False
        self.decision: Lazy | Dense | None = None  # of the latest step
        self.link: object = None  # the parameter's `Link` then, which `swap_tensors` can replace
        self.gather: Gather | None = None
        self.is_unobserved = False  # whether no hook on its autograd node expects its gradient
        self.trainer_id: int | None = None  # of the thread of the latest forward pass
        self._trainer: threading.Thread | None = None

        self.is_replicated = False  # whether other ranks hold copies, which must keep the same bits
        self.history_of_reads = 0  # if so, a hash of the rows that were caught up outside steps
        self.realigned_at = -math.inf  # the latest step at which the ranks' hashes differed
        self.watcher: Watcher | None = None
        self.recorder: Recorder | None = None  # It takes the steps, in the place of a rule.
        self.flushing_operator: dispatch.Operator | None = None  # the latest one to flush it
        self._guard: RemovableHandle | None = None
        self._call: object = None  # the function that the user is calling on it, for messages
        self._is_paused = False  # whether it is plain only for the length of a stock step
        self._displaced: Table | None = None  # another optimizer's, which had the parameter
        self._take(dtensors.local(whole))

    def _take(self, param: Tensor) -> None:
        self.param = param
        self.aliases = Aliases(param, self.shared.class_for)
        self.state = State.PLAIN
        self.binding: Binding | None = None
        self.last_step: LastStep | None = None
        # Under `capturable`, the step that a CUDA graph would repeat. It outlasts a flush.
        self.for_graphs: LastStep | None = None
        self.stream: torch.cuda.Stream | None = None  # the last one to work on the table
        self._is_viewed = False  # whether a view of some rows was made since the last step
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

    def follow_device(self) -> None:
        """Called when tracking starts, and when the parameter may have moved to another device."""
        if self.state is not State.PLAIN and cuda.is_gpu(self.param.device):
            self.shared.features.watch_graphs(self)

    def follow_local_tensor(self) -> None:
        """FSDP, and moving a model, may give a DTensor another one."""
        param = dtensors.local(self.whole)
        if param is not self.param:
            self.release()
            self._take(param)

    def watch(self, watcher: Watcher) -> None:
        self.watcher = watcher

    def replicate(self, has_other_ranks: bool) -> None:
        if has_other_ranks != self.is_replicated:
            self.is_replicated = has_other_ranks
            self.unsettle()

    def realign(self) -> None:
        """Some rank has caught rows up alone, as by saving. If all flush now, all get its bits."""
        make_current(self.param, "another rank")
        self.history_of_reads = 0
        self.realigned_at = self.shared.steps

    # What it hears of the program.

    def unsettle(self) -> None:
        """Leave the short path, so that the next step decides anew."""
        if self.is_steady:
            self.shared.drop_step()
        self.is_steady = False
        self.is_unobserved = False
        self.gather = self.link = None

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
        an operation that is under way on one of them has ended before the step takes its memory.
        """
        if not self.uses.looked_up:
            self.note(looked_up=True)
        if trains and self.aliases.handed_out_to:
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
        """Something relies on its staying tracked, or plain.

        torch.compile would compile again, which a program may forbid. A checkpoint would find that
        the repetition of a lookup saves other tensors.
        """
        self._keeps_class = True

    def note_observers(self, has_any: bool) -> None:
        self.is_unobserved = not has_any

    def note_view(self) -> None:
        """A view of some rows is an ordinary tensor, so none can fall behind while it is kept."""
        self._is_viewed = True
        self.unsettle()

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

    # Reading.

    def read_rows(
        self, ids: Tensor, read: Callable[[], Result], trains: bool, writes: bool = False
    ) -> Result:
        """`read()`, which touches only the rows `ids`. `trains` says that autograd records it."""
        if self.may_fall_behind:
            self.take_turn()
        thread = threading.current_thread()
        # On a GPU, backward and its hooks run on a thread of autograd's, which is no bystander.
        in_backward = internals.is_in_backward()
        if trains and not in_backward:
            self._trainer = thread
            self.trainer_id = thread.ident
        if self.recorder:
            self.recorder.close(is_flush=False)
        last_step = self._with_rows_behind()
        if not last_step:
            return read()
        ids = ids.long().contiguous()
        trainer = self._trainer or threading.main_thread()
        is_bystander = not (trains or in_backward or thread is trainer or not trainer.is_alive())
        if (is_bystander or self.is_replicated) and not writes:
            # Catching a row up in two legs changes its last bits. Neither the timing of a thread
            # that only reads nor one rank's batch may do that to the training.
            return last_step.read_without_a_trace(ids, read)
        last_step.catch_up(ids)
        if self.is_replicated:
            self._note_read(int(ids.sum()))
        return read()

    def note_fresh(self, rows: Tensor) -> None:
        """Within `read_rows`: the gradient will have these ids, so the step need not catch up."""
        if self.last_step and self.last_step.operand.lag:
            self.last_step.operand.lag.fresh_ids = rows

    def catch_up_all(self) -> dict[float, float] | None:
        """Catch up every row, and stay on the dispatcher.

        Returns those norms of the weight that came for free, or None if no row was behind.
        """
        self.take_turn()
        last_step = self._with_rows_behind()
        if not last_step:
            return None
        self.unsettle()
        norms = last_step.measure()
        self._note_read(_ALL_ROWS)
        if not last_step.operand.plan.penalized:  # a penalty's pass is part of its step
            self.ledger.counts.passes += 1
            self.tally.count_flush()
        return norms

    def alias(self, tensor: Tensor, detach: Callable[[Tensor], Tensor]) -> Tensor:
        """Another tracked tensor on the same rows, so that keeping one costs nothing."""
        alias = detach(plain(tensor))
        self._adopt(alias)
        if self.state is State.BEHIND:
            dispatch.unheard(*self.aliases.switching([alias], State.BEHIND))
        return alias

    def keep_handle(self, tensor: Tensor, handle: object) -> None:
        """Keep alive what compiled code needs of one of its tensors."""
        self.aliases.handles[id(tensor)] = handle
        self._keeps_class = True

    def hand_out(self, tensor: Tensor) -> None:
        """For a state dict: flush, and make this slot or alias ordinary until training goes on."""
        self.flush("state_dict")
        self.unsettle()
        self.aliases.hand_out(tensor)

    def note_plain_alias(self, tensor: Tensor) -> None:
        """While it is plain: this tensor has its memory, and must be tracked with it later."""
        self.aliases.remember(tensor)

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

    def before_write(self) -> None:
        if self.watcher:
            self.watcher.before_write()

    def take_turn(self) -> None:
        """On a GPU, queue what follows behind all earlier work on the table, on any stream.

        Users do not order two reads, since they cannot know that a read may write rows.
        """
        device = self.param.device
        if not cuda.is_gpu(device):
            return
        if cuda.is_capturing():
            self.shared.features.note_captured_use(self)
            return
        stream = cuda.current_stream(device)
        if stream == self.stream:
            return
        self.unsettle()
        if self.stream is not None:
            stream.wait_stream(self.stream)
        if self.state is State.BEHIND and self.last_step:
            self.last_step.keep_for_stream()
        self.stream = stream

    def _with_rows_behind(self) -> LastStep | None:
        return self.last_step if self.last_step and self.last_step.has_rows_behind else None

    def _note_read(self, rows: int) -> None:
        self.history_of_reads = hash((self.history_of_reads, rows))

    # Steps.

    def flush_if_viewed(self) -> None:
        if self._is_viewed and self.state is State.BEHIND:
            buffers = self.last_step.operand.buffers if self.last_step else ()
            if self.aliases.is_view_alive(buffers):
                self.forget_last_step()
        self._is_viewed = False

    def find_exposure(self, tensors: Sequence[Tensor]) -> str | None:
        """How the parameter and these slots could be read unseen, if they could."""
        if self.aliases.handed_out_to:
            other_threads = self.aliases.handed_out_to - {threading.get_ident()}
            self.aliases.take_back(self)
            if other_threads:
                return "another thread has taken its state dict during this step"
        return self.aliases.find_exposure(tensors, may_collect=not self.uses.streak)

    def fall_behind(self, operand: Operand, executor: Executor) -> None:
        """Set the memory aside, before a lazy step."""
        if not self.last_step or self.last_step.operand is not operand:
            self.forget_last_step()
            self.last_step = LastStep(operand, executor, operand.buffers)
        self.for_graphs = self.last_step if operand.lag and operand.lag.on_device else None
        self._move_to(State.BEHIND)

    def after_step(self, decision: Lazy | Dense, binding: Binding) -> None:
        """Record a step that was decided anew, and become steady if the next can be the same."""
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
            self.link = vars(self.param).get(LINK)
            self.gather = None if self.is_replicated else binding.gather
            self.is_steady = True

    def _book_new_step(self, decision: Decision) -> None:
        """For a step that was decided anew. `Step.finish` counts the batch of a lazy one."""
        counts = self.ledger.counts
        flushed_by = self.uses.flushed_by
        if isinstance(decision, Lazy):
            counts.decisions += 1
            # With a lazy step, the second can only be a read of the last step's gradient.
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

    def start_next_step(self, streak: int) -> None:
        self.uses = self.uses.for_next_step(streak)

    def resume_for_graph(self, last: LastStep) -> bool:
        """Before a graph that may leave rows behind, as `last` did. False if none may be left."""
        self.flush_if_viewed()
        if not (self.last_step and self.last_step.operand.lag is last.lag):
            self.forget_last_step()
            if self.state is State.PLAIN or self.find_exposure(last.tensors):
                return False
            if records.pack_table(last.tensors, last.operand.rows) != last.operand.record:
                return False  # one of them has other memory now
            self.last_step = self.for_graphs = last
            self._move_to(State.BEHIND)
        last.follow_graph()
        return True

    def flush_after_replay(self, last: LastStep) -> None:
        """After a graph that has left rows behind, although `resume_for_graph` said no."""
        last.follow_graph()
        last.catch_up_all()
        self.tally.count_flush()
        self.tally.explain("it could be read unseen between the replays of a CUDA graph")

    # Recorded steps.

    def keep_only(self, tensors: Sequence[Tensor]) -> None:
        """Track these from now on, besides the parameter. Any others must be up to date."""
        kept = set(map(id, tensors))
        for tensor in self.aliases.tracked():
            if id(tensor) not in kept and tensor is not self.param:
                self.aliases.let_go(tensor)
        for tensor in tensors:
            self._adopt(tensor)

    def go_on_dispatcher(self) -> None:
        """Set the memory aside, though no row is behind yet."""
        self._move_to(State.BEHIND)

    def new_behind(self, rows: Tensor) -> Tensor:
        """While it is behind: a new tracked tensor, for this memory."""
        return self.aliases.new_behind(rows, self)

    def move_behind(self, tensor: Tensor, rows: Tensor) -> None:
        """While it is behind: give one of its tensors this memory, of the same form."""
        vars(tensor)[LINK].memory = rows

    def start_history(self, last_step: LastStep) -> None:
        self.last_step = last_step
        self.tally.kernel = last_step.executor.name

    def end_history(self) -> bool:
        """Catch up every row, and stay on the dispatcher. Returns whether any was behind."""
        was_behind = self.catch_up_all() is not None
        self.last_step = None
        return was_behind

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

    # Letting go. All of these flush, and they differ in what goes and for how long.
    #
    #   forget_last_step, forget_graphs, forget_state    stay tracked, and let go of the slots
    #   step_aside, give_way, stop_tracking              plain until the next step
    #   pause                                            the same, with a dense gradient
    #   release, release_for_swap, make_ordinary         plain until the optimizer follows it again
    #   give_up                                          plain for good

    def forget_last_step(self) -> None:
        """Flush, and let go of the slots."""
        if self.state is State.BEHIND:
            self._move_to(State.CURRENT)
        self.last_step = None

    def forget_graphs(self) -> None:
        """Flush, and let go of the slots even for CUDA graphs that are yet to be captured."""
        self.forget_last_step()
        self.for_graphs = None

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

    def give_way(self) -> None:
        with self.lock:
            self._move_to(State.PLAIN)

    def stop_tracking(self) -> None:
        """Flush, and leave no trace on any tensor."""
        if self.state is not State.PLAIN:
            with self.lock, dispatch.no_torch_function():
                self._move_to(State.PLAIN)
                other = self._displaced
                if other and other.wants_row_gradients:
                    other._move_to(State.CURRENT)  # noqa: SLF001

    def stop_tracking_if_frozen(self) -> None:
        if not (self.uses.looked_up or self.param.requires_grad):
            self.stop_tracking()

    def give_up(self, cause: str) -> None:
        """Leave the parameter plain for good, with dense steps."""
        self.note(given_up=cause)
        self.tally.explain(cause)
        self.wants_row_gradients = self.may_fall_behind = False
        self.stop_tracking()
        self.recorder = None

    def release(self) -> None:
        """Leave the parameter as if it had never met the optimizer."""
        if self._guard:
            self._guard.remove()
        self._guard = None
        self.unsettle()
        self.binding = None
        self.wants_row_gradients = self.may_fall_behind = False
        self.stop_tracking()
        self.recorder = None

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

    # The moves between neighbouring states.

    def _move_to(self, state: State) -> None:
        while self.state is not state:
            self.unsettle()
            with internals.unrecorded():
                if self.state is State.PLAIN:
                    self._start_tracking()
                elif self.state is State.BEHIND:
                    self._give_memory_back()
                elif state is State.BEHIND:
                    self._take_memory()
                else:
                    self._end_tracking()

    def _adopt(self, tensor: Tensor) -> None:
        other = table_of(tensor)
        if other and other is not self and tensor is self.param:
            self._displaced = other
        self.aliases.adopt(tensor, self)

    def _start_tracking(self) -> None:
        dispatch.prepare_for_subclasses()
        self._adopt(self.param)
        self.aliases.take_back(self)
        self.state = State.CURRENT
        _tracked.add(self)
        self.follow_device()
        if self.param.requires_grad and self.shared.may_be_compiled and not self._is_paused:
            internals.forget_compiled_code()

    def _take_memory(self) -> None:
        tensors = self.last_step.tensors if self.last_step else ()
        for tensor in tensors:
            self._adopt(tensor)
        self._switch(State.BEHIND, [x.detach() for x in tensors])

    def _give_memory_back(self) -> None:
        if self.recorder:
            self.recorder.close(is_flush=True)
        last_step = self._with_rows_behind()
        if last_step:
            self.take_turn()
            last_step.catch_up_all()
            self._note_read(_ALL_ROWS)
            self.ledger.counts.passes += 1
        self._is_viewed = False
        if self.watcher:
            self.watcher.after_flush()
        self._switch(State.CURRENT, self.last_step.tensors if self.last_step else ())

    def _switch(self, state: State, buffers: Sequence[Tensor]) -> None:
        """Change the tensors and the state together, with no signal handler in between."""
        calls = self.aliases.switching(self.aliases.tracked(), state)
        if self.last_step:  # A table whose steps are recorded may have none.
            calls.append(partial(setattr, self.last_step.operand, "buffers", buffers))
        dispatch.unheard(*calls, partial(setattr, self, "state", state))

    def _end_tracking(self) -> None:
        self.before_write()
        self.last_step = self.for_graphs = self.stream = self.watcher = None
        self.aliases.handed_out_to.clear()
        self.state = State.PLAIN
        _tracked.discard(self)
        if not self._is_paused:
            self.aliases.handles.clear()
        for tensor in self.aliases.tracked():
            make_plain(tensor)


_tracked: Registry[Table] = Registry()
all_tracked = _tracked.all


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

"""`Tracking`, a base class of `Table`: the state of its tensors, and the rows that are behind.

A lazy step updates the rows in the batch. Under catch-up it leaves the others *behind*. A lookup
*catches up* its own rows, by applying the steps that they missed. Any other use *flushes* the
table, which catches up all of them.

Its `state` says what its tensors are: PLAIN, CURRENT or BEHIND. `aliases.State` explains these.
`Table` inherits this, since holding it would cost the short path one more attribute lookup.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self, TypeVar

import torch
from torch import Tensor

from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.executor import Executor, Gather, Operand
from dualadam.ledger import Ledger
from dualadam.torch._private import dispatch, internals
from dualadam.torch.core.aliases import (
    Aliases,
    Link,
    State,
    link_of,
    make_plain,
    plain,
)
from dualadam.torch.core.last_step import LastStep
from dualadam.torch.core.registry import Registry
from dualadam.torch.core.report import Tally
from dualadam.torch.core.shared import Recorder, Shared, Watcher

Result = TypeVar("Result")
_ALL_ROWS = -1  # stands for a flush in the hash of reads


class Tracking:
    """Keeps a table's tensors tracked and catches its rows up. It decides no step."""

    shared: Shared[Self]

    def __init__(self, param: Tensor, shared: Shared[Self]) -> None:
        self.shared = shared
        self.lock = shared.lock
        self.ledger = Ledger()
        self.tally = Tally()  # for the report. Nothing here reads it

        # What its options ask for.
        self.wants_row_gradients = False
        self.may_fall_behind = False

        # The short path.
        self.is_steady = False
        # The parameter's `Link` when the table became steady. `swap_tensors` replaces it unheard.
        self.steady_link: Link | None = None
        self.gather: Gather | None = None
        self.is_unobserved = False  # whether no hook on its autograd node expects its gradient
        self.trainer_id: int | None = None  # of the thread of the latest forward pass
        self._trainer: threading.Thread | None = None

        self.is_replicated = False  # whether other ranks hold copies, which must keep the same bits
        self.history_of_reads = 0  # if so, a hash of the rows that were caught up outside steps
        self.watcher: Watcher | None = None
        self.recorder: Recorder | None = None  # It takes the steps, in the place of a rule.
        self._is_paused = False  # whether it is plain only for the length of a stock step
        self._displaced: Tracking | None = None  # another optimizer's, which had the parameter
        self._take(param)

    def _take(self, param: Tensor) -> None:
        self.param = param
        self.aliases = Aliases(param, self.shared.class_for)
        self.state = State.PLAIN
        self.last_step: LastStep | None = None
        # Under `capturable`, the step that a CUDA graph would repeat. It outlasts a flush.
        self.for_graphs: LastStep | None = None
        self.stream: torch.cuda.Stream | None = None  # the last one to work on the table
        self._is_viewed = False  # whether a view of some rows was made since the last step

    # What it is told.

    def follow_device(self: Self) -> None:
        """Called when tracking starts, and when the parameter may have moved to another device."""
        if self.state is not State.PLAIN and cuda.is_gpu(self.param.device):
            self.shared.features.watch_graphs(self)

    def watch(self, watcher: Watcher) -> None:
        self.watcher = watcher

    def replicate(self, has_other_ranks: bool) -> None:
        if has_other_ranks != self.is_replicated:
            self.is_replicated = has_other_ranks
            self.unsettle()

    def unsettle(self) -> None:
        """Leave the short path, so that the next step decides anew."""
        if self.is_steady:
            self.shared.drop_step()
        self.is_steady = False
        self.is_unobserved = False
        self.gather = None
        self.steady_link = None

    def note_observers(self, has_any: bool) -> None:
        self.is_unobserved = not has_any

    def note_view(self) -> None:
        """A view of some rows is an ordinary tensor, so none can fall behind while it is kept."""
        self._is_viewed = True
        self.unsettle()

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
        self.aliases.link(alias, self)
        if self.state is State.BEHIND:
            dispatch.unheard(*self.aliases.switching([alias], State.BEHIND))
        return alias

    def note_plain_alias(self, tensor: Tensor) -> None:
        """While it is plain: this tensor has its memory, and must be tracked with it later."""
        self.aliases.remember(tensor)

    def before_write(self) -> None:
        if self.watcher:
            self.watcher.before_write()

    def take_turn(self: Self) -> None:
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

    # Falling behind, and coming up to date.

    def track_with(self, buffers: Sequence[Tensor]) -> None:
        """Track the parameter and its slots, and leave them their memory for now."""
        if self.state is State.PLAIN:
            self._move_to(State.CURRENT)
        for tensor in buffers:
            self._adopt(tensor)

    def fall_behind(self, operand: Operand, executor: Executor) -> None:
        """Set the memory aside, before a lazy step."""
        if not self.last_step or self.last_step.operand is not operand:
            self.forget_last_step()
            self.last_step = LastStep(operand, executor, operand.buffers)
        self.for_graphs = self.last_step if operand.lag and operand.lag.on_device else None
        self._move_to(State.BEHIND)

    def fall_behind_as(self, last: LastStep) -> None:
        """Set the memory aside for a CUDA graph that repeats this step."""
        self.last_step = last
        self.for_graphs = last
        self._move_to(State.BEHIND)

    def flush_if_viewed(self) -> None:
        if self._is_viewed and self.state is State.BEHIND:
            buffers = self.last_step.operand.buffers if self.last_step else ()
            if self.aliases.is_view_alive(buffers):
                self.forget_last_step()
        self._is_viewed = False

    def forget_last_step(self) -> None:
        """Flush, and let go of the slots."""
        if self.state is State.BEHIND:
            self._move_to(State.CURRENT)
        self.last_step = None

    def forget_graphs(self) -> None:
        """Flush, and let go of the slots even for CUDA graphs that are yet to be captured."""
        self.forget_last_step()
        self.for_graphs = None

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

    # Under recorded steps.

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

    def start_history(self, last_step: LastStep) -> None:
        self.last_step = last_step
        self.tally.kernel = last_step.executor.name

    def end_history(self) -> bool:
        """Catch up every row, and stay on the dispatcher. Returns whether any was behind."""
        was_behind = self.catch_up_all() is not None
        self.last_step = None
        return was_behind

    # The moves between neighbouring states.

    def _move_to(self, state: State) -> None:
        while self.state is not state:
            self.unsettle()
            with internals.past_interceptors():
                if self.state is State.PLAIN:
                    self._start_tracking()
                elif self.state is State.BEHIND:
                    self._give_memory_back()
                elif state is State.BEHIND:
                    self._take_memory()
                else:
                    self._end_tracking()

    def _adopt(self, tensor: Tensor) -> None:
        link = link_of(tensor)
        other = link.owner if link else None
        if isinstance(other, Tracking) and other is not self and tensor is self.param:
            self._displaced = other
        self.aliases.adopt(tensor, self)

    def _start_tracking(self) -> None:
        dispatch.prepare_for_subclasses()
        self._adopt(self.param)
        self.aliases.take_back(self)
        self.state = State.CURRENT
        tracked.add(self)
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
        self.aliases.are_handed_out = False
        self.state = State.PLAIN
        tracked.discard(self)
        if not self._is_paused:
            self.aliases.handles.clear()
        for tensor in self.aliases.tracked():
            make_plain(tensor)


tracked: Registry[Tracking] = Registry()  # all that are not plain

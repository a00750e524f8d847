"""The life of a table under catch-up, which lets rows be out of date without anyone seeing it.

A lazy step updates the rows in the batch, and leaves the others *behind*. A lookup *catches up*
its own rows, by applying the steps that they missed. Any other use *flushes* the table, which
catches up all of them.
"""

import collections
import dataclasses
import enum
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dualadam.kernels.contract import cuda, records
from dualadam.kernels.contract.executor import Executor, Table
from dualadam.torch._private import dispatch, internals, memory, unsafe
from dualadam.torch._private.call_site import blame
from dualadam.torch.gradients.penalty import in_parts
from dualadam.torch.state import files
from dualadam.torch.tables import graphs
from dualadam.torch.tables.snapshot import Snapshot
from dualadam.torch.tables.usage import Usage

LINK = "_dualadam"  # the attribute of a tracked tensor that holds its `Link`


class State(enum.Enum):
    """What a parameter, its slots and their aliases are. `_MOVES` leads between neighbours."""

    PLAIN = 0  # ordinary tensors
    CURRENT = 1  # `TableTensor`s with every row up to date, on which torch works as usual
    BEHIND = 2  # `TableTensor`s on the dispatcher. The tracker has taken their memory away


@dataclasses.dataclass(slots=True, eq=False)
class Link:
    """Leads from a tracked tensor to its tracker."""

    tracker: "Tracker"
    plain_class: type
    memory: Tensor | None = None  # while it is behind, the only tensor that can reach its rows

    def __reduce__(self) -> Any:
        return bool, ()  # some libraries copy a parameter's attributes to a new one


@dataclasses.dataclass(slots=True, eq=False)
class LastStep:
    """What catch-up needs of the latest step. It is never saved, since saving flushes."""

    table: Table
    executor: Executor
    tensors: Sequence[Tensor]  # the parameter and its slots, as the user holds them


class Tracker:
    """Keeps one parameter right. Its methods need its `lock`, and `dispatch.no_torch_function`."""

    def __init__(
        self, param: Tensor, usage: Usage, lock: Any, class_for: Callable[[type, State], type]
    ) -> None:
        self.param, self.usage, self.lock, self._class_for = param, usage, lock, class_for
        self.state = State.PLAIN
        self.wants_row_gradients = self.may_fall_behind = False
        self.is_stock = False  # whether its optimizer is torch's, so that `sparse=True` holds
        self.is_capturable = False  # whether its clocks are on the device
        self.is_replicated = False  # whether other ranks hold copies, which must keep the same bits
        self.history_of_reads = 0  # under that, a hash of the rows caught up outside steps
        self.is_lent = False  # whether it is plain only for the length of a stock step
        self.may_be_compiled = True  # whether the program's compiled code can meet it
        self.last: LastStep | None = None
        self.for_graphs: LastStep | None = None  # the same under `capturable`, even once flushed
        self.fresh_ids: Tensor | None = None  # a lookup's own copy, caught up since the last step
        self.call: Any = None  # the function that the user is calling on it, for messages
        self.is_viewed = False  # whether a view of some rows was made since the last step
        self.handles: dict[int, object] = {}  # by id, for its tensors that compiled code has met
        self._handed_out_to: set[int] = set()  # the threads whose state dicts have plain aliases
        self._others: Any = {}  # the slots and the aliases, held weakly and by id
        self._displaced: Tracker | None = None  # another optimizer's, which had the parameter
        self.stream: Any = None  # on a GPU, the last one to work on the table
        self._trainer: threading.Thread | None = None  # the thread of the latest forward pass
        self._snapshots: list[weakref.ref[Snapshot]] = []  # those that rely on the table's memory
        self._norms: dict[float, float] = {}  # by order. Kept only while every write is heard

    @property
    def gives_row_gradients(self) -> bool:
        """In half precision, a row gradient's sums are closer than a stock optimizer's would be."""
        is_matched = not self.is_stock or self.param.dtype in (torch.float32, torch.float64)
        return self.wants_row_gradients and is_matched

    def move_to(self, state: State) -> None:
        while self.state is not state:
            neighbour = State(self.state.value + (1 if state.value > self.state.value else -1))
            with internals.unrecorded():
                _MOVES[self.state, neighbour](self)

    # The moves.

    def _start_tracking(self) -> None:
        self._others = self._others or weakref.WeakValueDictionary()
        dispatch.prepare_for_subclasses()
        self.adopt(self.param)
        self._take_back_aliases()
        self.state = State.CURRENT
        _tracked[id(self)] = self
        self.follow_device()
        if self.param.requires_grad and self.may_be_compiled and not self.is_lent:
            internals.forget_compiled_code()

    def follow_device(self) -> None:
        """Called when tracking starts, and when the parameter may have moved to another device."""
        if self.state is not State.PLAIN and cuda.is_gpu(self.param.device):
            graphs.watch(self)

    def _take_memory(self) -> None:
        assert self.last
        for tensor in self.last.tensors:
            self.adopt(tensor)
        self._switch(self._tensors(), State.BEHIND, [x.detach() for x in self.last.tensors])

    def _flush(self) -> None:
        last: Any = self.last
        if (lag := last.table.lag) and lag.history:
            self.take_turn()
            self._catch_up(range(last.table.rows))
            self._note_read(-1)
            lag.history = None
        self._norms, self.is_viewed = {}, False
        self._switch(self._tensors(), State.CURRENT, last.tensors)

    def _stop_tracking(self) -> None:
        self.before_write()
        self.last = self.for_graphs = self.stream = None
        self._handed_out_to.clear()
        self.state = State.PLAIN
        _tracked.pop(id(self), None)
        if not self.is_lent:
            self.handles.clear()
        for tensor in self._tensors():
            make_plain(tensor)

    def _switch(self, tensors: list[Tensor], state: State, buffers: Any = None) -> None:
        """Set the tensors' memory aside, or give it back, with no signal handler in between.

        Code that reads raw memory gets an error while it is aside. All else reaches the dispatcher.
        """
        calls: list[Any] = []
        for tensor in tensors:
            link, behind = vars(tensor)[LINK], state is State.BEHIND
            data = unsafe.blank_like(tensor) if behind else plain(tensor)
            calls += unsafe.switching(tensor, data, self._class_for(link.plain_class, state))
            calls.append(partial(setattr, link, "memory", plain(tensor) if behind else None))
        if buffers and self.last:
            calls.append(partial(setattr, self.last.table, "buffers", buffers))
            calls.append(partial(setattr, self, "state", state))
        dispatch.unheard(*calls)

    # Its tensors.

    def _tensors(self) -> list[Tensor]:
        """`torch.utils.swap_tensors` takes a tensor's link away, so go by that."""
        return [x for x in (self.param, *self._others.values()) if tracker_of(x) is self]

    def adopt(self, tensor: Tensor) -> None:
        """Track the parameter, one of its slots, or an alias of either."""
        if (other := tracker_of(tensor)) is not self:
            if other:
                with other.lock:
                    other.move_to(State.PLAIN)
                self._displaced = other if tensor is self.param else self._displaced
            kind, attributes = type(tensor), vars(tensor)
            attributes[LINK] = Link(self, kind)
            if kind is torch.nn.Parameter:
                attributes["_is_param"] = True  # which `isinstance` goes by
            tensor.__class__ = self._class_for(kind, State.CURRENT)
        if tensor is not self.param:
            self._others[id(tensor)] = tensor

    def alias(self, tensor: Tensor, detach: Callable[[Tensor], Tensor]) -> Tensor:
        """Another tracked tensor on the same rows, so that keeping one costs nothing."""
        alias = detach(plain(tensor))
        self.adopt(alias)
        if self.state is State.BEHIND:
            self._switch([alias], State.BEHIND)
        return alias

    def hand_out(self, tensor: Tensor) -> None:
        """For a state dict: flush, and make this slot or alias ordinary until training goes on."""
        self.flush("state_dict")
        if tensor is not self.param and tracker_of(tensor) is self:
            self._handed_out_to.add(threading.get_ident())
            make_plain(tensor)

    def has_handed_out(self, tensor: Tensor) -> bool:
        return bool(self._handed_out_to) and self._others.get(id(tensor)) is tensor

    def _take_back_aliases(self) -> None:
        """Track the slots and aliases that have been plain for a while, if they are still alive."""
        for tensor in list(self._others.values()):
            if not tracker_of(tensor):
                self.adopt(tensor)
        self._handed_out_to.clear()

    def note_lookup(self, trains: bool) -> None:
        """`trains` says that autograd records the lookup, so that a step is likely to follow.

        Another thread may be reading a state dict. Its tensors are tracked again this early so that
        an operation that is under way on one of them has ended before the step takes its memory.
        """
        self.usage.looked_up = True
        if trains and self._handed_out_to:
            with self.lock:
                self._take_back_aliases()

    def flush_if_viewed(self) -> None:
        """A view of some rows is an ordinary tensor, so none can fall behind while it is kept."""
        if self.is_viewed and self.last:
            ours = {id(x): x for x in (*self.last.table.buffers, *map(plain, self._tensors()))}
            known = collections.Counter(x.untyped_storage().data_ptr() for x in ours.values())
            if any(
                memory.holders(x) > known[x.untyped_storage().data_ptr()] for x in ours.values()
            ):
                self.forget_last_step()
        self.is_viewed = False

    def why_it_must_stay_current(self, tensors: Sequence[Tensor]) -> str | None:
        """How the parameter and these slots could be read unseen, if they could.

        It first brings the list of tracked aliases up to date.
        """
        if self._handed_out_to:
            other_threads = self._handed_out_to - {threading.get_ident()}
            self._take_back_aliases()
            if other_threads:
                return "another thread has taken its state dict during this step"
        if any(tracker_of(x) not in (None, self) for x in tensors if x is not self.param):
            return "another optimizer shares its state, as after loading a state dict uncopied"
        forms = set(map(_form, tensors))
        for other in self._tensors():
            if _form(other) not in forms:  # an alias that was given other memory, or an old slot
                make_plain(other)
        ours = {id(x): x for x in (*tensors, *self._tensors())}.values()
        known = collections.Counter(x.untyped_storage().data_ptr() for x in ours)
        for x in filter(Tensor.numel, ours):
            if unsafe.is_borrowed(x):
                return "its memory is another library's, as after `from_numpy` (clone it)"
            if memory.is_shared(x) and not files.folder_of(x):
                return "it is in shared memory, where another process may read it"
            if memory.holders(x) > known[x.untyped_storage().data_ptr()]:
                return (
                    "another tensor shares its memory, such as a view, a NumPy array or the "
                    "tensor given to `from_pretrained` (clone that, or delete it)"
                )
            if memory.is_held_unseen(x, collect=not self.usage.streak):
                return "its storage is kept, or C++ code holds it, as TorchScript and DDP do"
        return None

    # Reading.

    def read_rows(
        self, ids: Tensor, read: Callable[[], Any], trains: bool, writes: bool = False
    ) -> Any:
        """`read()`, which touches only the rows `ids`. `trains` says that autograd records it."""
        if not (self.may_fall_behind or self.last):
            return read()
        if self.may_fall_behind:
            self.take_turn()
        # On a GPU, backward and its hooks run on a thread of autograd's, which is no bystander.
        thread, in_backward = threading.current_thread(), internals.is_in_backward()
        if trains and not in_backward:
            self._trainer = thread
        if not ((last := self.last) and last.table.lag and last.table.lag.history):
            return read()
        ids = ids.long().contiguous()
        trainer = self._trainer or threading.main_thread()
        is_bystander = not (trains or in_backward or thread is trainer or not trainer.is_alive())
        if writes or not (is_bystander or self.is_replicated):
            self._catch_up(ids)
            if self.is_replicated:
                self._note_read(int(ids.sum()))
            return read()
        # Catching a row up in two legs changes its last bits. Neither another thread's timing nor
        # one rank's batch may do that to the training, so the rows are put back as they were.
        ids = ids.clamp(0, last.table.rows - 1)
        stored = [x.data for x in (*last.table.buffers, last.table.lag.last)]
        before = [x[ids] for x in stored]
        try:
            self._catch_up(ids)
            return read()
        finally:
            for tensor, values in zip(stored, before, strict=True):
                tensor[ids] = values
            self.fresh_ids = None

    def _note_read(self, rows: int) -> None:
        self.history_of_reads = hash((self.history_of_reads, rows))

    def flush(self, operation: Any, may_write: bool = True) -> None:
        """Make every row current for `operation`, which is then the cause in `report()`."""
        if self.state is State.BEHIND:
            self.usage.flushed_by = f"{blame(self.call or operation)} uses it whole"
            if self.last and self.last.table.lag and self.last.table.lag.history:
                self.usage.flushes += 1
                self.usage.cause = self.usage.flushed_by
            self.forget_last_step()
        if may_write:
            self.before_write()

    # Reading it whole while it stays on the dispatcher, for penalties.

    def read_whole(self, *tensors: Tensor) -> list[Tensor]:
        """The memory of these tensors of the table, with every row caught up."""
        self.take_turn()
        if (last := self.last) and (lag := last.table.lag) and lag.history:
            with torch.inference_mode(False), internals.outside_transforms():
                self._norms, lag.history = last.executor.measure(last.table), None
            self._note_read(-1)
            self.usage.flushes += not last.table.plan.penalized
        return list(map(plain, tensors))

    def norm(self, order: float) -> float:
        """The vector norm of the whole parameter."""
        (weight,) = self.read_whole(self.param)
        if (norm := self._norms.get(order)) is None:
            # In one piece, torch would add up millions of squares in float32.
            parts = torch.stack([torch.linalg.vector_norm(x, order) for x in in_parts(weight)])
            norm = torch.linalg.vector_norm(parts.double(), order or 1).item()
            if self.state is State.BEHIND:
                self._norms[order] = norm
        return norm

    def snapshot(self) -> Snapshot | None:
        """The parameter's present values. None if they could be changed unseen."""
        self.flush_if_viewed()
        if self.state is not State.BEHIND and self.why_it_must_stay_current(self._tensors()):
            return None
        alive = [x for ref in self._snapshots if (x := ref())]
        if not (alive and alive[-1].is_current):
            alive.append(Snapshot(self))
        self._snapshots = list(map(weakref.ref, alive))
        return alive[-1]

    def before_write(self, spared: Any = None) -> None:
        """Let the snapshots copy what they need, except for one that can undo this write."""
        if self._snapshots:
            for snapshot in (x for ref in self._snapshots if (x := ref()) and x is not spared):
                snapshot.keep()
            self._snapshots = [weakref.ref(spared)] if spared else []
        self._norms = {}

    # Steps.

    def fall_behind(self, table: Table, executor: Executor) -> LastStep:
        """Before a step that may leave rows of `table` behind, and again after it."""
        if not (last := self.last) or last.table is not table:
            self.forget_last_step()
            last = LastStep(table, executor, table.buffers)
        self.last, self.for_graphs = last, last if table.lag and table.lag.on_device else None
        self.move_to(State.BEHIND)
        return last

    def resume(self, last: LastStep) -> bool:
        """Before a graph that may leave rows behind, as `last` did. False if none may be left."""
        lag: Any = last.table.lag
        self.flush_if_viewed()
        if not (self.last and self.last.table.lag is lag):
            self.forget_last_step()
            if self.state is State.PLAIN or self.why_it_must_stay_current(last.tensors):
                return False
            if records.pack_table(last.tensors, last.table.rows) != last.table.record:
                return False  # one of them has other memory now
            self.last = self.for_graphs = last
            self.move_to(State.BEHIND)
        lag.history = lag.on_device.history
        return True

    def forget_last_step(self) -> None:
        """Flush, and let go of the slots."""
        if self.state is State.BEHIND:
            self.move_to(State.CURRENT)
        self.last = None

    def release(self) -> None:
        """Flush, and leave no trace on any tensor. This takes the lock itself."""
        if self.state is not State.PLAIN:
            with self.lock, dispatch.no_torch_function():
                self.move_to(State.PLAIN)
                if (other := self._displaced) and other.wants_row_gradients:
                    other.move_to(State.CURRENT)

    def step_aside(self, operation: Any) -> None:
        """Flush, and be plain until the next step, for whatever keeps the table's memory."""
        if self.may_fall_behind:  # if not, it is always current, and its row gradients matter
            with self.lock, dispatch.no_torch_function():
                self.flush(operation)
                self.move_to(State.PLAIN)

    def give_up(self, cause: str) -> None:
        """Leave the parameter plain for good, with dense steps."""
        self.usage.given_up = self.usage.cause = cause
        self.wants_row_gradients = self.may_fall_behind = False
        self.release()

    def _catch_up(self, rows: Tensor | range) -> None:
        last: Any = self.last
        if history := last.table.lag.history:
            internals.call_plainly(last.executor.catch_up, history.idle_steps, [(last.table, rows)])

    def take_turn(self) -> None:
        """On a GPU, queue what follows behind all earlier work on the table, on any stream.

        Users do not order two reads, since they cannot know that a read may write rows.
        """
        if not cuda.is_gpu(device := self.param.device):
            return
        if cuda.is_capturing():
            return graphs.note_use(self)
        if (stream := cuda.current_stream(device)) == self.stream:
            return
        if self.stream is not None:
            stream.wait_stream(self.stream)
        if self.state is State.BEHIND and self.last and (lag := self.last.table.lag):
            # These may be freed while this stream still works on them.
            history = [lag.history.scalars] if lag.history else []
            cuda.record_use((*self.last.table.buffers, lag.last, *history))
        self.stream = stream


_MOVES: dict[tuple[State, State], Callable[[Tracker], None]] = {
    (State.PLAIN, State.CURRENT): Tracker._start_tracking,  # noqa: SLF001
    (State.CURRENT, State.BEHIND): Tracker._take_memory,  # noqa: SLF001
    (State.BEHIND, State.CURRENT): Tracker._flush,  # noqa: SLF001
    (State.CURRENT, State.PLAIN): Tracker._stop_tracking,  # noqa: SLF001
}


_tracked: "weakref.WeakValueDictionary[int, Tracker]" = weakref.WeakValueDictionary()


def all_tracked() -> list[Tracker]:
    references = _tracked.valuerefs()  # a copy, since another thread may change the dictionary
    return [tracker for reference in references if (tracker := reference())]


def link_of(tensor: Tensor) -> Link | None:
    return vars(tensor).get(LINK) if hasattr(type(tensor), "tracked") else None


def tracker_of(tensor: Tensor) -> Tracker | None:
    return link.tracker if (link := link_of(tensor)) else None


def plain(tensor: Tensor) -> Tensor:
    """`tensor.detach()`, with no flush. Rows that were not caught up may be out of date."""
    hidden = link.memory if (link := link_of(tensor)) else None
    return tensor.detach() if hidden is None else hidden


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def make_current(tensor: Tensor, operation: Any) -> None:
    """Flush the table that `tensor` belongs to, if any."""
    if link := link_of(tensor):
        with link.tracker.lock, dispatch.no_torch_function():
            link.tracker.flush(operation)
            if link.memory is not None:  # `swap_tensors` moved it out of its tracker's sight
                make_plain(tensor)


def plain_class(tensor: Tensor) -> type:
    kind: type = vars(tensor)[LINK].plain_class
    return torch.nn.Parameter if kind is Tensor and vars(tensor).get("_is_param") else kind


def plain_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: x for name, x in vars(tensor).items() if name not in (LINK, "_is_param")}


def make_plain(tensor: Tensor) -> None:
    if (tracker := tracker_of(tensor)) and tensor is not tracker.param:
        tracker.handles.pop(id(tensor), None)  # which would keep an old slot alive
    calls = unsafe.switching(tensor, plain(tensor), plain_class(tensor))
    dispatch.unheard(*calls, partial(setattr, tensor, "__dict__", plain_attributes(tensor)))

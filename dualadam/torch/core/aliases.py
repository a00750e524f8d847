"""The tensors that can reach a table's memory, and switching them between a table's states.

They are the parameter, its slots, and their *aliases*, such as what `.data` and `detach` give. A
*tracked* tensor has one of the classes of `core.tensor` in place of its own.
"""

import collections
import dataclasses
import enum
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from dualadam.torch._private import dispatch, memory, other_threads, unsafe
from dualadam.torch.state import files

LINK = "_dualadam"  # the attribute of a tracked tensor that holds its `Link`
IN_AN_OPERATION = "another thread is in the middle of an operation on it"


class State(enum.Enum):
    """What the tensors of a table are."""

    PLAIN = 0  # ordinary tensors
    CURRENT = 1  # tracked, with every row up to date, so that torch works on them as usual
    BEHIND = 2  # tracked and on the dispatcher, with their memory set aside, so rows may be behind


ClassFor = Callable[[type[Tensor], State], type[Tensor]]  # from a tensor's own class to ours


class Owner(Protocol):
    """The table that some tensors belong to."""

    def give_way(self) -> None:
        """Become plain, since another table is about to track one of these tensors."""


@dataclasses.dataclass(slots=True, eq=False)
class Link:
    """Leads from a tracked tensor to its table."""

    owner: Owner
    aliases: "Aliases"
    plain_class: type[Tensor]
    memory: Tensor | None = None  # while it is behind, the only tensor that can reach its rows

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return bool, ()  # some libraries copy a parameter's attributes to a new one


class Aliases:
    """The tracked tensors of one table. Only that table calls the methods that change them."""

    def __init__(self, param: Tensor, class_for: ClassFor) -> None:
        self._param = param
        self._class_for = class_for
        self._others: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.handles: dict[int, object] = {}  # by id, for the tensors that compiled code has met
        self.are_handed_out = False  # whether some are plain, for a state dict
        self._earlier_calls: set[other_threads.Call] = set()  # see `is_in_an_earlier_call`

    def holds(self, tensor: Tensor) -> bool:
        link = link_of(tensor)
        return link is not None and link.aliases is self

    def tracked(self) -> list[Tensor]:
        """`torch.utils.swap_tensors` takes a tensor's link away, so this goes by the links."""
        return list(filter(self.holds, (self._param, *self._others.values())))

    def adopt(self, tensor: Tensor, owner: Owner) -> None:
        """Track the parameter, one of its slots, or an alias of either."""
        if self.holds(tensor):
            self.remember(tensor)
            return
        other = link_of(tensor)
        if other:
            other.owner.give_way()
        self.link(tensor, owner)
        self._earlier_calls |= other_threads.calls_on({id(tensor)})

    def is_in_an_earlier_call(self) -> bool:
        """Whether another thread is still in a call that it began on a tensor when that was plain.

        Such a call has passed no hook and no lock of ours, and would fail if the tensor's memory
        were set aside. Once its thread is at another instruction, it has ended.
        """
        if self._earlier_calls:
            self._earlier_calls &= other_threads.calls_on(set(map(id, self.tracked())))
        return bool(self._earlier_calls)

    def link(self, tensor: Tensor, owner: Owner) -> None:
        """Give a plain tensor our class. One that has just been made needs no more of `adopt`."""
        kind = type(tensor)
        vars(tensor)[LINK] = Link(owner, self, kind)
        if kind is torch.nn.Parameter:
            vars(tensor)["_is_param"] = True  # which `isinstance` goes by
        tensor.__class__ = self._class_for(kind, State.CURRENT)
        self.remember(tensor)

    def new_behind(self, rows: Tensor, owner: Owner) -> Tensor:
        """A new tensor on the dispatcher, which has the memory of `rows` set aside."""
        tensor = unsafe.on_dispatcher_like(self._class_for(Tensor, State.BEHIND), rows)
        vars(tensor)[LINK] = Link(owner, self, Tensor, rows)
        self.remember(tensor)
        return tensor

    def move_behind(self, tensor: Tensor, rows: Tensor) -> None:
        """Set this memory aside for a tensor on the dispatcher, in the place of its own."""
        vars(tensor)[LINK].memory = rows

    def let_go(self, tensor: Tensor) -> None:
        """Make a tracked tensor other than the parameter plain, for good."""
        make_plain(tensor)
        self.forget(tensor)

    def remembers(self, tensor: Tensor) -> bool:
        return self._others.get(id(tensor)) is tensor

    def forget(self, tensor: Tensor) -> None:
        """It is plain, and is not to be taken back."""
        self._others.pop(id(tensor), None)

    def forget_companions(self) -> None:
        """While all are plain: forget those that are no alias of the parameter."""
        for tensor in list(self._others.values()):
            if not memory.is_alias(tensor, self._param):
                self.forget(tensor)

    def hand_out(self, tensor: Tensor) -> None:
        """Make a slot or an alias ordinary, for a state dict, until `take_back` is called."""
        if tensor is not self._param and self.holds(tensor):
            self.are_handed_out = True
            make_plain(tensor)

    def remember(self, tensor: Tensor) -> None:
        """From now on, `take_back` tracks this slot or alias whenever it finds it plain."""
        if tensor is not self._param:
            self._others[id(tensor)] = tensor

    def has_handed_out(self, tensor: Tensor) -> bool:
        return self.are_handed_out and self.remembers(tensor)

    def take_back(self, owner: Owner) -> None:
        """Track the slots and aliases that have been plain for a while, if they are still alive."""
        for tensor in list(self._others.values()):
            if not link_of(tensor):
                self.adopt(tensor, owner)
        self.are_handed_out = False

    def forget_handle(self, tensor: Tensor) -> None:
        """It would keep an old slot alive. The parameter's may outlast a stock step."""
        if tensor is not self._param:
            self.handles.pop(id(tensor), None)

    def switching(self, tensors: Iterable[Tensor], state: State) -> list[Callable[[], object]]:
        """The calls for `dispatch.unheard` that set these tensors' memory aside, or give it back.

        Code that reads raw memory gets an error while it is aside. All else reaches the dispatcher.
        """
        calls: list[Callable[[], object]] = []
        for tensor in tensors:
            link = vars(tensor)[LINK]
            if state is State.BEHIND:
                data = unsafe.blank_like(tensor)
                set_aside = plain(tensor)
            else:
                data = plain(tensor)
                set_aside = None
            calls += unsafe.switching(tensor, data, self._class_for(link.plain_class, state))
            calls.append(partial(setattr, link, "memory", set_aside))
        return calls

    def is_view_alive(self, buffers: Sequence[Tensor]) -> bool:
        """While the table is behind on `buffers`: whether any other tensor has their memory."""
        ours = _distinct([*buffers, *map(plain, self.tracked())])
        known = collections.Counter(map(_storage_address, ours))
        return any(memory.holders(x) > known[_storage_address(x)] for x in ours)

    def find_exposure(self, tensors: Sequence[Tensor], may_collect: bool) -> str | None:
        """How the parameter and these slots could be read unseen, if they could.

        `may_collect` allows a run of the garbage collector, which may free a reader.
        """
        if self.is_in_an_earlier_call():  # This comes first, since that call may make a view.
            return IN_AN_OPERATION
        for slot in (x for x in tensors if x is not self._param):
            if link_of(slot) and not self.holds(slot):
                return "another optimizer shares its state, as after loading a state dict uncopied"
        forms = set(map(_form, tensors))
        for other in self.tracked():
            if _form(other) not in forms:  # an alias that was given other memory, or an old slot
                make_plain(other)
        ours = _distinct([*tensors, *self.tracked()])
        known = collections.Counter(map(_storage_address, ours))
        causes = (why_exposed(x, known[_storage_address(x)], may_collect) for x in ours)
        return next(filter(None, causes), None)


def why_exposed(tensor: Tensor, known: int, may_collect: bool) -> str | None:
    """How its memory could be read unseen, if so many tensors are known to have that."""
    if not tensor.numel():
        return None
    if unsafe.is_borrowed(tensor):
        return "its memory is another library's, as after `from_numpy` (clone it)"
    if memory.is_shared(tensor) and not files.folder_of(tensor):
        return "it is in shared memory, where another process may read it"
    if memory.holders(tensor) > known:
        return (
            "another tensor shares its memory, such as a view, a NumPy array or the "
            "tensor given to `from_pretrained` (clone that, or delete it)"
        )
    if memory.is_held_unseen(tensor, collect=may_collect):
        return "its storage is kept, or C++ code holds it, as TorchScript and DDP do"
    return None


def _distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(x): x for x in tensors}.values())


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def is_tracked(value: object) -> bool:
    """Whether it has one of our classes."""
    return hasattr(type(value), "tracked")


def link_of(tensor: object) -> Link | None:
    return vars(tensor).get(LINK) if hasattr(type(tensor), "tracked") else None


def can_track(tensor: Tensor) -> bool:
    """False for a subclass that has hooks of its own."""
    return type(tensor) is Tensor or is_tracked(tensor) or not dispatch.has_hooks(type(tensor))


def why_untrackable(tensors: Sequence[Tensor]) -> str | None:
    """For a parameter and its slots."""
    if all(map(can_track, tensors)):
        return None
    return f"its class, {type(tensors[0]).__name__}, has hooks of its own"


def plain(tensor: Tensor) -> Tensor:
    """`tensor.detach()`, with no flush. Rows that were not caught up may be out of date."""
    link = link_of(tensor)
    return tensor.detach() if link is None or link.memory is None else link.memory


def plain_class(tensor: Tensor) -> type[Tensor]:
    kind: type[Tensor] = vars(tensor)[LINK].plain_class
    return torch.nn.Parameter if kind is Tensor and vars(tensor).get("_is_param") else kind


def plain_attributes(tensor: Tensor) -> dict[str, object]:
    return {name: x for name, x in vars(tensor).items() if name not in (LINK, "_is_param")}


def make_plain(tensor: Tensor) -> None:
    link = link_of(tensor)
    if link:
        link.aliases.forget_handle(tensor)
    calls = unsafe.switching(tensor, plain(tensor), plain_class(tensor))
    dispatch.unheard(*calls, partial(setattr, tensor, "__dict__", plain_attributes(tensor)))
